"""What the single and the vector wrapper share: finding the CBF, filtering in an env's own units, and the report."""

import math
import os
from typing import Any

import gymnasium as gym
import numpy as np

from safegym.arrays import Floats
from safegym.cbf import identity, storage
from safegym.cbf.frozen import AnyCBF
from safegym.codegen.jit import kernel
from safegym.codegen.structs import Matrix, Vector
from safegym.filters.loop import ControlLoop
from safegym.filters.safety import SafetyFilter
from safegym.filters.status import FilterResult, FilterStatus
from safegym.systems import registry
from safegym.systems.scene import Scene
from safegym.systems.system import System

_PASSED = int(FilterStatus.PASSED)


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
    """A `ControlLoop` between actions, where a control is offset + gain·action."""

    def __init__(
        self, loop: ControlLoop, space: gym.Space[Any], plant: System, normalized: bool, penalty: float
    ) -> None:
        controls, system = loop.safety.system.control_set, loop.safety.system
        if not isinstance(space, gym.spaces.Box) or space.shape != controls.low.shape or space.dtype.kind != "f":
            raise ValueError(
                f"the action space must be a float Box of {system.name}'s {len(controls.low)} controls, got {space}"
            )
        if not 0 <= penalty < math.inf:
            raise ValueError(f"penalty must be zero or positive, got {penalty}")
        self.loop, self.space, self.penalty = loop, space, penalty
        self.offset, self.gain = plant.control_set.scaling(normalized)
        self.low, self.high = (controls.low - self.offset) / self.gain, (controls.high - self.offset) / self.gain
        slop = 1e-6 * (abs(self.low) + abs(self.high))
        if (space.low > self.low + slop).any() or (space.high < self.high - slop).any():
            raise ValueError(
                f"the env's actions, {space.low} to {space.high}, do not reach {system.name}'s control limits, "
                f"{controls.low} to {controls.high}, which the filter counts on"
            )
        # The space's float32 bounds can lie a rounding error outside the limits.
        columns = self.offset, self.gain, self.low - slop, self.high + slop, controls.low, controls.high
        self._table = np.stack(columns, 1)

    def __call__(
        self, state: Floats, action: Any, several: bool = False, rows: Any = ..., scene: Scene | None = None
    ) -> FilterResult:
        """The action to apply in place of each one given, its status and V. A passed action keeps its value."""
        wanted = np.ascontiguousarray(action, float)
        control = np.empty(wanted.shape)
        _to_controls.unchecked(self._table, wanted.ravel(), control.ravel())
        safe, status, value = (
            self.loop.among(state, control) if several else self.loop(state, control, rows, scene=scene)
        )
        if wanted.ndim == 1 and status == FilterStatus.PASSED:
            return FilterResult(action, status, value)
        applied = ((safe - self.offset) / self.gain).astype(self.space.dtype)
        if wanted.ndim > 1:
            applied = np.where(status[:, None] == FilterStatus.PASSED, action, applied)
        return FilterResult(applied, status, value)

    def to_control(self, action: Any) -> Floats:
        return self.offset + self.gain * np.asarray(action, float)

    def cost_of(self, action: Any, applied: Any) -> Any:
        """The penalty: its weight times the mean squared correction, in normalised units."""
        correction = (np.clip(action, self.low, self.high) - applied) / (self.high - self.low) * 2
        return self.penalty * np.square(correction).mean(-1)
