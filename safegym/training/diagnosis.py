"""Say why a plant has no safe state, before a fit is spent on it where that can be known."""

import math

import numpy as np

from safegym.arrays import Floats
from safegym.systems.system import System

_FINITE = 'If it need be safe only for a while, fit with promise="horizon" and that time as the horizon.'


def _beyond(system: System, safe: Floats, index: int, direction: float) -> Floats:
    """The states, with one of them as far in a direction as it can go, or else just outside its range."""
    state, x = system.states[index], safe.copy()
    x[:, index] = (state.high if direction > 0 else state.low) + (
        0 if state.saturated else direction * 1e-3 * (state.high - state.low)
    )
    return x


@np.errstate(all="ignore")
def running_out(system: System, safe: Floats) -> str | None:
    """A state that moves one way whatever the controls are, until the constraint fails."""
    rates = system.f(safe)[..., None] + system.g(safe) @ system.vertices.T
    for index, state in enumerate(system.states):
        direction = np.sign(rates[0, index, 0])
        if state.periodic or not (direction * rates[:, index] > 0).all():
            continue
        edge = _beyond(system, safe, index, direction)
        still = system.f(edge)[:, index, None] + system.g(edge)[:, index] @ system.vertices.T
        slowest, usual = np.min(direction * still), np.median(direction * rates[:, index])
        if (system.c(edge) > 0).any() or not (state.saturated or slowest > 0.01 * usual):
            continue
        way = "rises" if direction > 0 else "falls"
        cause = f"no state of {system.name} is safe for ever: {state.name!r} only ever {way}"
        equations = system.equations
        if not any(part.has(equations.x[index]) for part in (equations.own_c, *equations.rates)):
            return f"{cause}, and its range is part of the constraint. If it may leave it, declare it enclosed=False."
        return f"{cause}, whatever the controls are, until the constraint fails. {_FINITE}"
    return None


def unwrapped_angle(system: System, safe: Floats) -> str | None:
    """A state that is an angle in all but its declaration. That dooms a plant that has to keep turning."""
    equations = system.equations
    for index, state in enumerate(system.states):
        is_walled = equations.c.has(equations.x[index]) and not equations.own_c.has(equations.x[index])
        if is_walled and math.isclose(state.high - state.low, math.tau, rel_tol=0.02):
            turned = safe + math.tau * (np.arange(len(system.states)) == index)
            if np.allclose(system.f(turned), system.f(safe)) and np.allclose(system.g(turned), system.g(safe)):
                return (
                    f"{system.name} cannot rest, nor turn full circle: the range of {state.name!r} is part of the "
                    f"constraint. Declare it as State.angle({state.name!r}), which wraps."
                )
    return None


def losses(system: System, ends: Floats, seconds: float) -> str:
    """Why no backup was found, given where its rollouts came to violate, and how late."""
    equations, width = system.equations, system.region.high - system.region.low
    nudged = equations.sampled([equations.c], (ends[:, None] + np.diag(1e-4 * width)).reshape(-1, len(width)))
    slopes = np.nan_to_num(abs(nudged.reshape(len(ends), -1) - system.c(ends)[:, None]))
    name = system.states[np.bincount(slopes.argmax(1)).argmax()].name
    if system.uncertainty:
        return (
            f"the fit found no safe state of {system.name} under its declared uncertainty: in the worst case the "
            f"constraint fails within {seconds:.2g} s, mostly through {name!r}. The errors may be too large for the "
            f"controls to overcome: fit without them to tell, and tighten the bounds that you can. {_FINITE}"
        )
    return (
        f"the fit found no safe state of {system.name}: under the best backup policy that it could learn, the "
        f"constraint fails within {seconds:.2g} s, mostly through {name!r}. Check that the controls can hold the "
        f"constraint at all; if they can, narrow the domain or raise backup.steps. {_FINITE}"
    )
