"""Compare an env's steps with the model's predictions, and raise if the model does not describe the env.

Over a window of steps, each state's change is regressed on the model's terms for it: a constant, the drift, the
integrator's higher orders and each control's share. One fit is free; the other keeps the terms' gains within what a
merely imperfect model needs. The model is refuted if the free fit is far better. Noise and bumps spoil both fits alike.
No gain explains choices in the wrong order, so the free fit may also reorder them.

A wrong model is wrong from the start, so a state is left alone once a window has confirmed it, and each window needs
stronger evidence than the one before. The chance of a false alarm therefore stays bounded however long the run is.
"""

import itertools
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import lsq_linear
from scipy.special import betaincinv

from safegym.arrays import Flags, Floats
from safegym.filters.diagnosis import likely_cause, reordered, reorderings
from safegym.filters.transitions import Transitions, predicted_change
from safegym.systems.system import System

WINDOW = 20
_EARLY_CHECKS = (12, 16)
_STRIDES = (1, 4, 16)
"""The steps summed into each of a window's samples. Sensor noise cancels in a sum, and motion adds up."""
_BUMPS = 2
"""The worst samples of a window, which are left out."""
_LEAST_WRONG = 5
"""The other samples that must be off, with none of them most of the error: a free fit can bend to explain a few."""
_FALSE_ALARM = 1e-7
"""The chance that noise alone refutes a state in the first window. In window k it is k² times less."""
_LEAST_RATIO, _LEAST_FREEDOM = 9.0, 4
"""The least ratio of the two fits' squared errors that refutes, and the least samples beyond the free fit's terms."""
_NEGLIGIBLE_OF_MOTION, _NEGLIGIBLE_OF_SCALE = 0.05, 0.03
_RESOLUTION = 0.15
"""A window confirms a state if it would have shown an error of this size in a gain."""
_DELAYS, _LAGS = (0, 1, 2), (0.0, 0.4, 1.0, 2.0, 4.0)
"""The actuators that both fits may choose from, in periods."""
_ACTUATORS = len(_DELAYS) * len(_LAGS)
_SETTLING = 20
"""The steps before a window that set those actuators' state."""
_PROBES = 256
_CONSTANT, _DRIFT, _HIGHER_ORDERS, _CONTROLS = range(4)


class _Tolerance(NamedTuple):
    disturbance: float
    """A constant, as a share of the state's scale."""
    offset: float
    """Added to each control, as a share of its half range."""
    drift: tuple[float, float]
    control: tuple[float, float]
    higher_orders: tuple[float, float] = (0.0, 3.5)
    """Explicit Euler has none of them, and semi-implicit Euler twice the exact ones."""


_OTHER_PARAMETERS = _Tolerance(disturbance=0.03, offset=0.01, drift=(0.6, 1.7), control=(0.68, 1.6))
_STEADY_LOAD = _Tolerance(disturbance=0.2, offset=0.01, drift=(0.8, 1.25), control=(0.85, 1.25))
_BIASED_ACTUATORS = _STEADY_LOAD._replace(disturbance=0.01, offset=0.2)


class _Window(NamedTuple):
    """One state's samples, each in units of the error that would tell nothing in it."""

    terms: Floats
    """(actuators, samples, terms)"""
    authority: Floats
    """(samples, controls): what half of each control's range does."""
    observed: Floats
    effective_samples: float
    """Fewer than there are, where those units differ."""


