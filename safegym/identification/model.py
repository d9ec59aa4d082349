"""What a system predicts for logged steps, with any parameters, delay and lags."""

import typing
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pydantic
from scipy.signal import lfilter

from safegym.arrays import Floats, Rows
from safegym.errors import unknown
from safegym.identification.logs import Logs
from safegym.systems import registry
from safegym.systems.constraints import Interval
from safegym.systems.plant import compile_plant
from safegym.systems.system import System
from safegym.systems.variables import identifier

NUDGE = 1e-4
SETTLED = 0.05
"""Below this `unknown_share`, what came before a flight no longer matters."""


class Guess(NamedTuple):
    values: Floats
    """Of `Model.names`."""
    delay: int
    lags: Floats
    gains: Floats
    """What each control is multiplied by on arrival."""


def _named(system: System, parameters: str | Sequence[str]) -> list[str]:
    floats = [name for name, value in system.parameters.items() if isinstance(value, float)]
    names = [identifier(str(name)) for name in ([parameters] if isinstance(parameters, str) else parameters)]
    for name in names:
        if name not in floats:
            raise ValueError(f"parameters: {unknown('float parameter', name, floats)}")
    return names


def _allowed(system: System, name: str) -> tuple[float, float]:
    """The declared range of a parameter, or else what its annotation allows."""
    if name in system.errors.parameters:
        k = system.errors.parameters.index(name)
        return system.errors.low[k], system.errors.high[k]
    schema = pydantic.TypeAdapter(typing.get_type_hints(type(system), include_extras=True)[name]).json_schema()
    low, high = (schema.get(end.lower(), schema.get(f"exclusive{end}")) for end in ("Minimum", "Maximum"))
    return -np.inf if low is None else low, np.inf if high is None else high


def _with_run_time_values(system: System, starts: dict[str, float]) -> System:
    """A copy whose compiled plant takes these parameters as its w, and no other error."""
    ranges = {name: (value, value + 1e-9 * (abs(value) or 1)) for name, value in starts.items()}
    # The system's own constraint may use the parameters, which an uncertain one must not.
    state = system.states[0]
    plain = {"constraints": (Interval(state.name, state.low, state.high),), "enclosed": False} if ranges else {}
    try:
        return registry.build(type(system), system.parameters | plain | {"uncertainty": {"parameters": ranges}})
    except ValueError as error:
        raise ValueError(str(error).replace("uncertainty.parameters", "parameters")) from None


class Model:
    """The delay and the lags act outside the compiled plant, so that one compilation serves every guess."""

    def __init__(self, logs: Logs, parameters: str | Sequence[str]) -> None:
        system, named = logs.system, _named(logs.system, parameters)
        self.logs, self.system, self.region = logs, system, system.region
        self.names = [name for name in system.parameters if name in named or name in system.errors.parameters]
        """The parameters to be fitted, and those with a declared range."""
        self.is_named = np.array([name in named for name in self.names], bool)
        self.low, self.high = np.reshape([_allowed(system, name) for name in self.names], (-1, 2)).T
        values = np.array([system.parameters[name] for name in self.names], float).clip(self.low, self.high)
        self.given = Guess(values, system.errors.delay, system.errors.lags, np.ones(len(system.controls)))
        self.sizes = np.where(values == 0, 1.0, abs(values))
        self.equations = _with_run_time_values(system, dict(zip(self.names, values.tolist(), strict=True))).equations
        self._stepping = system.stepping(logs.dt)
        self.pivot = np.clip(0, system.control_set.low, system.control_set.high)
        """The control that a wrong gain leaves as it is."""

    def felt(self, guess: Guess, fineness: int = 1) -> Floats:
        """(substeps, N, nu): the mean control that the plant feels over each part of each step."""
        logs, middle, count = self.logs, self.system.control_set.middle, self._stepping.substeps * fineness
        first, sent = np.arange(len(logs.age)) - logs.age, logs.age - guess.delay
        arrived = (logs.controls - middle)[first + sent.clip(0, logs.length - 1)] * (sent >= 0)[:, None]
        felt = np.repeat(arrived[None], count, 0)
        for j in np.flatnonzero(guess.lags):
            rate = logs.dt / guess.lags[j]
            actuator = lfilter([0, -np.expm1(-rate)], [1, -np.exp(-rate)], arrived[:, j])
            # The filter ran on through all flights, but each starts afresh.
            actuator -= actuator[first] * np.exp(-rate * logs.age)
            remaining = -np.diff(np.exp(-rate * np.linspace(0, 1, count + 1))) * count / rate
            felt[:, :, j] += remaining[:, None] * (actuator - arrived[:, j])
        return self.pivot + guess.gains * (middle + felt - self.pivot)

    def unknown_share(self, guess: Guess) -> Floats:
        """(N, nu): how much of the felt control stems from before the flight's first row."""
        since = (self.logs.age - guess.delay)[:, None] * self.logs.dt
        with np.errstate(all="ignore"):
            share = np.where(since < 0, 1.0, np.where(guess.lags > 0, np.exp(-since / guess.lags), 0.0))
        return share * (not self.logs.from_reset)

    def advance(self, x: Floats, felt: Floats, values: Floats) -> Floats:
        """The states a period on."""
        stepping = self._stepping._replace(period=self.logs.dt / len(felt), substeps=1)
        plant, x = compile_plant(self.equations, stepping, -np.inf), np.array(x, order="C")
        for controls in felt:
            plant.hold(x, np.ascontiguousarray(controls), np.array([values]))
        return x

    @np.errstate(all="ignore")
    def residuals(self, felt: Floats, values: Floats) -> Floats:
        """(N, nx): each measurement less its prediction from the one before. A lost prediction is a range off."""
        found = self.region.change(self.advance(self.logs.before, felt, values), self.logs.after)
        span = self.region.high - self.region.low
        return np.where(abs(found) < 1e3 * span, found, span)

    def control_effects(self, felt: Floats, values: Floats) -> Floats:
        """(N, nx, nu): what a further half range of each control changes in a step."""
        base, nudges = self.residuals(felt, values), np.diag(NUDGE * self.system.control_set.half_range)
        return np.stack([base - self.residuals(felt + nudge, values) for nudge in nudges], 2) / NUDGE

    def forecasts(self, guess: Guess, starts: Rows, steps: int) -> Floats:
        """(steps, len(starts), nx): open-loop predictions from the states before the steps `starts`."""
        felt, path = self.felt(guess), [self.logs.before[starts]]
        for k in range(steps):
            path.append(self.advance(path[-1], felt[:, starts + k], guess.values))
        return np.array(path[1:])
