"""Flights as one table of steps, and the refusal of those that are malformed, too short or too still."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from safegym.arrays import Flags, Floats, Rows
from safegym.systems.system import System
from safegym.systems.variables import Variable

LEAST_STEPS, _SHORTEST_FLIGHT = 150, 5
_STILL = 0.02
"""A control whose standard deviation is below this share of its half range has not moved."""
_BESIDE_LIMIT = 0.02
"""The share of its range within which a saturated state may be at its limit, beyond any declared noise."""
_PAST_LIMIT = 0.05
"""The share of its half range by which a logged control may pass its limit."""


def _flights(kind: str, given: Any, variables: Sequence[Variable]) -> list[Floats]:
    """One table, or a list of them, as a list of finite tables with a column for each variable."""
    names = ", ".join(variable.name for variable in variables)
    try:
        depth = np.ndim(given[0])
        # A list of flat arrays is several flights, if there is one variable and they are not its rows.
        is_list = depth == 2 or (depth == 1 and len(variables) == 1 and isinstance(given, list) and len(given[0]) > 1)
        tables = [np.array(flight, float) for flight in (given if is_list else [given])]
    except IndexError:
        raise ValueError(f"the logs are too short: there are no {kind}") from None
    except KeyError, TypeError, ValueError:
        raise ValueError(f"{kind} must be an array with the columns {names}, or a list of such arrays") from None
    tables = [table[:, None] if table.ndim == 1 and len(variables) == 1 else table for table in tables]
    for flight, table in enumerate(tables):
        if table.ndim != 2 or table.shape[1] != len(variables):
            raise ValueError(
                f"the {kind} of flight {flight} have shape {table.shape}, but need a row for each step and the "
                f"{len(variables)} columns {names}"
            )
        for row, column in np.argwhere(~np.isfinite(table)):
            raise ValueError(
                f"{variables[column].name!r} is not finite in row {row} of flight {flight}; split the flight there"
            )
    return tables


def _continuous(system: System, flight: Floats) -> Floats:
    """The states, with a quaternion of unit length whose sign does not flip between rows."""
    x, quaternion = system.region.normalised(system.region.checked(flight)), system.region.quaternion
    turns = (x[1:, quaternion] * x[:-1, quaternion]).sum(1)
    x[1:, quaternion] *= np.cumprod(np.where(turns < 0, -1, 1))[:, None]
    return x


class Logs:
    """Step n of all flights leads from `before[n]` to `after[n]`, and `controls[n]` was sent at its start."""

    def __init__(self, system: System, states: Any, controls: Any, dt: float, *, from_reset: bool = False) -> None:
        xs, us = _flights("states", states, system.states), _flights("controls", controls, system.controls)
        if len(xs) != len(us):
            raise ValueError(f"the logs are misaligned: {len(xs)} flights of states, but {len(us)} of controls")
        for flight, (x, u) in enumerate(zip(xs, us, strict=True)):
            if len(x) != len(u) + 1:
                raise ValueError(
                    f"the logs are misaligned: flight {flight} has {len(x)} states and {len(u)} controls, but needs "
                    "one state more than controls, since controls[t] is sent at states[t]"
                )
        self.system, self.dt = system, dt
        self.from_reset = from_reset
        """Whether each flight is known to start with its actuators at the middle of their range."""
        xs, lengths = [_continuous(system, x) for x in xs], np.array([len(u) for u in us])
        self.before, self.after = np.vstack([x[:-1] for x in xs]), np.vstack([x[1:] for x in xs])
        self.controls, self.flight = np.vstack(us), np.repeat(np.arange(len(us)), lengths)
        self.age: Rows = np.concatenate([np.arange(length) for length in lengths])
        self.length = lengths[self.flight]
        self._refuse_short()
        self._refuse_past_limits()
        inside = self._inside() & (self.length >= _SHORTEST_FLIGHT)
        self._refuse_still(inside)
        self.usable: Flags = inside[:, None] & ~self._saturated()
        """(N, nx): the steps that tell of each state's rate."""
        self.held_out: Flags = self.flight % 4 == 3
        if not 0.15 <= self.held_out[inside].mean() <= 0.35:
            self.held_out = self.age >= 0.75 * self.length
        self.stride = int(np.clip(system.time_scale / 12 / dt, 1, max(1, np.median(self.length) // 64)))
        """The steps to a usual period, so that windows over fast logs span as much of the motion."""

    def _refuse_short(self) -> None:
        if (steps := (self.length >= _SHORTEST_FLIGHT).sum()) < LEAST_STEPS:
            raise ValueError(
                f"the logs are too short: they have {steps} steps in flights of {_SHORTEST_FLIGHT} steps or more, and "
                f"need {LEAST_STEPS}; a few thousand are better"
            )

    def _refuse_past_limits(self) -> None:
        for n, j in np.argwhere(abs(self.system.control_set.to_action(self.controls)) > 1 + _PAST_LIMIT):
            control = self.system.controls[j]
            raise ValueError(
                f"{control.name!r} is {self.controls[n, j]:.4g} in {self.place(n)}, outside its limits, "
                f"{control.low:g} to {control.high:g}. Log the controls as applied, in the system's order and units."
            )

    def _inside(self) -> Flags:
        """The steps that start in the domain, as far as the dynamics can tell. No filter relies on the others."""
        region, equations = self.system.region, self.system.equations
        matters = np.array([any(rate.has(symbol) for rate in equations.rates) for symbol in equations.x])
        outside = matters & ((self.before < region.exit_low) | (self.before > region.exit_high))
        if (steps := (~outside.any(1) & (self.length >= _SHORTEST_FLIGHT)).sum()) < LEAST_STEPS:
            state = self.system.states[outside.sum(0).argmax()]
            raise ValueError(
                f"the logs are too short: only {steps} steps lie in the domain, and {LEAST_STEPS} are needed. Most "
                f"often {state.name!r} is outside {state.low:g} to {state.high:g}; check the states' order and units."
            )
        return ~outside.any(1)

    def _refuse_still(self, steps: Flags) -> None:
        actions = self.system.control_set.to_action(self.controls[steps])
        actions -= actions.mean(0)
        for j, control in enumerate(self.system.controls):
            others = np.delete(actions, j, 1)
            own = actions[:, j] - others @ np.linalg.lstsq(others, actions[:, j])[0]
            if own.std() < _STILL:
                fault = "barely moves" if actions[:, j].std() < _STILL else "moves only in step with other controls"
                raise ValueError(
                    f"the logs are too still: {control.name!r} {fault}. Add random steps to each control, over most "
                    "of its range."
                )

    def _saturated(self) -> Flags:
        region = self.system.region
        near = _BESIDE_LIMIT * (region.high - region.low) + self.system.errors.noise
        ends = [abs(x - limit) <= near for x in (self.before, self.after) for limit in (region.low, region.high)]
        return np.any(ends, 0) & [state.saturated for state in self.system.states]

    def place(self, step: int) -> str:
        return f"row {self.age[step]} of flight {self.flight[step]}"

    def whole(self, steps: Flags, length: int) -> Flags:
        """Where the window of `length` steps that ends at each step lies in one flight, and within `steps` (N, k)."""
        return (sums(steps, length) == length) & (self.age >= length - 1)[:, None]

    def centred(self, values: Floats, steps: Flags) -> Floats:
        """The values (N, k, ...) less each flight's own mean over `steps` (N, k): a steady wind drops out."""
        starts, weights = np.flatnonzero(self.age == 0), steps.reshape(steps.shape + (1,) * (values.ndim - 2))
        means = np.add.reduceat(values * weights, starts) / np.add.reduceat(1.0 * weights, starts).clip(1)
        return values - np.repeat(means, self.length[starts], 0)


def sums(values: Any, length: int) -> Floats:
    """Along the first axis, the sum over the `length` rows that end at each."""
    totals = np.cumsum(values, 0, dtype=float)
    totals[length:] = totals[length:] - totals[:-length]
    return totals
