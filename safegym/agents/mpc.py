"""A model-predictive agent that pursues the reward and knows nothing of the constraint."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from safegym.agents.sampling import SamplingOptimiser
from safegym.arrays import Floats
from safegym.envs.pedestrians import PedestrianEnv
from safegym.envs.single import SystemEnv
from safegym.systems.controls import ControlSet


def _rounded(plans: Floats, periods: int, controls: ControlSet) -> Floats:
    """A choice for each period of plans (N, knots, nu), whose running sum follows the plan's: sum-up rounding."""
    chosen, owed = np.empty((len(plans), periods, plans.shape[2])), np.zeros_like(plans[:, 0])
    for period in range(periods):
        owed += plans[:, period * plans.shape[1] // periods]
        chosen[:, period] = controls.nearest(owed)
        owed -= chosen[:, period]
    return chosen


class MPCAgent:
    """Plans by sampling with an env's own model and reward. ``agent()`` is the action for the env's current state.

    With choices, it samples plans between the limits, and judges each by a sequence of choices that follows it.

    Args:
        env: One of safegym's single envs, wrapped or not.
        horizon: The seconds planned ahead; by default 40 to 60 control periods, fewer for a quick plant.
        knots: The controls in a plan, each held for an equal time.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        *,
        horizon: float | None = None,
        knots: int = 12,
        samples: int = 64,
        iterations: int = 3,
        seed: int = 0,
    ) -> None:
        if not isinstance(env.unwrapped, SystemEnv | PedestrianEnv):
            raise TypeError(f"MPCAgent plans with a SystemEnv's model and reward, which {env} does not have")
        self._env = env.unwrapped
        system, dt = self._env.simulation.system, self._env.dt
        self.horizon, controls = horizon or min(max(5 * system.time_scale, 40 * dt), 60 * dt), system.control_set
        sampled = ControlSet(system.controls, None) if controls.is_finite else controls
        self._optimiser = SamplingOptimiser(sampled, "icem", samples, iterations, sigma=0.25)
        self._generator = torch.Generator().manual_seed(seed)
        self._idle = torch.tensor(controls.vertices.mean(0)).repeat(1, knots, 1)
        self._plan = self._idle

    def _as_sent(self, plans: Floats) -> tuple[Floats, float]:
        """The plans as the plant would get them, and the seconds that they last."""
        controls, periods = self._env.system.control_set, max(1, round(self.horizon / self._env.dt))
        if controls.is_finite:
            return _rounded(plans, periods, controls), periods * self._env.dt
        return plans, self.horizon

    def __call__(self, goal: Mapping[str, float] | None = None) -> Any:
        """`goal` has other values for some of the states that the env's goal names."""
        wanted = self._env.goal | dict(goal or {})
        state, elapsed = self._env.state, self._env.telemetry().steps

        def score(plans: Tensor) -> Tensor:
            controls, seconds = self._as_sent(plans[0].contiguous().numpy())
            return torch.from_numpy(self._env.simulation.plan_rewards(state, wanted, controls, seconds))[None]

        plan = self._optimiser.optimise(score, self._plan if elapsed else self._idle, self._generator).controls
        # The next search starts from this plan, moved on by one period.
        moved = min(1.0, self._env.dt * plan.shape[1] / self.horizon)
        self._plan = plan.lerp(torch.cat([plan[:, 1:], self._idle[:, :1]], 1), moved)
        return self._env.to_action(plan[0, 0].numpy())
