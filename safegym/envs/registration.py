"""The Gymnasium ids."""

import gymnasium as gym

from safegym.envs.catalog import TASKS
from safegym.systems.registry import env_id


def register_envs() -> None:
    for name, task in TASKS.items():
        gym.register(
            env_id(name),
            entry_point="safegym.envs.single:SystemEnv",
            vector_entry_point="safegym.envs.vector:SystemVectorEnv",
            max_episode_steps=task.steps,
            kwargs={"system": name},
        )
    gym.register(env_id("PedestrianNavigation"), "safegym.envs.pedestrians:PedestrianEnv", max_episode_steps=1000)
