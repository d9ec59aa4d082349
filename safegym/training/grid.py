"""V by dynamic programming on a grid, for any small system."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from safegym.arrays import Floats
from safegym.codegen import native
from safegym.codegen.native import call, copy, inner, kernel
from safegym.codegen.threads import over_rows
from safegym.evaluation.ground_truth import SafeSet, closed_form
from safegym.systems.system import System

MAX_STATES = 4
_SIDES = {1: 2001, 2: 301, 3: 81, 4: 33}
_PADDING = 0.15
"""The grid reaches beyond the domain by this share of its width, since safe paths may leave the domain."""


class _Grid(NamedTuple):
    low: Floats
    spacing: Floats
    side: int
    values: Floats


@inner
def _interpolate(grid: _Grid, x: Floats) -> float:
    """Multilinear, and constant beyond the grid."""
    result = 0.0
    for corner in range(1 << len(x)):
        index, weight = 0, 1.0
        for i in range(len(x)):
            at = min(max((x[i] - grid.low[i]) / grid.spacing[i], 0.0), grid.side - 1.000001)
            upper = corner >> i & 1
            index = index * grid.side + int(at) + upper
            weight *= at - int(at) if upper else 1 - (at - int(at))
        result += weight * grid.values[index]
    return result


@kernel
def _back_up(
    grid: _Grid,
    hold: int,
    controls: Floats,
    period: float,
    first: int,
    last: int,
    states: Floats,
    out: Floats,
    x: Floats,
) -> None:
    """Bellman's equation: the best over controls, each held for `first` to `last` periods, of the least value met."""
    for row in range(len(states)):
        best = -np.inf
        for control in controls:
            copy(states[row], x)
            least = out[row]
            for step in range(1, last + 1):
                c = call(hold, (x, control, period, 1))
                least = min(least, c) if np.isfinite(c) else -np.inf
                if least <= best:
                    break
                if step >= first:
                    best = max(best, min(least, _interpolate(grid, x)))
        out[row] = best


def serves(system: System) -> bool:
    return len(system.states) <= MAX_STATES and not system.quaternion


class GridSolution:
    """V for any system of up to four states. Call it on states (N, nx) to learn which are safe.

    Each control is held across several cells, so the interpolation's smoothing is applied few times. A query is not
    interpolated: it takes one more exact step of Bellman's equation, which resolves edges finer than the grid.
    """

    _PARTS = 4

    def __init__(self, system: System, horizon: float, side: int | None = None) -> None:
        region = system.region
        if not serves(system):
            raise ValueError(
                f"a grid solution serves up to {MAX_STATES} states, and {system.name} has {len(region.low)}"
            )
        self.system, self.side = system, side or _SIDES[len(region.low)]
        self._sweeps = math.ceil(horizon / min(horizon / 16, system.time_scale / 2))
        self._period = horizon / self._sweeps / self._PARTS
        self._controls = np.vstack([system.vertices, system.vertices.mean(0)])
        padding = _PADDING * (region.high - region.low) * region.can_leave
        axes = np.linspace(region.low - padding, region.high + padding, self.side)
        nodes = np.stack(np.meshgrid(*axes.T, indexing="ij"), -1).reshape(-1, len(region.low))
        with np.errstate(all="ignore"):
            self._grid = _Grid(axes[0], axes[1] - axes[0], self.side, np.nan_to_num(system.c(nodes), nan=-1e30))
            for _ in range(self._sweeps):
                values = self._backed_up(nodes, self._grid.values, self._PARTS, self._PARTS)
                self._grid = self._grid._replace(values=values.clip(min=-1e30))

    def _backed_up(self, states: Floats, bound: Floats, first: int, last: int) -> Floats:
        out, hold = bound.copy(), native.address(self.system.equations, "rk4")
        arguments = self._grid, hold, self._controls, self._period, first, last
        count, width = states.shape
        over_rows(lambda rows: _back_up(*arguments, states[rows], out[rows], np.empty(width)), count, 1024)
        return out

    def value(self, states: Floats) -> Floats:
        x = self.system.region.checked(states)
        return self._backed_up(x, self.system.c(x), self._PARTS, self._PARTS * self._sweeps)

    def __call__(self, states: Floats) -> NDArray[np.bool_]:
        return self.value(states) > 0


def true_set(system: System, horizon: float) -> SafeSet | None:
    """The best ground truth at hand, or None for a system that is too large."""
    return closed_form(system) or (GridSolution(system, horizon) if serves(system) else None)
