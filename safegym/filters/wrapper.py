"""`CBFSafetyWrapper`: any agent, one env, no violations."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from safegym.arrays import Flags
from safegym.cbf.storage import CBFSource, load_all
from safegym.envs.filterable import Filterable, Telemetry
from safegym.filters.actions import action_filter, filter_for, step_report
from safegym.filters.foreign import ForeignEnv, GetScene, GetState, read_state
from safegym.filters.loop import ControlLoop
from safegym.filters.margins import with_integration_margins
from safegym.filters.safety import SafetyFilter
from safegym.filters.stack import check_delivery, check_started, refuse_inner_wrappers
from safegym.filters.status import FilterStatus
from safegym.systems.scene import Scene
from safegym.systems.system import System, check_period

_CODES = tuple(map(np.int64, FilterStatus))
"""A vector env would gather enum members into an array of objects."""
_NO_COST, _NO_STEPS, _NO_BREACH = np.float64(0), np.int64(0), np.str_("")


def _period(given: float | None, own: Any) -> float:
    if given is None and own is None:
        raise ValueError("pass dt=, the seconds for which this env holds each action")
    if given is not None and isinstance(own, float) and not math.isclose(check_period(given), own, rel_tol=1e-6):
        raise ValueError(f"dt={given:g} differs from the env's own period, {own:g} s")
    return check_period(own if given is None else given)


class CBFSafetyWrapper(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Passes each action through a `SafetyFilter`, and starts episodes where the filter can keep them safe.

    Each step's info gains `applied_action`, `intervened`, `filter_status` and `cbf_value`, and the running totals
    `episode_cost` and `episode_interventions`. With a declared uncertainty, `breach` names a state that has left it.
    A reset reports the same keys, as zeros.

    Args:
        env: One of safegym's envs, or somebody else's, whose actions are then taken as physical controls, or in a
            Discrete space as the system's choices, in their order.
        cbf: A CBF, a file or a list of them. By default, the one shipped for the env's system.
        get_state: For somebody else's env: ``get_state(env)`` returns the system's state, or several rows of states.
        get_scene: For a system with a body: ``get_scene(env)`` returns the `Scene` around it now.
        dt: For somebody else's env: its control period in seconds.
        system: For somebody else's env with a CBF file of your own system: that system.
        check_model: With `get_state`: raise if the env's steps show that the system does not describe it.
        penalty: The reward loses this times the mean squared correction, in normalised units.
        options: `verify`, `alpha`, `margin`, `clearance`, `gap` and `force`, as for `SafetyFilter`. `force` also
            takes a CBF that was trained for another plant than the env's.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        cbf: CBFSource | Sequence[CBFSource] | None = None,
        *,
        get_state: GetState | None = None,
        get_scene: GetScene | None = None,
        dt: float | None = None,
        system: System | None = None,
        check_model: bool = True,
        penalty: float = 0.0,
        **options: Any,
    ) -> None:
        if not isinstance(env, gym.Env):
            raise TypeError(f"CBFSafetyWrapper takes one Gymnasium env, got {env!r}; see VectorCBFSafetyWrapper")
        given = {
            "cbf": cbf,
            "get_state": get_state,
            "get_scene": get_scene,
            "dt": dt,
            "system": system,
            "check_model": check_model,
        }
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, penalty=penalty, **given, **options)
        super().__init__(env)
        refuse_inner_wrappers(env)
        bare = self._bare = env.unwrapped
        self._plant: Filterable
        self._foreign: ForeignEnv | None = None
        if isinstance(bare, Filterable):
            model = bare.model()
            self.safety = filter_for(cbf, model.system, _period(dt, model.dt), **options)
            if system is not None:
                load_all(self.safety.cbfs, system)
            self._plant, self._estimate = bare, get_state
        elif get_state is None:
            raise ValueError(
                "this env is not one of safegym's: pass get_state=, such as lambda env: env.unwrapped.state"
            )
        else:
            self.safety = filter_for(cbf, system, _period(dt, getattr(bare, "dt", None)), **options)
            if self.safety.verify and None in (options.get("margin"), options.get("clearance")):
                # The margins are measured on the states that the first filter admits.
                widened = with_integration_margins(self.safety)
                self.safety = SafetyFilter(widened, self.safety.dt, system=system, **options)
            self._plant = self._foreign = ForeignEnv(env, get_state, get_scene, self.safety)
            self._estimate = None
        if (get_scene is None) == bool(self.safety.system.body) and (self._foreign or get_scene):
            name = self.safety.system.name
            raise ValueError(
                f"{name} has no body, so get_scene has no use"
                if get_scene
                else f"{name} has a body, so pass get_scene="
            )
        self._get_scene = get_scene
        self._loop = ControlLoop(self.safety)
        self._filter = action_filter(self._loop, env.action_space, self._plant.model(), penalty)
        # Declared bounds are watched instead.
        self._is_watched = bool(self.safety.system.uncertainty)
        self._check = None
        if get_state and check_model and not self._is_watched:
            # It imports scipy's optimisers, which take a quarter of a start.
            from safegym.filters.model_check import ModelCheck

            self._check = ModelCheck(self.safety.system, self.safety.dt)
        self._has_own_masks = env.has_wrapper_attr("action_masks")
        self._cost, self._interventions = _NO_COST, _NO_STEPS
        self._plant.show_filter(self.safety.values)
        self._plant.restrict_starts(self.safety.admits)

    def _scene(self) -> Scene | None:
        if not self.safety.system.body:
            return None
        scene = self._plant.scene() if self._get_scene is None else self._get_scene(self.env)
        return Scene() if scene is None and self._get_scene is None else scene

    def _telemetry(self) -> Telemetry:
        telemetry = self._plant.telemetry()
        if self._estimate is None:
            return telemetry
        return telemetry._replace(state=read_state(self._estimate, self.env, self.safety.system))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._cost, self._interventions = _NO_COST, _NO_STEPS
        self._loop.reset()
        observation, info = (self._foreign or self.env).reset(seed=seed, options=options)
        nothing = np.zeros(self._filter.actions.shape, self._filter.space.dtype)[()]
        report = step_report(nothing, _CODES[FilterStatus.PASSED], np.float64(0), self._cost, self._interventions)
        if self._is_watched:
            report["breach"] = _NO_BREACH
        return observation, info | report

    def action_masks(self) -> Flags:
        """For each of the system's choices, whether it would pass now, as sb3-contrib's MaskablePPO asks.

        Where none would, the mask holds what the filter would apply. It is cut down to the env's own mask, if the env
        has one and that leaves an action.
        """
        now = self._telemetry()
        check_started(now.steps)
        mask = self._filter.masks(now.state, several=now.state.ndim == 2, scene=self._scene())
        if self._has_own_masks and (both := mask & np.asarray(self.env.get_wrapper_attr("action_masks")(), bool)).any():
            return both
        return mask

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        action, dtype = self._filter.read_one(action)
        before, scene = self._telemetry(), self._scene()
        if scene is not None and self._bare.render_mode is not None:
            self._plant.note_path(self._loop.path(before.state, self._filter.to_control(action), scene))
        applied, status, value = self._filter(before.state, action, several=before.state.ndim == 2, scene=scene)
        sent = np.array(applied, dtype)[()]
        if self._bare.render_mode is not None:
            self._plant.note_filter(self._filter.to_control(action), self._filter.to_control(sent), status, value)
        observation, reward, terminated, truncated, info = (self._foreign or self.env).step(applied)
        after = self._telemetry()
        check_delivery(after.steps - before.steps == 1, np.asarray(after.action).tolist() == sent.tolist())
        if self._check is not None:
            self._check.add(before.state, self._filter.to_control(sent), after.state, is_first=before.steps == 0)

        info = self._plant.with_cost(info, after.state, scene)
        self._cost = self._cost + info.get("cost", 0.0)
        if status != FilterStatus.PASSED:
            self._interventions += 1
            if self._filter.penalty:
                reward = float(reward) - float(self._filter.cost_of(action, sent))
        report = step_report(sent, _CODES[status], np.float64(value), self._cost, self._interventions)
        if self._is_watched:
            report["breach"] = np.str_(self._loop.breach) if status == FilterStatus.UNSAFE else _NO_BREACH
        return observation, reward, terminated, truncated, info | report
