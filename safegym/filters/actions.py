"""What the single and the vector wrapper share: finding the CBF, filtering in an env's own units, and the report."""

import math
import os
from typing import Any

import gymnasium as gym
import numpy as np

from safegym.arrays import Flags, Floats
from safegym.cbf import identity, storage
from safegym.cbf.frozen import AnyCBF
from safegym.codegen.jit import kernel
from safegym.codegen.structs import Matrix, Vector
from safegym.envs.actions import Actions, ScaledActions, choice_actions
from safegym.envs.filterable import EnvModel
from safegym.filters.loop import ControlLoop
from safegym.filters.safety import SafetyFilter
from safegym.filters.status import FilterResult, FilterStatus
from safegym.systems import registry
from safegym.systems.scene import Scene
from safegym.systems.system import System

_PASSED = int(FilterStatus.PASSED)
_FLOAT32_ROUNDING = float(np.finfo(np.float32).eps)


def step_report(applied: Any, status: Any, value: Any, cost: Any, interventions: Any) -> dict[str, Any]:
    """What the wrappers add to an info, from NumPy's numbers or from columns of them. See `outcome_info` for why."""
    return {
        "applied_action": applied,
        "intervened": np.asarray(status != _PASSED),
        "filter_status": status,
        "cbf_value": value,
        "episode_cost": cost,
        "episode_interventions": interventions,
    }


def _for_another_plant(source: Any, plant: System, force: bool) -> tuple[Any, System | None]:
    """The CBF, and the system that it must match: none if its uncertainty covers the plant, or if that is forced."""
    cbf = source
    if isinstance(source, str | os.PathLike):
        try:
            cbf = storage.read(source, system=plant)
        except ValueError:
            cbf = storage.read(source, system=plant, any_constraint=True)
    if not isinstance(cbf, AnyCBF) or cbf.system is plant:
        return cbf, plant
    is_alike = all(len(getattr(plant, part)) == len(getattr(cbf.system, part)) for part in ("states", "controls"))
    return cbf, None if is_alike and (force or identity.covers(cbf.system, plant)) else plant


def filter_for(cbf: Any, system: System | None, dt: float | None, **options: Any) -> SafetyFilter:
    """The filter for an env's plant: with the given CBF, or else the shipped one."""
    if cbf is None:
        if system is None:
            raise ValueError("this env is not one of safegym's, so pass cbf=, trained for a System that models it")
        if not registry.is_built_in(system):
            raise ValueError(f"no CBF ships for {system.name}: pass cbf=, or train one: {identity.fit_command(system)}")
        cbf = system.name
    if system is not None and not isinstance(cbf, list | tuple):
        cbf, system = _for_another_plant(cbf, system, options.get("force", False))
    return SafetyFilter(cbf, dt, system=system, **options)


@kernel
def _to_controls(table: Matrix, actions: Vector, controls: Vector) -> None:
    """offset + gain·action, without the rounding that would take an action at its bound past the control's limit."""
    for i, action in enumerate(actions):
        offset, gain, lowest, highest, low, high = table[i % len(table)]
        control = offset + gain * action
        controls[i] = min(max(control, low), high) if lowest <= action <= highest else control


class ActionFilter:
    """A `ControlLoop` between an env's actions. Each kind of action space has its subclass; see `action_filter`."""

    def __init__(self, loop: ControlLoop, space: gym.Space[Any], actions: Actions, penalty: float) -> None:
        if not 0 <= penalty < math.inf:
            raise ValueError(f"penalty must be zero or positive, got {penalty}")
        self.loop, self.space, self.actions, self.penalty = loop, space, actions, penalty
        self._controls = loop.safety.system.control_set

    def read_one(self, action: Any) -> tuple[Any, np.dtype[Any]]:
        """One action as the env can take it, and the type in which to report it."""
        raise NotImplementedError

    def dtype_for(self, actions: Any) -> np.dtype[Any]:
        """The type in which to apply and report what takes the place of this array of actions."""
        raise NotImplementedError

    def to_control(self, action: Any) -> Floats:
        return self.actions.to_control(action)

    def __call__(
        self, state: Floats, action: Any, several: bool = False, rows: Any = ..., scene: Scene | None = None
    ) -> FilterResult:
        """The action to apply in place of each one given, its status and V. A passed action keeps its value."""
        control = self.to_control(action)
        safe, status, value = (
            self.loop.among(state, control) if several else self.loop(state, control, rows, scene=scene)
        )
        if control.ndim == 1 and status == _PASSED:
            return FilterResult(action, status, value)
        applied = self.actions.to_action(safe).astype(self.space.dtype)
        if control.ndim > 1:
            applied = np.where(status == _PASSED, action.T, applied.T).T
        return FilterResult(applied, status, value)

    def masks(self, state: Floats, several: bool = False, rows: Any = ..., scene: Scene | None = None) -> Flags:
        """Which choices would pass, (choices,) or a row for each plant; where none would, those applied instead."""
        if not self._controls.is_finite:
            raise TypeError(f"action_masks needs a system with choices, and {self.loop.safety.system.name} has none")
        choices, results = self._controls.vertices, []
        for choice in choices:
            trial, control = self.loop.fork(), np.tile(choice, (len(state), 1)) if self.loop.plants else choice.copy()
            results.append(trial.among(state, control) if several else trial(state, control, rows, scene=scene))
        passes = np.array([result.status == _PASSED for result in results]).T
        if (has_any := passes.any(-1, keepdims=True)).all():
            return passes
        applied = [(result.control[..., None, :] == choices).all(-1) for result in results]
        return np.where(has_any, passes, np.any(applied, 0))

    def cost_of(self, action: Any, applied: Any) -> Any:
        """The penalty: its weight times the mean squared correction, in normalised units."""
        wanted = self.to_control(action).clip(self._controls.low, self._controls.high)
        return self.penalty * np.square((wanted - self.to_control(applied)) / self._controls.half_range).mean(-1)


