"""The Gymnasium env for one system."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike, NDArray

from safegym.arrays import Floats
from safegym.envs.filterable import Telemetry
from safegym.envs.infos import outcome_info
from safegym.envs.kernels import CONSTRAINT
from safegym.envs.simulated import Simulated
from safegym.envs.simulation import ONLY_ROW
from safegym.envs.task import Task
from safegym.rendering.drawn import Drawn
from safegym.rendering.episode import Snapshot
from safegym.systems.system import System


class SystemEnv(Drawn, Simulated, gym.Env[NDArray[np.float32], Any]):
    """A system and a task as an env. The observation is the state; actions are [−1, 1] unless told otherwise.

    A step is several RK4 substeps, and ``info["constraint"]`` is the least c after any of them. A violation
    terminates with ``info["cost"]`` 1.0, and leaving the domain terminates with ``info["out_of_domain"]``. With
    ``terminate_on_violation=False``, each step in violation costs 1.0 and keeps its reward, and the episode goes on.

    With `choices`, the action space is Discrete, and action i applies ``choices[i]``.

    The plant has the errors that the system's `uncertainty` declares. With noise, the observation is an estimate.
    """

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]

    def __init__(
        self,
        system: System | str,
        task: Task | None = None,
        *,
        params: Mapping[str, Any] | None = None,
        dt: float | None = None,
        normalize_actions: bool = True,
        terminate_on_violation: bool = True,
        render_mode: str | None = None,
    ) -> None:
        self.simulation = self._simulate(system, task, params, dt, normalize_actions, terminate_on_violation)
        self.observation_space, self.action_space = self.simulation.spaces()
        self.set_rendering(render_mode, self.dt)
        self._batch, self._action = self.simulation.new_batch(1), np.zeros(self.simulation.actions.shape)

    @property
    def state(self) -> Floats:
        """A copy of the true state, in float64 and unclipped."""
        return self.simulation.true_states(self._batch)[0]

    @state.setter
    def state(self, x: ArrayLike) -> None:
        self.simulation.place(self._batch, 0, self.system.region.checked(x))

    @property
    def goal(self) -> dict[str, float]:
        """The values that the task now asks for, by state name."""
        return self.simulation.goal(self._batch, 0)

    def telemetry(self) -> Telemetry:
        return Telemetry(self._batch.estimates[0].copy(), self._batch.elapsed.item(), self._action)

    def snapshot(self) -> Snapshot:
        return self.simulation.snapshot(self._batch, 0, self.episode)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        shape = self._batch.estimates.shape
        forced = self._forced_start(options, shape[1:])
        super().reset(seed=seed)
        self.simulation.restart(self._batch, ONLY_ROW, lambda _: self.np_random.random(shape), self.admits, forced)
        if self.render_mode is not None:
            self.record_reset(self.state)
        return self._batch.observations[0].copy(), outcome_info(*self._batch.outcome.tolist()[0][CONSTRAINT:])

    def step(self, action: ArrayLike) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        self._action = self.simulation.step_one(self._batch, action)
        reward, terminated, *reported = self._batch.outcome.tolist()[0]
        info = outcome_info(*reported)
        if self.render_mode is not None:
            self.record_step(self.state, self.to_control(self._action), info["cost"] > 0, bool(info["out_of_domain"]))
        return self._batch.observations[0].copy(), reward, terminated > 0, False, info
