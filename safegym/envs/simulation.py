"""The step and the reset that the single and the vector env share, over rows of states."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike, NDArray

from safegym.arrays import Floats, Rows
from safegym.codegen.integrator import Stepping
from safegym.codegen.threads import over_rows
from safegym.envs import kernels
from safegym.envs.catalog import TASKS
from safegym.envs.task import Task
from safegym.systems import registry
from safegym.systems.plant import compile_plant
from safegym.systems.system import System

_ATTEMPTS = 20_000
_ATTEMPTS_IN_USUAL_RANGES = 200
"""A built-in task's ranges were not chosen for other parameters or another CBF, so they give way to the domain."""

Admits = Callable[[Floats], Any]


class Simulation:
    """A system, its task and its control period. It holds no episode's state."""

    def __init__(
        self,
        system: System | str,
        task: Task | None,
        params: Mapping[str, Any] | None,
        dt: float | None,
        normalize_actions: bool,
    ) -> None:
        if isinstance(system, str):
            system = registry.make_system(system, params)
        elif not isinstance(system, System):
            raise TypeError(f"system must be a built-in name or a System instance, such as MyRobot(); got {system!r}")
        elif params:
            system = registry.build(type(system), system.parameters | dict(params))
        self.system, self.stepping, self.normalize_actions = system, system.stepping(dt), normalize_actions
        self.task = task or (TASKS[system.name] if registry.is_built_in(system) else Task())
        region, controls, waypoints = system.region, system.control_set, self.task.waypoints

        self.goal_states = [region.index(name) for name in waypoints[0]]
        self.goals, weights = np.zeros((len(waypoints), len(region.low))), np.zeros(len(region.low))
        self.goals[:, self.goal_states] = [[waypoint[name] for name in waypoints[0]] for waypoint in waypoints]
        self.steps_per_goal = max(1, round(self.task.waypoint_seconds / self.stepping.period))
        for name, i in zip(waypoints[0], self.goal_states, strict=True):
            reach = self.task.reach[name] if isinstance(self.task.reach, Mapping) else self.task.reach
            weights[i] = (reach or (region.high[i] - region.low[i]) / 4) ** -2
        periodic = np.array([state.periodic for state in system.states]) & (weights > 0)
        self._states = np.array([region.low, region.high, region.exit_low, region.exit_high, weights, periodic])
        self.offset, self.gain = controls.scaling(normalize_actions)
        self._controls = np.array([controls.low, controls.high, self.offset, self.gain])

        self._attempts_in_ranges = 0 if self.task.start is None else _ATTEMPTS if task else _ATTEMPTS_IN_USUAL_RANGES
        self._start_low, self._start_high = region.rest.copy(), region.rest.copy()
        for name, (low, high) in (self.task.start or {}).items():
            self._start_low[region.index(name)], self._start_high[region.index(name)] = low, high

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tables"}

    @functools.cached_property
    def _tables(self) -> kernels.Tables:
        plant = compile_plant(self.system.equations, self.stepping)
        return kernels.Tables(plant, self._states, self._controls, self.goals, self.steps_per_goal)

    def spaces(self) -> tuple[gym.spaces.Box, gym.spaces.Box]:
        """The observation space and the action space."""
        region, controls = self.system.region, self.system.control_set
        low, high = region.low, region.high
        if len(self.goals) > 1:
            shown = self.goals[:, self.goal_states]
            low = np.r_[low, np.minimum(low[self.goal_states], shown.min(0))]
            high = np.r_[high, np.maximum(high[self.goal_states], shown.max(0))]
        bounds = (low, high), (self.to_action(controls.low), self.to_action(controls.high))
        observations, actions = (gym.spaces.Box(a.astype(np.float32), b.astype(np.float32)) for a, b in bounds)
        return observations, actions

    def to_control(self, action: ArrayLike) -> Floats:
        return self.offset + self.gain * np.asarray(action, dtype=float)

    def to_action(self, control: ArrayLike) -> Floats:
        return (np.asarray(control, dtype=float) - self.offset) / self.gain

    def goal(self, elapsed: Any) -> Floats:
        """The goal after so many steps, as a state in which only `goal_states` count."""
        return self.goals[np.maximum(elapsed, 0) // self.steps_per_goal % len(self.goals)]

    def observe(self, states: Floats, elapsed: Rows) -> NDArray[np.float32]:
        """The states, clipped to the domain, which only an episode's last state can leave; then any waypoint."""
        observations = np.empty(states.shape, np.float32)
        kernels.observe.unchecked(self._states, np.ascontiguousarray(states, float), observations)
        if len(self.goals) == 1:
            return observations
        return np.hstack([observations, self.goal(elapsed)[:, self.goal_states]], dtype=np.float32)

    def _allowed(self, actions: Floats) -> Floats:
        """A copy of the actions, moved into a polytope of controls. The kernel clips them to a box."""
        controls = self.system.control_set
        if controls.is_box:
            return actions.copy()
        return self.to_action(controls.nearest(self.to_control(np.nan_to_num(actions))))

    def step(self, states: Floats, elapsed: Rows, actions: Floats) -> Floats:
        """Advance in place the rows whose `elapsed` is not negative, and return the outcome, (4, N)."""
        if not np.isfinite(actions).all() and (bad := ~np.isfinite(actions).all(1) & (elapsed >= 0)).any():
            raise ValueError(f"the action is not finite: {actions[bad][0]}")
        applied, outcome = self._allowed(actions), np.zeros((len(states), 4))

        def step(rows: slice) -> None:
            tables = elapsed[rows], states[rows], applied[rows], outcome[rows]
            kernels.step_rows(self._tables, *tables, np.empty_like(elapsed[rows]))

        over_rows(step, len(states), 1024)
        return outcome.T.copy()

    def step_one(self, states: Floats, elapsed: Rows, action: ArrayLike) -> tuple[Floats, list[float]]:
        """`step` for a single row. Return the action as it was read, and the outcome."""
        values, shape, outcome = np.array(action, dtype=float, ndmin=1), self.offset.shape, np.empty((1, 4))
        if values.shape != shape:
            raise ValueError(f"the action must have shape {shape}, got {np.shape(action)}")
        if not all(map(math.isfinite, values.tolist())):
            raise ValueError(f"the action is not finite: {values}")
        if elapsed[0] < 0:
            raise gym.error.ResetNeeded("call reset before step")
        kernels.step_rows.unchecked(self._tables, elapsed, states, self._allowed(values[None]), outcome, elapsed.copy())
        return values, outcome.tolist()[0]

    def plan_rewards(self, start: Floats, elapsed: int, plans: Floats, seconds: float) -> Floats:
        """The reward that each plan (N, knots, nu) collects until it leaves the domain, with no regard for c."""
        repeats = math.ceil(seconds / plans.shape[1] / min(2 * self.stepping.period, self.system.time_scale))
        plant = compile_plant(self.system.equations, Stepping(seconds / plans.shape[1] / repeats, 1, "rk4"), -math.inf)
        starts, rows, totals = np.tile(start, (len(plans), 1)), np.arange(len(plans)), np.zeros((2, len(plans)))
        kernels.add_plan_rewards(plant, repeats, self._states, self.goal(elapsed), starts, plans, rows, totals)
        return totals[0]

    def starts(self, rows: NDArray[np.intp], draw: Callable[[Any], Floats], admits: Admits | None) -> Floats:
        """A safe start for each row, by rejection. ``draw(rows)`` gives each row's next nx uniform numbers."""
        region = self.system.region
        starts, waiting = np.empty((len(rows), len(region.low))), np.arange(len(rows))
        for attempt in range(_ATTEMPTS):
            if attempt < self._attempts_in_ranges:
                x = region.normalised(self._start_low + (self._start_high - self._start_low) * draw(rows[waiting]))
            else:
                x = region.from_unit_cube(draw(rows[waiting]))
            good = region.contains(x) & (self.system.c(x) > 0 if admits is None else admits(x))
            starts[waiting[good]] = x[good]
            waiting = waiting[~good]
            if not len(waiting):
                return starts
        wanted = "satisfies the constraint" if admits is None else "is admitted by the filter"
        if self._attempts_in_ranges == _ATTEMPTS:
            raise ValueError(
                f"the task's start range, {self.task.start} with the other states at rest, is not safe: none of "
                f"{_ATTEMPTS} states in it lies in the domain and {wanted}"
            )
        raise ValueError(f"none of {_ATTEMPTS} random states of {self.system.name} {wanted}; give Task(start=...)")
