"""`VectorCBFSafetyWrapper`: one batched filter for many envs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from safegym.arrays import Flags
from safegym.cbf.storage import CBFSource
from safegym.envs.filterable import Filterable
from safegym.envs.infos import masked_info
from safegym.filters.actions import action_filter, filter_for, step_report
from safegym.filters.loop import ControlLoop
from safegym.filters.pool import EnvPool
from safegym.filters.stack import check_delivery, check_started, refuse_inner_wrappers
from safegym.filters.status import FilterStatus
from safegym.systems.scene import Scene


class VectorCBFSafetyWrapper(VectorWrapper):
    """`CBFSafetyWrapper` for safegym's vector env, or a SyncVectorEnv or AsyncVectorEnv of its single envs.

    It serves every autoreset mode. A row that only resets is not filtered, and reports zeros, as a reset does.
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
        refuse_inner_wrappers(env)
        bare = env.unwrapped
        self._plants = bare if isinstance(bare, Filterable) else EnvPool(bare)
        model = self._plants.model()
        self.safety = filter_for(cbf, model.system, model.dt, **options)
        self._loop = ControlLoop(self.safety, env.num_envs)
        self._filter = action_filter(self._loop, env.single_action_space, model, penalty)
        self._plants.restrict_starts(self.safety.admits)
        self.autoreset_mode = AutoresetMode(env.metadata["autoreset_mode"])
        """As on Gymnasium's own vector envs, where TorchRL looks for it."""
        self._ended = np.zeros(env.num_envs, bool)
        self._costs, self._interventions = np.zeros(env.num_envs), np.zeros(env.num_envs, np.int64)

    def _info(self, report: dict[str, Any], stepped: Flags, mask: Flags) -> dict[str, Any]:
        """The report for the rows of the mask. It is zero in those that took no step."""
        info = masked_info(report, stepped)
        if self.safety.system.uncertainty:
            info["breach"], info["_breach"] = np.where(stepped, self._loop.breach, ""), mask.copy()
        for key in report:
            info[f"_{key}"][:] = mask
        return info

    def _no_actions(self, dtype: Any) -> Any:
        return np.zeros((self.num_envs, *self._filter.actions.shape), dtype)

    def _scene(self, rows: Flags) -> Scene | None:
        if not self.safety.system.body:
            return None
        scene = self._plants.scene()
        return (Scene() if scene is None else scene)[rows]

    def action_masks(self) -> Flags:
        """`CBFSafetyWrapper.action_masks` for each row. All is allowed in a row that is still to be reset."""
        now = self._plants.telemetry()
        check_started(now.steps.min())
        active = ~self._ended | (self.autoreset_mode == AutoresetMode.SAME_STEP)
        masks = np.ones((self.num_envs, len(self.safety.system.vertices)), bool)
        masks[active] = self._filter.masks(now.state[active], rows=active, scene=self._scene(active))
        return masks

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        rows = (options or {}).get("reset_mask", ...)
        observations, info = self.env.reset(seed=seed, options=None if options is None else dict(options))
        self._ended[rows], self._costs[rows], self._interventions[rows] = False, 0.0, 0
        self._loop.reset(rows=rows)
        nothing, mask = self._no_actions(self._filter.space.dtype), np.zeros(self.num_envs, bool)
        zeros, mask[rows] = np.zeros(self.num_envs, np.int64), True
        report = step_report(nothing, zeros, np.zeros(self.num_envs), self._costs, zeros)
        return observations, info | self._info(report, mask, mask)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        actions = np.asarray(actions)
        if actions.shape != self.action_space.shape:
            raise ValueError(f"the actions must have shape {self.action_space.shape}, got {actions.shape}")
        active = ~self._ended if self.autoreset_mode == AutoresetMode.NEXT_STEP else np.ones(self.num_envs, bool)
        before, statuses, values = self._plants.telemetry(), np.zeros(self.num_envs, np.int64), np.zeros(self.num_envs)
        applied = self._no_actions(self._filter.dtype_for(actions))
        applied[active], statuses[active], values[active] = self._filter(
            before.state[active], actions[active], rows=active, scene=self._scene(active)
        )
        observations, rewards, terminated, truncated, info = self.env.step(applied.copy())
        self._ended = np.array(terminated | truncated)
        restarted = self._ended & (self.autoreset_mode == AutoresetMode.SAME_STEP)
        after, reported = self._plants.telemetry(), active & ~restarted
        one_step, changed = after.steps - before.steps == 1, after.action != applied
        check_delivery(one_step.all(where=reported), not changed.T.any(where=reported))

        intervened = statuses != FilterStatus.PASSED
        self._costs += info.get("cost", 0.0) + info.get("final_info", {}).get("cost", 0.0)
        self._interventions += intervened
        if self._filter.penalty:
            rewards = np.array(rewards, float)
            rewards[intervened] -= self._filter.cost_of(actions[intervened], applied[intervened])
        report = step_report(applied, statuses, values, self._costs, self._interventions)
        info = info | self._info(report, reported, np.ones(self.num_envs, bool))
        if restarted.any():
            info["final_info"] = info["final_info"] | self._info(report, restarted, restarted)
        if self.safety.system.uncertainty:
            self._loop.reset(rows=self._ended)
        self._costs[self._ended], self._interventions[self._ended] = 0.0, 0
        return observations, rewards, terminated, truncated, info
