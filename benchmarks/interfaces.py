"""Every feature, through the interface that users call, small and large."""

import dataclasses
import itertools
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from peers import call_each, held_random_episodes
from timing import seconds, side_by_side, table

import safegym
from safegym.agents.hostile import random_controls
from safegym.evaluation.validation import validate
from safegym.training.descent import Descent
from safegym.training.losses import Labelled
from safegym.training.recipe import Recipe, Search
from safegym.training.search import search

ROWS = 4096
SEARCHES = ("beam", "stochastic_beam", "branch_and_bound", "mppi", "cem", "icem", "random_shooting")
FIRST_STEP = """import gymnasium, safegym
env = safegym.CBFSafetyWrapper(gymnasium.make("safegym/{}-v0")); env.reset(); env.step(env.action_space.sample())"""


def process_seconds(*arguments, repeats=1, **environment):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=os.environ | environment)
        times.append(time.perf_counter() - started)
    return min(times)


def start_up(names, cold):
    row = table("In a new process", "seconds")
    row("import gymnasium", process_seconds("-c", "import gymnasium", repeats=9))
    row("import safegym", process_seconds("-c", "import safegym", repeats=9))
    row("safegym --help", process_seconds("-m", "safegym", "--help", repeats=3))
    for name in cold:
        with tempfile.TemporaryDirectory() as empty:
            row(
                f"first wrapped step of {name}, cold",
                process_seconds("-c", FIRST_STEP.format(name), SAFEGYM_CACHE=empty),
            )
    for name in names:
        row(f"first wrapped step of {name}, cached", process_seconds("-c", FIRST_STEP.format(name), repeats=2))


def stepper(env):
    """A step under random actions, with the resets that they bring about."""
    env.reset(seed=0)
    env.action_space.seed(0)
    actions = itertools.cycle([env.action_space.sample() for _ in range(64)])

    def step():
        _, _, terminated, truncated, _ = env.step(next(actions))
        if isinstance(env, gym.Env) and (terminated or truncated):
            env.reset()

    for _ in range(30):
        step()
    return step


def frame_seconds(env):
    env.reset(seed=0)
    for _ in range(60):
        env.step(env.action_space.sample())
    return seconds(env.render)


def stepping(plants):
    row = table(
        "Env", "make, ms", "step, µs", "Pendulum-v1's", "wrapped", f"{ROWS} envs, ns a row", "vector CartPole's",
        "wrapped", "frames a second",
    )  # fmt: skip
    pendulum, cart_poles = gym.make("Pendulum-v1"), gym.make_vec("CartPole-v1", ROWS)
    for env_id, cbf in plants:
        singles = gym.make(env_id), pendulum, safegym.CBFSafetyWrapper(gym.make(env_id), cbf)
        wrapped = safegym.VectorCBFSafetyWrapper(gym.make_vec(env_id, ROWS), cbf)
        vectors = gym.make_vec(env_id, ROWS), cart_poles, wrapped
        row(
            cbf.system.name,
            seconds(lambda env_id=env_id: gym.make(env_id), 0.05) * 1e3,
            *side_by_side([stepper(env) for env in singles]) * 1e6,
            *side_by_side([stepper(env) for env in vectors]) / ROWS * 1e9,
            1 / frame_seconds(safegym.CBFSafetyWrapper(gym.make(env_id, render_mode="rgb_array"), cbf)),
        )


def jobs(cbf, size):
    """Calls whose work grows in proportion to `size`."""
    system, rng = cbf.system, np.random.default_rng(0)
    x, u = system.region.sample(size, rng), random_controls(system, size, rng)
    states, controls = torch.tensor(x, dtype=torch.float32), torch.tensor(u, dtype=torch.float32)
    safety, layer, labelled = (
        safegym.SafetyFilter(cbf),
        safegym.CBFLayer(cbf),
        Labelled.at(cbf, states, system.c(states)),
    )
    descent = Descent(cbf, Recipe(train={"focus": 0.5, "learning_rate": 1e-30}), 10**9)
    settings = {method: Search(method=method, steps=30, step=0.05, lookahead=0.3) for method in SEARCHES}
    envs = safegym.SystemVectorEnv(system, num_envs=size)
    controls.requires_grad_()
    return {
        "vector step": stepper(envs),
        "filter": lambda: safety(x, u),
        "admits": lambda: safety.admits(x),
        "CBFLayer and backward": lambda: layer(states, controls).sum().backward(),
        "20 training steps": lambda: descent.run(labelled, None, 20, size, torch.Generator()),
        "validation": lambda: validate(cbf, rng, size // 4),
    } | {method: lambda method=method: search(system, states[: size // 10], settings[method]) for method in SEARCHES}


def learning(plants, size=1000):
    print(f"\nMilliseconds for {size} states; the searches take a tenth of them, and validation a quarter.")
    row = table("System", *jobs(plants[0][1], 10), "save", "load")
    for _, cbf in plants:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "cbf.safetensors")
            storing = (
                (lambda cbf=cbf, path=path: cbf.save(path)),
                (lambda cbf=cbf, path=path: safegym.load_cbf(path, system=cbf.system)),
            )
            row(cbf.system.name, *(seconds(call, 0.02) * 1e3 for call in (*jobs(cbf, size).values(), *storing)))


def peak_bytes(call):
    """Of NumPy's, numba's and torch's allocations."""
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return peak + np.cumsum([0, *(event.self_cpu_memory_usage for event in events)]).max()


def growth(cbf, size=ROWS):
    row = table(f"{cbf.system.name}, {10 * size} states against {size}", "time, ×", "memory, ×")
    for (name, small), large in zip(jobs(cbf, size).items(), jobs(cbf, 10 * size).values(), strict=True):
        times = side_by_side([small, large])
        row(name, times[1] / times[0], float(peak_bytes(large) / peak_bytes(small)))


def several_barriers(plants, count=8):
    """Copies of one CBF that differ a little, so that nothing can be shared."""
    row = table("System", "one CBF, µs", f"{count} CBFs, times as long")
    for env_id, cbf in plants:
        calls, frozen = list(zip(*held_random_episodes(env_id, cbf), strict=True))[::25], cbf.frozen()
        copies = [dataclasses.replace(frozen, scale=frozen.scale * (1 + index / 1000)) for index in range(count)]
        one, many = side_by_side([partial(call_each, safegym.SafetyFilter(given), calls) for given in (cbf, copies)])
        row(cbf.system.name, one / len(calls) * 1e6, many / one)
