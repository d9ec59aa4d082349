"""States and controls: their names, ranges and units."""

import keyword
import math
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from safegym.errors import unknown


def identifier(name: str) -> str:
    """The name as Python reads it in source code, where the micro sign is a Greek mu and ϕ is φ."""
    return unicodedata.normalize("NFKC", name)


def position(kind: str, name: str, names: Sequence[str]) -> int:
    """Where the name of a `kind` of variable stands among `names`, in any spelling that Python takes for it."""
    identifiers = [identifier(known) for known in names]
    if identifier(str(name)) not in identifiers:
        raise ValueError(unknown(kind, name, names))
    return identifiers.index(identifier(name))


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
    def angle(cls, name: str) -> State:
        """An angle in radians that wraps at ±π."""
        return cls(name, -math.pi, math.pi, "rad", periodic=True)


class Named:
    """Components that can be read by name or position, or unpacked."""

    def __init__(self, variables: Sequence[Variable], values: Iterable[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            if (name := identifier(variable.name)) in self.__dict__:
                raise ValueError(f"two variables are both {name!r} to Python, so equations cannot tell them apart")
            self.__dict__[name] = value

    def __getattr__(self, name: str) -> Any:
        if identifier(name) not in self.__dict__:
            raise AttributeError(unknown("component", name, self.__dict__))
        return self.__dict__[identifier(name)]

    def __getitem__(self, key: str | int | slice) -> Any:
        return getattr(self, key) if isinstance(key, str) else tuple(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__dict__.values())

    def __len__(self) -> int:
        return len(self.__dict__)
