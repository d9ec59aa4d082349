"""The closed-loop figures of docs/filter.md, docs/model-error.md and docs/agents.md, as Markdown tables.

python benchmarks/safety.py {hostile,million,falsify,mismatch,uncertain,tasks,room} [--systems NAME ...] [--folder DIR]
"""

import argparse
import time
from collections import deque
from pathlib import Path

import gymnasium as gym
import numpy as np
from scipy.spatial.transform import Rotation
from timing import table

import safegym
from safegym.agents.hostile import RandomAgent, hostile_agents
from safegym.agents.mpc import MPCAgent
from safegym.commands.episodes import run
from safegym.evaluation.closed_loop import Mismatch, run_episodes, stress
from safegym.systems import registry
from safegym.training.failures import FitError
from safegym.training.levels import lost_states

MISMATCHES = {
    "actuators 5% weak": Mismatch(weakness=0.05),
    "noise 0.1%": Mismatch(noise=0.001),
    "noise 1%": Mismatch(noise=0.01),
    "one period late": Mismatch(delay=True),
}


def hostile(names, episodes=30):
    row = table("System", "violations", "with the plain QP", "admits", "passes", "steps on the backup")
    for name in names:
        ours, plain = (
            stress(safegym.SafetyFilter(name, verify=flag), episodes, np.random.default_rng(0))
            for flag in (True, False)
        )
        counts = (sum(result.violations.values()) for result in (ours, plain))
        row(name, *counts, f"{ours.admitted_volume:.1%}", f"{ours.passing_share:.0%}", f"{ours.backup_share:.1%}")


