"""A system's equations as somebody else's env, with the mistakes and the imperfections that real ones have."""

from collections import deque

import gymnasium as gym
import numpy as np

import safegym


class Imitation(gym.Env):
    """It integrates by Euler, leaves angles unwrapped and starts where safegym's env does. `seen` is what it reports.

    `noise` and `bump` are shares of each state's range, `load` is a share of each control's half range, and `delay`
    and `lag` are in periods.
    """

    def __init__(self, name, *, report=None, act=None, time=1, drift=1, load=0, noise=0, delay=0, lag=0, bump=0):
        self.starts = gym.make(f"safegym/{name}-v0", normalize_actions=False).unwrapped
        self.system, self.dt, self.action_space = self.starts.system, self.starts.dt, self.starts.action_space
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.starts.state.shape, float)
        self.report, self.act = report or (lambda x: x), act or (lambda u: u)
        self.time, self.drift, self.load, self.noise = time, drift, load, noise
        self.delay, self.lag, self.bump = delay, lag, bump
        self.saturated = [state.saturated for state in self.system.states]

    def measure(self):
        region = self.system.region
        noise = self.noise * (region.high - region.low) * self.np_random.standard_normal(len(self.state))
        self.seen = self.report(region.normalised(self.state + noise))
        return self.seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.starts.reset(seed=int(self.np_random.integers(2**31)))
        self.state, self.felt, self.steps = self.starts.state, self.system.control_set.middle, 0
        self.queue, self.bump_step = deque([self.felt] * self.delay), self.np_random.integers(20)
        return self.measure(), {}

    def step(self, action):
        system, region, x = self.system, self.system.region, self.state
        self.queue.append(self.act(np.array(action, float)))
        command, substeps = self.queue.popleft(), 3 if self.lag else 1
        for _ in range(substeps):
            self.felt = command + (self.felt - command) * (np.exp(-1 / substeps / self.lag) if self.lag else 0)
            rate = self.drift * system.f(x) + system.g(x) @ (self.felt + self.load * system.control_set.half_range)
            x = x + self.time * self.dt / substeps * rate
        if self.steps == self.bump_step:
            x = x + self.bump * (region.high - region.low) * self.np_random.uniform(-1, 1, len(x))
        self.state, self.steps = (
            region.normalised(np.where(self.saturated, x.clip(region.low, region.high), x)),
            self.steps + 1,
        )
        return self.measure(), 0.0, bool(system.c(self.state) < 0 or not region.contains(self.state)), False, {}


def wrapped(name, **errors):
    return safegym.CBFSafetyWrapper(Imitation(name, **errors), name, get_state=lambda env: env.unwrapped.seen)


def run(env, agent, steps, seed, episode_steps=200):
    """Take so many steps over as many episodes as they need. "lean" holds a vertex, which ends on the boundary."""
    rng, controls, age = np.random.default_rng(seed), env.safety.system.control_set, 0
    env.reset(seed=seed)
    vertex = controls.vertices[rng.integers(len(controls.vertices))]
    for _ in range(steps):
        action = {"random": rng.uniform(controls.low, controls.high), "lean": vertex, "idle": controls.middle}[agent]
        _, _, terminated, truncated, _ = env.step(action.astype(np.float32))
        age += 1
        if terminated or truncated or age == episode_steps:
            age, _ = 0, env.reset()
