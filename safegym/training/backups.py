"""Learn a filter's backup policy by backpropagation through the plant."""

import copy
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from safegym.arrays import Flags, Floats
from safegym.cbf.frozen import Layer, Policy
from safegym.cbf.opponents import whims
from safegym.cbf.rest import Rest, certified
from safegym.systems.system import System
from safegym.training import charts, equilibria
from safegym.training.defaults import SPAN
from safegym.training.descent import threads_for
from safegym.training.gradients import SAMPLES, Backpropagation, Loss, Outcomes
from safegym.training.opponents import OpponentTrainer, outputs, trainable

CHECKS = 6
"""The times that training stops to measure the policy."""
_HELD_OUT = 4096
_TRIAL_SET, _TRIAL_STEPS, _TRIAL_STARTS = 0.03, 1000, 160
"""Linear controllers are compared by how many states they bring this near to rest, as a share of the safe states."""
_HASTE = 0.03
"""The share of its merit that a policy loses when its rollouts take e times as long."""
_CHANCE, _NEAR_TIE = 0.003, 0.02
"""The shares of merit by which a later policy, and one that returns to a point, may fall short and still win."""
_LEAST_BATCH, _PERIODS = 64, 24_000
"""Long rollouts get a smaller batch, so that one step simulates about this many periods."""
_WIDTHS = 0.3, 0.1
"""The loss's step in the least c, at the start and at the end."""
_FLOOR, _HOMING = -0.5, 0.3
_FEW = 6
"""With more states, a backup finds wild manoeuvres that fail under errors that no check tried, and that
take a body far. It must then home harder."""
_DRIFT = 0.15
"""Errors make a backup drift unless it returns to a point, so one that does may fall short by this share and win."""
_CONTINUED = 4
_WHIMS, _LATE, _LONGEST_OPPOSED, _OPPOSED_CHANCE = 4, 0.01, 5, 0.02
_OPPONENT, _LAST_WORD = (32, 32), 0.1
"""An opponent's hidden layers, and the share of the steps, at the end, in which it alone learns."""