def million(names, episodes=12_500, batch=2500):
    """For each of five agents on each of 16 systems."""
    row = table("System", "episodes", "violations", "steps UNSAFE")
    for name in names:
        safety, rng = safegym.SafetyFilter(name), np.random.default_rng(1)
        results = [stress(safety, batch, rng) for _ in range(episodes // batch)]
        violations = sum(sum(result.violations.values()) for result in results)
        unsafe = np.mean([result.unsafe_share for result in results])
        row(name, sum(result.episodes for result in results), violations, f"{unsafe:.4%}")


def falsify(names, searches=8, generations=60):
    """Search for lost states with a high V for longer than a fit does, and run the filter from around them."""
    row = table("System", "the check's level", "highest lost V", "admitted starts", "became UNSAFE", "violated")
    for name in names:
        safety, rng = safegym.SafetyFilter(name), np.random.default_rng(2)
        cbf, region = safety.cbf, safety.system.region
        found = [lost_states(cbf, region.sample_with_faces(100_000, rng), generations, rng) for _ in range(searches)]
        lost, values = map(np.concatenate, zip(*found, strict=True))
        reach = 10 ** rng.uniform(-5, -1.5, (20 * len(lost), 1)) * (region.high - region.low)
        x = np.vstack([lost, region.settled(lost.repeat(20, 0) + reach * rng.standard_normal(reach.shape))])
        x = x[region.contains(x) & safety.admits(x)]
        starts, unsafe, violated = x[safety.values(x).argsort()[-1500:]], 0, 0
        for agent in list(hostile_agents(cbf, rng, 20).values())[:3]:
            x, was_unsafe, least = starts, np.zeros(len(starts), bool), np.inf
            for _ in range(100):
                control, status, _ = safety(x, agent(x))
                x = safety.predict(x, control)
                was_unsafe, least = (
                    was_unsafe | (status == safegym.FilterStatus.UNSAFE),
                    np.minimum(least, cbf.system.c(x)),
                )
            unsafe, violated = unsafe + was_unsafe.sum(), violated + np.sum(least < 0)
        row(name, cbf.tuning.certain, float(values.max(initial=0)), 3 * len(starts), unsafe, violated)


def mismatch(names, episodes=20):
    row = table("System", *MISMATCHES)
    for name in names:
        results = (
            stress(safegym.SafetyFilter(name), episodes, np.random.default_rng(0), each) for each in MISMATCHES.values()
        )
        row(name, *(sum(result.violations.values()) for result in results))


def fitted_with_errors(name, folder):
    """The CBF and the seconds that its fit took. Both are kept in the folder."""
    file, seconds = folder / f"{name}.safetensors", folder / f"{name}.seconds"
    if not (file.exists() and seconds.exists()):
        noise = {state.name: 0.003 * (state.high - state.low) for state in safegym.make_system(name).states}
        params, started = {"uncertainty": {"actuators": 0.1, "noise": noise, "delay": 1}}, time.perf_counter()
        cbf = safegym.VertexCBFTrainer(name, params=params, progress=False).fit()
        folder.mkdir(parents=True, exist_ok=True)
        seconds.write_text(f"{time.perf_counter() - started:.1f}")
        cbf.save(file)
    return file, float(seconds.read_text())


def microseconds(safety, episodes=20, steps=200):
    """The mean time of one call, in filtered episodes of the model under held random controls."""
    system, rng, times = safety.system, np.random.default_rng(0), []
    call = safegym.ControlLoop(safety) if system.uncertainty else safety
    starts = system.region.sample(20_000, rng)
    for x in starts[safety.admits(starts)][:episodes]:
        agent, under_way = RandomAgent(system, rng, 20), deque([system.control_set.middle] * system.errors.delay)
        if system.uncertainty:
            call.reset()
        for _ in range(steps):
            u, started = agent(x[None])[0], time.perf_counter()
            result = call(x, u)
            times.append(time.perf_counter() - started)
            under_way.append(result.control)
            x = safety.predict(x, under_way.popleft())
            if not ((x >= system.region.exit_low) & (x <= system.region.exit_high))[system.equations.relevant].all():
                break
    return 1e6 * float(np.mean(times[1:] or np.nan))


def uncertain(names, folder, episodes=100):
    """With actuators off by 10%, noise of 0.3% of each range and a delay of one period; for each of five agents."""
    row = table(
        "System", f"violations in {5 * episodes} episodes", "steps UNSAFE", "admits", "the exact filter admits",
        "scenarios", "seconds to fit", "µs a call", "the exact filter's µs",
    )  # fmt: skip
    for name in names:
        try:
            file, seconds = fitted_with_errors(name, folder)
        except FitError as error:
            row(name, f"no fit: {error}", *[""] * 7)
            continue
        robust, exact = safegym.SafetyFilter(file, force=True), safegym.SafetyFilter(name)
        result, x = (
            stress(robust, episodes, np.random.default_rng(0)),
            exact.system.region.sample(20_000, np.random.default_rng(0)),
        )
        row(
            name + " (its fit did not hold)" * (robust.cbf.tuning.holds is False),
            sum(result.violations.values()),
            f"{result.unsafe_share:.2%}",
            *(f"{safety.admits(x).mean():.1%}" for safety in (robust, exact)),
            len(robust.cbf.policy.scenarios),
            round(seconds),
            *map(microseconds, (robust, exact)),
        )


def tasks(names, episodes=3):
    row = table(
        "Env", "steps", "MPC alone: violations", "filtered MPC: violations", "return", "filtered random: return"
    )
    for name in names:
        alone, filtered = run(name, agent="mpc", filtered=(False, True), episodes=episodes)
        (random,) = run(name, episodes=10)
        steps = gym.spec(registry.env_id(name)).max_episode_steps
        row(name, steps, alone.violations, filtered.violations, filtered.mean_return, random.mean_return)


def room(names, episodes=200, seconds=60):
    safety, rng = safegym.SafetyFilter("QuadrotorRoom"), np.random.default_rng(0)
    x = safety.system.region.sample(20_000, rng)
    admitted = x[safety.admits(x)]

    calm = np.c_[rng.uniform(-2.3, 2.3, (5000, 3)), np.zeros((5000, 4)), rng.uniform(-0.5, 0.5, (5000, 6))]
    angles = np.c_[rng.uniform(-180, 180, 5000), 15 * np.sqrt(rng.random(5000)), rng.uniform(-180, 180, 5000)]
    calm[:, 3:7] = Rotation.from_euler("ZXZ", angles, degrees=True).as_quat(scalar_first=True)
    calm = calm[np.hypot(*calm[:, :2].T) > safety.system.obstacle_radius + 0.7]
    print(f"admits {len(admitted) / len(x):.1%} of the domain and {safety.admits(calm).mean():.1%} of the calm states")

    envs = gym.make_vec("safegym/QuadrotorRoom-v0", episodes, normalize_actions=False)
    wrapped, steps = safegym.VectorCBFSafetyWrapper(envs), round(seconds / safety.dt)
    row = table(
        "Agent", f"violations in {episodes} episodes of {seconds} s", "at the time limit", "steps on the backup",
        f"on the Euler plant, of {episodes // 5}",
    )  # fmt: skip
    for name, agent in hostile_agents(safety.cbf, rng, 1 / safety.dt).items():
        wrapped.reset(seed=0, options={"state": admitted[:episodes]})
        violations = backups = 0
        for _ in range(steps):
            _, _, _, truncated, info = wrapped.step(agent(envs.state))
            violations += int(info["cost"].sum())
            backups += np.mean(info["filter_status"] >= safegym.FilterStatus.BACKUP)
        violated, _ = run_episodes(safety, agent, admitted[: episodes // 5], steps, Mismatch(), rng)
        row(name, violations, truncated.sum(), f"{backups / steps:.1%}", violated.sum())

    env = safegym.CBFSafetyWrapper(gym.make("safegym/QuadrotorRoom-v0"))
    agent, gaps = MPCAgent(env), []
    env.reset(seed=0)
    for _ in range(steps):
        goal = list(env.unwrapped.goal.values())
        gaps.append(np.linalg.norm(env.step(agent())[0][:3] - goal))
    nearest = np.reshape(gaps, (-1, env.unwrapped.simulation.steps_per_goal)).min(1)
    print(f"\nthe filtered MPC's nearest approach to each waypoint, in m: {np.sort(nearest).round(2)}")


if __name__ == "__main__":
    sections = {section.__name__: section for section in (hostile, million, falsify, mismatch, uncertain, tasks, room)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=sections)
    parser.add_argument("--systems", nargs="+", choices=registry.NAMES, default=registry.NAMES, metavar="NAME")
    parser.add_argument("--folder", type=Path, default=Path("runs/uncertain"), help="where `uncertain` keeps its fits")
    args = parser.parse_args()
    sections[args.section](args.systems, *[args.folder] * (args.section == "uncertain"))
