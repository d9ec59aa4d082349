"""A policy's first layer, which shows an env's observation as the robot would see it.

The controls act in the robot's frame, and the observation is in the world's. A small network learns that rotation
slowly, and under a filter it must learn it for every attitude, since no crash ends an episode near the start's.
"""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor

from safegym.arrays import Floats
from safegym.envs.simulated import Simulated
from safegym.envs.simulation import Simulation
from safegym.systems.system import System

_USUAL_POSITION = ("px", "py", "pz")


def _turns(is_quaternion: bool) -> Floats:
    """The rotation from the robot's frame to the world's, flattened, for each term of q qᵀ or of (cos, sin)."""
    if not is_quaternion:
        return np.array([[1.0, 0, 0, 1], [0, -1, 1, 0]])
    # R = (w² − v·v)·I + 2·v·vᵀ + 2·w·[v]×
    terms, eye = np.zeros((4, 4, 3, 3)), np.eye(3)
    terms[0, 0] = eye
    terms[1:, 1:] = 2 * np.einsum("ai,bj->abij", eye, eye) - np.einsum("ab,ij->abij", eye, eye)
    terms[0, 1:] = 2 * np.cross(eye[None], eye[:, None])
    return terms.reshape(16, 9)


class RobotFrame(BaseFeaturesExtractor):
    """A feature extractor with nothing to learn. `robot_frame` gives its arguments, which are saved with the model.

    Args:
        numbers: Rows of an affine map of the observation, each with its constant last.
        vectors: More such rows, for vectors in the world's frame: (vectors, 2 or 3, observations + 1).
        angles: The observations that are given as a cosine and a sine.
        quaternion: Those of the attitude. Without one, the only angle turns the vectors.
    """

    numbers: Tensor
    vectors: Tensor
    turns: Tensor

    def __init__(
        self, observation_space: gym.Space[Any], numbers: Any, vectors: Any, angles: list[int], quaternion: list[int]
    ) -> None:
        count = len(numbers) + sum(map(len, vectors)) + 2 * len(angles) + 9 * bool(quaternion)
        super().__init__(observation_space, count)
        self.angles, self.quaternion = angles, quaternion
        for name, table in {"numbers": numbers, "vectors": vectors, "turns": _turns(bool(quaternion))}.items():
            self.register_buffer(name, torch.tensor(table, dtype=torch.float32), persistent=False)

    def forward(self, observations: Tensor) -> Tensor:
        given = torch.nn.functional.pad(observations, (0, 1), value=1.0)
        features = [given @ self.numbers.T] if len(self.numbers) else []
        if self.angles:
            angles = given[:, self.angles]
            features.append(torch.cat([angles.cos(), angles.sin()], 1))
        if self.quaternion:
            q = given[:, self.quaternion]
            features.append((q[:, :, None] * q[:, None]).flatten(1) @ self.turns)
        if len(self.vectors):
            rotation = features[-1] if self.quaternion else features[-1] @ self.turns
            count, size, _ = self.vectors.shape
            world = (given @ self.vectors.flatten(0, 1).T).view(-1, count, size)
            features.append((world @ rotation.view(-1, size, size)).flatten(1))
        return torch.cat(features, 1)


def _position(system: System, names: Sequence[str] | None) -> list[int]:
    """The states that the robot's attitude turns, or none."""
    region = system.region
    size = 3 if region.quaternion else 2 if len(region.angles) == 1 else 0
    if names is None:
        usual = _USUAL_POSITION[:size]
        return [region.index(name) for name in usual] if set(usual) <= set(region.names) else []
    if len(names) != size:
        raise ValueError(
            f"position must name {size} of {system.name}'s states: three go with a quaternion, and two with a single "
            f"angle; got {names}"
        )
    return [region.index(name) for name in names]


def _goal_gaps(simulation: Simulation, observed: Floats) -> Floats:
    """For each state, the row that gives the way from it to the goal. It is zero where the goal does not name it."""
    count, named = len(simulation.system.states), simulation.goal_states
    gaps = np.zeros_like(observed[:count])
    has_waypoints = len(simulation.goals) > 1
    goals = observed[count:-1] if has_waypoints else simulation.goals[0, named, None] * observed[-1]
    gaps[named] = goals - observed[named]
    return gaps


def robot_frame(env: Any, position: Sequence[str] | None = None) -> dict[str, Any]:
    """`policy_kwargs` that put a `RobotFrame` first in a policy for one of safegym's envs, single or vector.

    The features are each observation, scaled by its range; angles as a cosine and a sine; a quaternion as its
    rotation matrix; and the way to the goal. For a robot with a `position`, by default px, py and pz, the position,
    the velocity and the way to the goal are also given in its frame. Envs among obstacles already observe in that
    frame, so they are only scaled.
    """
    plant = getattr(env, "unwrapped", None)
    if not isinstance(plant, Simulated):
        raise TypeError(f"robot_frame takes one of safegym's envs, from gym.make or gym.make_vec; got {env!r}")
    is_vector = isinstance(plant, gym.vector.VectorEnv)
    space = getattr(plant, "single_observation_space" if is_vector else "observation_space")
    simulation, system, region = plant.simulation, plant.system, plant.system.region
    low, high = space.low.astype(float), space.high.astype(float)
    observed, deviations = np.eye(len(low) + 1), (high - low) / math.sqrt(12)
    centred = observed[:-1] - (high + low)[:, None] / 2 * observed[-1]
    numbers, vectors, angles, quaternion = centred / deviations[:, None], [], [], []
    if plant.observes_state:
        angles, quaternion, gaps = region.angles, region.quaternion, _goal_gaps(simulation, observed)
        plain = [i for i in range(len(system.states)) if i not in angles + quaternion]
        aimed = [i for i in simulation.goal_states if i in plain]
        numbers = np.vstack([numbers[plain], gaps[aimed] / simulation.reaches[aimed, None]])
        if place := _position(system, position):
            x, rates = system.equations.x, system.equations.rates
            velocity = [x.index(rates[i]) for i in place if rates[i] in x]
            vectors = [centred[place] / deviations[place].max(), gaps[place] / deviations[place].max()]
            vectors += [observed[velocity] / deviations[velocity].max()] if len(velocity) == len(place) else []
    tables = {"numbers": numbers.tolist(), "vectors": np.array(vectors).tolist()}
    return {
        "features_extractor_class": RobotFrame,
        "features_extractor_kwargs": tables | {"angles": list(angles), "quaternion": list(quaternion)},
    }
