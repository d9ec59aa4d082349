"""Many copies of one env, stepped in one compiled call."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike, NDArray

from safegym.arrays import Flags, Floats
from safegym.envs.filterable import Telemetry
from safegym.envs.infos import masked_info, outcome_info
from safegym.envs.kernels import CONSTRAINT, COST, OUTSIDE, REWARD, TERMINATED
from safegym.envs.simulated import Simulated
from safegym.envs.task import Task
from safegym.rendering.drawn import Framed
from safegym.rendering.episode import Episode
from safegym.systems.system import System


class _Streams:
    """A random stream for each row, the one that a single env with its seed has, drawn ahead in blocks for speed."""

    _BLOCK = 32

    def __init__(self, rows: int, width: int) -> None:
        self._generators: list[np.random.Generator | None] = [None] * rows
        self._drawn, self._used = np.empty((rows, self._BLOCK, width)), np.full(rows, self._BLOCK)

    def seed(self, row: int, seed: int) -> None:
        self._generators[row], self._used[row] = gym.utils.seeding.np_random(seed)[0], self._BLOCK

    def draw(self, rows: NDArray[np.intp]) -> Floats:
        for row in rows[self._used[rows] == self._BLOCK]:
            generator = self._generators[row] = self._generators[row] or np.random.default_rng()
            generator.random(out=self._drawn[row])
            self._used[row] = 0
        self._used[rows] += 1
        return self._drawn[rows, self._used[rows] - 1]


class SystemVectorEnv(Simulated, Framed, VectorEnv[Any, Any, Any]):
    """`SystemEnv` in `num_envs` rows. With the same seed it gives what a SyncVectorEnv of single envs gives."""

    _reset_options = ("state", "reset_mask")

    def __init__(
        self,
        system: System | str,
        task: Task | None = None,
        *,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        params: Mapping[str, Any] | None = None,
        dt: float | None = None,
        normalize_actions: bool = True,
        terminate_on_violation: bool = True,
        render_mode: str | None = None,
    ) -> None:
        if not isinstance(num_envs, int | np.integer) or num_envs < 1:
            raise ValueError(f"num_envs must be a whole number of at least 1, got {num_envs!r}")
        is_count = isinstance(max_episode_steps, int | np.integer) and max_episode_steps > 0
        if not is_count and max_episode_steps not in (None, -1):
            raise ValueError(
                f"max_episode_steps must be a whole number of at least 1, or -1 for no limit; got {max_episode_steps!r}"
            )
        self.simulation = self._simulate(system, task, params, dt, normalize_actions, terminate_on_violation)
        self.num_envs, self._max_episode_steps = int(num_envs), max_episode_steps
        self.metadata = {"autoreset_mode": AutoresetMode(autoreset_mode), "render_modes": ["rgb_array"]}
        self.set_rendering(render_mode, self.dt)
        self._episodes: dict[int, Episode] = defaultdict(Episode)
        self.single_observation_space, self.single_action_space = self.simulation.spaces()
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._batch = self.simulation.new_batch(self.num_envs)
        self._actions = np.zeros((num_envs, *self.simulation.actions.shape))
        self._ended, self._streams = np.zeros(num_envs, bool), _Streams(*self._batch.estimates.shape)

    @property
    def state(self) -> Floats:
        """A copy of the true states, (num_envs, nx)."""
        return self.simulation.true_states(self._batch)

    @property
    def autoreset_mode(self) -> AutoresetMode:
        """As on Gymnasium's own vector envs, where TorchRL looks for it."""
        return AutoresetMode(self.metadata["autoreset_mode"])

    @property
    def max_episode_steps(self) -> int | None:
        """The time limit, if there is one. As in Gymnasium, None asks for the registered one, and −1 for none."""
        if self._max_episode_steps is None:
            return self.spec.max_episode_steps if self.spec else None
        return None if self._max_episode_steps == -1 else self._max_episode_steps

    def telemetry(self) -> Telemetry:
        return Telemetry(self._batch.estimates.copy(), self._batch.elapsed.copy(), self._actions)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        forced = self._forced_start(options, self._batch.estimates.shape)
        mask = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool:
            raise ValueError(f'options["reset_mask"] must be {self.num_envs} booleans, got {mask.dtype} {mask.shape}')
        rows = np.flatnonzero(mask)
        if seed is not None:
            seeds = range(seed, seed + self.num_envs) if isinstance(seed, int | np.integer) else seed
            if len(seeds) != self.num_envs:
                raise ValueError(f"seed must be one number or {self.num_envs} of them, got {len(seeds)}")
            super().reset(seed=seeds[0])
            for row in rows.tolist():
                if (own := seeds[row]) is not None:
                    self._streams.seed(row, own)
        self._restart(rows, None if forced is None else forced[rows])
        return self._batch.observations.copy(), self._info(mask)

    def _info(self, mask: Flags) -> dict[str, Any]:
        """What these rows' last step or reset reports."""
        return masked_info(outcome_info(*self._batch.outcome.T[CONSTRAINT:]), mask)

    def _restart(self, rows: NDArray[np.intp], forced: Floats | None = None) -> None:
        if len(rows):
            self.simulation.restart(self._batch, rows, self._streams.draw, self.admits, forced)
            self._ended[rows] = False
            if self.render_mode is not None:
                self._episodes.update(zip(rows.tolist(), map(Episode, self.state[rows]), strict=True))

    def step(self, actions: ArrayLike) -> tuple[NDArray[np.float32], Floats, Flags, Flags, dict[str, Any]]:
        values, mode = np.array(actions, dtype=float, order="C"), self.autoreset_mode
        if values.shape != self._actions.shape:
            raise ValueError(f"the actions must have shape {self._actions.shape}, got {values.shape}")
        if self._batch.elapsed.min() < 0:
            raise gym.error.ResetNeeded("call reset before step")
        if mode == AutoresetMode.DISABLED and self._ended.any():
            raise gym.error.ResetNeeded('some episodes have ended: call reset(options={"reset_mask": ended})')
        self.simulation.step(self._batch, values, self._ended)
        self._actions, outcome = values, self._batch.outcome
        if self.render_mode is not None:
            marks = outcome[:, COST] > 0, outcome[:, OUTSIDE] > 0
            states = self.state
            for row in np.flatnonzero(~self._ended).tolist():
                self._episodes[row].add(states[row], self.to_control(values[row]), marks[0][row], marks[1][row])
        self._restart(np.flatnonzero(self._ended))

        rewards, terminated = outcome[:, REWARD].copy(), outcome[:, TERMINATED] > 0
        truncated = self._batch.elapsed >= (self.max_episode_steps or np.inf)
        self._ended = terminated | truncated
        final = self._restart_at_once() if mode == AutoresetMode.SAME_STEP and self._ended.any() else {}
        info = self._info(np.ones(self.num_envs, bool)) | final
        return self._batch.observations.copy(), rewards, terminated, truncated, info

    def _restart_at_once(self) -> dict[str, Any]:
        """Restart the rows that have just ended, and return the info that keeps their last step."""
        ended, observations = self._ended.copy(), np.full(self.num_envs, None)
        for row in np.flatnonzero(ended).tolist():
            observations[row] = self._batch.observations[row].copy()
        info = self._info(ended)
        self._restart(np.flatnonzero(ended))
        return {"final_obs": observations, "_final_obs": ended, "final_info": info, "_final_info": ended.copy()}

    def render(self) -> tuple[Any, ...] | None:
        """A new (480, 640, 3) uint8 frame for each row."""
        if not self._can_render():
            return None
        rows = range(self.num_envs)
        return tuple(self._frame(self.simulation.snapshot(self._batch, row, self._episodes[row])) for row in rows)
