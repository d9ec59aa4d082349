"""Driving an env with random steps, to log flights."""

import math
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from safegym.arrays import Floats
from safegym.envs.actions import Actions, ScaledActions, choice_actions
from safegym.envs.simulated import Simulated
from safegym.filters.foreign import GetState
from safegym.identification.logs import Logs
from safegym.systems.system import System, check_period

_LONGEST_FLIGHT, _LEAST_FLIGHTS = 200, 8
_BRIEF, _LEAST_REACH = 12, 0.15
"""After a flight of fewer steps the controls are gentler, down to this share of their range."""
_HOLDS = 1, 2, 3, 5, 8, 13, 21
"""Short holds show the delay and the lag, and long ones the gains."""


def _period(system: System, env: gym.Env[Any, Any], dt: float | None) -> float:
    own = getattr(env.unwrapped, "dt", None)
    if not isinstance(own, float):
        if dt is None and system.dt is None:
            raise ValueError("pass dt=, the seconds for which this env holds each action")
        return check_period(system.dt if dt is None else dt)
    if dt is not None and not math.isclose(check_period(dt), own, rel_tol=1e-6):
        raise ValueError(f"dt={dt:g} differs from the env's own period, {own:g} s")
    return own


def _meaning(system: System, space: gym.Space[Any]) -> Actions:
    """What the actions of somebody else's env mean. A space that does not fit the system is refused."""
    if isinstance(space, gym.spaces.Discrete):
        return choice_actions(system, space)
    if not isinstance(space, gym.spaces.Box) or space.shape != (len(system.controls),):
        raise ValueError(
            f"the action space must be a Box of {system.name}'s {len(system.controls)} controls, or Discrete with an "
            f"action for each of its choices, got {space}"
        )
    return ScaledActions(system, normalized=False)


def _actions(system: System, env: gym.Env[Any, Any], rng: np.random.Generator, reach: float) -> Iterator[Any]:
    """Within the share `reach` of the control set. Half are at a vertex, as a filter's are."""
    space, bare, controls = env.action_space, env.unwrapped, system.control_set
    while True:
        if isinstance(space, gym.spaces.Box):
            inner = controls.nearest(rng.uniform(controls.low, controls.high)[None])[0]
            control = rng.choice(controls.vertices) if rng.random() < 0.5 else inner
            if not controls.is_finite:
                control = control + (1 - reach) * (controls.vertices.mean(0) - control)
            action: Any = bare.to_action(control) if isinstance(bare, Simulated) else control
            action = action.clip(space.low, space.high).astype(space.dtype)
        else:
            space.seed(int(rng.integers(2**31)))
            action = space.sample()
        yield from [action] * rng.choice(_HOLDS)


def drive(
    system: System, env: gym.Env[Any, Any], get_state: GetState | None, dt: float | None, steps: int, seed: int
) -> Logs:
    """Log `steps` steps. A flight ends with its episode, or where it leaves the domain."""
    bare, rng = env.unwrapped, np.random.default_rng(seed)
    own = bare if isinstance(bare, Simulated) else None
    if get_state is None and own is None:
        raise ValueError("this env is not one of safegym's: pass get_state=, such as lambda env: env.unwrapped.state")
    period, meaning = _period(system, env, dt), _meaning(system, env.action_space)

    def state() -> Floats:
        x = np.array(own.telemetry().state if own and not get_state else get_state(env), float, ndmin=1)  # type: ignore[misc]
        if x.shape != system.region.low.shape:
            raise ValueError(f"the env's state has shape {x.shape}, but needs to be {', '.join(system.region.names)}")
        return x

    def applied(action: Any, info: dict[str, Any]) -> Floats:
        """A safety wrapper may have replaced the action."""
        if own:
            return own.to_control(own.telemetry().action)
        return meaning.to_control(info.get("applied_action", action))

    states, controls, reach, left = [], [], 1.0, steps
    while left > 0:
        env.reset(seed=int(rng.integers(2**31)))
        xs, us, actions = [state()], [], _actions(system, env, rng, reach)
        for _ in range(min(left, _LONGEST_FLIGHT, math.ceil(steps / _LEAST_FLIGHTS))):
            action, left = next(actions), left - 1
            # A copy, since some envs scale their action in place.
            _, _, terminated, truncated, info = env.step(action.copy())
            # The step of a crash may hold an impact, which no model is meant to predict.
            if terminated:
                break
            xs.append(state())
            us.append(applied(action, info))
            if truncated or not system.region.contains(xs[-1]):
                break
        reach = float(np.clip(reach * (0.8 if len(us) < _BRIEF else 1.5), _LEAST_REACH, 1))
        states.append(np.array(xs))
        controls.append(np.reshape(us, (-1, len(system.controls))))
    return Logs(system, states, controls, period, from_reset=True)
