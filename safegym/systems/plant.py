"""A system as machine code that holds each control for one period."""

import functools
import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from safegym.arrays import Floats
from safegym.codegen import integrator, routines
from safegym.codegen.emitter import Value
from safegym.codegen.integrator import Stepping
from safegym.codegen.jit import call, inlined, kernel
from safegym.codegen.routines import Table
from safegym.codegen.structs import Indices, Matrix, Struct, Vector
from safegym.codegen.threads import over_rows
from safegym.systems.equations import PROBES, Equations

_FINEST_SHARE = 1 / 32
"""Between substeps, c is looked at no more closely than this share of one."""
_NUDGE = 1e-3
"""The share of a state's range over which the slope of c is measured. A difference, unlike a derivative, sees jumps."""


class Plant(Struct):
    routine: int
    period: float
    substeps: int
    level: float
    """A dip of c below this is found between substeps too."""
    nominal: Matrix
    """The equations' w for the system as declared, as one row."""

    def hold(self, states: Floats, controls: Floats, errors: Floats | None = None) -> Floats:
        """Advance states (N, nx) in place under their controls and their w, and return the least c on each way."""
        least, every = np.empty(len(states)), np.arange(len(states))
        given = self.nominal if errors is None else errors
        if len(controls) != len(states) or given.shape not in (self.nominal.shape, (len(states), self.nominal.size)):
            raise ValueError(f"{len(states)} states need as many controls, and rows of {self.nominal.size} errors")
        over_rows(lambda rows: hold_rows(self, states, controls, given, least, every[rows]), len(states), 1024)
        return least


@inlined
def hold(plant: Plant, states: Matrix, controls: Matrix, errors: Matrix, least: Vector, rows: Indices) -> None:
    """Move the states in `rows` on by one period, and write the least c on the way."""
    count = float(plant.substeps)
    call(plant.routine, rows, (states, controls, errors, least, plant.period / count, count, plant.level))


@inlined
def constraint(plant: Plant, states: Matrix, controls: Matrix, c: Vector, rows: Indices) -> None:
    """Write c at the states, by holding any finite controls for no time."""
    call(plant.routine, rows, (states, controls, plant.nominal, c, 0.0, 1.0, -np.inf))


@kernel
def hold_rows(plant: Plant, states: Matrix, controls: Matrix, errors: Matrix, least: Vector, rows: Indices) -> None:
    hold(plant, states, controls, errors, least, rows)


def _steepness(equations: Equations) -> list[float]:
    """For each state, the greatest slope of c along it in the safe part of the domain."""
    x = equations.region.spread(PROBES)
    nudges = np.diag(_NUDGE * (equations.region.high - equations.region.low))
    here, *nudged = equations.sampled([equations.c], np.vstack([x, *(x + nudges[:, None])])).reshape(-1, PROBES)
    rises = np.where(np.maximum(here, nudged) > 0, abs(nudged - here), 0.0)
    return list(np.nan_to_num(rises, posinf=0.0).max(1) / nudges.diagonal())


def _dip(plant: SimpleNamespace, steepness: list[float], ends: Any, tangent: Any, c: Any, level: Value) -> Value:
    """A value of c below the level between two states, where it is `c`; infinity if there is none.

    The path is the parabola that leaves along `tangent`. Each look skips as much of it as c needs to reach the level.
    """
    bend = [end - start - lead for start, end, lead in zip(*ends, tangent, strict=True)]
    speeds = (plant.maximum(plant.absolute(a), plant.absolute(a + 2 * b)) for a, b in zip(tangent, bend, strict=True))
    pace = 1 / sum((slope * speed for slope, speed in zip(steepness, speeds, strict=True) if slope), 0 * level)
    level = plant.minimum(level, c[0])
    # A way that starts or ends in a violation has no more to tell.
    last = plant.select(plant.maximum(level - c[1], -c[0]), 0.0, 1 - (c[1] - level) * pace)

    def skip(value: Value) -> Value:
        return plant.maximum((value - level) * pace, _FINEST_SHARE)

    def look(share: Value, found: Value) -> tuple[Value, Value]:
        value = plant.constraint(plant.saturate(plant.shift(ends[0], plant.shift(tangent, bend, share), share)))
        value = plant.select(last - share, value, math.inf)
        return share + skip(value), plant.select(level - value, plant.minimum(found, value), found)

    return plant.loop(lambda share, _: last - share, look, skip(c[0]), math.inf)[1]


def _holding(equations: Equations, method: str) -> tuple[str, routines.Routine]:
    steepness = _steepness(equations)

    def routine(
        plant: Any, states: Table, controls: Table, errors: Table, out: Table, h: Value, substeps: Value, level: Value
    ) -> None:
        u, w = controls.read(len(equations.u)), errors.read(len(equations.w))

        def substep(left: Value, least: Value, c: Value, *x: Value) -> tuple[Any, ...]:
            rate = plant.rate(x, u, w)
            end = integrator.step(plant, method, x, rate, u, w, h)
            settled = plant.wrap(plant.saturate(end))
            next_c = plant.constraint(settled)
            dip = _dip(plant, steepness, (x, end), [h * part for part in rate], (c, next_c), level)
            return left - 1, plant.minimum(least, plant.minimum(next_c, dip)), next_c, *settled

        start = states.read(len(equations.x))
        _, least, _, *end = plant.loop(
            lambda left, *_: left, substep, substeps, math.inf, plant.constraint(start), *start
        )
        states.write(*end)
        out.write(least)

    return equations.plant_source, routine


@functools.lru_cache(maxsize=256)
def compile_plant(equations: Equations, stepping: Stepping, level: float = 0.0) -> Plant:
    """With a `level` of minus infinity, c is looked at only after each substep."""
    key = repr(("hold", stepping.method, equations.plant_source, equations.region.low, equations.region.high))
    routine = routines.address(key, lambda: _holding(equations, stepping.method))
    return Plant(routine, stepping.period, stepping.substeps, level, equations.nominal[None])
