"""Least squares for the delay, the lags, the parameters and the actuators' gains.

The errors are one-step residuals summed over windows. Noise cancels within a window while model error adds up, and
unlike a long prediction, the sum does not diverge on an unstable plant.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from safegym.arrays import Flags, Floats
from safegym.identification import alignment
from safegym.identification.logs import LEAST_STEPS, sums
from safegym.identification.model import NUDGE, SETTLED, Guess, Model
from safegym.systems.uncertainty import MAX_DELAY
from safegym.systems.variables import Variable, identifier

_WINDOWS = 2, 8, 32
"""In usual periods."""
_TIE, _CLEARLY = 0.02, 0.2
"""Differences of cost: about the share by which one state's errors shrink."""
_EXACT = 1e-3
"""Errors below this share of a state's motion are all equally good."""
_LAG_RANGE = 0.05, 500
"""In periods."""
_VAGUE, _CONFOUNDED = 0.2, 2e-3
"""A parameter is undetermined at this relative standard error, or if all but this share of its effect is others'."""
_BLOCK = 64
"""Errors so many usual periods apart count as independent."""


class Fit(NamedTuple):
    guess: Guess
    """With the values of the system that is returned, and gains of one."""
    standard_errors: dict[str, float]
    gain_errors: Floats
    """By how much each control's gain is off, where that is more than chance."""


def declared(given: Any, variables: tuple[Variable, ...], key: str) -> Flags:
    """For which variables an `Uncertainty` states its `key`, be it as zero."""
    amounts = getattr(given, key)
    if not isinstance(amounts, Mapping):
        return np.full(len(variables), key in given.model_fields_set)
    return np.array([identifier(variable.name) in map(identifier, amounts) for variable in variables])


def rounded(values: Any, digits: int) -> Floats:
    return np.array([float(f"{value:.{digits}g}") for value in values])


