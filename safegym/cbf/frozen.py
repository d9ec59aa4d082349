"""A CBF as plain data. Loading and filtering need nothing more, so they never wait for torch to be imported."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

from safegym.arrays import Singles
from safegym.cbf.tuning import Tuning
from safegym.codegen.programs import Program
from safegym.systems.system import System


class Layer(NamedTuple):
    weight: Singles
    """(outputs, inputs)"""
    bias: Singles


@dataclass(frozen=True, eq=False)
class FrozenCBF:
    """A copy of everything that a `CBF` holds."""

    system: System
    inputs: Program
    layers: tuple[Layer, ...]
    scale: float
    beta: float
    tuning: Tuning
    recipe: dict[str, Any]

    @property
    def hidden(self) -> list[int]:
        return [len(layer.bias) for layer in self.layers[:-1]]

    def arrays(self) -> dict[str, Singles]:
        """The weights under their names in the torch module and in the file."""
        named = (layer._asdict().items() for layer in self.layers)
        return {f"layers.{index}.{name}": array for index, parts in enumerate(named) for name, array in parts}

    def frozen(self) -> Self:
        return self


@runtime_checkable
class AnyCBF(Protocol):
    """A `CBF` or a `FrozenCBF`."""

    @property
    def system(self) -> System: ...

    @property
    def tuning(self) -> Tuning: ...

    def frozen(self) -> FrozenCBF: ...
