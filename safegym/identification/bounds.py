"""Bounds on what the fitted model leaves unexplained: on the noise, the actuators and the disturbance."""

import math
from typing import NamedTuple

import numpy as np

from safegym.arrays import Flags, Floats
from safegym.identification import noise as sensors
from safegym.identification.fitting import Fit, declared
from safegym.identification.logs import sums
from safegym.identification.model import NUDGE, SETTLED, Model
from safegym.systems.system import System

_OVER_PEAK, _OVER_WORST, _WORST = 1.1, 1.25, 0.005
"""Logs never hold the very worst. The peak is partly luck, so most margin goes on the mean of the worst steps."""
_WINDOWS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64
_FINENESS = 4
"""So many more substeps follow a lag closely enough that their error does not pass for a disturbance."""
_ROUNDING = 1e-6
"""The share of a state's range by which a step may be off for no cause."""
_LARGE_GAIN_ERROR, _UNSEEN, _REACHED = 0.08, 0.01, 0.95
"""A smaller gain error is left to the disturbance, unless this share of a half range of it lies beyond the logs."""
_CHANCE = 2.5
"""Independent errors add up to at most this times the root of their bounds' summed squares."""


class Bounds(NamedTuple):
    noise: Floats
    actuators: Floats
    disturbance: Floats
    needed: Floats
    """(N, nx): the least disturbance that accounts for every window that ends at each step."""
    enlarged: Flags
    """The states whose first bound failed on the held-out steps."""
    deviations: Floats
    """Of the noise that the logs show."""


def _rounded_up(values: Floats) -> Floats:
    """To two digits."""
    unit = 10.0 ** (np.floor(np.log10(np.where(values > 0, values, 1))) - 1)
    return np.array([float(f"{value:.2g}") for value in np.ceil(values / unit * (1 - 1e-9)) * unit])


def _covering(needed: Floats) -> Floats:
    worst = np.sort(needed, 0)[-math.ceil(_WORST * len(needed)) :]
    return _rounded_up(np.maximum(_OVER_PEAK * worst[-1], _OVER_WORST * worst.mean(0)))


def _levels(system: System) -> list[list[int]]:
    """The states, first those that a control drives, then those that these drive, and so on."""
    equations, left, levels = system.equations, list(range(len(system.states))), []
    causes = list(equations.u)
    while left:
        levels.append([i for i in left if equations.rates[i].has(*causes)] or left)
        causes, left = [equations.x[i] for i in levels[-1]], [i for i in left if i not in levels[-1]]
    return levels


def _actuators(model: Model, fit: Fit, felt: Floats) -> tuple[Floats, Floats]:
    """Each control's bound, and the part of it that was at work in the logs. A wrong gain is worst at the limits."""
    system, controls = model.system, model.system.control_set
    furthest = np.maximum(controls.high - model.pivot, model.pivot - controls.low)
    reached = np.quantile(abs(felt.mean(0) - model.pivot), _REACHED, 0)
    off = abs(fit.gain_errors) / controls.half_range
    off *= (abs(fit.gain_errors) > _LARGE_GAIN_ERROR) | (off * (furthest - reached) > _UNSEEN)
    is_given, bound = declared(system.uncertainty, system.controls, "actuators"), _rounded_up(off * furthest)
    for j in np.flatnonzero(~is_given & (bound >= 1)):
        raise ValueError(
            f"{system.controls[j].name!r} acts {1 + fit.gain_errors[j]:.2g} times as strongly as {system.name} says, "
            "which no bound can cover. Check dt and the units, or name the parameter at fault in parameters=."
        )
    return np.where(is_given, system.errors.actuators, bound), np.where(
        is_given, system.errors.actuators, off * reached
    )


@np.errstate(all="ignore")
def _couplings(model: Model, felt: Floats, values: Floats) -> Floats:
    """(N, nx, nx): how much a unit of error in state [n, :, j] changes the move of state [n, i] in a step."""
    region, x = model.region, model.logs.before

    def move(start: Floats) -> Floats:
        return region.change(start, model.advance(start, felt, values))

    base, nudges = move(x), NUDGE * (region.high - region.low)
    moves = [move(region.normalised(x + nudge)) - base for nudge in np.diag(nudges)]
    return np.nan_to_num(abs(np.stack(moves, 2)) / nudges, posinf=0.0)


