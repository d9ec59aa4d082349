"""Somebody else's env, adapted to the interface that the safety wrapper uses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Floats
from safegym.envs.filterable import EnvModel, Filterable, Telemetry
from safegym.filters.safety import SafetyFilter
from safegym.filters.stack import layers
from safegym.systems.scene import Scene
from safegym.systems.system import System

GetState = Callable[[gym.Env[Any, Any]], ArrayLike]
GetScene = Callable[[gym.Env[Any, Any]], Scene]
Reset = tuple[Any, dict[str, Any]]
_RESET_ATTEMPTS = 10_000
_REPEATS = 100
"""A start that comes out the same so many times running is the only one."""


def read_state(get_state: GetState, env: gym.Env[Any, Any], system: System) -> Floats:
    if (given := get_state(env)) is None:
        raise ValueError("get_state returned None: it must return the state, and the env must have been reset")
    state = np.array(given, float, ndmin=1)
    # An empty list is no rows.
    return state if state.size else np.empty((0, len(system.states)))


class _Start(NamedTuple):
    result: Reset
    state: Floats
    accepted: bool


class _Probe(gym.Wrapper[Any, Any, Any, Any]):
    """Sits directly on the bare env. It notes what reaches it, and lets the adapter choose its start."""

    def __init__(self, env: gym.Env[Any, Any], adapter: ForeignEnv) -> None:
        super().__init__(env)
        self._adapter, self.steps = adapter, 0
        self.action: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        self.steps = 0
        return self._adapter.reset_bare(seed, options)

    def step(self, action: Any) -> Any:
        self.steps, self.action = self.steps + 1, np.array(action)
        # A copy, since some envs scale their action in place. A discrete one stays a number, which can be a key.
        return self.env.step(self.action.copy()[()])

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec


class ForeignEnv(Filterable):
    """Steps and resets `env`, whose actions are physical controls or choices, and whose state `get_state` reads."""

    def __init__(
        self, env: gym.Env[Any, Any], get_state: GetState, get_scene: GetScene | None, safety: SafetyFilter
    ) -> None:
        self._get_scene = get_scene
        self._env, self._get_state, self._model = env, get_state, EnvModel(safety.system, safety.dt, False)
        self._constrained = list(dict.fromkeys(cbf.system for cbf in safety.cbfs))
        self._innermost = [None, *layers(env)][-1]
        self._probe = _Probe(env.unwrapped, self)
        self._bare_start: _Start | None = None
        self._wrappers_set_state = False

    def model(self) -> EnvModel:
        return self._model

    def telemetry(self) -> Telemetry:
        state = read_state(self._get_state, self._env, self._model.system)
        return Telemetry(state, self._probe.steps, self._probe.action)

    def scene(self) -> Scene | None:
        return None if self._get_scene is None else self._get_scene(self._env)

    def with_cost(self, info: dict[str, Any], state: Floats, scene: Scene | None) -> dict[str, Any]:
        cost = info.get("cost", 0.0)
        if state.size and self._violates(state, scene):
            # The larger of the two keeps the env's own cost, and counts once a violation that both see.
            cost = np.maximum(cost, 1.0)
        return info | {"cost": np.float64(cost) if np.isscalar(cost) else cost}  # type: ignore[arg-type]

    def _violates(self, state: Floats, scene: Scene | None) -> bool:
        if not np.isfinite(state).all():
            return True
        own = self._model.system
        x = own.region.checked(state)
        if own.body and scene is not None and scene.distance(x[own.region.position], self._model.dt) < own.body.radius:
            return True
        return any(system.c(x).min() < 0 for system in self._constrained)

    def _probed(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Call the env with the probe beneath its wrappers, and leave them as they were."""
        if self._innermost is None:
            return getattr(self._probe, method)(*arguments, **keywords)
        bare = self._probe.env = self._innermost.env
        self._innermost.env = self._probe
        try:
            return getattr(self._env, method)(*arguments, **keywords)
        finally:
            self._innermost.env = bare

    def step(self, action: Any) -> Any:
        return self._probed("step", action)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        """Reset until the start is admitted.

        The repeats happen beneath the env's wrappers, which would count each as an episode. They go through the
        wrappers only if those have a part in the state.
        """
        self._bare_start = None
        result: Reset = self._probed("reset", seed=seed, options=options)
        start = self._bare_start
        if start is None or not np.array_equal(start.state, self.telemetry().state):
            self._wrappers_set_state |= start is not None and not start.accepted
            start = self._redraw(result, lambda: self._probed("reset", options=options), bool(options))
            result = start.result
        if not start.accepted:
            system = self._model.system
            raise ValueError(
                "the filter admits none of this env's starts, such as "
                f"{system.region.describe(np.atleast_2d(start.state)[0])}; check that get_state gives "
                f"{system.name}'s states in this order, and that the env can start where it is safe"
            )
        observation, info = result
        return observation, info if "cost" in info else info | {"cost": np.float64(0)}

    def reset_bare(self, seed: int | None, options: dict[str, Any] | None) -> Reset:
        bare = self._probe.env
        result = bare.reset(seed=seed, options=options)
        if self._wrappers_set_state:
            return result
        try:
            self._is_admitted(self.telemetry().state)
        except Exception:
            # `get_state` may read a wrapper that is still to be reset. Any other fault comes up again in `reset`.
            return result
        self._bare_start = self._redraw(result, lambda: bare.reset(options=options), bool(options))
        return self._bare_start.result

    def _is_admitted(self, state: Floats) -> bool:
        return self.admits is None or not state.size or bool(np.all(self.admits(state, scene=self.scene())))

    def _redraw(self, result: Reset, reset: Callable[[], Reset], has_options: bool) -> _Start:
        state, repeats = self.telemetry().state, 0
        for _ in range(_RESET_ATTEMPTS):
            # A start that comes out the same twice was forced by the options.
            if self._is_admitted(state) or (has_options and repeats):
                return _Start(result, state, True)
            if repeats == _REPEATS:
                break
            result, previous, state = reset(), state, self.telemetry().state
            repeats = repeats + 1 if np.array_equal(state, previous) else 0
        return _Start(result, state, False)
