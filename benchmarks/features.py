"""Model error, identification, scenes, choices, barriers and export, mostly on plants that are not built in.

Each job is a function of a size, and gives the call to time.
"""

import itertools
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from interfaces import peak_bytes, stepper
from timing import seconds, side_by_side, table

import safegym
from safegym.agents.hostile import random_controls
from safegym.export import c
from safegym.filters.status import FilterStatus

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from cart_pole_discrete import GymCartPole
from robots import Pendulum

ERRORS = {"actuators": 0.1, "noise": {"theta": 0.002, "omega": 0.01}, "delay": 1, "lag": 0.05}
ROWS, CASES = 2000, 200


@cache
def fitted(kind):
    if kind == "hand-written":
        return safegym.Barrier(Pendulum(), lambda x: 0.1 - abs(x.theta + x.omega / 4), backup=fitted("exact"))
    system = {"exact": Pendulum, "uncertain": lambda: Pendulum(uncertainty=ERRORS), "choices": GymCartPole}[kind]()
    return safegym.VertexCBFTrainer(system, dt=system.dt or 0.05, progress=False, seed=1).fit()


def admitted(safety, count):
    """Admitted states and random controls. Fewer than `CASES` are repeated, so that every size has the same mix."""
    rng = np.random.default_rng(0)
    x = safety.system.region.sample(100 * CASES, rng)
    x = x[safety.admits(x)][:CASES]
    rows = np.arange(count) % len(x)
    return x[rows], random_controls(safety.system, len(x), rng)[rows]


def calling(kind, size, method="__call__"):
    """Through a loop, which serves an uncertain plant too. It starts afresh, since the states are not a path."""
    safety = safegym.SafetyFilter(fitted(kind))
    loop = safegym.ControlLoop(safety, plants=size if size > 1 else None)
    cases = itertools.cycle([admitted(safety, size)] if size > 1 else zip(*admitted(safety, CASES), strict=True))
    call = getattr(loop if safety.system.uncertainty else safety, method)
    return (lambda: (loop.reset(), call(*next(cases)))) if safety.system.uncertainty else lambda: call(*next(cases))


def wrapped(kind, size):
    safety = safegym.SafetyFilter(cbf := fitted(kind))
    if size == 1:
        return safegym.CBFSafetyWrapper(safegym.SystemEnv(safety.system, dt=safety.dt), cbf)
    return safegym.VectorCBFSafetyWrapper(safegym.SystemVectorEnv(safety.system, num_envs=size, dt=safety.dt), cbf)


def stepping(kind, size):
    return stepper(wrapped(kind, size))


def masking(size):
    stepper(env := wrapped("choices", size))
    return env.action_masks


def through_the_layer(kinds, size):
    layer = safegym.CBFLayer([fitted(kind) for kind in kinds])
    x, u = (torch.tensor(part, requires_grad=True) for part in admitted(safegym.SafetyFilter(fitted("exact")), size))
    return lambda: layer(x, u).sum().backward()


def among_points(size):
    """A ring of points, with the scene's construction."""
    safety, angles = safegym.SafetyFilter("Rover"), np.linspace(0, 2 * np.pi, size)
    points = 1.5 * np.c_[np.cos(angles), np.sin(angles)]

    def call():
        assert safety([0, 0, 0, 1.0], [1.0, 0], scene=safegym.Scene(points)).status != FilterStatus.UNSAFE

    return call


def navigating(size):
    if size == 1:
        return stepper(safegym.CBFSafetyWrapper(gym.make("safegym/Rover-v0")))
    return stepper(safegym.VectorCBFSafetyWrapper(gym.make_vec("safegym/Rover-v0", size)))


def identifying(size):
    env = safegym.SystemEnv(Pendulum(uncertainty=ERRORS), dt=0.05)
    return lambda: safegym.identify(Pendulum(), env, steps=size, quiet=True)


def run():
    jobs = {
        **{f"{kind}: call": (partial(calling, kind), 1, ROWS) for kind in ("exact", "uncertain", "choices")},
        "hand-written: call": (partial(calling, "hand-written"), 1, ROWS),
        **{f"{kind}: wrapped step": (partial(stepping, kind), 1, ROWS) for kind in ("exact", "uncertain", "choices")},
        "hand-written: wrapped step": (partial(stepping, "hand-written"), 1, ROWS),
        "choices: action_masks": (masking, 1, ROWS),
        "hand-written: CBFLayer and backward": (partial(through_the_layer, ["hand-written"]), 1, ROWS),
        "two barriers: CBFLayer and backward": (partial(through_the_layer, ["exact", "hand-written"]), 1, ROWS),
        "Rover: wrapped step": (navigating, 1, ROWS // 10),
        "Rover: call, by points": (among_points, 36, 10_000),
        "identify, by steps": (identifying, 500, 2000),
    }
    row = table("Job", "Small: size", "µs", "Large: size", "µs", "Ten times as large: time, ×", "memory, ×")
    for name, (job, small, large) in jobs.items():
        calls = job(large), job(10 * large)
        times, peaks = side_by_side(calls), [peak_bytes(call) for call in calls]
        growth = times[1] / times[0], float(peaks[1] / peaks[0])
        row(name, small, seconds(job(small)) * 1e6, f"{large:,}", times[0] * 1e6, *growth)

    row = table("Job", "ms")
    row("explain", seconds(calling("exact", 1, "explain")) * 1e3)
    with tempfile.TemporaryDirectory() as folder:
        for target in ("x86-64", "cortex-m7"):
            export = partial(c.write, fitted("exact"), folder, target=target)
            row(f"export to C for {target}, after the first", seconds(export) * 1e3)
