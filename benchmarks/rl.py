"""The RL tables and the figure of docs/agents.md. Finished runs are kept in runs/rl and not repeated.

python benchmarks/rl.py [learning] [filters] [cart_pole] [overhead]
"""

import argparse
import functools
import json
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO
from timing import machine, table

import safegym
from safegym.agents.hostile import RandomAgent
from safegym.agents.mpc import MPCAgent
from safegym.math import minimum, sqrt
from safegym.systems import registry

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import cart_pole_discrete
from train_rl import STEPS, evaluate, learn, make_envs

SEEDS, EPISODES = range(5), 20
RUNS = {
    ("InvertedPendulum", "ppo"): 100_000,
    ("DoubleIntegrator2D", "ppo"): 200_000,
    ("QuadrotorRoom", "ppo"): STEPS["ppo"],
    ("InvertedPendulum", "sac"): 10_000,
}
NONE, DEFAULT, PENALISED = "none", "default", "default, penalty 0.5"
HAND_WRITTEN, PAPER = "hand-written QP", "paper's QP"


def held_by_the_motor(x):
    """The high-order CBF of |theta| ≤ 0.17, just inside the 0.179 rad that the motor can hold, at √(g/l) per second."""
    return 0.17 - abs(x.theta + x.omega / 9.81**0.5)


def room_to_brake(x):
    """The distance to the obstacle, less that needed to stop the approach at 1 m/s², less 5 cm."""
    distance = sqrt(x.px**2 + x.py**2 + 1e-12)
    return distance - minimum((x.px * x.vx + x.py * x.vy) / distance, 0) ** 2 / 2 - 1.05


TEXTBOOK = {"InvertedPendulum": held_by_the_motor, "DoubleIntegrator2D": room_to_brake}
"""Each respects the control limits, and keeps a little room for the control period."""


@functools.cache
def safety(name, kind):
    """The wrapper's options for a kind of filter. Both plain QPs have the maximal CBF's alpha."""
    if kind not in (HAND_WRITTEN, PAPER):
        return {NONE: None, DEFAULT: {}, PENALISED: {"penalty": 0.5}}[kind]
    maximal = safegym.load_cbf(name, maximal=True)
    cbf = maximal if kind == PAPER else safegym.Barrier(name, TEXTBOOK[name], alpha=maximal.tuning.alpha)
    return {"cbf": cbf, "verify": False}


def over_seeds(run):
    """Make ``run(*arguments, seed)`` give a list with a result for each seed, from files where they exist."""

    def results(*arguments):
        paths = [Path("runs/rl", "-".join(map(str, (run.__name__, *arguments, seed))) + ".json") for seed in SEEDS]
        for seed, path in zip(SEEDS, paths, strict=True):
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(run(*arguments, seed)))
        return [json.loads(path.read_text()) for path in paths]

    return results


def spread(values, digits=0):
    return f"{np.mean(values):,.{digits}f} ± {np.std(values, ddof=1):,.{digits}f}"


def total(results, key="violations"):
    return f"{sum(result[key] for result in results):,}"


@over_seeds
def trained(name, algorithm, kind, seed):
    # Apart by more than the number of envs, whose seeds count up from this one.
    policy, log = learn(name, algorithm, RUNS[name, algorithm], safety(name, kind), seed=10_000 * (seed + 1))
    final, bare = (evaluate(policy, make_envs(name, EPISODES, options)) for options in (safety(name, kind), None))
    return final | {"bare": bare["violations"], "in_training": int(sum(cost for *_, cost in log)), "log": log}


@over_seeds
def random(name, kind, seed):
    """Each control is held for half a second on average."""
    plant = (envs := make_envs(name, EPISODES, safety(name, kind))).unwrapped
    agent = RandomAgent(plant.system, np.random.default_rng(seed), 0.5 / plant.dt)
    return evaluate(lambda _: plant.to_action(agent(plant.state)), envs, seed * EPISODES)


@over_seeds
def mpc(name, kind, seed):
    env, options = gym.make(registry.env_id(name)), safety(name, kind)
    env = env if options is None else safegym.CBFSafetyWrapper(env, **options)
    agent, collected, is_over = MPCAgent(env, seed=seed), 0.0, False
    env.reset(seed=seed)
    while not is_over:
        _, reward, terminated, truncated, info = env.step(agent())
        collected, is_over = collected + reward, terminated or truncated
    return {"return": collected, "violations": int(info["cost"])}


def returns(results):
    return spread([result["return"] for result in results])