class ModelCheck:
    def __init__(self, system: System, dt: float) -> None:
        self._system, self._stepping, region = system, system.stepping(dt), system.region
        x = region.spread(_PROBES)
        authority = abs(system.g(x)).mean(0) * system.control_set.half_range
        drift = np.sqrt(np.square(system.f(x)).mean(0))
        self._driven_by: Flags = authority > 0
        self._scales = dt * np.maximum(authority.sum(1), drift / 2)
        """The change in each state that counts as large for one step."""
        self._unconfirmed = self._scales > 0
        self._saturated = np.array([state.saturated for state in system.states])
        self._steps: deque[tuple[Floats, Floats, Floats, bool]] = deque(maxlen=WINDOW * _STRIDES[-1] + _SETTLING)
        self._count = self._unchanged = 0
        self._orders = reorderings(system)

    def add(self, before: Floats, control: Floats, after: Floats, is_first: bool) -> None:
        """Take in one step. Several rows of states are passed over, since they need not correspond between steps."""
        if before.ndim != 1 or after.shape != before.shape:
            return
        self._steps.append((before, control, after, is_first))
        self._count += 1
        self._unchanged = self._unchanged + 1 if before.tobytes() == after.tobytes() else 0
        if self._unchanged == WINDOW:
            # Friction can hold a plant still against its controls, but not while a velocity says that it moves.
            self._examine(1, ~self._driven_by.any(1) & (self._scales > 0))
        if self._count % WINDOW == 0 or self._count in _EARLY_CHECKS:
            for stride in _STRIDES:
                if (stride == 1 or self._count % (WINDOW * stride) == 0) and self._unconfirmed.any():
                    self._examine(stride, self._unconfirmed)

    def _recent(self, count: int) -> Transitions:
        recorded = list(itertools.islice(reversed(self._steps), count))[::-1]
        before, controls, after, is_first = map(np.array, zip(*recorded, strict=True))
        # The model need not hold far from its domain, but a wrong one can lose the plant within a few steps.
        index, inside = np.arange(len(before)), self._system.region.contains(before)
        last_inside = np.maximum.accumulate(np.where(inside, index, -1))
        episode_start = np.maximum.accumulate(np.where(is_first, index, 0))
        usable = (last_inside >= episode_start) & (index - last_inside < WINDOW) & np.isfinite(after).all(1)
        return Transitions(before, controls, np.where(usable[:, None], after, before), is_first, usable)

    def _delivered(self, steps: Transitions) -> Floats:
        """Each actuator's mean control in each step, (actuators, N, nu). Those with no lag come first.

        After them come the controls under each wrong order of the choices.
        """
        middle, index = self._system.control_set.middle, np.arange(len(steps.controls))
        age = index - np.maximum.accumulate(np.where(steps.is_first, index, 0))
        sent = np.array([np.where(age[:, None] >= n, np.roll(steps.controls, n, 0), middle) for n in _DELAYS])
        lags = np.reshape(_LAGS, (-1, 1, 1))
        decay = np.exp(-1 / np.maximum(lags, 1e-9))
        gaps, output = np.empty((len(index), len(_LAGS), *sent[:, 0].shape)), middle
        for k, is_first in enumerate(steps.is_first.tolist()):
            gaps[k] = (middle if is_first else output) - sent[:, k]
            output = sent[:, k] + decay * gaps[k]
        means = sent + np.moveaxis(gaps * lags * (1 - decay), 0, 2)
        means = means.reshape(-1, *steps.controls.shape)
        return np.vstack([means, reordered(self._system, steps.controls, self._orders)]) if self._orders else means

    @np.errstate(all="ignore")
    def _examine(self, stride: int, suspects: Flags) -> None:
        system, dt, length = self._system, self._stepping.period, WINDOW * stride
        history = self._recent(length + _SETTLING)
        steps = history.rows(slice(-length, None))
        if not steps.usable.any():
            return
        controls, x = self._delivered(history)[:, -length:], steps.before
        observed, predicted = (
            system.region.change(x, steps.after),
            predicted_change(system, self._stepping, x, controls),
        )
        drift, gains = dt * system.f(x), dt * system.g(x)
        pushes, authority = gains * controls[:, :, None], gains * system.control_set.half_range
        doubt = self._drift_variance(x + observed, x + predicted[0], x + drift + pushes[0].sum(-1))
        counted = steps.usable[:, None] & ~self._at_a_stop(x, observed, x + predicted[0])
        counted &= np.isfinite(predicted).all(0) & np.isfinite(doubt)

        for i in np.flatnonzero(suspects).tolist():
            terms = np.empty((*controls.shape[:2], _CONTROLS + self._driven_by[i].sum()))
            terms[..., _CONSTANT], terms[..., _DRIFT] = self._scales[i], drift[:, i]
            terms[..., _HIGHER_ORDERS] = predicted[..., i] - drift[:, i] - pushes[:, :, i].sum(-1)
            terms[..., _CONTROLS:] = pushes[:, :, i, self._driven_by[i]]
            window = self._window(i, stride, counted[:, i], terms, authority[:, i], observed[:, i], doubt[:, i])
            if self._refutes(i, window):
                scales = np.where(self._scales > 0, self._scales, np.inf)
                cause = likely_cause(system, self._stepping, steps.rows(steps.usable), i, scales)
                raise ValueError(
                    f"{system.name} does not describe this env, so the filter cannot keep it safe: over the last "
                    f"{len(x)} steps, {system.region.names[i]!r} did not move as predicted. The likely cause is that "
                    f"{cause}. To go on regardless, pass check_model=False."
                )

    def _drift_variance(self, end: Floats, predicted_end: Floats, unclipped_end: Floats) -> Floats:
        """The doubt in each step's drift: it comes from a noisy state, and envs differ in when they clip a state."""
        f, region = self._system.f, self._system.region
        clipped_end = np.where(self._saturated, unclipped_end.clip(region.low, region.high), unclipped_end)
        # The median of squared normal noise is about half of its mean, and a bump does not move it.
        noise = 2 * np.median(np.nan_to_num(np.square(f(end) - f(predicted_end))), 0)
        return self._stepping.period**2 * (noise + np.square(f(unclipped_end) - f(clipped_end)))

    def _at_a_stop(self, x: Floats, observed: Floats, predicted_end: Floats) -> Flags:
        """Where a state is clipped: as the model declares, or by the env at or beyond the domain's edge."""
        region = self._system.region
        at_edge = [(end <= region.low) | (end >= region.high) for end in (x, x + observed, predicted_end)]
        held = at_edge[0] & (observed == 0)
        # The step that arrives at a stop is cut short too.
        held[:-1] |= held[1:]
        return np.where(self._saturated, np.any(at_edge, 0), held)

    def _window(
        self, i: int, stride: int, counted: Flags, terms: Floats, authority: Floats, observed: Floats, doubt: Floats
    ) -> _Window:
        def summed(values: Any) -> Floats:
            """Over the last axis."""
            return np.where(counted, values, 0.0).reshape(*np.shape(values)[:-1], -1, stride).sum(-1)

        terms, observed, steps = summed(terms.swapaxes(1, 2)).swapaxes(1, 2), summed(observed), summed(counted)
        predicted, scale = terms[0, :, _DRIFT:].sum(-1), self._scales[i]
        kept = abs(observed - predicted).argsort()[:-_BUMPS]
        kept = kept[steps[kept] > 0]
        negligible = np.square(_NEGLIGIBLE_OF_MOTION * predicted) + summed(doubt)
        negligible += steps * (_NEGLIGIBLE_OF_SCALE * scale) ** 2
        units, weights = np.sqrt(negligible[kept, None]), 1 / negligible[kept]
        effective = weights.sum() ** 2 / np.square(weights).sum() if len(kept) else 0.0
        return _Window(
            terms[:, kept] / units, summed(authority.T).T[kept] / units, observed[kept] / units[:, 0], effective
        )

    def _refutes(self, i: int, window: _Window) -> bool:
        """Whether the window refutes the model for state i. If it confirms it instead, note that."""
        terms, _, observed, effective = window
        samples, size = terms.shape[1:]
        if effective < size + _LEAST_FREEDOM:
            return False
        chance = _FALSE_ALARM / max(1.0, self._count / WINDOW) ** 2 * _ACTUATORS / len(terms)
        ratio = max(_LEAST_RATIO, 1 / betaincinv((effective - size) / 2, size / 2, chance))
        free_errors = _unexplained(terms, observed)
        bar = ratio * free_errors.min() + samples
        best_first = [a for a in free_errors[:_ACTUATORS].argsort().tolist() if free_errors[a] <= bar]
        tolerances = [_OTHER_PARAMETERS, _STEADY_LOAD, _BIASED_ACTUATORS]
        if not observed.any():
            # Neither a load nor a lag cancels the controls to the last bit.
            tolerances, best_first = [_OTHER_PARAMETERS], list(range(len(_DELAYS)))
        errors = np.square(observed - terms[0, :, _DRIFT:].sum(-1))
        is_widespread = (errors > 1).sum() >= _LEAST_WRONG and 2 * errors.max() < errors.sum()
        if (
            is_widespread
            and errors.sum() > bar
            and not any(_least_error(window, a, tolerance) <= bar for a in best_first for tolerance in tolerances)
        ):
            return True
        if not best_first:
            return False
        main = np.delete(terms[best_first[0]], _HIGHER_ORDERS, 1)
        gains = range(_CONTROLS - 1, main.shape[1]) or [_DRIFT]
        if all(_RESOLUTION**2 * _unexplained(np.delete(main, j, 1), main[:, j]) > bar for j in gains):
            self._unconfirmed[i] = False
        return False


def _unexplained(terms: Floats, target: Floats) -> Any:
    """The squared error that the best combination of the terms (..., samples, terms) leaves in `target`."""
    gram = terms.mT @ terms
    ridge = 1e-10 * (gram + 1e-9) * np.eye(terms.shape[-1])
    gains = np.linalg.solve(gram + ridge, terms.mT @ target[:, None])
    return np.square((terms @ gains)[..., 0] - target).sum(-1)


def _least_error(window: _Window, actuator: int, tolerance: _Tolerance) -> float:
    bounds = [(-tolerance.disturbance, tolerance.disturbance), tolerance.drift, tolerance.higher_orders]
    bounds += [tolerance.control] * (window.terms.shape[-1] - _CONTROLS)
    bounds += [(-tolerance.offset, tolerance.offset)] * window.authority.shape[1]
    terms = np.hstack([window.terms[actuator], window.authority])
    return float(2 * lsq_linear(terms, window.observed, tuple(np.transpose(bounds)), method="bvls").cost)