class _Problem:
    """A guess's numbers are its values, its lags and its gains, in this order and each of about unit size."""

    def __init__(self, model: Model, steps: Flags, *, centred: bool, contrasts: bool = False) -> None:
        """With `contrasts`, each window less the one before counts too. Slow pushes cancel there."""
        logs, self.model, self._steps, self._centred = model.logs, model, steps, centred
        self._windows = [(n * logs.stride, count) for n in _WINDOWS for count in ((1, 2) if contrasts else (1,))]
        self._ends = np.array(
            [logs.whole(steps, n * count) & ((logs.age + 1) % (n // 2) == 0)[:, None] for n, count in self._windows]
        )
        window, step, state = np.nonzero(self._ends)
        _, self._group, counts = np.unique(window * steps.shape[1] + state, return_inverse=True, return_counts=True)
        self._counts, self._block = counts, step // min(_BLOCK * logs.stride, len(steps) // 12)
        # A few long windows must not count as much as many short ones.
        self._shares = np.minimum(counts / 50, 1) / len(self._windows)
        span = model.region.high - model.region.low
        motion = self._spread(self._summed(model.region.change(logs.before, logs.after)))
        self._floor = _EXACT * motion + 1e-7 * self._spread(span[state])
        count = len(model.pivot)
        self._units = np.r_[model.sizes, np.full(count, logs.dt * logs.stride), np.ones(count)]
        self._low = np.r_[model.low, np.full(count, _LAG_RANGE[0] * logs.dt), np.zeros(count)] / self._units
        self._high = np.r_[model.high, np.full(count, _LAG_RANGE[1] * logs.dt), np.full(count, np.inf)] / self._units

    def _summed(self, values: Floats) -> Floats:
        parts = (
            sums(values, n) if count == 1 else 2 * sums(values, n) - sums(values, 2 * n) for n, count in self._windows
        )
        return np.concatenate([part[ends] for part, ends in zip(parts, self._ends, strict=True)])

    def _spread(self, errors: Floats) -> Floats:
        return np.bincount(self._group, abs(errors)) / self._counts

    def _errors(self, guess: Guess) -> Floats:
        residuals = self.model.residuals(self.model.felt(guess), guess.values)
        return self._summed(self.model.logs.centred(residuals, self._steps) if self._centred else residuals)

    def cost(self, guess: Guess) -> float:
        """The logarithm makes it free of the states' units."""
        return float(self._shares @ np.log(self._spread(self._errors(guess)) + self._floor))

    def _weighted(self, guess: Guess, scale: Floats) -> Floats:
        """Errors whose squares grow only linearly far out."""
        z = self._errors(guess) / scale[self._group]
        return z * np.sqrt(2 / (1 + np.hypot(1, z / 2)) * (self._shares / self._counts)[self._group])

    def _numbers(self, guess: Guess) -> Floats:
        return np.r_[guess.values, guess.lags, guess.gains] / self._units

    def _with(self, guess: Guess, free: Flags, numbers: Floats) -> Guess:
        every = np.r_[guess.values, guess.lags, guess.gains]
        every[free] = numbers * self._units[free]
        values, lags, gains = np.split(every, [len(guess.values), len(guess.values) + len(guess.lags)])
        return Guess(values, guess.delay, lags, gains)

    def free(self, values: Any = False, lags: Any = False, gains: Any = False) -> Flags:
        sizes = len(self.model.names), len(self.model.pivot), len(self.model.pivot)
        return np.concatenate([np.full(size, part) for part, size in zip((values, lags, gains), sizes, strict=True)])

    def solve(self, guess: Guess, free: Flags) -> Guess:
        """Each round weights the errors by their size in the round before."""
        if not free.any():
            return guess
        low, high, cost = self._low[free], self._high[free], self.cost(guess)
        for _ in range(6):
            scale, start = self._spread(self._errors(guess)) + self._floor, self._numbers(guess)[free].clip(low, high)

            def errors(step: Floats, guess: Guess = guess, scale: Floats = scale, start: Floats = start) -> Floats:
                # The slight pull holds numbers in place that the logs do not determine.
                return np.r_[self._weighted(self._with(guess, free, start + step - 1), scale), 1e-2 * (step - 1)]

            # From one, since SciPy sizes its first step by the start's own size.
            bounds = low - start + 1, high - start + 1
            found = least_squares(errors, np.ones(len(start)), bounds=bounds, ftol=1e-3, diff_step=1e-6, max_nfev=20)
            guess, before = self._with(guess, free, start + found.x - 1), cost
            if (cost := self.cost(guess)) > before - 5 * _TIE:
                break
        return guess

    def precision(self, guess: Guess, free: Flags) -> tuple[Floats, Floats]:
        """Each free number's standard error, and the share of its effect that the others cannot mimic."""
        scale, numbers = self._spread(self._errors(guess)) + self._floor, self._numbers(guess)[free]
        errors, nudges = self._weighted(guess, scale), np.diag(NUDGE * 1e-2 * np.maximum(abs(numbers), 1))
        slopes = np.array([self._weighted(self._with(guess, free, numbers + n), scale) - errors for n in nudges]).T
        slopes /= nudges.diagonal()
        lengths = np.linalg.norm(slopes, axis=0)
        unit = slopes / np.maximum(lengths, 1e-6)
        inverse = np.linalg.inv(unit.T @ unit + 1e-10 * np.eye(len(numbers)))
        scores = np.array([np.bincount(self._block, column * errors) for column in unit.T])
        spread = np.linalg.norm(inverse @ scores, axis=1) / np.maximum(lengths, 1e-6)
        return spread * self._units[free], inverse.diagonal() ** -0.5


def _training_steps(model: Model, guess: Guess) -> Flags:
    logs = model.logs
    settled = model.unknown_share(guess).max(1) < SETTLED
    if (count := (settled & logs.usable.any(1)).sum()) < LEAST_STEPS / 2:
        raise ValueError(
            f"the logs are too short: only {count} steps no longer feel the unknown controls from before their flight, "
            f"with a delay of about {guess.delay} periods and a lag of {guess.lags.max():.2g} s. Log longer flights. "
            "If the actuators are not that slow, the logs are misaligned: check the order of the states."
        )
    return logs.usable & (settled & ~logs.held_out)[:, None]


def _best_delay(problem: _Problem, start: Guess, free: Flags) -> Guess:
    """Walk both ways from the start while the cost falls."""
    fits = {start.delay: problem.solve(start, free)}
    costs = {start.delay: problem.cost(fits[start.delay])}
    for way in (-1, 1):
        delay = start.delay
        while costs[delay] <= min(costs.values()) + _TIE and abs(delay - start.delay) < MAX_DELAY / 2:
            # A period more of delay takes the place of about a period of lag.
            lags = np.maximum(fits[delay].lags - way * problem.model.logs.dt, problem.model.logs.dt / 3)
            shifted = fits[delay]._replace(delay=delay + way)
            tried = free & problem.free(lags=True)
            shifted = shifted._replace(lags=np.where(tried[problem.free(lags=True)], lags, shifted.lags))
            delay += way
            fits[delay] = problem.solve(shifted, free)
            costs[delay] = problem.cost(fits[delay])

    def burden(delay: int) -> float:
        """A lag adds a state to the CBF, and no plant has a negative delay."""
        lagging = (fits[delay].lags > problem.model.logs.dt / 4).sum()
        return costs[delay] + _TIE * lagging + 1e-4 * abs(delay) + _CLEARLY * (delay < 0)

    return fits[min(fits, key=burden)]


def _timing(model: Model) -> Guess:
    """Gains, parameters and steady pushes are all free here, or a lag would be found in their place."""
    given, start = model.system.uncertainty, alignment.first_guess(model)
    lags = ~declared(given, model.system.controls, "lag")
    start = start._replace(lags=np.where(lags, np.maximum(start.lags, model.logs.dt / 3), model.given.lags))
    brisk = start._replace(lags=np.where(lags, np.minimum(start.lags, model.logs.dt * model.logs.stride), start.lags))
    problem = _Problem(model, _training_steps(model, brisk), centred=True)
    free = problem.free(values=True, lags=lags, gains=True)
    # A lag and a drag in series can swap their time constants and fit as well. Actuators are the faster of the two.
    start, brisk = problem.solve(start, free), problem.solve(brisk, free)
    faster, slower = sorted((start, brisk), key=lambda guess: guess.lags.sum())
    start = slower if problem.cost(slower) < problem.cost(faster) - _CLEARLY else faster
    problem = _Problem(model, _training_steps(model, start), centred=True)
    if "delay" not in given.model_fields_set or not 0 <= start.delay <= MAX_DELAY:
        start = _best_delay(problem, start, free)
        alignment.refuse_impossible_delay(start.delay)
    if "delay" in given.model_fields_set:
        start = problem.solve(start._replace(delay=given.delay), free)
    best, cost = start, problem.cost(start)
    for j in np.flatnonzero(lags):
        without = best._replace(lags=np.where(np.arange(len(lags)) == j, 0.0, best.lags))
        if best.lags[j] < 2 * _LAG_RANGE[0] * model.logs.dt or problem.cost(without) < cost + _TIE:
            best, cost = without, problem.cost(without)
    return best._replace(lags=np.where(lags, rounded(best.lags, 3), best.lags))


def _standard_errors(problem: _Problem, guess: Guess) -> dict[str, float]:
    model = problem.model
    if not model.is_named.any():
        return {}
    names = [name for name, is_named in zip(model.names, model.is_named, strict=True) if is_named]
    errors, own = problem.precision(guess, problem.free(values=model.is_named))
    # Against zero, every error is large.
    sizes = np.where(model.given.values == 0, np.inf, np.maximum(abs(guess.values), model.sizes))[model.is_named]
    if (vague := (own < _CONFOUNDED) | ~(errors < _VAGUE * sizes)).any():
        listed = " and ".join(repr(name) for name, is_vague in zip(names, vague, strict=True) if is_vague)
        raise ValueError(
            f"the logs are too still to determine {listed}: other values fit as well. Log motion that depends on "
            f"{'each in its own way' if vague.sum() > 1 else 'it'}, or name fewer parameters."
        )
    return dict(zip(names, rounded(errors, 2).tolist(), strict=True))


def fit(model: Model) -> Fit:
    alignment.refuse_jumps(model)
    alignment.refuse_unrelated_states(model)
    guess = _timing(model)._replace(values=model.given.values, gains=model.given.gains)
    steps = _training_steps(model, guess)
    # Under feedback the controls answer a slow push, which would pass for a wrong gain without the contrasts.
    plain, centred = (_Problem(model, steps, centred=is_centred, contrasts=True) for is_centred in (False, True))
    guess = plain.solve(guess, plain.free(values=True))
    standard_errors = _standard_errors(plain, guess)
    geared = centred.solve(guess, centred.free(gains=True))
    off, chance = geared.gains - 1, 3 * centred.precision(geared, centred.free(gains=True))[0]
    values = np.where(model.is_named, rounded(guess.values, 3).clip(model.low, model.high), model.given.values)
    return Fit(guess._replace(values=values), standard_errors, np.where(abs(off) > chance, off, 0.0))
