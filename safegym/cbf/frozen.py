"""A CBF as plain data. Loading and filtering need nothing more, so they never wait for torch to be imported."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

from safegym.arrays import Singles
from safegym.cbf.formulas import Formula
from safegym.cbf.repertoire import Repertoire
from safegym.cbf.rest import Rest
from safegym.cbf.tuning import NEVER, Tuning
from safegym.codegen.programs import Program
from safegym.systems.system import System

_FEW_SCENARIOS = 3
_PLAIN_HORIZON = 8
"""In the plant's time scales. With no backup to follow, a horizon only paces the agents of a test."""


class Layer(NamedTuple):
    weight: Singles
    """(outputs, inputs)"""
    bias: Singles


def named_arrays(prefix: str, layers: Sequence[Layer]) -> dict[str, Singles]:
    named = (layer._asdict().items() for layer in layers)
    return {f"{prefix}.{index}.{name}": array for index, parts in enumerate(named) for name, array in parts}


def hidden_widths(layers: Sequence[Layer]) -> list[int]:
    return [len(layer.bias) for layer in layers[:-1]]


@dataclass(frozen=True, eq=False)
class Policy:
    """A filter's learned backup. Its network corrects the rest point's controller, if the plant has one."""

    inputs: Program
    rest: Rest | None
    layers: tuple[Layer, ...]
    opponent: tuple[Layer, ...] = ()
    """For a plant with errors, the network that aims them."""
    scenarios: tuple[tuple[float, ...], ...] = ()
    """Fixed costates, each of which gives steady errors that the check tries too."""
    repertoire: Repertoire | None = None
    """For a system with a body."""

    @property
    def seeks_rest(self) -> bool:
        return self.rest is not None and self.rest.is_reached

    @property
    def can_rest(self) -> bool:
        """Whether there is a terminal set. An opponent never lets a plant rest."""
        return self.seeks_rest and not self.opponent

    @property
    def is_well_opposed(self) -> bool:
        """Whether the opponent finds nearly all that errors can do. Its allowance then does the work of V's margins."""
        return bool(self.opponent) and len(self.scenarios) <= _FEW_SCENARIOS

    def arrays(self) -> dict[str, Singles]:
        return named_arrays("policy", self.layers) | named_arrays("opponent", self.opponent)


@dataclass(frozen=True, eq=False)
class FrozenCBF:
    """A copy of everything that a `CBF` or a `Barrier` holds."""

    system: System
    inputs: Program
    layers: tuple[Layer, ...]
    scale: float
    beta: float
    tuning: Tuning
    recipe: dict[str, Any]
    policy: Policy | None = None
    """Without one, the backup is V's best vertex."""
    formula: Formula | None = None
    """V, if it is given and not learned. There are then no layers."""
    outlook: FrozenCBF | None = None
    """For a formula whose backup never rests: the V that was learned for that backup, which sees past the horizon."""

    @classmethod
    def of_formula(cls, system: System, formula: Formula, scale: float, alpha: float, dt: float) -> Self:
        horizon, nothing = _PLAIN_HORIZON * max(system.time_scale, dt), Program.of([0], system.extended.equations.x)
        tuning = Tuning(dt=dt, horizon=horizon, reserve=0, alpha=1, margin=0, clearance=0, certain=NEVER)
        return cls(system, nothing, (), scale, 1.0, tuning.but(alpha=alpha), {}, None, formula)

    def backed_by(self, lender: FrozenCBF) -> Self:
        """This V for the QP, and the lender's backup and margins for the check, which no V then ends."""
        tuning = lender.tuning.but(alpha=self.tuning.alpha, margin=self.tuning.margin, certain=NEVER)
        is_restless = lender.policy and not lender.policy.seeks_rest
        outlook = lender.outlook or (lender if is_restless else None)
        return replace(self, tuning=tuning, recipe=lender.recipe, policy=lender.policy, outlook=outlook)

    def arrays(self) -> dict[str, Singles]:
        """The weights under their names in the torch module and in the file."""
        return named_arrays("layers", self.layers)

    def frozen(self) -> Self:
        return self


@runtime_checkable
class AnyCBF(Protocol):
    """A `CBF`, a `Barrier` or a `FrozenCBF`."""

    @property
    def system(self) -> System: ...

    @property
    def tuning(self) -> Tuning: ...

    def frozen(self) -> FrozenCBF: ...


@runtime_checkable
class Unbacked(Protocol):
    """A `Barrier`, which finds its backup policy only when a check needs one."""

    def backed(self, dt: float | None = None, others: Sequence[FrozenCBF] = ()) -> FrozenCBF: ...
