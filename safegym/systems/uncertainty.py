"""What a user does not know about a plant, as declared and as numbers."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pydantic

from safegym.arrays import Floats
from safegym.errors import unknown
from safegym.systems.quantities import NonNegative, Range, Section, Whole
from safegym.systems.variables import Variable, identifier, position

if TYPE_CHECKING:
    from safegym.systems.system import System

MAX_DELAY = 50
_LONGEST_LAG, _SHORTEST_LAG = 1000, 0.01
"""In usual periods. A lag shorter than the second is none."""
_AMOUNT, _BY_NAME = pydantic.TypeAdapter(NonNegative), pydantic.TypeAdapter(dict[str, NonNegative])


def _one_or_each(given: Any) -> Any:
    """A union would report every fault twice."""
    return (_BY_NAME if isinstance(given, Mapping) else _AMOUNT).validate_python(given)


def _heading(given: Any) -> Any:
    return {} if given is None else given


ByControl = Annotated[float | dict[str, float], pydantic.BeforeValidator(_one_or_each)]
ByState = Annotated[dict[str, NonNegative], pydantic.BeforeValidator(_heading)]


class Uncertainty(Section, frozen=True):
    """How far a real plant may be from its equations. Each error may take any value within its bound, at any time."""

    parameters: Annotated[dict[str, Range], pydantic.BeforeValidator(_heading)] = pydantic.Field(default_factory=dict)
    """The range of each float parameter of the dynamics that is not known exactly."""
    actuators: ByControl = 0.0
    """Each control arrives off by up to this share of its half range. One number, or one for each name."""
    disturbance: ByState = pydantic.Field(default_factory=dict)
    """Up to this much is added to a state's rate."""
    noise: ByState = pydantic.Field(default_factory=dict)
    """The bound on the error of a state's estimate."""
    delay: Annotated[Whole, pydantic.Field(le=MAX_DELAY)] = 0
    """The whole periods until a control arrives."""
    lag: ByControl = 0.0
    """The actuators' time constant in seconds. One number, or one for each name."""

    def __bool__(self) -> bool:
        amounts = self.actuators, self.disturbance, self.noise, self.delay, self.lag
        return bool(self.parameters) or any(any(a.values()) if isinstance(a, dict) else a for a in amounts)


def _in_order(where: str, given: float | Mapping[str, float], variables: Sequence[Variable]) -> Floats:
    amounts = np.full(len(variables), 0.0 if isinstance(given, Mapping) else given)
    for name, amount in given.items() if isinstance(given, Mapping) else ():
        try:
            amounts[position(type(variables[0]).__name__.lower(), name, [v.name for v in variables])] = amount
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
    return amounts


class Errors:
    """A system's uncertainty in the order of its states and controls.

    The plant's run-time vector w holds the uncertain `parameters`, then what is added to the `offset` controls, then
    what is added to the rates of the `disturbed` states. For an exact plant it is empty.
    """

    def __init__(self, system: System) -> None:
        given, where = system.uncertainty, f"{system.name}: uncertainty"
        floats = [name for name, value in system.parameters.items() if isinstance(value, float)]
        ranges = {identifier(name): ends for name, ends in given.parameters.items()}
        for name in sorted(ranges.keys() - floats):
            raise ValueError(f"{where}.parameters: {unknown('float parameter', name, floats)}")
        self.parameters = [name for name in floats if name in ranges]
        self.actuators, self.lags = (
            _in_order(f"{where}.{key}", getattr(given, key), system.controls) for key in ("actuators", "lag")
        )
        self.disturbance, self.noise = (
            _in_order(f"{where}.{key}", getattr(given, key), system.states) for key in ("disturbance", "noise")
        )
        self.delay = given.delay
        self.offset, self.disturbed = np.flatnonzero(self.actuators).tolist(), np.flatnonzero(self.disturbance).tolist()
        added = np.r_[(self.actuators * system.control_set.half_range)[self.offset], self.disturbance[self.disturbed]]
        ends = np.reshape([ranges[name] for name in self.parameters], (-1, 2))
        self.low, self.high = np.r_[ends[:, 0], -added], np.r_[ends[:, 1], added]
        self.nominal = np.r_[[system.parameters[name] for name in self.parameters], 0 * added].clip(self.low, self.high)
        """The w of the model: each parameter's own value, or the nearest in its range."""
        self._refuse_hopeless(system)

    def _refuse_hopeless(self, system: System) -> None:
        for control, share in zip(system.controls, self.actuators, strict=True):
            if share >= 1:
                raise ValueError(
                    f"{system.name}: uncertainty.actuators is {share:g} for {control.name!r}, which could cancel all "
                    "of it, so no state is safe. It is a share of the half range: 0.1 for 10%."
                )
        for state, bound in zip(system.states, self.noise, strict=True):
            if 2 * bound >= state.high - state.low:
                raise ValueError(
                    f"{system.name}: uncertainty.noise is {bound:g} for {state.name!r}, so an estimate says nothing "
                    f"within its range, {state.low:g} to {state.high:g}, and no state is safe"
                )

    def lagging(self, system: System) -> list[int]:
        """The controls whose lag counts."""
        if self.lags.any() and self.lags.max() > _LONGEST_LAG * system.default_period:
            raise ValueError(
                f"{system.name}: uncertainty.lag is {self.lags.max():g} s, past the limit of {_LONGEST_LAG} periods"
            )
        return np.flatnonzero(self.lags > _SHORTEST_LAG * system.default_period).tolist() if self.lags.any() else []

    @property
    def are_bounded(self) -> bool:
        """Whether anything is known only within bounds. A delay and a lag alone leave the plant predictable."""
        return bool(len(self.low) or self.noise.any())

    def widened(self, allowance: float) -> tuple[Floats, Floats]:
        """The ends of w, this share further apart. A parameter keeps its sign, as a mass must."""
        more = allowance * (self.high - self.low) / 2
        low = np.where(self.low > 0, np.maximum(self.low - more, self.low / (1 + allowance)), self.low - more)
        high = np.where(self.high < 0, np.minimum(self.high + more, self.high / (1 + allowance)), self.high + more)
        return low, high

    def corners(self, points: Sequence[int]) -> Floats:
        """Every w whose parameters each take one of so many evenly spaced values, and whose other parts an end."""
        counts = [*points, *[2] * (len(self.low) - len(points))]
        values = [np.linspace(*each) for each in zip(self.low, self.high, counts, strict=True)]
        return np.array(list(itertools.product(*values)), float)

    def draw_ends(self, count: int, rng: np.random.Generator) -> Floats:
        is_low = rng.uniform(size=(count, len(self.low))) < 0.5
        return np.asarray(np.where(is_low, self.low, self.high), float)

    def described(self) -> dict[str, Any]:
        """Plain data that is the same however the uncertainty was spelled."""
        ranges = dict(zip(self.parameters, np.c_[self.low, self.high].tolist(), strict=False))
        amounts = {"actuators": self.actuators, "disturbance": self.disturbance, "noise": self.noise, "lag": self.lags}
        parts = {"parameters": ranges, "delay": self.delay} | {k: a.tolist() for k, a in amounts.items() if a.any()}
        return {key: part for key, part in parts.items() if part}
