"""The Gymnasium ids."""

import gymnasium as gym

from safegym.envs.catalog import JOURNEYS, TASKS
from safegym.systems.registry import env_id


def register_envs() -> None:
    for tasks, single, vector in (
        (TASKS, "single:SystemEnv", "vector:SystemVectorEnv"),
        (JOURNEYS, "navigating:NavigationEnv", "navigating:NavigationVectorEnv"),
    ):
        for name, task in tasks.items():
            gym.register(
                env_id(name),
                entry_point=f"safegym.envs.{single}",
                vector_entry_point=f"safegym.envs.{vector}",
                max_episode_steps=task.steps,
                kwargs={"system": name},
            )
    gym.register(env_id("PedestrianNavigation"), "safegym.envs.pedestrians:PedestrianEnv", max_episode_steps=1000)
