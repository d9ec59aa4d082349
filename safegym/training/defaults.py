"""Derive the settings that a recipe leaves open from the system itself."""

import math

import numpy as np
import torch

from safegym.codegen.integrator import Stepping
from safegym.systems.equations import significant
from safegym.systems.system import System
from safegym.training.recipe import Recipe, Search
from safegym.training.search import search

_RESERVE = 0.05
_PULL = 0.12
_SEARCH_NODES = 5e7
"""The first labels only start the refinement off, so their search gets a fixed budget."""


def safe_samples(system: System, count: int) -> np.ndarray:
    """Up to `count` evenly spread states at which c > 0."""
    for probes in (4 * count, 64 * count):
        x = system.region.spread(probes)
        x = x[system.c(x) > 0]
        if len(x) >= count:
            break
    if len(x) < 16:
        raise ValueError(
            f"{system.name}: the constraint is positive at only {len(x)} of {probes} states spread over the domain. "
            "It must be positive where the state is safe; check its sign, or narrow the domain."
        )
    return x[:count]


def constraint_scale(system: System) -> float:
    """The mean of c where it is positive: the unit in which the fit measures V."""
    return significant(system.c(safe_samples(system, 4096)).mean())


def derive_horizon(system: System) -> float:
    """A few times as long as a doomed state can put off its violation, under a search's best effort."""
    starts = torch.tensor(safe_samples(system, 512), dtype=torch.float32)
    shortest = 4 * system.time_scale
    for horizon in shortest * 1.5 ** np.arange(7):
        steps = int(np.clip(2 * horizon / system.time_scale, 40, 120))
        settings = Search(steps=steps, step=horizon / steps, lookahead=horizon / 12)
        violated = (system.c(search(system, starts, settings, trajectories=True).states) <= 0).cummax(1).values
        times = (~violated[violated[:, -1]]).sum(1).numpy() * horizon / steps
        if len(times) and np.mean(times > horizon / 2) <= 0.02:
            break
    # A plant that can always stop at once has no doomed states. A search that loses even the safe ones, as on a plant
    # that must be stabilised, makes the latest violations meaningless.
    if not len(times):
        return significant(shortest / 2)
    return significant(3 * np.quantile(times, 0.9) if len(times) > 0.9 * len(starts) else 1.5 * horizon)


def complete(recipe: Recipe, system: System) -> Recipe:
    """The recipe with every open setting filled in."""
    size = len(system.equations.relevant)
    horizon = recipe.horizon or derive_horizon(system)
    dt = recipe.dt or system.default_period
    step = recipe.search.step or significant(min(horizon / 40, system.time_scale / 2))
    steps = recipe.search.steps or min(60, math.ceil(horizon / step))
    nodes = recipe.search.width * len(system.vertices) * steps
    fine = recipe.validation.step or significant(dt / 4)
    small = size <= 3
    if not recipe.maximal:
        # A filter's check covers for a blurred edge, and a small, smooth network makes the check quick.
        depth, train, revisits = 4 if size > 7 else 3, {"focus": 0.5, "caution": 1.0, "weight_decay": 0.05}, 0.1
    elif recipe.sharp:
        # Kinks in V take depth, high frequencies, and many labels where it is wrong.
        depth, train, revisits = 5, {"focus": 0.03 if small else 0.05, "caution": 2.0, "weight_decay": 0.01}, 0.35
    else:
        depth, revisits = 3 if small else 4, 0.1
        train = {"focus": 0.03 if small else 0.15, "caution": 1.0, "weight_decay": 0.05}
    # A policy that must hold every state in range is learned link by link, which takes many short rounds.
    must_stabilise = system.enclosed and not small
    rounds = 4 * size**2 if must_stabilise else 15 if small else 25 if size <= 7 else 50
    if size > 9 and not (must_stabilise or recipe.maximal):
        # Many states leave room for rare, large errors in V, and the largest sets how far the check must look.
        rounds, revisits = 150, 0.25
    return recipe.filled(
        dt=dt,
        horizon=horizon,
        reserve=0.0 if recipe.maximal else _RESERVE,
        network={"hidden": (32 if small else 64,) * depth},
        search={
            "labels": int(np.clip(_SEARCH_NODES // nodes, 1500, 10_000)),
            "steps": steps,
            "step": step,
            "lookahead": significant(horizon / 15),
        },
        train=train,
        refine={
            "rounds": rounds * (2 if recipe.maximal else 1),
            "rollouts": 2000 if small else 2500 if must_stabilise else 3000,
            "steps": 100 if must_stabilise else 200,
            "step": fine,
            "revisits": revisits,
            "pull": 0.0 if recipe.maximal else _PULL,
            "false_safe_cost": 15.0 if recipe.maximal else 10.0,
        },
        validation={"horizon": horizon, "step": fine},
    )


def rollout_stepping(recipe: Recipe, system: System) -> Stepping:
    """A filter's CBF is labelled by the very backup policy that the filter will run."""
    assert recipe.refine.step is not None
    return Stepping(recipe.refine.step) if recipe.maximal else system.stepping(recipe.dt)


def validation_stepping(recipe: Recipe) -> Stepping:
    assert recipe.validation.step is not None
    return Stepping(recipe.validation.step)
