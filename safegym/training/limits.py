"""The most that one fit may be asked for, where several settings multiply. A single one's limit stands beside it."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from safegym.filters.assembly import MAX_STEPS


class Demand(NamedTuple):
    settings: str
    """The settings that make it, as a formula."""
    amount: float
    limit: float
    unit: str


def _demands(recipe: Any) -> Iterator[Demand]:
    """A setting that is still open counts as its least; the recipe is checked again once it is filled."""
    search, train, refine, validation = recipe.search, recipe.train, recipe.refine, recipe.validation

    def steps(horizon: float | None, step: float | None) -> float:
        return horizon / step if horizon and step else 1

    for name, hidden in (("network.hidden", recipe.network.hidden), ("backup.hidden", recipe.backup.hidden)):
        weights = sum(inputs * outputs for inputs, outputs in itertools.pairwise(hidden or ()))
        yield Demand(name, weights, 1e6, "weights between hidden layers")

    step, rollout = (
        ("refine.step", steps(recipe.horizon, refine.step))
        if recipe.maximal
        else ("dt", steps(recipe.horizon, recipe.dt))
    )
    # A filter's check follows its backup policy over the whole horizon within one control period.
    yield Demand(f"horizon / {step}", rollout, 1e5 if recipe.maximal else MAX_STEPS, "steps in a rollout")
    validated = steps(validation.horizon, validation.step)
    yield Demand("validation.horizon / validation.step", validated, 1e5, "steps in a rollout")
    yield Demand("validation.samples × the steps in a rollout", validation.samples * validated, 1e10, "steps")

    rounds = refine.rounds or 0
    yield Demand("train.steps + refine.rounds × refine.steps", train.steps + rounds * (refine.steps or 1), 1e7, "steps")
    rolled_out = rounds * (refine.rollouts or 1) * rollout
    yield Demand("refine.rounds × refine.rollouts × the steps in a rollout", rolled_out, 1e11, "steps")

    nodes = search.width * (search.steps or 1)
    yield Demand("search.width × search.steps", nodes, 1e7, "nodes for each label")
    yield Demand("search.labels × search.width × search.steps", (search.labels or 1) * nodes, 1e12, "nodes")


def require_within(recipe: Any) -> None:
    """Refuse a recipe that would run out of memory or never end."""
    for settings, amount, limit, unit in _demands(recipe):
        if amount > limit:
            raise ValueError(f"{settings} comes to {amount:,.0f} {unit}, and the limit is {limit:,.0f}")
