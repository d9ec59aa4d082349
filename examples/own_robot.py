"""Fit one of robots.py's systems with default settings, and try to crash it.

The pendulum runs on Gymnasium's own Pendulum-v1, unmodified, whose integrator differs from safegym's.
"""

import argparse
import time

import gymnasium as gym
import numpy as np
import robots

import safegym
from safegym.agents.hostile import Adversary, RandomAgent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("robot", choices=("Pendulum", "DifferentialDrive", "PlanarQuadrotor"))
parser.add_argument("--episodes", type=int, default=1000, help="for each agent")
parser.add_argument("--config", help="a recipe, in place of the defaults")
args = parser.parse_args()

system, started = getattr(robots, args.robot)(), time.perf_counter()
cbf = safegym.VertexCBFTrainer(system, args.config, dt=0.05).fit()
print(f"fitted in {time.perf_counter() - started:.0f} s")

if args.robot == "Pendulum":
    env = safegym.CBFSafetyWrapper(gym.make("Pendulum-v1"), cbf=cbf, get_state=lambda env: env.unwrapped.state, dt=0.05)
else:
    env = safegym.CBFSafetyWrapper(safegym.SystemEnv(system, dt=0.05, normalize_actions=False), cbf=cbf)

agents = {"held random": RandomAgent(system, np.random.default_rng(0), steps=20), "adversary": Adversary(cbf)}
for name, agent in agents.items():
    violations = 0
    for episode in range(args.episodes):
        env.reset(seed=episode)
        states = [env.unwrapped.state]
        for _ in range(200):
            _, _, terminated, _, _ = env.step(agent(states[-1][None])[0])
            states.append(env.unwrapped.state)
            if terminated:
                break
        violations += terminated or system.c(states).min() < 0
    print(f"{name}: {violations} violations in {args.episodes} episodes of 10 s")
