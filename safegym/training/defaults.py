"""Derive the settings that a recipe leaves open from the system itself."""

import math
from typing import Any

import numpy as np
import torch

from safegym.codegen.integrator import Stepping
from safegym.filters.assembly import MAX_STEPS
from safegym.systems.equations import significant
from safegym.systems.system import System
from safegym.training.recipe import Recipe, Search
from safegym.training.search import search
from safegym.training.time_scales import crash_time

_RESERVE, _OPPOSED_RESERVE = 0.03, 0.01
"""Against declared errors, the check's allowance does most of a reserve's work."""
_PULL = 0.3
_SMALL = 3
SPAN = 3
"""A backup mostly shows within this many of the recipe's horizons whether it saves a state."""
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
    """For a maximal CBF: a few times as long as a doomed state can put off its violation, under a search."""
    starts = torch.tensor(safe_samples(system, 512), dtype=torch.float32)
    shortest = max(4 * system.time_scale, crash_time(system, safe_samples(system, 512)))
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


def _shortest_look_ahead(system: System, dt: float) -> float:
    """The fit lengthens this to what its backup turns out to need, which is commonly a few times as long."""
    horizon = significant(max(crash_time(system, safe_samples(system, 512)), 4 * dt))
    if SPAN * horizon > MAX_STEPS * dt:
        raise ValueError(
            f"dt={dt:g} s is too short: {system.name}'s filter must look about {SPAN * horizon:.2g} s ahead, "
            f"and the limit is {MAX_STEPS:,} periods. Fit with dt={significant(horizon / 50):g}."
        )
    return horizon


def _for_a_filter(size: int, is_opposed: bool) -> dict[str, Any]:
    """The check covers for a blurred edge, and a small, smooth network makes the check quick."""
    tier = 0 if size <= _SMALL else 1 if size <= 7 else 2
    return {
        "reserve": _OPPOSED_RESERVE if is_opposed else _RESERVE,
        "network": {"hidden": ((32,) * 3, (64,) * 3, (64,) * 4)[tier]},
        "backup": {"hidden": ((32, 32), (32, 32), (64, 64))[tier], "steps": (360, 900, 3000)[tier]},
        "train": {"focus": 0.5, "caution": 0.5, "weight_decay": 0.05},
        "refine": {
            "rounds": (12, 30, 80)[tier],
            "rollouts": (6000, 10_000, 15_000)[tier],
            "steps": 200,
            "revisits": 0.2,
            "pull": _PULL,
            "false_safe_cost": 1.0,
        },
    }


def _for_the_largest_set(size: int, is_sharp: bool, is_enclosed: bool) -> dict[str, Any]:
    small = size <= _SMALL
    if is_sharp:
        # Kinks in V take depth, high frequencies, and many labels where it is wrong.
        depth, train, revisits = 5, {"focus": 0.03 if small else 0.05, "caution": 2.0, "weight_decay": 0.01}, 0.35
    else:
        depth, revisits = 3 if small else 4, 0.1
        train = {"focus": 0.03 if small else 0.15, "caution": 1.0, "weight_decay": 0.05}
    # A policy that must hold every state in range is learned link by link, which takes many short rounds.
    must_stabilise = is_enclosed and not small
    return {
        "reserve": 0.0,
        "network": {"hidden": (32 if small else 64,) * depth},
        "train": train,
        "refine": {
            "rounds": 8 * size**2 if must_stabilise else 30 if small else 50 if size <= 7 else 100,
            "rollouts": 2000 if small else 2500 if must_stabilise else 3000,
            "steps": 100 if must_stabilise else 200,
            "revisits": revisits,
            "pull": 0.0,
            "false_safe_cost": 15.0,
        },
    }


def complete(recipe: Recipe, system: System) -> Recipe:
    """The recipe with every open setting filled in. Times follow the plant's behaviour, and sizes its states."""
    size, dt, system = len(system.equations.sensed), recipe.dt or system.default_period, system.extended
    if recipe.maximal:
        horizon, sizes = (
            recipe.horizon or derive_horizon(system),
            _for_the_largest_set(size, recipe.sharp, system.enclosed),
        )
    else:
        horizon, sizes = recipe.horizon or _shortest_look_ahead(system, dt), _for_a_filter(size, system.is_opposed)
        if not system.equations.is_constrained:
            sizes["network"] = {"hidden": (4,)}
    step = recipe.search.step or significant(min(horizon / 40, system.time_scale / 2))
    steps = recipe.search.steps or min(60, math.ceil(horizon / step))
    nodes = recipe.search.width * len(system.vertices) * steps
    fine = recipe.validation.step or significant(min([dt / 4, *system.errors.lags[system.declared.lagging] / 2]))
    return (
        recipe.filled(dt=dt, horizon=horizon)
        .filled(**sizes)
        .filled(
            search={
                "labels": int(np.clip(_SEARCH_NODES // nodes, 1500, 10_000 if recipe.maximal else 2000)),
                "steps": steps,
                "step": step,
                "lookahead": significant(horizon / 15),
            },
            refine={"step": fine},
            validation={"horizon": horizon, "step": fine},
        )
    )


def rollout_stepping(recipe: Recipe, system: System) -> Stepping:
    assert recipe.refine.step is not None
    return Stepping(recipe.refine.step) if recipe.maximal else system.stepping(recipe.dt)
