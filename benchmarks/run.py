"""Time every feature, and print Markdown tables. Needs the bench extra and a quiet machine.

python benchmarks/run.py [SECTION ...] [--systems NAME ...]
"""

import argparse
import functools
import sys
from pathlib import Path

import features
import gymnasium as gym
import interfaces
import peers
from timing import machine

import safegym
from safegym.systems import registry


@functools.cache
def plants(names, with_own):
    """(env id, CBF) for built-in systems, and for one that is not, which is fitted here."""
    found = [(registry.env_id(name), safegym.load_cbf(name)) for name in names]
    if with_own:
        sys.path.append(str(Path(__file__).parents[1] / "examples"))
        from robots import Pendulum

        entry_points = {"entry_point": "safegym:SystemEnv", "vector_entry_point": "safegym:SystemVectorEnv"}
        gym.register("OwnPendulum-v0", max_episode_steps=200, kwargs={"system": Pendulum(), "dt": 0.05}, **entry_points)
        found.append(("OwnPendulum-v0", safegym.VertexCBFTrainer("OwnPendulum-v0", progress=False).fit()))
    return found


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "sections", nargs="*", metavar="SECTION", help="start, step, filter, several, qp, learn, growth, features"
)
parser.add_argument("--systems", nargs="+", choices=registry.NAMES, metavar="NAME")
args = parser.parse_args()
names, few = tuple(args.systems or registry.BENCHMARK), args.systems or ["InvertedPendulum", "Quadrotor"]
every = functools.partial(plants, names, not args.systems)
sections = {
    "start": lambda: interfaces.start_up(names, few),
    "step": lambda: interfaces.stepping(every()),
    "filter": lambda: peers.filters(every()),
    "several": lambda: interfaces.several_barriers(every()),
    "qp": peers.differentiable_qp,
    "learn": lambda: interfaces.learning(every()),
    "growth": lambda: interfaces.growth(safegym.load_cbf(few[-1])),
    "features": features.run,
}
if unknown := set(args.sections) - sections.keys():
    parser.error(f"unknown section {unknown.pop()}")
print(machine())
for section in args.sections or sections:
    sections[section]()
