"""V by dynamic programming on a grid, for any small system."""

import math

import numpy as np
from numpy.typing import NDArray

from safegym.arrays import Floats
from safegym.cbf.formulas import Grid
from safegym.cbf.storage import CBFSource
from safegym.codegen.integrator import Stepping
from safegym.codegen.jit import copy, inner, kernel
from safegym.codegen.structs import Indices, Matrix, Struct, Vector
from safegym.codegen.threads import over_rows
from safegym.evaluation.ground_truth import SafeSet, closed_form
from safegym.systems import game
from safegym.systems.plant import Plant, compile_plant, hold
from safegym.systems.system import System
from safegym.training.barrier import Barrier

MAX_STATES = 4
_SIDES = {1: 2001, 2: 301, 3: 81, 4: 33}
_MOST_ERRORS = 4
_PADDING = 0.15
"""The grid reaches beyond the domain by this share of its width, since safe paths may leave the domain."""


class _Grid(Struct):
    low: Vector
    spacing: Vector
    side: int
    values: Vector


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
    plant: Plant,
    controls: Matrix,
    errors: Matrix,
    first: int,
    last: int,
    states: Matrix,
    out: Vector,
    x: Matrix,
    c: Vector,
    only_row: Indices,
) -> None:
    """Bellman's equation: the best over controls, each held for `first` to `last` periods, of the least value met.

    The errors answer each control with their worst, and then `first` must be `last`.
    """
    for row in range(len(states)):
        best = -np.inf
        for index in range(len(controls)):
            worst = np.inf
            for error in range(len(errors)):
                copy(states[row], x[0])
                least, reached = out[row], best
                for step in range(1, last + 1):
                    hold(plant, x, controls[index : index + 1], errors[error : error + 1], c, only_row)
                    least = min(least, c[0]) if np.isfinite(c[0]) else -np.inf
                    if least <= reached:
                        break
                    if step >= first:
                        reached = max(reached, min(least, _interpolate(grid, x[0])))
                worst = min(worst, reached)
            best = worst
        out[row] = best


def serves(system: System) -> bool:
    """The grid solves the game in which the controls know the state, and act at once."""
    errors = system.errors
    is_small = len(system.extended.states) <= MAX_STATES and len(errors.low) <= _MOST_ERRORS
    return is_small and not (system.quaternion or errors.noise.any() or errors.delay)


class GridSolution(Barrier):
    """V for any system of up to four states. Call it on states (N, nx) to learn which are safe.

    Each control is held across several cells, so the interpolation's smoothing is applied few times. A query is not
    interpolated: it takes one more exact step of Bellman's equation, which resolves edges finer than the grid.

    It is also a `Barrier`, with the same `alpha` and `backup`, whose h is the interpolated V.
    """

    _PARTS = 4

    def __init__(
        self,
        system: System,
        horizon: float,
        side: int | None = None,
        *,
        alpha: float | None = None,
        backup: CBFSource | None = None,
    ) -> None:
        if not serves(system):
            limits = f", {_MOST_ERRORS} errors and no noise or delay" * bool(system.uncertainty)
            raise ValueError(
                f"a grid solution serves up to {MAX_STATES} states{limits}, and {system.name} has "
                f"{len(system.extended.states)} states"
            )
        self._take(system, alpha, backup)
        system, region = system.extended, system.extended.region
        self._errors = system.errors.corners(game.points(system.equations))
        self._extended, self.side = system, side or _SIDES[len(region.low)]
        self._sweeps = math.ceil(horizon / min(horizon / 16, system.time_scale / 2))
        self._period = horizon / self._sweeps / self._PARTS
        self._controls = np.vstack([system.vertices, system.vertices.mean(0)])
        padding = _PADDING * (region.high - region.low) * region.can_leave
        axes = np.linspace(region.low - padding, region.high + padding, self.side)
        nodes = np.stack(np.meshgrid(*axes.T, indexing="ij"), -1).reshape(-1, len(region.low))
        self._low, self._spacing = axes[0], axes[1] - axes[0]
        with np.errstate(all="ignore"):
            self._values = np.nan_to_num(system.c(nodes), nan=-1e30)
            for _ in range(self._sweeps):
                self._values = self._backed_up(nodes, self._values, self._PARTS, self._PARTS).clip(min=-1e30)
        # A node that has no value must not give its cell an endless slope.
        table = self._values.clip(min=self._values.min(where=self._values > -1e30, initial=0.0))
        self._define(
            system.equations.c, Grid(tuple(self._low.tolist()), tuple(self._spacing.tolist()), self.side, table)
        )

    def _backed_up(self, states: Floats, bound: Floats, first: int, last: int) -> Floats:
        out, plant = bound.copy(), compile_plant(self._extended.equations, Stepping(self._period, 1, "rk4"))
        grid = _Grid(self._low, self._spacing, self.side, self._values)

        def back_up(rows: slice) -> None:
            memory = np.empty_like(states[:1]), np.empty(1), np.zeros(1, np.int64)
            _back_up(grid, plant, self._controls, self._errors, first, last, states[rows], out[rows], *memory)

        over_rows(back_up, len(states), 1024)
        return out

    def value(self, states: Floats) -> Floats:
        x = self._extended.region.checked(self._extended.extend(np.asarray(states, float)))
        # Errors that are held for long are not at their worst.
        return self._backed_up(
            x, self._extended.c(x), self._PARTS, self._PARTS * (1 if self._errors.size else self._sweeps)
        )

    def __call__(self, states: Floats) -> NDArray[np.bool_]:
        return self.value(states) > 0


def true_set(system: System, horizon: float) -> SafeSet | None:
    """The best ground truth at hand, or None for a system that is too large."""
    return closed_form(system) or (GridSolution(system, horizon) if serves(system) else None)
