"""States and controls: their names, ranges and units."""

import keyword
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from safegym.errors import unknown


@dataclass(frozen=True)
class Variable:
    name: str
    low: float
    high: float
    unit: str = ""

    def __post_init__(self) -> None:
        kind = type(self).__name__.lower()
        if not isinstance(self.name, str) or not self.name.isidentifier() or keyword.iskeyword(self.name):
            raise ValueError(f"{kind} name {self.name!r} must be a Python identifier: equations read it as x.name")
        if not (math.isfinite(self.low) and math.isfinite(self.high) and self.low < self.high):
            raise ValueError(
                f"{kind} {self.name!r} needs a finite range with low < high, got [{self.low}, {self.high}]"
            )
        object.__setattr__(self, "low", float(self.low))
        object.__setattr__(self, "high", float(self.high))

    @property
    def label(self) -> str:
        return f"{self.name} [{self.unit}]" if self.unit else self.name


@dataclass(frozen=True)
class Control(Variable):
    """A control input and its hard limits."""


@dataclass(frozen=True)
class State(Variable):
    """A state and its domain: the range that is sampled, and in which a CBF is trusted."""

    _: KW_ONLY
    periodic: bool = False
    """An angle that wraps at ±π."""
    saturated: bool = False
    """The plant itself clips this state to its range."""
    enclosed: bool = True
    """The range joins the constraint. Periodic and saturated states cannot leave theirs, so it never does for them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.periodic and (self.saturated or (self.low, self.high) != (-math.pi, math.pi)):
            raise ValueError(f"periodic state {self.name!r} wraps at ±π: declare it as State.angle({self.name!r})")

    @classmethod
    def angle(cls, name: str) -> "State":
        """An angle in radians that wraps at ±π."""
        return cls(name, -math.pi, math.pi, "rad", periodic=True)


class Named:
    """Components that can be read by name or position, or unpacked."""

    def __init__(self, variables: Sequence[Variable], values: Iterable[Any]) -> None:
        self.__dict__.update(zip((variable.name for variable in variables), values, strict=True))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(unknown("component", name, self.__dict__))

    def __getitem__(self, key: str | int | slice) -> Any:
        return getattr(self, key) if isinstance(key, str) else tuple(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__dict__.values())

    def __len__(self) -> int:
        return len(self.__dict__)
