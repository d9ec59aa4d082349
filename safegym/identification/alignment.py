"""A linear search for when, and through which column, each control acts; and the refusal of misaligned logs."""

import numpy as np

from safegym.arrays import Floats
from safegym.identification.logs import sums
from safegym.identification.model import NUDGE, Guess, Model
from safegym.systems.uncertainty import MAX_DELAY

_SHIFTS = *range(-MAX_DELAY, -6, 3), *range(-6, 12), *range(12, 2 * MAX_DELAY + 1, 2)
_LAGS = 0, 1, 3, 10, 30
"""In usual periods."""
_WINDOWS = 4, 16
"""In usual periods. The first shows timing best, and the second a weak control under noise."""
_MOST_STEPS = 5000
_LEAST_EXPLAINED = 0.25
"""The best of so many shifts explains nearly this share of unrelated logs."""
_JUMP, _JUMP_SHARE = 5.0, 0.05
"""A jump is this many times nearly every other step, and this share of the state's range."""
_WORSE, _MOVING = 1.15, 0.02
"""A model so much worse than none, for a state that moves by this share of its range, describes another state."""


class _Mixing:
    """Regresses what the drift leaves unexplained on every logged column, acting as every control."""

    def __init__(self, model: Model, window: int) -> None:
        logs, controls, values = model.logs, model.system.control_set, model.given.values
        idle = np.broadcast_to(controls.middle, model.felt(model.given).shape)
        driven = [i for i, row in enumerate(model.system.equations.g) if any(row)]
        left = model.residuals(idle, values)
        slopes = [left - model.residuals(idle, values + nudge) for nudge in np.diag(NUDGE * model.sizes)]
        self._model, self._window = model, window * logs.stride
        self._steps = (logs.usable & (np.cumsum(logs.usable.any(1)) <= _MOST_STEPS * logs.stride)[:, None])[:, driven]
        self._ends = logs.whole(self._steps, self._window) & (logs.age % (self._window // 2) == 1)[:, None]
        self._effects = model.control_effects(idle, values)[:, driven]
        self._weights = np.ones(self._ends.sum())
        motion = self._rows(left[:, driven, None])[:, 0]
        state = np.nonzero(self._ends)[1]
        spread = np.sqrt(np.bincount(state, motion**2) / np.bincount(state).clip(1))
        self._weights = 1 / (spread[state] + 1e-6 * (model.region.high - model.region.low)[driven][state])
        # A wrong parameter of the drift must not pass for a control, nor hide one.
        self._drift = self._rows(np.stack([0 * left, *slopes], 2)[:, driven]) / NUDGE
        self._motion = motion * self._weights

    def _rows(self, values: Floats) -> Floats:
        return sums(self._model.logs.centred(values, self._steps), self._window)[self._ends] * self._weights[:, None]

    def _columns(self, guess: Guess) -> Floats:
        actions = self._model.system.control_set.to_action(self._model.felt(guess).mean(0))
        return self._rows((self._effects[..., None] * actions[:, None, None]).reshape(*self._steps.shape, -1))

    def _solve(self, columns: Floats) -> tuple[Floats, float]:
        table = np.c_[columns, self._drift]
        normal = table.T @ table
        # Among equals, as with two motors on one axis, each column is its own control.
        ridge = np.diag(1e-4 * normal.diagonal() + 1e-12)
        prior = np.zeros(len(normal))
        prior[: columns.shape[1]] = np.eye(len(self._model.pivot)).ravel()[: columns.shape[1]]
        found = np.linalg.solve(normal + ridge, table.T @ self._motion + ridge @ prior)
        return found[: columns.shape[1]], float(np.square(self._motion - table @ found).sum())

    def misfit(self, guess: Guess) -> float:
        return self._solve(self._columns(guess))[1]

    def explained(self, guess: Guess) -> tuple[Floats, Floats]:
        """The explained share of the motion that each control should drive; and at [j, k], column k's gain as j."""
        columns, count = self._columns(guess), len(guess.gains)
        gains, _ = self._solve(columns)
        driven = columns @ gains
        rest = self._motion - driven
        rest -= self._drift @ np.linalg.lstsq(self._drift, rest)[0]
        where = np.square(sums(abs(self._effects), self._window)[self._ends] * self._weights[:, None])
        part, other = np.square(driven) @ where, np.square(rest) @ where
        return part / (part + other + 1e-300), gains.reshape(count, count)


def first_guess(model: Model) -> Guess:
    """The delay, perhaps a negative one, and the common lag at which the controls explain most."""
    logs, mixing = model.logs, _Mixing(model, _WINDOWS[0])

    def guess(shift: int, lag: int) -> Guess:
        return model.given._replace(delay=shift, lags=np.full(len(model.pivot), lag * logs.stride * logs.dt))

    # Ties, as under periodic controls, go to the shortest delay.
    def misfit(guess: Guess) -> float:
        return mixing.misfit(guess) * (1 + 1e-3 * abs(guess.delay)) + 1e-6 * abs(guess.delay - 0.25)

    shifts = [shift for shift in _SHIFTS if abs(shift) < np.median(logs.length) / 2]
    rough = min((guess(shift, 0) for shift in shifts), key=misfit).delay
    earlier = {max(rough - back, min(rough, 0)) for back in (0, 1, 2, 3, 5, 8, 13, 21)}
    best = min((guess(shift, lag) for shift in sorted(earlier) for lag in _LAGS), key=misfit)
    found = [each.explained(best) for each in (mixing, _Mixing(model, _WINDOWS[1]))]
    explained = np.array([shares for shares, _ in found], float).max(0)
    _refuse_unrelated(model, explained, max(found, key=lambda f: f[0].min())[1])
    return best


def _refuse_unrelated(model: Model, explained: Floats, gains: Floats) -> None:
    names = [control.name for control in model.system.controls]
    for j, name in enumerate(names):
        if explained[j] < _LEAST_EXPLAINED:
            raise ValueError(
                f"the logs are misaligned or too still: at no delay up to {MAX_DELAY} periods do the controls explain "
                f"more than {explained[j]:.0%} of the motion that {name!r} should drive. Check that both logs are of "
                "the same flights and in the system's order, and that the controls' effect is larger than the noise."
            )
    # In units of the logs' own motion, a column that barely moves cannot seem to matter.
    parts = abs(gains) * model.system.control_set.to_action(model.logs.controls).std(0)
    for j, name in enumerate(names):
        if parts[j, j] < parts[j].max() / 3 and abs(gains[j, j]) < 1 / 3:
            raise ValueError(
                f"the logs are misaligned: column {parts[j].argmax()} of the controls, {names[parts[j].argmax()]!r}, "
                f"acts as {name!r} should. The columns must be in the order {', '.join(names)}."
            )
        if gains[j, j] < 0:
            raise ValueError(f"the logs are misaligned: {name!r} acts with the opposite sign to the system's")


def refuse_impossible_delay(delay: int) -> None:
    if delay < 0:
        raise ValueError(
            f"the logs are misaligned: the states respond {-delay} step{'s' * (delay < -1)} before the controls are "
            "sent. controls[t] must be what was sent at states[t]."
        )
    if delay > MAX_DELAY:
        raise ValueError(
            f"the logs are misaligned: the controls act about {delay} periods late, past the limit of {MAX_DELAY}. "
            "Check that both logs start at the same moment."
        )


def refuse_unrelated_states(model: Model) -> None:
    """The states that no control and no fitted parameter drives, such as positions, must follow the others."""
    logs, region, equations, window = model.logs, model.region, model.equations, _WINDOWS[0] * model.logs.stride
    whole = logs.whole(logs.usable, window)
    parts = region.change(logs.before, logs.after), model.residuals(model.felt(model.given), model.given.values)
    moves, left = (np.sqrt((np.square(sums(part, window)) * whole).sum(0) / whole.sum(0).clip(1)) for part in parts)
    for i in np.flatnonzero((left > _WORSE * moves) & (moves > _MOVING * (region.high - region.low))):
        if not equations.rates[i].has(*equations.u, *equations.w):
            raise ValueError(
                f"the logs are misaligned: {region.names[i]!r} does not move as its rate says. Check dt, the units and "
                f"the signs, and that the states are in the order {', '.join(region.names)}."
            )


def refuse_jumps(model: Model) -> None:
    """One glitch, or one seam between flights, would otherwise set a bound by itself."""
    logs, region = model.logs, model.region
    moves = abs(region.change(logs.before, logs.after))
    left = abs(model.residuals(model.felt(model.given), model.given.values)) * np.any(logs.usable, 1, keepdims=True)
    usual = np.maximum(_JUMP * np.quantile(moves, 0.97, 0), _JUMP_SHARE * (region.high - region.low))
    for n, i in np.argwhere(np.minimum(moves, left) > usual):
        raise ValueError(
            f"the logs are misaligned: {region.names[i]!r} jumps by {moves[n, i]:.3g} after {logs.place(n)}. If that "
            "is a reset, a gap, an impact or a glitch, split the flight there and pass a list of flights."
        )
