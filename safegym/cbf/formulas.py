"""A barrier that is given and not learned: an expression of the state, or values on a grid.

V and its Lie derivatives are written once here, over components, for torch and for machine code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import sympy

from safegym.arrays import Floats
from safegym.cbf.tuning import NEVER
from safegym.codegen.executors import function_source
from safegym.systems import game
from safegym.systems.equations import Equations

_HIGHEST = NEVER * 1e-10
"""No formula may reach the level at which a V ends the check."""
Pick = Callable[[Any], Any]
"""Looks up a grid's values by their flat indices, which are whole floats."""


@dataclass(frozen=True, eq=False)
class Grid:
    """Between its nodes it is multilinear, and beyond them constant."""

    low: tuple[float, ...]
    spacing: tuple[float, ...]
    side: int
    values: Floats
    """Flat, in C order."""

    def interpolated(self, plant: SimpleNamespace, x: Sequence[Any], pick: Pick) -> list[Any]:
        """The value, and then its gradient."""
        corners: list[Any] = [0.0]
        shares, gains = [], []
        for component, low, spacing in zip(x, self.low, self.spacing, strict=True):
            at = (component - low) / spacing
            # A NaN must not become an index.
            held = plant.minimum(plant.select(at, at, 0.0), self.side - 1.0)
            cell = plant.minimum(plant.rint(held - 0.5), self.side - 2.0)
            corners = [corner * float(self.side) + cell + upper for corner in corners for upper in (0.0, 1.0)]
            shares.append(held - cell)
            gains.append(plant.select(plant.absolute(at - held), 0.0, 1 / spacing))
        parts = [[pick(corner)] for corner in corners]
        for share, gain in zip(shares[::-1], gains[::-1], strict=True):
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [_blended(lower, upper, share, gain) for lower, upper in pairs]
        return parts[0]


def _blended(lower: list[Any], upper: list[Any], share: Any, gain: Any) -> list[Any]:
    """Between two values with their slopes along the later axes: the same, with the slope along this axis first."""
    value, *slopes = (a + share * (b - a) for a, b in zip(lower, upper, strict=True))
    return [value, gain * (upper[0] - lower[0]), *slopes]


@dataclass(frozen=True, eq=False)
class Formula:
    """V is an expression of the extended state; with a grid, the lesser of the two."""

    source: str
    """Python for the plant, and for ``barrier(x)``: the expression, and then its gradient."""
    grid: Grid | None = None

    @classmethod
    def of(cls, equations: Equations, expression: sympy.Expr, grid: Grid | None = None) -> Self:
        errors, gradient = equations.errors, [expression.diff(symbol) for symbol in equations.x]
        plant = game.source(equations) if errors.are_bounded else equations.plant_source
        ends = f"ends = {(errors.low.tolist(), errors.high.tolist()) if errors.are_bounded else None}\n"
        return cls(plant + ends + function_source("barrier(x)", [expression, *gradient]), grid)

    @property
    def key(self) -> str:
        """All but the grid's values."""
        return self.source + repr(self.grid and (self.grid.low, self.grid.spacing, self.grid.side))

    def sloped(self, plant: SimpleNamespace, x: Sequence[Any], pick: Pick) -> list[Any]:
        """V, and then its gradient. `plant` has what the source defines."""
        # A constant would not do as an executor's number.
        value, *gradient = parts = [part + 0 * x[0] for part in plant.barrier(x)]
        if self.grid:
            tabled = self.grid.interpolated(plant, plant.wrap(x), pick)
            value, *gradient = [plant.select(value - tabled[0], *pair) for pair in zip(tabled, parts, strict=True)]
        # Where the expression is not finite, the state is not in its set.
        value = plant.select(0 * value + 1, value, plant.minimum(plant.constraint(x), 0.0))
        return [plant.minimum(value, _HIGHEST), *gradient]


def lie(plant: SimpleNamespace, x: Sequence[Any], gradient: Sequence[Any]) -> list[Any]:
    """L_fV and then L_gV, at the worst errors."""
    if plant.ends:
        low, high = ([end + 0 * x[0] for end in ends] for ends in plant.ends)
        return game.lie(plant, low, high, x, gradient)
    gains = plant.gains(x)
    count = len(gains) // len(x)
    fields = plant.drift(x), *(gains[j::count] for j in range(count))
    return [sum(slope * rate for slope, rate in zip(gradient, field, strict=True)) for field in fields]
