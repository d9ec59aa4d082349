"""What a fit for filtering does before it learns V: find the backup policy, and the horizon that it needs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from safegym.cbf.frozen import Layer, Policy
from safegym.cbf.network import CBF
from safegym.cbf.opponents import whims
from safegym.cbf.rest import Rest
from safegym.cbf.tuning import Tuning
from safegym.codegen.programs import Program
from safegym.filters.assembly import MAX_STEPS
from safegym.systems.system import System
from safegym.training import defaults, diagnosis
from safegym.training.backups import CHECKS, BackupTrainer
from safegym.training.failures import EmptySetError
from safegym.training.gradients import Backpropagation, Loss
from safegym.training.labels import BackupLabeller
from safegym.training.scenarios import with_scenarios

REPORTS = CHECKS + 1
"""The steps of a progress bar that learning the backup takes."""
_SAFE_STATES, _TIMED_STATES = 20_000, 4000
_FINEST = 250
"""Rollouts in training take periods longer than the filter's, if a horizon would otherwise have more than this many."""
_LEAK = 0.005
_LONGEST = 200
"""The most that the filter's horizon may be, as a multiple of the recipe's."""


class FilterFit:
    def __init__(self, system: System, recipe: Any) -> None:
        self._system, self._recipe, self._safe = system, recipe, defaults.safe_samples(system, _SAFE_STATES)
        if recipe.promise == "forever" and (cause := diagnosis.running_out(system, self._safe[:1000])):
            raise EmptySetError(cause)
        longest = min(defaults.SPAN * recipe.horizon / _FINEST, system.time_scale / 2)
        self._period = recipe.dt * max(1, math.floor(longest / recipe.dt))
        self._stepping = system.stepping(self._period)

    def _rollouts(self, tuning: Tuning) -> Backpropagation:
        return Backpropagation(self._system, self._stepping, tuning)

    def learn_backup(self, cbf: CBF, rng: np.random.Generator, report: Callable[[], object]) -> None:
        """Give the CBF its backup policy, and the horizon that it needs."""
        system, recipe, rollouts = self._system, self._recipe, self._rollouts(cbf.tuning)
        trainer = BackupTrainer(system, recipe, rollouts, self._safe, cbf.scale, rng)
        rests = trainer.rest_points(recipe.dt) if recipe.promise == "forever" else []
        if system.body and not rests:
            raise EmptySetError(
                f"{system.name} has a body, so it must be able to stop wherever it is, and the fit found no way. Check "
                "that its ranges allow a speed of zero. For a robot that cannot stop, write the obstacles into its "
                "constraint."
            )
        if not rests and recipe.promise == "forever" and (cause := diagnosis.unwrapped_angle(system, self._safe[:100])):
            raise EmptySetError(cause)
        cbf.policy = trainer.train(rests, report)
        if recipe.promise == "forever":
            cbf.tuning = cbf.tuning.but(horizon=self._horizon(cbf.policy, rollouts, cbf.scale))
        if cbf.policy.opponent:
            real, steps = self._rollouts(cbf.tuning.but(allowance=0.0)), math.ceil(cbf.tuning.horizon / self._period)
            cbf.policy = with_scenarios(system, cbf.policy, rollouts, real, cbf.scale, steps, rng)

    def _horizon(self, policy: Policy, rollouts: Backpropagation, scale: float) -> float:
        """Long enough for nearly every safe state to reach the terminal set, or with none, for any to violate."""
        recipe, starts = self._recipe, self._safe[-_TIMED_STATES:]
        shortest = math.ceil(recipe.horizon / self._period)
        most = min(_LONGEST * shortest, int(MAX_STEPS * recipe.dt / self._period))
        steps = min(4 * defaults.SPAN * shortest, most)
        # Steady errors can take longer than the opponent's to tell.
        steady = whims(self._system, len(starts), np.random.default_rng(0))
        steady[::2] = np.nan
        while True:
            outcomes = rollouts(policy, Loss(scale), starts, steps, whims=steady)
            is_safe = outcomes.least > 0
            if policy.can_rest:
                times = outcomes.end[is_safe & (outcomes.end < steps)]
                needed = 1.5 * np.quantile(times, 0.999) if len(times) else np.inf
            else:
                needed = 1.5 * outcomes.when[~is_safe].max(initial=0)
            # With no terminal set, violations that never cease mean that the rest will violate too.
            is_leaking = not policy.can_rest and np.sum(~is_safe & (2 * outcomes.when > steps)) > _LEAK * is_safe.sum()
            if not is_safe.any() or (steps == most and (needed == np.inf or is_leaking)):
                lost = outcomes.last[~is_safe] if not is_safe.all() else outcomes.last
                cause = diagnosis.losses(self._system, lost, outcomes.end.max() * self._period)
                raise EmptySetError(cause)
            if needed < 0.75 * steps or steps == most:
                return round(int(np.clip(math.ceil(needed), shortest, most)) * self._period, 12)
            steps = min(2 * steps, most)

    def state(self, cbf: CBF) -> dict[str, Any]:
        """What `learn_backup` found, for a checkpoint."""
        assert cbf.policy is not None
        inputs, rest, networks = cbf.policy.inputs, cbf.policy.rest, (cbf.policy.layers, cbf.policy.opponent)
        weights, opponent = ([[torch.from_numpy(part) for part in layer] for layer in layers] for layers in networks)
        return {
            "inputs": inputs.model_dump(),
            "rest": rest and rest.model_dump(),
            "weights": weights,
            "opponent": opponent,
            "scenarios": cbf.policy.scenarios,
            "horizon": cbf.tuning.horizon,
        }

    def restore(self, cbf: CBF, state: dict[str, Any]) -> None:
        own, opponent = (
            tuple(Layer(*(part.cpu().numpy() for part in layer)) for layer in state[key])
            for key in ("weights", "opponent")
        )
        cbf.policy = Policy(
            Program(**state["inputs"]), state["rest"] and Rest(**state["rest"]), own, opponent, state["scenarios"]
        )
        cbf.tuning = cbf.tuning.but(horizon=state["horizon"])

    def labeller(self, cbf: CBF) -> BackupLabeller:
        """V proposes controls, so it learns from the backup by which proposals are checked."""
        steps, patience = (math.ceil(seconds / self._period) for seconds in (cbf.tuning.horizon, self._recipe.horizon))
        return BackupLabeller(self._rollouts(cbf.tuning.for_proposals()), steps, defaults.SPAN * patience)
