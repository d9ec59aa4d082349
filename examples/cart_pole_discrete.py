"""Train DQN and MaskablePPO on Gymnasium's CartPole-v1, which never falls under the filter. Needs sb3-contrib.

python examples/cart_pole_discrete.py [--steps 20000]
"""

import argparse

import gymnasium as gym
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN

import safegym
from safegym import Control, State, System
from safegym.math import cos, minimum, sin

STEPS = 20_000


class GymCartPole(System):
    """The equations, the limits and the two pushes of CartPole-v1."""

    states = (State("x", -2.4, 2.4), State("v", -3, 3), State("theta", -0.25, 0.25), State("omega", -3, 3))
    controls = (Control("force", -10, 10),)
    choices = ((-10,), (10,))
    dt = 0.02

    def dynamics(self, x, u):
        pole, total, half_length = 0.1, 1.1, 0.5
        shove = (u.force + pole * half_length * x.omega**2 * sin(x.theta)) / total
        inertia = half_length * (4 / 3 - pole * cos(x.theta) ** 2 / total)
        spin = (9.8 * sin(x.theta) - shove * cos(x.theta)) / inertia
        return x.v, shove - pole * half_length * spin * cos(x.theta) / total, x.omega, spin

    def constraint(self, x):
        return minimum(1 - abs(x.x) / 2.4, 1 - abs(x.theta) / 0.2094)


class Tally(gym.Wrapper):
    """Counts falls by the env's own verdict, and the filter's interventions."""

    falls = interventions = 0

    def step(self, action):
        observation, reward, fell, truncated, info = self.env.step(action)
        self.falls += fell
        self.interventions += bool(info.get("intervened", False))
        return observation, reward, fell, truncated, info


def train(algorithm, cbf, steps, seed=0):
    """The falls and the interventions in training. With no CBF there is no filter."""
    torch.set_num_threads(1)
    env = gym.make("CartPole-v1")
    if cbf is not None:
        # No fall ends an episode, so the reward is always 1, and only the penalty tells DQN's actions apart.
        env = safegym.CBFSafetyWrapper(env, cbf, get_state=lambda env: env.unwrapped.state, dt=0.02, penalty=0.25)
    env = Tally(env)
    options = {"n_steps": 512} if algorithm is MaskablePPO else {"learning_rate": 1e-3, "target_update_interval": 500}
    algorithm("MlpPolicy", env, seed=seed, **options).learn(steps)
    return env.falls, env.interventions


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    fitted = safegym.VertexCBFTrainer(GymCartPole()).fit()
    for label, algorithm, cbf in (
        ("DQN, unfiltered", DQN, None),
        ("DQN", DQN, fitted),
        ("MaskablePPO", MaskablePPO, fitted),
    ):
        falls, interventions = train(algorithm, cbf, args.steps, args.seed)
        print(f"{label}: {falls} falls, {interventions} interventions")
