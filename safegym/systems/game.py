"""The plant's errors as an opponent: the w that lowers a function fastest, given its gradient, the costate.

This is written once, over the functions of `source`, for NumPy, torch and machine code.
"""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import sympy

from safegym.codegen import executors
from safegym.codegen.executors import function_source
from safegym.codegen.tracing import symbols
from safegym.systems.equations import Equations

_PROBES, _FINE, _MOST_MISSED = 1024, 49, 0.02
_POINTS = 2, 3, 5, 7, 13, 25
_GENERIC = 0.7
"""A search over parameters starts at this share of each range, where none is likely to cancel another."""


def _along(costate: Sequence[Any], rates: Sequence[Any]) -> Any:
    return sum(slope * rate for slope, rate in zip(costate, rates, strict=True))


@functools.lru_cache(maxsize=64)
def points(equations: Equations) -> tuple[int, ...]:
    """For each parameter, the evenly spaced values among which its worst is found. Mostly its ends will do."""
    errors, region, rng = equations.errors, equations.region, np.random.default_rng(0)
    x, u = region.spread(_PROBES).T, rng.uniform(*equations.limits, (_PROBES, len(equations.u))).T
    costate = rng.standard_normal(x.shape) / (region.high - region.low)[:, None]
    w, counts = list(rng.uniform(errors.low, errors.high, (_PROBES, len(errors.low))).T), []
    for k in range(len(errors.parameters)):
        values = np.linspace(errors.low[k], errors.high[k], _FINE)[:, None]
        rates = executors.load(equations.plant_source, "numpy").rate(x, u, [*w[:k], values, *w[k + 1 :]])
        harm = _along(costate, rates)
        missed = {n: harm[:: (_FINE - 1) // (n - 1)].min(0) - harm.min(0) for n in _POINTS}
        most = _MOST_MISSED * np.ptp(harm, axis=0).mean()
        counts.append(next((n for n in _POINTS if np.quantile(missed[n], 0.95) <= most), _FINE))
    return tuple(counts)


@functools.lru_cache(maxsize=64)
def source(equations: Equations) -> str:
    """The plant's source, with what `worst` and `lie` need. p is the costate."""
    count, p = len(equations.errors.parameters), symbols("p", len(equations.x))
    parameters, added = equations.w[:count], equations.w[count:]
    harm = _along(p, [rate if rate.has(*parameters) else sympy.S.Zero for rate in equations.rates])
    slopes = [_along(p, [rate.diff(part) for rate in equations.rates]) for part in added]
    is_gain_uncertain = tuple(any(rate.diff(u).has(*parameters) for rate in equations.rates) for u in equations.u)
    return "".join(
        [
            equations.plant_source,
            f"points, limits = {points(equations)}, {np.transpose(equations.limits).tolist()}\n",
            f"is_gain_uncertain = {is_gain_uncertain}\n",
            function_source("harm(x, u, w, p)", harm),
            function_source("harm_slopes(x, u, w, p)", slopes),
        ]
    )


def worst(plant: SimpleNamespace, low: Any, high: Any, x: Any, u: Any, costate: Any) -> list[Any]:
    """The w between `low` and `high` with the least costate·ẋ. The parameters are settled one at a time."""
    count = len(plant.points)
    w = [low[k] + _GENERIC * (high[k] - low[k]) for k in range(count)] + [0.0] * (len(low) - count)
    # An offset can reverse a small control, and so which gain is the worst.
    for k, slope in enumerate(plant.harm_slopes(x, u, w, costate) if count else (), count):
        w[k] = plant.select(slope, low[k], high[k])
    sweeps = 2 if count > 1 and max(plant.points) > 2 else 1
    for k in sorted(range(count), key=lambda k: -plant.points[k]) * sweeps:
        w[k] = best = low[k]
        least = plant.harm(x, u, w, costate)
        for share in np.linspace(0, 1, plant.points[k])[1:].tolist():
            w[k] = low[k] + share * (high[k] - low[k])
            harm = plant.harm(x, u, w, costate)
            best, least = plant.select(least - harm, w[k], best), plant.minimum(least, harm)
        w[k] = best
    for k, slope in enumerate(plant.harm_slopes(x, u, w, costate), count):
        w[k] = plant.select(slope, low[k], high[k])
    return w


def lie(plant: SimpleNamespace, low: Any, high: Any, x: Any, costate: Any) -> list[Any]:
    """L_fV and then L_gV in the worst case.

    The worst rate of V is concave in a control whose gain is uncertain. Its chord from the best limit to the other one
    lies below it, and meets it where the filter has least to spare.
    """

    def rate(u: Sequence[Any]) -> Any:
        return _along(costate, plant.rate(x, u, worst(plant, low, high, x, u, costate)))

    matrix, count = plant.gains(x), len(plant.limits)
    gains = [_along(costate, matrix[j::count]) for j in range(count)]
    best = [plant.select(gain, most, least) for gain, (least, most) in zip(gains, plant.limits, strict=True)]
    top = rate(best)
    for j in np.flatnonzero(plant.is_gain_uncertain).tolist():
        other = sum(plant.limits[j]) - best[j]
        gains[j] = (top - rate([*best[:j], other, *best[j + 1 :]])) / (best[j] - other)
    return [top - _along(gains, best), *gains]
