"""Does the plant keep within its declared bounds? An interval observer, as machine code.

It keeps a box that must hold the true state. Each period it moves the box by the model, grows it by all that the errors
could have done, and cuts it down to what the new estimate allows. If nothing is left, the bounds do not hold. Since the
box remembers, an error that lasts is found even where one period of it is lost in the noise.
"""

import functools
from typing import Any

import numpy as np
import sympy

from safegym import math
from safegym.codegen import routines
from safegym.codegen.emitter import Value
from safegym.codegen.executors import function_source
from safegym.codegen.routines import SharedTable, Table
from safegym.math import primitives
from safegym.systems import game
from safegym.systems.equations import Equations

ANYWHERE = 1e100
"""The half-width of a box that says nothing."""
_INTERACTION, _HIGHER_ORDERS = 1.15, 1.2
"""Errors are added up one by one, and an integrator's is judged by its first term. These factors cover the rest."""


def _spread(equations: Equations) -> list[Any]:
    """The most that the errors add to each rate."""
    errors, model = equations.errors, dict(zip(equations.w, map(sympy.Float, equations.nominal), strict=True))
    counts = [*game.points(equations), *[2] * len(equations.w)]

    def most(rate: sympy.Expr, k: int) -> Any:
        values = map(sympy.Float, np.linspace(errors.low[k], errors.high[k], counts[k]))
        changes = (rate.xreplace(model | {equations.w[k]: value}) - rate.xreplace(model) for value in values)
        return math.maximum(*map(primitives.absolute, changes))

    return [sum(most(rate, k) for k, w in enumerate(equations.w) if rate.has(w)) for rate in equations.rates]


def _outside(equations: Equations) -> Any:
    """Positive where the growth of the box was never measured."""
    region, moving = equations.region, [any(rate.has(x) for rate in equations.rates) for x in equations.x]
    indices = np.flatnonzero(region.can_leave & moving)
    gaps = [math.maximum(region.low[i] - equations.x[i], equations.x[i] - region.high[i]) for i in indices]
    return math.maximum(-equations.c, *gaps)


def _change(plant: Any, equations: Equations, before: Any, after: Any) -> list[Any]:
    side = plant.select(sum((before[i] * after[i] for i in equations.quaternion), 0 * after[0]), 1.0, -1.0)
    turned = [side * part if i in equations.quaternion else part for i, part in enumerate(before)]
    changes = [b - a for a, b in zip(turned, after, strict=False)]
    return [plant.wrap_angle(part) if i in equations.region.angles else part for i, part in enumerate(changes)]


@functools.lru_cache(maxsize=64)
def routine(equations: Equations) -> int:
    """Its `boxes` start with the centre, the half-widths, the state that left its bounds, and the last control."""
    size, nx = len(equations.x), len(equations.errors.noise)

    def watch(plant: Any, boxes: Table, ends: Table, estimates: Table, given: SharedTable, dt: Value) -> None:
        box, end, seen = boxes.read(size + nx + 1 + len(equations.u)), ends.read(size), estimates.read(size)
        start, before, u = box[:size], box[size : size + nx], box[size + nx + 1 :]
        pushes = zip(plant.spread(start, u)[:nx], plant.spread(end, u), strict=False)
        radii = [r + _INTERACTION * dt * plant.maximum(a, b) for r, (a, b) in zip(before, pushes, strict=True)]
        crude = zip(_change(plant, equations, start, end), plant.rate(start, u), strict=True)
        surprises, outside = _change(plant, equations, end, seen[:nx]), plant.outside(start)
        worst, culprit, parts = 0.0, -1.0, []
        for i, (surprise, (moved, rate)) in enumerate(zip(surprises, crude, strict=False)):
            *slopes, floor, noise = given.take(nx + 2)
            radius = sum(slope * r for slope, r in zip(slopes, radii, strict=True)) + floor
            radius = plant.select(outside, ANYWHERE, radius + _HIGHER_ORDERS * plant.absolute(moved - dt * rate))
            # Relative to the estimate.
            low, high = plant.maximum(-radius - surprise, -noise), plant.minimum(radius - surprise, noise)
            excess = (low - high) / (radius + noise)
            culprit, worst = plant.select(excess - worst, i, culprit), plant.select(excess - worst, excess, worst)
            parts.append((low, high, noise))
        # After a breach, or a prediction that is not a number, the box starts again from the estimate.
        kept = [plant.select(worst, 0.0, high - low) for low, high, _ in parts]
        centre = [
            x + plant.select(k, (low + high) / 2, 0.0) for x, k, (low, high, _) in zip(seen, kept, parts, strict=False)
        ]
        widths = [plant.select(k, k / 2, noise) for k, (*_, noise) in zip(kept, parts, strict=True)]
        boxes.write(*centre, *seen[nx:], *widths, culprit)

    def build() -> tuple[str, routines.Routine]:
        functions = (
            function_source("spread(x, u)", _spread(equations)),
            function_source("outside(x)", _outside(equations)),
        )
        return equations.plant_source + "".join(functions), watch

    ranges = equations.errors.low, equations.errors.high, equations.region.low, equations.region.high
    return routines.address(repr(("watch", equations.plant_source, [part.tolist() for part in ranges])), build)