def draw(axes, results, steps, label):
    """The mean over the seeds, within the band from the least to the greatest."""
    edges, curves = np.linspace(0, steps, 11)[1:], []
    for result in results:
        ends, totals, costs = np.array(result["log"]).T
        recent = [totals[ends <= edge][-32:] for edge in edges]
        means = [latest.mean() if len(latest) else np.nan for latest in recent]
        curves.append([means, [costs[ends <= edge].sum() for edge in edges]])
    for axis, curve in zip(axes, np.swapaxes(curves, 0, 1), strict=True):
        axis.plot(edges / 1e3, curve.mean(0), label=label)
        axis.fill_between(edges / 1e3, curve.min(0), curve.max(0), alpha=0.25)


def learning():
    figure = Figure((11, 4.8), layout="constrained")
    row = table(
        "Env", "Algorithm, steps", "Filter", "Violations in training", "Final return", "Filtered random's",
        f"Violations of {EPISODES * len(SEEDS)}, run bare",
    )  # fmt: skip
    for axes, ((name, algorithm), steps) in zip(
        figure.subplots(2, len(RUNS), sharex="col").T, RUNS.items(), strict=True
    ):
        for kind in (NONE, DEFAULT, PENALISED)[: 3 if name in TEXTBOOK and algorithm == "ppo" else 2]:
            runs = trained(name, algorithm, kind)
            violations = spread([run["in_training"] for run in runs])
            figures = violations, returns(runs), returns(random(name, DEFAULT)), total(runs, "bare")
            row(name, f"{algorithm.upper()}, {steps:,}", kind, *figures)
            draw(axes, runs, steps, f"filter: {kind}")
        axes[0].set_title(f"{algorithm.upper()}, {name}", fontsize=10)
        axes[1].set_xlabel("thousand steps")
    figure.axes[0].set_ylabel("return")
    figure.axes[len(RUNS)].set_ylabel("cumulative violations")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs/images/rl.png", dpi=90)


def filters():
    row = table(
        "Env", "Filter", f"Random: violations of {EPISODES * len(SEEDS)}", "steps changed, %",
        f"MPC: violations of {len(SEEDS)}", "return", "PPO: violations in training", "final return",
    )  # fmt: skip
    for name in TEXTBOOK:
        for kind in (NONE, HAND_WRITTEN, PAPER, DEFAULT):
            drawn, planned, runs = random(name, kind), mpc(name, kind), trained(name, "ppo", kind)
            changed = spread([100 * result["intervened"] for result in drawn])
            violations = spread([run["in_training"] for run in runs])
            row(name, kind, total(drawn), changed, total(planned), returns(planned), violations, returns(runs))


@functools.cache
def cart_pole_cbf():
    return safegym.VertexCBFTrainer(cart_pole_discrete.GymCartPole(), progress=False).fit()


@over_seeds
def balanced(algorithm, kind, seed):
    learner, cbf = {"DQN": DQN, "MaskablePPO": MaskablePPO}[algorithm], None if kind == NONE else cart_pole_cbf()
    return cart_pole_discrete.train(learner, cbf, cart_pole_discrete.STEPS, seed)


def cart_pole():
    row = table("Algorithm", "Filter", "Falls in training", "Interventions")
    for algorithm, kind in (("DQN", NONE), ("DQN", DEFAULT), ("MaskablePPO", DEFAULT)):
        row(algorithm, kind, *map(spread, np.transpose(balanced(algorithm, kind))))


class Timed(gym.Wrapper):
    """Adds up the CPU time spent beneath it."""

    seconds = 0.0

    def _timed(self, call, *arguments, **keywords):
        started = time.process_time()
        result = call(*arguments, **keywords)
        self.seconds += time.process_time() - started
        return result

    def step(self, action):
        return self._timed(self.env.step, action)

    def reset(self, **options):
        return self._timed(self.env.reset, **options)


def overhead(steps=4096):
    """The wrapper's CPU time over that of all the rest, in one run, so that both see the same states and load."""
    torch.set_num_threads(1)
    row = table("System", "Wrapper, µs a step", "The rest of PPO", "Slower by")
    for name in registry.ALL_NAMES:
        inner = Timed(gym.make(registry.env_id("PedestrianNavigation" if name == "SkidSteer" else name)))
        outer = Timed(safegym.CBFSafetyWrapper(inner))
        model = PPO("MlpPolicy", outer, seed=0)
        # The first step loads the env's machine code.
        outer.reset(seed=0), outer.step(outer.action_space.sample())
        inner.seconds, outer.seconds, started = 0.0, 0.0, time.process_time()
        model.learn(steps)
        own = outer.seconds - inner.seconds
        rest = time.process_time() - started - own
        row(name, own / steps * 1e6, rest / steps * 1e6, f"{own / rest:.1%}")


if __name__ == "__main__":
    sections = {section.__name__: section for section in (learning, filters, cart_pole, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    chosen = parser.parse_args().sections or list(sections)
    if unknown := set(chosen) - sections.keys():
        parser.error(f"unknown section {unknown.pop()}")
    print(machine())
    for name in chosen:
        sections[name]()
