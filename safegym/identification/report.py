"""What an identification found, and how well the model predicts the held-out steps."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from safegym.arrays import Floats
from safegym.identification.bounds import Bounds
from safegym.identification.fitting import Fit
from safegym.identification.model import SETTLED, Guess, Model
from safegym.systems.system import System

_HORIZON, _SHOWN = 10, 30
"""A forecast's usual periods, and the forecasts in the plot."""
_POOR, _FEW = 0.5, 0.25
_WRONG_PACE = 0.2


@dataclasses.dataclass(frozen=True)
class StateReport:
    """Errors are root mean squares over held-out steps, in the state's unit. They include the noise."""

    name: str
    step_error: float
    forecast_error: float
    """Of an open-loop prediction over the report's `horizon`."""
    given_error: float
    """The same for the system as it was given."""
    explained: float
    """The share of the state's squared change over the horizon that the forecast accounts for."""
    noise: float
    disturbance: float
    held_out_need: float
    """The least disturbance that accounts for the held-out steps."""
    enlarged: bool
    """Whether the bound from the other steps failed on those, and was raised."""


class Trace(NamedTuple):
    """For the plot: forecasts that follow each other through held-out steps, each (forecasts, horizon, nx)."""

    measured: Floats
    forecast: Floats
    given: Floats
    needed: Floats


@dataclasses.dataclass(frozen=True)
class Report:
    system: System
    """With the fitted parameters and the whole uncertainty."""
    dt: float
    steps: int
    held_out_steps: int
    horizon: int
    """The steps of a forecast."""
    standard_errors: dict[str, float]
    """Of each fitted parameter."""
    states: tuple[StateReport, ...]
    notes: tuple[str, ...]
    trace: Trace = dataclasses.field(repr=False, compare=False)

    def __str__(self) -> str:
        system, errors = self.system, self.system.errors
        lines = [f"{system.name}: {self.steps} steps of {self.dt:g} s, of which {self.held_out_steps} held out"]
        lines += [f"{name} = {system.parameters[name]:g} ± {error:g}" for name, error in self.standard_errors.items()]
        lines.append(f"delay: {errors.delay} period{'s' * (errors.delay != 1)}")
        for title, amounts, unit in (("lag", errors.lags, " s"), ("actuators", 100 * errors.actuators, "%")):
            parts = [f"{c.name} {amount:g}{unit}" for c, amount in zip(system.controls, amounts, strict=True) if amount]
            lines.append(f"{title}: {', '.join(parts) or 'none'}")
        ahead = f"{self.horizon}-step error"
        rows = [["state", "1-step error", ahead, "as given", "explained", "noise", "disturbance", "held out needs"]]
        for s in self.states:
            sizes = [f"{size:.2g}" for size in (s.step_error, s.forecast_error, s.given_error)]
            bounds = f"{s.noise:g}", f"{s.disturbance:g}", f"{s.held_out_need:.2g}"
            rows.append([s.name, *sizes, f"{s.explained:.1%}", *bounds])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]) for row in rows
        ]
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])

    def plot(self, path: str | Path) -> None:
        """For each state, draw forecasts against the measurements, and the disturbance against its bound."""
        from safegym.identification.plots import save

        save(self.system, self.dt, self.trace, Path(path))


def _notes(model: Model, bounds: Bounds, states: list[StateReport], paces: Floats) -> Iterator[str]:
    logs = model.logs
    for i, state in enumerate(states):
        name, worst = repr(state.name), int(bounds.needed[:, i].argmax())
        if state.enlarged:
            yield f"the first bound on {name} failed on the held-out steps and was raised. Log more flights."
        if bounds.needed[worst, i] > state.disturbance:
            yield (
                f"the declared disturbance on {name}, {state.disturbance:g}, is kept, but {logs.place(worst)} needs "
                f"{bounds.needed[worst, i]:.2g}. A filter will report UNSAFE there."
            )
        # No noise within a bound has a greater deviation than that bound; uniform noise has 58% of it.
        if bounds.deviations[i] > 0.7 * state.noise:
            yield (
                f"the noise on {name} has a standard deviation of {bounds.deviations[i]:.2g}, and its declared bound "
                f"is only {state.noise:g}. What passes that bound counts as disturbance."
            )
        if state.explained < _POOR and state.forecast_error > 2 * state.noise + 1e-9:
            yield f"the model explains only {state.explained:.0%} of how {name} moves. Check its rate and its column."
    if (share := logs.usable.mean(0)).min() < _FEW:
        yield (
            f"only {share.min():.0%} of the steps tell of {states[share.argmin()].name!r}. The others are saturated, "
            "outside the domain or in very short flights."
        )
    if len(paces) and (abs(paces - 1) > _WRONG_PACE).all() and np.ptp(paces) < _WRONG_PACE / 2:
        yield (
            f"the states move {paces.mean():.2g} times as far in a step as their rates say. If the logs' period is "
            f"{paces.mean() * logs.dt:.2g} s and not {logs.dt:g} s, pass dt=."
        )


def _paces(model: Model, guess: Guess) -> Floats:
    """How many times faster than predicted each state moves that no control drives, where that is clear."""
    logs, steps = model.logs, model.logs.usable
    moves = model.region.change(logs.before, logs.after) * steps
    predicted = moves - model.residuals(model.felt(guess), guess.values) * steps
    both, squares = (moves * predicted).sum(0), np.square(predicted).sum(0)
    is_clear = both**2 > 0.2 * squares * np.square(moves).sum(0)
    kept = is_clear & [not any(row) for row in model.system.equations.g]
    return both[kept] / squares[kept]


@np.errstate(all="ignore")
def assess(system: System, model: Model, fit: Fit, bounds: Bounds) -> Report:
    logs, region = model.logs, model.region
    steps = (logs.held_out & logs.usable.any(1))[:, None]
    settled = steps & (model.unknown_share(fit.guess).max(1, keepdims=True) < SETTLED)
    steps, horizon = settled if settled.any() else steps, _HORIZON * logs.stride
    while horizon > 1 and logs.whole(steps, horizon).sum() < steps.sum() / 4:
        horizon //= 2
    starts = np.flatnonzero(logs.whole(steps, horizon)) - horizon + 1
    rows = starts + np.arange(horizon)[:, None]
    measured = logs.after[rows]
    off, given_off = (region.change(measured, model.forecasts(g, starts, horizon)) for g in (fit.guess, model.given))
    moved = region.change(logs.before[starts], measured[-1])
    step, forecast, given, motion = (np.sqrt(np.square(e).mean(0)) for e in (off[0], off[-1], given_off[-1], moved))
    explained = (1 - np.square(forecast / np.maximum(motion, 1e-9 * (region.high - region.low)))).clip(0)
    columns = step, forecast, given, explained, bounds.noise, bounds.disturbance, bounds.needed[logs.held_out].max(0)
    table = zip(region.names, *(column.tolist() for column in (*columns, bounds.enlarged)), strict=True)
    states = [StateReport(*row) for row in table]

    shown = [0]
    while len(shown) < _SHOWN and (following := int(np.searchsorted(starts, starts[shown[-1]] + horizon))) < len(
        starts
    ):
        shown.append(following)
    parts = measured, measured + off, measured + given_off, bounds.needed[rows]
    trace = Trace(*(part[:, shown].swapaxes(0, 1) for part in parts))
    notes = tuple(_notes(model, bounds, states, _paces(model, fit.guess)))
    counts = len(logs.age), int(logs.held_out.sum()), horizon
    return Report(system, logs.dt, *counts, fit.standard_errors, tuple(states), notes, trace)
