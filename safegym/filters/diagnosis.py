"""The likely cause when a model does not describe an env: the one common mistake whose undoing explains the steps."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Floats
from safegym.codegen.integrator import Stepping
from safegym.envs.actions import ChoiceActions
from safegym.filters.transitions import Transitions, predicted_change
from safegym.systems.system import System

_FACTORS = (0.01, 0.1, 0.2, 0.25, 1 / 3, 0.4, 0.5, 2, 2.5, 3, 4, 5, 10, 100)
_FEW_CHOICES, _MOST_CHOICES_SWAPPED = 4, 16
_EXPLAINED = 0.25
"""The share of the squared error that a cause may leave."""


class _Mistake(NamedTuple):
    """The true state is ``reported @ states``, the true control ``sent @ controls`` and the true period dt·`time`."""

    cause: str
    states: Floats
    controls: Floats
    time: float = 1.0
    choices: tuple[int, ...] = ()
    """If given, the choice that the env applies in place of each."""


def _scaled(size: int, index: int, factor: float) -> Floats:
    return np.diag(np.where(np.arange(size) == index, factor, 1.0))


def _swaps(names: list[str]) -> Iterator[tuple[str, Floats]]:
    for i, j in itertools.combinations(range(len(names)), 2):
        matrix = np.eye(len(names))
        matrix[[i, j]] = matrix[[j, i]]
        yield f"{names[i]!r} and {names[j]!r} swapped", matrix


def reorderings(system: System) -> list[tuple[int, ...]]:
    """The wrong orders in which an env may have the choices: all for a few, or else the reverse and single swaps."""
    numbers = range(len(system.vertices) if system.control_set.is_finite else 0)
    if len(numbers) <= _FEW_CHOICES:
        return list(itertools.permutations(numbers))[1:]
    pairs = itertools.combinations(numbers if len(numbers) <= _MOST_CHOICES_SWAPPED else (), 2)
    return [tuple(numbers[::-1]), *(tuple({i: j, j: i}.get(k, k) for k in numbers) for i, j in pairs)]


def reordered(system: System, controls: Floats, order: ArrayLike) -> Floats:
    """The controls that an env applies if its action i is ``choices[order[i]]``. `order` may have several rows."""
    return system.vertices[np.take(order, ChoiceActions(system).to_action(controls), -1)]


def _mistakes(system: System, dt: float) -> Iterator[_Mistake]:
    """The commonest first, since the first wins a tie."""
    states, controls = system.region.names, [control.name for control in system.controls]
    same_x, same_u = np.eye(len(states)), np.eye(len(controls))
    for order in reorderings(system):
        cause = f"the env's actions apply {system.name}'s choices in the order {', '.join(map(str, order))}"
        yield _Mistake(cause, same_x, same_u, choices=order)
    effects = {-1.0: "negates {}", 0.0: "ignores {}"} | {k: f"scales {{}} by about {k:.2g}" for k in _FACTORS}
    for factor, effect in effects.items():
        yield _Mistake(f"the env {effect.format('the actions')}", same_x, factor * same_u)
    for swap, matrix in _swaps(states):
        yield _Mistake(f"get_state has {swap}", matrix, same_u)
    for i, name in enumerate(states):
        yield _Mistake(f"get_state has the sign of {name!r} flipped", _scaled(len(states), i, -1), same_u)
    for factor in _FACTORS:
        yield _Mistake(f"a step lasts about {factor * dt:.2g} s, not dt={dt:g}", same_x, same_u, factor)
    for swap, matrix in _swaps(controls):
        yield _Mistake(f"the env has the controls {swap}", same_x, matrix)
    for (j, name), (factor, effect) in itertools.product(enumerate(controls), effects.items()):
        yield _Mistake(f"the env {effect.format(f'the control {name!r}')}", same_x, _scaled(len(controls), j, factor))
    for (i, name), factor in itertools.product(enumerate(states), (*_FACTORS, math.degrees(1), 1000)):
        cause = f"get_state gives {name!r} in other units, about {factor:.3g} times the model's"
        yield _Mistake(cause, _scaled(len(states), i, 1 / factor), same_u)


def likely_cause(system: System, stepping: Stepping, steps: Transitions, index: int, scales: Floats) -> str:
    """Why state `index` does not move as predicted. Errors are compared in units of each state's scale."""
    still = (steps.before == steps.after).all(0)
    if still[index]:
        names = "state" if still.all() else repr(system.region.names[index])
        return f"get_state returns a constant {names}, not the env's present one, or the actions have no effect"

    on_time_or_late = np.array([steps.controls, np.roll(steps.controls, 1, 0)])

    def error(mistake: _Mistake) -> float:
        before, after = steps.before @ mistake.states, steps.after @ mistake.states
        held = stepping._replace(period=stepping.period * mistake.time)
        controls = on_time_or_late @ mistake.controls
        if mistake.choices:
            controls = reordered(system, controls, mistake.choices)
        gap = system.region.change(before, after) - predicted_change(system, held, before, controls)
        # Back in the reported units, so that shrinking a state does not shrink its error.
        squares = np.square(gap @ np.linalg.inv(mistake.states) / scales).sum(-1)
        return float(np.nan_to_num(np.quantile(squares, 0.75, axis=1), nan=np.inf).min())

    best = _Mistake(
        "the system's equations or parameters are not the env's, or get_state does not give "
        f"{', '.join(system.region.names)} in this order and in the model's units",
        np.eye(len(system.states)),
        np.eye(len(system.controls)),
    )
    bar = _EXPLAINED * error(best)
    for mistake in _mistakes(system, stepping.period):
        if (left := error(mistake)) < bar:
            best, bar = mistake, 0.9 * left
    return best.cause
