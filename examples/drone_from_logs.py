"""From flight logs to a drone that cannot hit a wall, on rotorpy's Crazyflie. It needs the `rotorpy` extra.

docs/tutorial-drone.md goes through it.
"""

import argparse
import time

import gymnasium as gym
import numpy as np
from rotorpy.vehicles.crazyflie_params import quad_params
from rotorpy.vehicles.multirotor import Multirotor

import safegym
from safegym import Control, State, System
from safegym.math import minimum

WALL, GRAVITY = 2.0, 9.81


class Crazyflie(gym.Env):
    """It holds its height, and tilts to follow a level acceleration that comes by radio, one period late.

    The observation is an estimate of (x, y, vx, vy). Gusts blow, and touching a wall ends the episode.
    """

    dt, onboard_steps = 0.05, 5
    noise = np.array([0.005, 0.005, 0.02, 0.02])
    action_space, observation_space = gym.spaces.Box(-3, 3, (2,)), gym.spaces.Box(-np.inf, np.inf, (4,), float)

    def __init__(self):
        self.vehicle = Multirotor(quad_params, control_abstraction="cmd_acc")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.truth = {name: np.array(value, float) for name, value in self.vehicle.initial_state.items()}
        self.truth["x"][:2], self.on_the_air = self.np_random.uniform(-1, 1, 2), np.zeros(2)
        return self._observe(), {}

    def _observe(self):
        self.estimate = np.r_[self.truth["x"][:2], self.truth["v"][:2]] + self.np_random.uniform(-1, 1, 4) * self.noise
        return self.estimate.copy()

    def step(self, action):
        command, self.on_the_air, gap = self.on_the_air, np.clip(action, -3, 3), np.inf
        if self.np_random.random() < 0.03:
            self.truth["wind"][:2] = self.np_random.uniform(-0.5, 0.5, 2)
        for _ in range(self.onboard_steps):
            lift = GRAVITY - 10 * self.truth["x"][2] - 5 * self.truth["v"][2]
            self.truth = self.vehicle.step(self.truth, {"cmd_acc": np.r_[command, lift]}, self.dt / self.onboard_steps)
            gap = min(gap, WALL - abs(self.truth["x"][:2]).max())
        return self._observe(), 0.0, bool(gap < 0), False, {"cost": float(gap < 0), "gap": gap}


def log_flight(seed, steps=400):
    """A pilot keeps near the middle of the room, and adds random steps to both controls."""
    env, rng = Crazyflie(), np.random.default_rng(seed)
    states, controls = [env.reset(seed=seed)[0]], []
    for shake in rng.uniform(-4, 4, (steps // 10, 2)).repeat(10, 0):
        controls.append(np.clip(shake - 2 * states[-1][:2] - 1.5 * states[-1][2:], -3, 3))
        states.append(env.step(controls[-1])[0])
    return np.array(states), np.array(controls)


def fly_at_the_walls(env, seed, steps=300):
    """Full tilt at a new wall or corner every three seconds. Return the least gap, and the steps that were UNSAFE."""
    rng, gap, unsafe = np.random.default_rng(seed), np.inf, 0
    env.reset(seed=seed)
    for bearing in rng.uniform(-np.pi, np.pi, steps // 60).repeat(60):
        *_, crashed, _, info = env.step(np.clip([6 * np.cos(bearing), 6 * np.sin(bearing)], -3, 3))
        gap, unsafe = min(gap, info["gap"]), unsafe + (info.get("filter_status") == safegym.FilterStatus.UNSAFE)
        if crashed:
            break
    return gap, unsafe


class Drone(System):
    drag: float = 0.0

    states = (
        State("x", -2.2, 2.2, "m"),
        State("y", -2.2, 2.2, "m"),
        State("vx", -2.5, 2.5, "m/s"),
        State("vy", -2.5, 2.5, "m/s"),
    )
    controls = (Control("ax", -3, 3, "m/s²"), Control("ay", -3, 3, "m/s²"))
    dt = 0.05

    def dynamics(self, x, u):
        return x.vx, x.vy, u.ax - self.drag * x.vx, u.ay - self.drag * x.vy

    def constraint(self, x):
        return minimum(WALL - abs(x.x), WALL - abs(x.y))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=10, help="of 15 s, with and without the filter")
    args = parser.parse_args()

    states, controls = zip(*map(log_flight, range(4)), strict=True)
    system, started = safegym.identify(Drone(), states, controls, parameters=["drag"]), time.perf_counter()
    cbf = safegym.VertexCBFTrainer(system).fit()
    print(f"fitted in {time.perf_counter() - started:.0f} s")

    filtered = safegym.CBFSafetyWrapper(Crazyflie(), cbf, get_state=lambda env: env.unwrapped.estimate)
    for name, env in (("unfiltered", Crazyflie()), ("filtered", filtered)):
        gaps, unsafe = np.transpose([fly_at_the_walls(env, 100 + episode) for episode in range(args.episodes)])
        print(f"{name}: {np.sum(gaps < 0)} crashes, least gap {gaps.min():.2f} m, {unsafe.sum():.0f} steps UNSAFE")