class _BoxFilter(ActionFilter):
    def __init__(self, loop: ControlLoop, space: gym.Space[Any], plant: EnvModel, penalty: float) -> None:
        controls, name = loop.safety.system.control_set, loop.safety.system.name
        if not isinstance(space, gym.spaces.Box) or space.shape != controls.low.shape or space.dtype.kind != "f":
            raise ValueError(
                f"the action space must be a float Box of {name}'s {len(controls.low)} controls, or Discrete with an "
                f"action for each of a system's choices; got {space}"
            )
        super().__init__(loop, space, actions := ScaledActions(plant.system, plant.normalize_actions), penalty)
        low, high = actions.to_action(controls.low), actions.to_action(controls.high)
        # The space's float32 bounds can lie a rounding error outside the limits.
        slop = 1e-6 * (abs(low) + abs(high))
        needed = controls.vertices if controls.is_finite else np.array([controls.low, controls.high])
        reached = actions.to_action(needed)
        if (space.low > reached + slop).any() or (space.high < reached - slop).any():
            raise ValueError(
                f"the env's actions, {space.low} to {space.high}, do not reach {name}'s "
                f"{'choices' if controls.is_finite else 'control limits'}, {needed.min(0)} to {needed.max(0)}, which "
                "the filter counts on"
            )
        self._table = np.stack([actions.offset, actions.gain, low - slop, high + slop, controls.low, controls.high], 1)
        self._shape, self._dtype = space.shape, space.dtype
        self._rounding = _FLOAT32_ROUNDING * np.maximum(abs(controls.low), abs(controls.high))

    def read_one(self, action: Any) -> tuple[Any, np.dtype[Any]]:
        given = np.asarray(action)
        if given.shape != self._shape:
            if given.shape or self._shape != (1,):
                raise ValueError(f"the action must have shape {self._shape}, got {given.shape}")
            action = np.array([action])
        return action, self.dtype_for(given)

    def dtype_for(self, actions: Any) -> np.dtype[Any]:
        # A passed action keeps its precision, and a corrected one is reported in the same type.
        return np.promote_types(actions.dtype, self._dtype)

    def to_control(self, action: Any) -> Floats:
        wanted = np.ascontiguousarray(action, float)
        control = np.empty(wanted.shape)
        _to_controls.unchecked(self._table, wanted.ravel(), control.ravel())
        return self._as_choices(control) if self._controls.is_finite else control

    def _as_choices(self, control: Floats) -> Floats:
        """The choice in place of each control that only float32's rounding keeps from it."""
        choices = self._controls.vertices
        is_same = (abs(control[..., None, :] - choices) <= self._rounding).all(-1)
        return np.where(is_same.any(-1, keepdims=True), choices[is_same.argmax(-1)], control)


class _DiscreteFilter(ActionFilter):
    def __init__(self, loop: ControlLoop, space: gym.spaces.Discrete[Any], plant: EnvModel, penalty: float) -> None:
        system = loop.safety.system
        super().__init__(loop, space, choice_actions(system, space), penalty)
        if not np.array_equal(system.vertices, plant.system.vertices):
            raise ValueError(
                f"the CBF's choices, {system.vertices.tolist()}, are not the env's, {plant.system.vertices.tolist()}"
            )
        self._dtype = np.dtype(space.dtype)

    def read_one(self, action: Any) -> tuple[Any, np.dtype[Any]]:
        return self._dtype.type(self.actions.read_one(action)), self._dtype

    def dtype_for(self, actions: Any) -> np.dtype[Any]:
        return self._dtype


def action_filter(loop: ControlLoop, space: gym.Space[Any], plant: EnvModel, penalty: float) -> ActionFilter:
    if isinstance(space, gym.spaces.Discrete):
        return _DiscreteFilter(loop, space, plant, penalty)
    return _BoxFilter(loop, space, plant, penalty)