def _parameter_effects(model: Model, felt: Floats, values: Floats) -> tuple[Floats, Floats]:
    """(N, nx) each: how far down and how far up the declared ranges can move a prediction."""
    base = model.residuals(felt, values)
    down, up = np.zeros((2, *base.shape))
    for k in map(model.names.index, model.system.errors.parameters):
        others = [np.where(np.arange(len(values)) == k, v, values) for v in np.linspace(model.low[k], model.high[k], 5)]
        moved = np.array([base - model.residuals(felt, other) for other in others])
        down, up = down - moved.min(0).clip(max=0), up + moved.max(0).clip(0)
    return down, up


def _needed(model: Model, above: Floats, below: Floats, noise: Floats, passed_on: Floats) -> Floats:
    """`above` and `below` are what each step's residual exceeds all other causes by, in either direction."""
    logs, needed = model.logs, np.zeros_like(above)
    linear, squared = passed_on.sum(2), np.square(passed_on).sum(2)
    # A window keeps to one side of the split, so that the held-out steps stay a test.
    parts = logs.usable & logs.held_out[:, None], logs.usable & ~logs.held_out[:, None]
    for length in sorted({*_WINDOWS, *(window * logs.stride for window in _WINDOWS)}):
        by_noise = 2 * noise + np.minimum(sums(linear, length), _CHANCE * np.sqrt(sums(squared, length).clip(0)))
        excess = np.maximum(sums(above, length), sums(below, length)) - by_noise
        whole = logs.whole(parts[0], length) | logs.whole(parts[1], length)
        needed = np.maximum(needed, np.where(whole & (excess > 0), excess / (length * logs.dt), 0.0))
    return needed


def find(model: Model, fit: Fit) -> Bounds:
    logs, system, values = model.logs, model.system, fit.guess.values
    given, errors, region = system.uncertainty, system.errors, system.region
    felt, unknown = model.felt(fit.guess), model.unknown_share(fit.guess)
    fineness = _FINENESS if fit.guess.lags.any() else 1
    residuals = model.residuals(model.felt(fit.guess, fineness), values)
    training = logs.usable & ~logs.held_out[:, None]

    # Without the gains' errors, which under quickly changing controls look like noise.
    clean = model.residuals(model.felt(fit.guess._replace(gains=1 + fit.gain_errors), fineness), values)
    settled = training & (unknown.max(1) < SETTLED)[:, None]
    measured = _rounded_up(sensors.bounds(logs, clean, settled))
    noise = np.where(declared(given, system.states, "noise"), errors.noise, measured)
    seen = noise.copy()
    # Normalising a quaternion mixes its components' errors.
    q = logs.before[:, region.quaternion]
    mixed = abs(np.eye(q.shape[1]) - q[:, :, None] * q[:, None]) @ noise[region.quaternion]
    seen[region.quaternion] = mixed.max(0)

    actuators, at_work = _actuators(model, fit, felt)
    couplings, (down, up) = _couplings(model, felt, values), _parameter_effects(model, felt, values)
    explained = np.einsum("nij,nj->ni", abs(model.control_effects(felt, values)), at_work + unknown)
    explained += _ROUNDING * (region.high - region.low)

    is_given = declared(given, system.states, "disturbance")
    disturbance, needed, enlarged = errors.disturbance.copy(), np.zeros_like(residuals), np.zeros(len(noise), bool)
    for level in _levels(system):
        # Within a step, a push on a velocity already moves its position.
        allowed = explained + (couplings * (1 - np.eye(len(noise)))) @ disturbance * logs.dt / 2
        found = _needed(model, residuals - up - allowed, -residuals - down - allowed, seen, couplings * noise)
        first, held_out = _covering(found[~logs.held_out]), found[logs.held_out].max(0)
        bound = np.where(held_out > first, _covering(found), first)
        needed[:, level], enlarged[level] = found[:, level], ((held_out > first) & ~is_given)[level]
        disturbance[level] = np.where(is_given, disturbance, bound)[level]
    return Bounds(noise, actuators, disturbance, needed, enlarged, sensors.deviations(logs, clean, settled))