class BackupTrainer:
    """`safe` are states at which c > 0, and `scale` is the unit of c. Times are in periods of `rollouts`."""

    def __init__(
        self,
        system: System,
        recipe: Any,
        rollouts: Backpropagation,
        safe: Floats,
        scale: float,
        rng: np.random.Generator,
    ) -> None:
        self._system, self._recipe, self._rollouts = system, recipe, rollouts
        self._safe, self._scale, self._rng = safe, scale, rng
        self._inputs, self._chart = charts.derive(system)
        span = SPAN / 2 if recipe.promise == "forever" else 1
        self._shortest = math.ceil(span * recipe.horizon / rollouts.stepping.period)
        self._longest = max(8 * self._shortest, _TRIAL_STEPS)
        faces = system.region.sample_with_faces(2 * len(safe), rng)
        self._pool = np.vstack([safe[min(_HELD_OUT, len(safe) // 2) :], faces[system.c(faces) > 0]])

    def _network(self, hidden: tuple[int, ...], size: int) -> tuple[Layer, ...]:
        """With no output yet."""
        uniform = self._rng.uniform
        layers = [
            (uniform(-1, 1, (after, before)) * (3 / before) ** 0.5, uniform(-1, 1, after))
            for before, after in itertools.pairwise([len(self._inputs.results), *hidden])
        ]
        layers.append((np.zeros((size, hidden[-1])), np.zeros(size)))
        return tuple(Layer(*(part.astype(np.float32) for part in one)) for one in layers)

    def _untrained(self, rest: Rest | None, hidden: tuple[int, ...] = (1,), is_opposed: bool = False) -> Policy:
        """The linear controller acts alone."""
        layers = self._network(hidden, len(self._system.controls))
        opponent = self._network(_OPPONENT, len(self._inputs.results)) if is_opposed else ()
        return Policy(self._inputs, rest, layers, opponent)

    def _follow(self, policy: Policy, count: int, steps: int) -> tuple[Outcomes, Flags]:
        """The outcomes from some safe states, and which of them the filter would admit."""
        outcomes = self._rollouts(policy, Loss(self._scale), self._safe[:count], steps)
        return outcomes, (outcomes.least > self._rollouts.clearance) & ((outcomes.end < steps) | (not policy.can_rest))

    def rest_points(self, filter_period: float) -> list[Rest]:
        """The best linear controller that stops wherever it can, and the best that returns to one point."""
        steps, period = self._longest, self._rollouts.stepping.period

        def merit(rest: Rest, starts: int) -> float:
            near = rest.model_copy(update={"shape": np.array(rest.shape) / _TRIAL_SET})
            return self._merit(*self._follow(self._untrained(near), starts, steps))

        best: dict[bool, Rest] = {}
        found = list(equilibria.candidates(self._system, self._chart, self._safe[:1024], period, self._rng))
        if self._system.control_set.is_finite:
            found += [rest.model_copy(update={"is_reached": False}) for rest in found if not self._system.body]
        # Where few states can be kept safe, it takes more of them to tell controllers apart.
        share = max((merit(rest, _TRIAL_STARTS) for rest in found), default=0.0)
        starts = int(min(_HELD_OUT, _TRIAL_STARTS / max(share, 1e-3)))
        for rest in sorted(found, key=lambda rest: merit(rest, starts), reverse=True):
            is_point = bool(rest.regulated.all())
            sure = None if is_point in best else certified(self._system, rest, period)
            if sure := sure and (sure if period == filter_period else certified(self._system, sure, filter_period)):
                best[is_point] = sure
        return list(best.values())

    def _merit(self, outcomes: Outcomes, is_kept: Flags) -> float:
        """The share of states kept safe, less a little for long rollouts, which make the filter slow."""
        return float(np.mean(is_kept * (1 - _HASTE * np.log1p(outcomes.end / self._shortest))))

    def _starts(self, rest: Rest | None, previous: Floats, is_kept: Flags, count: int) -> Floats:
        """Half from anywhere, and half on the way from a state that was kept safe to one that was lost."""
        rng, half = self._rng, count // 2
        starts, kept, lost = rng.choice(self._pool, count), previous[is_kept], previous[~is_kept]
        if rest is not None and len(kept) < 8:
            kept = np.vstack([kept, rest.state])
        if len(kept) and len(lost):
            inner, outer = rng.choice(kept, half), rng.choice(lost, half)
            between = self._system.region.settled(inner + rng.random((half, 1)) * (outer - inner))
            is_safe = self._system.c(between) > 0
            starts[:half][is_safe] = between[is_safe]
        return starts

    def _measure(self, policy: Policy) -> tuple[float, int]:
        """The policy's merit on held-out states, and the length of rollout that it needs in training."""
        if self._recipe.promise == "horizon":
            return float(self._follow(policy, _HELD_OUT, self._shortest)[1].mean()), self._shortest
        if policy.opponent:
            return self._measure_opposed(policy)
        outcomes, is_kept = self._follow(policy, _HELD_OUT, self._longest if policy.rest else 8 * self._shortest)
        steps, failures = float(self._shortest), outcomes.when[outcomes.least <= 0]
        # Long enough to see most violations, and to come near to rest.
        if len(failures):
            steps = max(steps, min(1.5 * np.quantile(failures, 0.97), 10 * steps))
        if policy.can_rest and is_kept.any():
            steps = max(steps, np.median(outcomes.end[is_kept]))
        return self._merit(outcomes, is_kept), int(steps)

    def _measure_opposed(self, policy: Policy) -> tuple[float, int]:
        """A state counts as kept only if it is under some steady errors too, which the opponent may not yet know."""
        starts, rng, steps = self._safe[: _HELD_OUT // 4], np.random.default_rng(0), 12 * self._shortest
        is_kept, failures = np.ones(len(starts), bool), np.zeros(len(starts))
        for steady in (None, *(whims(self._system, len(starts), rng) for _ in range(_WHIMS))):
            alive = np.flatnonzero(is_kept)
            outcomes = self._rollouts(
                policy, Loss(self._scale), starts[alive], steps, whims=steady if steady is None else steady[alive]
            )
            is_kept[alive], failures[alive] = (
                outcomes.least > self._rollouts.clearance,
                outcomes.when * (outcomes.least <= 0),
            )
        late = np.sort(failures)[-1 - math.ceil(_LATE * is_kept.sum())]
        return float(is_kept.mean()), int(max(1.3 * late, self._shortest))

    def _preference(self, policy: Policy) -> float:
        """Between walls, a backup that returns to one point never leaves the plant at one, so it wins a near tie."""
        if not policy.can_rest:
            return self._measure(policy)[0] * (1 + _DRIFT * bool(policy.rest and policy.rest.regulated.all()))
        assert policy.rest is not None
        region, relevant = self._system.region, self._system.equations.relevant
        beyond = region.settled(3 * self._safe[:_HELD_OUT] - region.low - region.high)
        is_outside = ((beyond < region.exit_low) | (beyond > region.exit_high))[:, relevant].any(1)
        with np.errstate(all="ignore"):
            if 2 * np.sum(self._system.c(beyond[is_outside]) > 0) > is_outside.sum():
                return self._measure(policy)[0]
        return self._follow(policy, _HELD_OUT, self._longest)[1].mean() * (1 + _NEAR_TIE * policy.rest.regulated.all())

    def train(self, rests: list[Rest], report: Callable[[], object]) -> Policy:
        """With several rest points, a short training of each decides between them."""
        hidden, steps = self._recipe.backup.hidden, self._recipe.backup.steps
        is_opposed = self._system.is_opposed
        policies = [self._untrained(rest, hidden, is_opposed) for rest in rests]
        # Where no controller returns to a point, errors may make any rest a poor aim.
        if not rests or (is_opposed and not any(rest.regulated.all() for rest in rests)):
            policies.append(self._untrained(None, hidden, is_opposed))
        if len(policies) > 1:
            trials = [self._descend(policy, steps // CHECKS, 1, lambda: None) for policy in policies]
            policies = [max((policy for _, policy in trials), key=self._preference)]
        return self._descend(policies[0], steps, CHECKS, report)[1]

    def _descend(self, policy: Policy, count: int, checks: int, report: Callable[[], object]) -> tuple[float, Policy]:
        """Take `count` steps, changing the policy, and return a copy of the best that a check saw, with its merit."""
        settings, (merit, steps) = self._recipe.backup, self._measure(policy)
        weights, optimiser = trainable(policy.layers)
        recipe, own_steps = self._recipe, count * (1 - _LAST_WORD) if policy.opponent else count
        opponent = policy.opponent and OpponentTrainer(self._system, policy, recipe.dt, recipe.horizon / 2, self._rng)
        starts, is_kept, length = self._safe[:0], np.zeros(0, bool), float(steps)
        ends, homing = (
            self._safe[:0],
            _HOMING * (max(1, len(self._system.declared.states) / _FEW) ** 2 if opponent or self._system.body else 1),
        )
        # An opponent that has learned little flatters the policy.
        best, widths = (0.0 if opponent else merit, copy.deepcopy(policy)), np.geomspace(*_WIDTHS, count)
        for stage in np.array_split(np.arange(count), checks):
            # Gradients through long rollouts mislead until the policy is fairly good.
            most = self._shortest * (
                1 + (_LONGEST_OPPOSED - 1) * (stage[0] if len(stage) else 0) / max(1, settings.steps)
            )
            steps = min(steps, int(most)) if opponent else steps
            for step in stage:
                batch = min(settings.rollouts, max(_LEAST_BATCH, int(_PERIODS / length)))
                starts = self._starts(policy.rest, starts, is_kept, batch)
                # Errors can wear a plant down for longer than a rollout lasts, so some go on where others ended.
                ends = ends[: batch // _CONTINUED]
                starts[len(starts) - len(ends) :] = ends
                starts = self._rng.permutation(starts) if opponent else starts
                starts, steady = opponent.contest(starts) if opponent else (starts, None)
                loss = Loss(self._scale, widths[step], self._recipe.refine.pull, homing, _FLOOR * self._scale)
                outcomes = self._rollouts(policy, loss, starts, steps, self._rng.random(), steady)
                is_kept, length = outcomes.least > self._rollouts.clearance, outcomes.end.mean()
                ends = self._rng.permutation(outcomes.last[is_kept]) if opponent else ends
                # An unstable plant's gradients have no bound, so no rollout may count for much more than most do.
                sizes = outcomes.sizes.clip(max=np.quantile(outcomes.sizes, 0.9))
                shares = (sizes / (sizes.sum() * SAMPLES + 1e-30)).astype(np.float32).repeat(SAMPLES)
                with threads_for(0), torch.enable_grad():
                    optimiser.zero_grad()
                    seeds, warmth = torch.from_numpy(outcomes.seeds * shares[:, None]), (step + 1) / 10
                    outputs(weights, torch.from_numpy(outcomes.features)).backward(seeds)
                    optimiser.param_groups[0]["lr"] = settings.learning_rate * np.clip(
                        1.02 - step / own_steps, 0, warmth
                    )
                    optimiser.step()
                    if opponent:
                        opponent.step(outcomes, self._scale, min(warmth, 1.0, 3.05 - 3 * step / count))
            merit, steps = self._measure(policy)
            # A later policy has learned more than the held-out states show, so it is kept unless it is clearly worse.
            if merit >= best[0] * (1 - (_OPPOSED_CHANCE if opponent else _CHANCE)):
                is_early = opponent and 2 * max(stage, default=0) < count
                best = 0.0 if is_early else max(best[0], merit), copy.deepcopy(policy)
            report()
        return best
