"""`CBFSafetyWrapper`: any agent, one env, no violations."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from safegym.cbf.storage import CBFSource
from safegym.envs.single import Receipt, SystemEnv
from safegym.filters.actions import ActionFilter, filter_for
from safegym.filters.foreign import integration_margins
from safegym.filters.stack import Tap, check_receipt, refuse_action_wrappers
from safegym.filters.status import FilterStatus
from safegym.systems.system import System, check_period

_RESET_ATTEMPTS = 10_000


class CBFSafetyWrapper(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Passes each action through a `SafetyFilter`, and starts episodes where the filter can keep them safe.

    Each step's info gains `applied_action`, `intervened`, `filter_status` and `cbf_value`, and the running totals
    `episode_cost` and `episode_interventions`.

    Args:
        env: One of safegym's envs, or somebody else's, whose actions are then taken as physical controls.
        cbf: A CBF, a file or a list of them. By default, the one shipped for the env's system.
        get_state: For somebody else's env: ``get_state(env)`` returns the system's state, or several rows of states.
        dt: For somebody else's env: its control period in seconds.
        system: For somebody else's env with a CBF file of your own system: that system.
        penalty: The reward loses this times the mean squared correction, in normalised units.
        options: `verify`, `alpha`, `margin`, `clearance` and `force`, as for `SafetyFilter`.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        cbf: CBFSource | Sequence[CBFSource] | None = None,
        *,
        get_state: Callable[[gym.Env[Any, Any]], ArrayLike] | None = None,
        dt: float | None = None,
        system: System | None = None,
        penalty: float = 0.0,
        **options: Any,
    ) -> None:
        if not isinstance(env, gym.Env):
            raise TypeError(f"CBFSafetyWrapper takes one Gymnasium env, got {env!r}; see VectorCBFSafetyWrapper")
        given = {"cbf": cbf, "get_state": get_state, "dt": dt, "system": system, "penalty": penalty}
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **given, **options)
        super().__init__(env)
        refuse_action_wrappers(env)
        plant: Any = env.unwrapped
        self._plant, self._picks_starts = plant, isinstance(plant, SystemEnv)
        is_foreign, period = not hasattr(plant, "receipt"), getattr(plant, "dt", None)
        if is_foreign and get_state is None:
            raise ValueError(
                "this env is not one of safegym's: pass get_state=, such as lambda env: env.unwrapped.state"
            )
        if dt is None and period is None:
            raise ValueError("pass dt=, the seconds for which this env holds each action")
        if dt is not None and isinstance(period, float) and not math.isclose(check_period(dt), period, rel_tol=1e-6):
            raise ValueError(f"dt={dt:g} differs from the env's own period, {period:g} s")

        self.safety = filter_for(cbf, system if is_foreign else plant.system, period if dt is None else dt, **options)
        if is_foreign and self.safety.verify:
            # The margins are measured on the states that the first filter admits.
            widened = integration_margins(self.safety) | options
            self.safety = filter_for(self.safety.cbfs, None, self.safety.dt, **widened)
        self._filter = ActionFilter(self.safety, env.action_space, not is_foreign and plant.normalize_actions, penalty)
        self._get_state, self._tap = get_state, Tap.under(self) if is_foreign else None
        self._action_shape, self._cost, self._interventions = env.action_space.shape, 0.0, 0
        if not is_foreign:
            plant.show_filter(self.safety.values)
        if self._picks_starts:
            plant.restrict_starts(self.safety.admits)

    def _receipt(self) -> Receipt:
        receipt = self._plant.receipt if self._tap is None else Receipt(None, self._tap.steps, self._tap.last_action)
        if self._get_state is None:
            return receipt
        return receipt._replace(state=np.array(self._get_state(self.env), float, ndmin=1))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._cost, self._interventions = 0.0, 0
        result = self.env.reset(seed=seed, options=options)
        if self._picks_starts:
            return result
        previous = None
        for _ in range(_RESET_ATTEMPTS):
            state = self._receipt().state
            # A start that comes out the same twice was forced by the options.
            if np.all(self.safety.admits(state)) or (options and np.array_equal(state, previous)):  # type: ignore[arg-type]
                return result
            previous, result = state, self.env.reset(options=options)
        raise ValueError(
            f"the filter admits none of {_RESET_ATTEMPTS} starts of this env; check get_state and the system"
        )

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if (shape := np.shape(action)) != self._action_shape:
            if shape or self._action_shape != (1,):
                raise ValueError(f"the action must have shape {self._action_shape}, got {shape}")
            action = np.array([action])
        before = self._receipt()
        applied, status, value = self._filter(before.state, action, several=before.state.ndim == 2)
        sent = np.array(applied)
        if self._tap is None and self._plant.render_mode is not None:
            self._plant.note_filter(self._plant.to_control(action), self._plant.to_control(sent), status, value)
        observation, reward, terminated, truncated, info = self.env.step(applied)
        after = self._receipt()
        check_receipt(after.steps - before.steps == 1, np.asarray(after.action).tolist() == sent.tolist())

        intervened = status != FilterStatus.PASSED
        self._cost += info.get("cost", 0.0)
        self._interventions += intervened
        if intervened and self._filter.penalty:
            reward = float(reward) - float(self._filter.cost_of(action, sent))
        info = info | {"applied_action": sent, "intervened": intervened, "filter_status": status, "cbf_value": value}
        info |= {"episode_cost": self._cost, "episode_interventions": self._interventions}
        return observation, reward, terminated, truncated, info
