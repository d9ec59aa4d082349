"""An MPC that ignores people drives among pedestrians, with and without the filter."""

import argparse
import collections

import gymnasium as gym

import safegym
from safegym.agents.mpc import MPCAgent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=20)
parser.add_argument("--pedestrians", type=int, nargs=2, default=(1, 3), metavar=("LEAST", "MOST"))
parser.add_argument("--first-seed", type=int, default=0)
args = parser.parse_args()

for filtered in (False, True):
    env = gym.make("safegym/PedestrianNavigation-v0", pedestrians=args.pedestrians)
    env = safegym.CBFSafetyWrapper(env) if filtered else env
    totals, closest = collections.Counter(), float("inf")
    for seed in range(args.first_seed, args.first_seed + args.trials):
        agent, done = MPCAgent(env, horizon=3.0, knots=4, samples=24, iterations=1, seed=seed), False
        env.reset(seed=seed)
        while not done:
            _, _, terminated, truncated, info = env.step(agent())
            closest, done = min(closest, info["constraint"]), terminated or truncated
        totals.update(collisions=int(info["cost"]), arrivals=int(info["is_success"]))
    print(
        f"filtered={filtered}: {totals['collisions']} collisions and {totals['arrivals']} arrivals in {args.trials} "
        f"trials; least clearance {closest:+.2f} m"
    )
