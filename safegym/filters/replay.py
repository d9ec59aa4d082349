"""Run one decision in memory of its own, and then follow its plans again to see where they lead.

Every rollout is the decision's own machine code, given a filter with a single attempt.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from safegym.arrays import Floats
from safegym.filters.check import Check, Plan
from safegym.filters.decision import FALLBACK, PROPOSAL, RESCUE, Attempt, Filter, decide, new_workspace
from safegym.filters.explanation import Outlook
from safegym.systems.parts import least_part
from safegym.systems.system import System

_ROWS = 32
NO_MEMORY = np.empty((1, 0))


class _Rollout(NamedTuple):
    trail: Floats
    """(periods + 1, members, states + 1), as in `Trials`."""
    first: int
    """The first period that the check judged. Behind a held control, the present state has no say."""
    passes: bool
    vouched: Floats | None
    """If it ended on a level of V, the estimate there."""

    @property
    def least(self) -> Floats:
        return np.nan_to_num(self.trail[self.first :, :, -1], nan=-np.inf)


def _one_by_one(plans: Sequence[Plan]) -> Iterator[Plan]:
    for plan in plans:
        scenarios = plan.backup.scenarios
        yield from [replace(plan, backup=replace(plan.backup, scenarios=one[None])) for one in scenarios] or [plan]


def _without_levels(check: Check) -> Check:
    cbfs = tuple(replace(cbf, level=math.inf) for cbf in check.model.cbfs)
    return replace(check, model=replace(check.model, cbfs=cbfs))


class Replay:
    """A call for one state, with one system for each CBF. It changes `memory`, as a real call does."""

    def __init__(self, core: Filter, systems: Sequence[System], state: Floats, wanted: Floats, memory: Floats) -> None:
        self.core, self.systems, self.wanted = core, systems, wanted
        self.dt, self.control, outcome = core.check.model.cbfs[0].plant.period, wanted.copy(), np.empty((1, 2))
        self._work = work = new_workspace(core, max(_ROWS, 2 * len(systems)))
        self._decide(state, memory, outcome)
        self.status, self.value = int(outcome[0, 0]), float(outcome[0, 1])
        self.start, self.room = work.trials.rollouts.starts[0].copy(), float(work.room[0])
        self.breach = int(memory[0, core.memory.breach]) if memory.size else -1
        self._taken = int(work.taken[0])

    def _decide(self, state: Floats, memory: Floats, outcome: Floats) -> None:
        decide(self.core, self._work, state[None, None], memory, self.wanted[None], self.control[None], outcome)

    def _run(self, core: Filter, start: Floats) -> None:
        given = start[None, None], NO_MEMORY, self.wanted[None]
        decide(core, self._work, *given, np.empty((1, len(self.wanted))), np.empty((1, 2)))

    def inequalities(self) -> Floats:
        """The QP's rows (a, b), one for each CBF."""
        self._run(replace(self.core, attempts=()), self.start)
        return self._work.problem.inequalities[: len(self.systems)].copy()

    def kind(self, proposal: Floats) -> int:
        """That of the attempt whose control was taken."""
        if not self.core.attempts:
            return PROPOSAL
        taken = self.core.attempts[self._taken]
        # A detour is tried among the fallbacks, but its control is not the backup's.
        return RESCUE if self._taken < 0 or len(taken.vertex) else taken.kind

    def _follow(self, check: Check, plan: Plan, control: Floats, start: Floats) -> _Rollout:
        trials, members = self._work.trials, len(self.systems)
        if not len(trials.trail):
            trials = replace(trials, trail=np.zeros((check.steps + 2, members, len(self.start) + 1)))
            self._work = replace(self._work, trials=trials)
        trials.trail[0] = self._now()
        # A rescue is followed to its end even once it has failed.
        self._run(replace(self.core, check=check, attempts=(Attempt(RESCUE, (plan,), control),)), start)
        is_vouched = any(trials.rollouts.at.value[i] >= cbf.level for i, cbf in enumerate(check.model.cbfs))
        vouched = trials.rollouts.seen[0].copy() if is_vouched and trials.passes[0] else None
        trail = trials.trail[: trials.periods[0] + 1].copy()
        return _Rollout(trail, min(plan.periods, 1), bool(trials.passes[0]), vouched)

    def _now(self) -> Floats:
        return np.array([[*self.start, system.extended.c(self.start)] for system in self.systems])

    def _rollouts(self, plans: Sequence[Plan], control: Floats) -> Iterator[_Rollout]:
        """Those that the check follows for these plans, in its order."""
        for plan in _one_by_one(plans):
            yield (rollout := self._follow(self.core.check, plan, control, self.start))
            if not rollout.passes or len(rollout.trail) <= 2:
                return

    def _outlook(self, control: Floats, trail: Floats, ending: str, first: int = 0) -> Outlook:
        least = np.nan_to_num(trail[..., -1], nan=-np.inf)
        least[:first] = np.inf
        period, member = np.unravel_index(least.argmin(), least.shape)
        system = self.systems[int(member)]
        path, when = trail[:, member, : len(system.states)], (period + self.core.memory.delay) * self.dt
        binding = least_part(system, path[period])
        return Outlook(control, path, float(least[period, member]), float(when), binding, None, ending)

    def _ending(self, rollout: _Rollout) -> str:
        check, periods = self.core.check, len(rollout.trail) - 1
        seconds = f"{(periods + self.core.memory.delay) * self.dt:.3g} s"
        can_rest = all(cbf.laws and cbf.laws[0].can_rest for cbf in check.model.cbfs)
        if not rollout.least.min() >= 0:
            return "it violates the constraint"
        if rollout.vouched is not None:
            return f"V vouches for it after {seconds}"
        if can_rest and (rollout.passes or periods < check.steps):
            return f"it reaches the terminal set after {seconds}"
        return f"it is not in the terminal set after {seconds}" if can_rest else f"it lasts the horizon of {seconds}"

    def applied(self) -> Outlook:
        """For the control that the call returns."""
        attempts = self.core.attempts
        if not attempts:
            return self._outlook(self.control, self._now()[None], "")
        plans = attempts[self._taken].plans if self._taken >= 0 else [replace(attempts[0].plans[0], may_violate=True)]
        # A choice leaves no reserve, so a plan that supposes one is no path of the plant's.
        real = [plan for plan in plans if plan.backup.reserve == plans[0].backup.reserve]
        worst = min(self._rollouts(real, self.control), key=lambda rollout: rollout.least.min())
        trail = worst.trail
        if worst.vouched is not None:
            # The check stopped early. What V vouches for is the fallback, so the path goes on under that.
            fallback = next(attempt for attempt in attempts if attempt.kind == FALLBACK).plans[0]
            rest = self._follow(_without_levels(self.core.check), fallback, self.control, worst.vouched)
            trail = np.concatenate([trail, rest.trail[1:]])
        return self._outlook(self.control, trail, self._ending(worst))

    def refusal(self, proposal: Floats) -> tuple[Outlook, str | None]:
        """Where the QP's control leads, and what is wrong with that; None if only a negative V counts against it."""
        *_, last = self._rollouts(self.core.attempts[0].plans, proposal)
        outlook = self._outlook(proposal, last.trail, self._ending(last), last.first)
        needed = np.array([wanted.clearance for wanted in self.core.check.requirements])
        if last.passes:
            return outlook, None
        if outlook.clearance < 0:
            return outlook, f"the backup after it would violate {outlook.binding}"
        if (is_short := (last.least < needed).any(0)).any():
            return outlook, f"the backup after it would not keep the clearance of {needed[is_short].max():g}"
        return outlook, "the backup after it would not end safely within the horizon"
