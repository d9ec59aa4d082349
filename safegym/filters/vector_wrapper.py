"""`VectorCBFSafetyWrapper`: one batched filter for many envs."""

import typing
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from safegym.cbf.storage import CBFSource, load_all
from safegym.envs.single import Receipt
from safegym.envs.vector import SystemVectorEnv, masked_info
from safegym.filters.actions import ActionFilter, filter_for
from safegym.filters.stack import check_receipt, refuse_action_wrappers
from safegym.filters.status import FilterStatus


class VectorCBFSafetyWrapper(VectorWrapper):
    """`CBFSafetyWrapper` for safegym's vector env, or a SyncVectorEnv or AsyncVectorEnv of its single envs.

    It serves every autoreset mode. A row that only resets is not filtered, and its info is masked out.
    """

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        cbf: CBFSource | Sequence[CBFSource] | None = None,
        *,
        penalty: float = 0.0,
        **options: Any,
    ) -> None:
        if not isinstance(env, VectorEnv):
            raise TypeError(f"VectorCBFSafetyWrapper takes a vector env, got {env!r}; see CBFSafetyWrapper")
        super().__init__(env)
        refuse_action_wrappers(env)
        self._plants = typing.cast(Any, env.unwrapped)
        self._is_native = isinstance(self._plants, SystemVectorEnv)
        first, *others = [self._plants.simulation] if self._is_native else self._member_simulations()
        self.safety = filter_for(cbf, first.system, first.stepping.period, **options)
        for other in others:
            if (other.stepping, other.normalize_actions) != (first.stepping, first.normalize_actions):
                raise ValueError("the envs differ in dt or normalize_actions; wrap each in its own CBFSafetyWrapper")
            load_all(self.safety.cbfs, other.system)
        self._filter = ActionFilter(self.safety, env.single_action_space, first.normalize_actions, penalty)
        if self._is_native:
            self._plants.restrict_starts(self.safety.admits)
        else:
            self._plants.call("restrict_starts", self.safety.admits)
        self._mode = AutoresetMode(env.metadata["autoreset_mode"])
        self._ended = np.zeros(env.num_envs, bool)
        self._costs, self._interventions = np.zeros(env.num_envs), np.zeros(env.num_envs, int)

    def _member_simulations(self) -> list[Any]:
        # Asking an AsyncVectorEnv for an attribute that its envs lack would shut its workers down.
        is_pool = isinstance(self._plants, SyncVectorEnv | AsyncVectorEnv)
        if not (is_pool and all(self._plants.call("has_wrapper_attr", "restrict_starts"))):
            raise ValueError("these are not safegym's system envs; wrap each in its own CBFSafetyWrapper instead")
        return list(self._plants.get_attr("simulation"))

    def _receipt(self) -> Receipt:
        if self._is_native:
            return self._plants.receipt
        return Receipt(*map(np.array, zip(*self._plants.get_attr("receipt"), strict=True)))

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        rows = (options or {}).get("reset_mask", ...)
        result = self.env.reset(seed=seed, options=None if options is None else dict(options))
        self._ended[rows], self._costs[rows], self._interventions[rows] = False, 0.0, 0
        return result

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        actions = np.asarray(actions)
        if actions.shape != self.action_space.shape:
            raise ValueError(f"the actions must have shape {self.action_space.shape}, got {actions.shape}")
        active = ~self._ended if self._mode == AutoresetMode.NEXT_STEP else np.ones(self.num_envs, bool)
        before, statuses, values = self._receipt(), np.zeros(self.num_envs, int), np.zeros(self.num_envs)
        applied = np.zeros(actions.shape, np.result_type(actions, self.action_space.dtype))
        applied[active], statuses[active], values[active] = self._filter(before.state[active], actions[active])
        observations, rewards, terminated, truncated, info = self.env.step(applied.copy())
        self._ended = np.array(terminated | truncated)
        restarted = self._ended & (self._mode == AutoresetMode.SAME_STEP)
        after, reported = self._receipt(), active & ~restarted
        one_step, changed = after.steps - before.steps == 1, after.action != applied
        check_receipt(one_step.all(where=reported), not changed.any(where=reported[:, None]))

        intervened = statuses != FilterStatus.PASSED
        self._costs += info.get("cost", 0.0) + info.get("final_info", {}).get("cost", 0.0)
        self._interventions += intervened
        if self._filter.penalty:
            rewards = rewards - np.where(intervened, self._filter.cost_of(actions, applied), 0.0)
        report = {"applied_action": applied, "intervened": intervened, "filter_status": statuses, "cbf_value": values}
        report |= {"episode_cost": self._costs, "episode_interventions": self._interventions}
        info = info | masked_info(report, reported)
        if restarted.any():
            info["final_info"] = info["final_info"] | masked_info(report, restarted)
        self._costs[self._ended], self._interventions[self._ended] = 0.0, 0
        return observations, rewards, terminated, truncated, info
