"""How far a plant's errors can take it from the model's prediction, to first order in each."""

import functools
from typing import NamedTuple

import numpy as np

from safegym.arrays import Floats
from safegym.codegen.integrator import Stepping
from safegym.systems.plant import compile_plant
from safegym.systems.system import System

_PROBES, _NUDGE = 2048, 1e-4
_TYPICAL = 0.98
"""The share of safe states at which the bound on a prediction holds. The others are mostly lost already."""
_SPARE, _FLOOR, _ROUNDING = 1.2, 0.25, 1e-6
"""A bound that is to raise no false alarm is this much above any sample, and allows for this share of a range."""


class Effects(NamedTuple):
    """At each of N states, the most that each cause changes each component of the state some periods on."""

    states: Floats
    """(N, nx, nx): the change in component [n, i] for a unit of error in the start's component [n, :, j]."""
    errors: Floats
    """(N, nx): of the parameters, the actuators and the disturbance together."""
    integration: Floats
    """(N, nx): of one Euler step a period in place of the model's integrator."""
    least: Floats
    """(N,): the least c on the model's way."""


@np.errstate(all="ignore")
def effects(system: System, dt: float, x: Floats, controls: Floats, periods: int = 1) -> Effects:
    """With the controls (N, nu) held throughout."""
    region, errors, least = system.region, system.errors, np.full(len(x), np.inf)

    def after(starts: Floats, w: Floats | None = None, stepping: Stepping | None = None) -> Floats:
        plant, ends = compile_plant(system.equations, stepping or system.stepping(dt), -np.inf), starts.copy()
        for _ in range(periods):
            lows = plant.hold(ends, controls, None if w is None else w[None])
            np.minimum(least, lows, out=least, where=starts is x and w is None and stepping is None)
        return ends

    predicted, nudges = after(x), _NUDGE * (region.high - region.low)

    def off(ends: Floats) -> Floats:
        return abs(region.change(predicted, ends))

    states = np.stack([off(after(x + nudge)) for nudge in np.diag(nudges)], 2) / nudges
    total = np.zeros_like(x)
    for k, (low, high) in enumerate(zip(errors.low, errors.high, strict=True)):
        values = np.linspace(low, high, 9 if k < len(errors.parameters) else 2)
        total += np.max(
            [off(after(x, np.where(np.arange(len(errors.low)) == k, v, errors.nominal))) for v in values], 0
        )
    return Effects(states, total, off(after(x, stepping=Stepping(dt))), least)


def _at_safe_states(system: System, dt: float, periods: int) -> Effects:
    x = system.region.sample_with_faces(8 * _PROBES, np.random.default_rng(0))
    x = x[system.c(x) > 0][:_PROBES]
    found = effects(system, dt, x, system.vertices[np.arange(len(x)) % len(system.vertices)], periods)
    is_finite = np.isfinite(found.states.sum((1, 2)) + found.errors.sum(1) + found.integration.sum(1))
    kept = is_finite & (found.least > 0)
    return Effects._make(part[kept if kept.any() else is_finite] for part in found)


def sensor_noise(system: System) -> Floats:
    """The bound on each state's estimate. The actuators' states are computed, so they have none."""
    return np.pad(system.errors.noise, (0, len(system.states) - len(system.errors.noise)))


@functools.lru_cache(maxsize=64)
def prediction_error(system: System, dt: float) -> Floats:
    """The bound on the error of the state that is predicted for the moment at which a control arrives.

    A filter decides at that state, so to all else a delay is only more noise.
    """
    if not (system.errors.delay and system.errors.are_bounded):
        return sensor_noise(system)
    found = _at_safe_states(system, dt, system.errors.delay)
    return np.quantile(found.states @ sensor_noise(system) + found.errors, _TYPICAL, 0)


@functools.lru_cache(maxsize=64)
def growth(system: System, dt: float) -> Floats:
    """For the declared states: the most that a period multiplies an error in each by, and then a floor, (nx, nx + 1).

    The floor is a little of what errors and integration can do, for where a local estimate of that is about zero.
    """
    found, region, count = _at_safe_states(system, dt, 1), system.region, len(system.errors.noise)
    slopes, own = found.states.max(0), np.eye(len(region.low))
    floor = _FLOOR * (found.errors / 5 + found.integration).mean(0) + _ROUNDING * (region.high - region.low)
    return np.c_[np.maximum(own + _SPARE * (slopes - own), own)[:, :count], floor][:count]


@functools.lru_cache(maxsize=64)
def constraint_error(system: System, dt: float) -> float:
    """How much lower c may be, near the boundary, at the true state than at the predicted one."""
    x, shifts = system.region.spread(4 * _PROBES), np.diag(prediction_error(system, dt))
    c = system.c(x)
    x = x[c > 0][c[c > 0].argsort()[: _PROBES // 8]]
    with np.errstate(all="ignore"):
        falls = system.c(x)[:, None] - np.minimum(system.c(x[:, None] + shifts), system.c(x[:, None] - shifts))
    return float(np.quantile(np.nan_to_num(falls).clip(min=0).sum(1), _TYPICAL)) if len(x) else 0.0
