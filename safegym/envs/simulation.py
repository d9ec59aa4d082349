"""The step and the reset that the single and the vector env share, over rows of states."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Flags, Floats, Rows
from safegym.codegen.integrator import Stepping
from safegym.codegen.structs import Struct
from safegym.codegen.threads import over_rows
from safegym.envs import kernels
from safegym.envs.actions import Actions, ChoiceActions, ScaledActions
from safegym.envs.catalog import JOURNEYS, TASKS
from safegym.envs.draws import SEEDS
from safegym.envs.kernels import Batch
from safegym.envs.task import Task
from safegym.rendering.episode import Episode, Snapshot
from safegym.systems import registry
from safegym.systems.plant import compile_plant
from safegym.systems.system import System

_ATTEMPTS = 20_000
_ATTEMPTS_IN_USUAL_RANGES = 200
"""A built-in task's ranges were not chosen for other parameters or another CBF, so they give way to the domain."""

ONLY_ROW = np.zeros(1, np.int64)

Admits = Callable[..., Any]
"""Which of some states may start an episode. Among obstacles it takes ``scene=`` too."""
Draw = Callable[[Rows], Floats]
"""The next nx uniform numbers of each of these rows."""


class Simulation:
    """A system, its task and its control period. What changes in an episode is in a `Batch`."""

    def __init__(
        self,
        system: System | str,
        task: Task | None,
        params: Mapping[str, Any] | None,
        dt: float | None,
        normalize_actions: bool,
        terminate_on_violation: bool,
    ) -> None:
        if not isinstance(terminate_on_violation, bool | np.bool_):
            raise TypeError(f"terminate_on_violation must be True or False, got {terminate_on_violation!r}")
        self.terminate_on_violation = bool(terminate_on_violation)
        if isinstance(system, str):
            system = registry.make_system(system, params)
        elif not isinstance(system, System):
            raise TypeError(f"system must be a built-in name or a System instance, such as MyRobot(); got {system!r}")
        elif params:
            system = registry.build(type(system), system.parameters | dict(params))
        self.system, self.stepping, self.normalize_actions = system, system.extended.stepping(dt), normalize_actions
        self.task = task or ((TASKS | JOURNEYS).get(system.name, Task()) if registry.is_built_in(system) else Task())
        region, controls, waypoints = system.region, system.control_set, self.task.waypoints

        self.goal_states = [region.index(name) for name in waypoints[0]]
        self.goals, self.reaches = np.zeros((len(waypoints), len(region.low))), np.full(len(region.low), np.inf)
        self.goals[:, self.goal_states] = [[waypoint[name] for name in waypoints[0]] for waypoint in waypoints]
        self.steps_per_goal = max(1, round(self.task.waypoint_seconds / self.stepping.period))
        for name, i in zip(waypoints[0], self.goal_states, strict=True):
            reach = self.task.reach[name] if isinstance(self.task.reach, Mapping) else self.task.reach
            self.reaches[i] = reach or (region.high[i] - region.low[i]) / 4
        self._observed = np.arange(len(region.low))
        self._observed_goals = np.array(self.goal_states if len(waypoints) > 1 else [], np.int64)
        periodic, noise, weights = [state.periodic for state in system.states], system.errors.noise, self.reaches**-2
        self._states = np.array([region.low, region.high, region.exit_low, region.exit_high, weights, periodic, noise])
        self._planned = self._states
        actions = ChoiceActions(system) if controls.is_finite else ScaledActions(system, normalize_actions)
        self.actions: Actions = actions
        self._controls = np.array([controls.low, controls.high, actions.offset, actions.gain, controls.middle])

        self._attempts_in_ranges = 0 if self.task.start is None else _ATTEMPTS if task else _ATTEMPTS_IN_USUAL_RANGES
        self._start_low, self._start_high = region.rest.copy(), region.rest.copy()
        for name, (low, high) in (self.task.start or {}).items():
            self._start_low[region.index(name)], self._start_high[region.index(name)] = low, high

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if not isinstance(value, Struct) and name != "_step_rows"
        }

    @functools.cached_property
    def _tables(self) -> kernels.Tables:
        equations, errors = self.system.extended.equations, self.system.errors
        return kernels.Tables(
            plant=compile_plant(equations, self.stepping),
            constraint=kernels.compile_constraint(equations),
            states=self._states,
            controls=self._controls,
            errors=np.array([errors.low, errors.high]),
            noisy=np.flatnonzero(errors.noise),
            goals=self.goals,
            steps_per_goal=self.steps_per_goal,
            observed=self._observed,
            observed_goals=self._observed_goals,
            terminate_on_violation=self.terminate_on_violation,
        )

    @functools.cached_property
    def _step_rows(self) -> Callable[[Batch, Floats, int, int], None]:
        return functools.partial(kernels.step_rows.unchecked, self._tables)

    def new_batch(self, count: int) -> Batch:
        """So many envs at rest, which have yet to be reset."""
        system, rest = self.system, np.tile(self.system.region.rest, (count, 1))
        return Batch(
            states=np.array(system.extend(rest), order="C"),
            estimates=rest,
            observations=np.zeros((count, len(self._observed) + len(self._observed_goals)), np.float32),
            elapsed=np.full(count, -1),
            queue=np.zeros((count, system.errors.delay, len(system.controls))),
            controls=np.zeros((count, len(system.controls))),
            errors=np.tile(system.errors.nominal, (count, 1)),
            generators=np.zeros(count, np.int64),
            outcome=np.zeros((count, kernels.OUTSIDE + 1)),
            moving=np.zeros(count, np.int64),
            obstacles=np.zeros((count, 0, 0)),
            journeys=np.zeros((count, 0)),
            ranges=np.zeros((count, 0)),
        )

    def true_states(self, batch: Batch) -> Floats:
        """A copy of the declared states, (N, nx)."""
        return batch.states[:, : len(self.system.states)].copy()

    def _observation_bounds(self) -> tuple[Floats, Floats]:
        low, high = self.system.region.low, self.system.region.high
        if len(self.goals) > 1:
            shown = self.goals[:, self.goal_states]
            low = np.r_[low, np.minimum(low[self.goal_states], shown.min(0))]
            high = np.r_[high, np.maximum(high[self.goal_states], shown.max(0))]
        return low, high

    def spaces(self) -> tuple[gym.spaces.Box, gym.Space[Any]]:
        """The observation space and the action space."""
        low, high = self._observation_bounds()
        return gym.spaces.Box(low.astype(np.float32), high.astype(np.float32)), self.actions.space()

    def goal(self, batch: Batch, row: int) -> dict[str, float]:
        """The values that the task now asks of a row, by state name."""
        goal = self.goals[max(batch.elapsed[row], 0) // self.steps_per_goal % len(self.goals)]
        return {self.system.region.names[i]: float(goal[i]) for i in self.goal_states}

    def snapshot(self, batch: Batch, row: int, episode: Episode) -> Snapshot:
        state = batch.states[row, : len(self.system.states)]
        return episode.snapshot(state, self.goal(batch, row), self.stepping.period)

    def step(self, batch: Batch, actions: Floats, ended: Flags) -> None:
        """Advance the rows that have not ended. The others must be restarted next."""
        self.actions.check_rows(actions, ended)
        step, allowed = self._step_rows, np.ascontiguousarray(self.actions.allowed(actions))
        batch.elapsed[ended] = -1
        over_rows(lambda rows: step(batch, allowed, rows.start, rows.stop), len(actions), 1024)

    def step_one(self, batch: Batch, action: ArrayLike) -> Any:
        """`step` for a single row. Return the action as it was read."""
        values = self.actions.read_one(action)
        if batch.elapsed[0] < 0:
            raise gym.error.ResetNeeded("call reset before step")
        self._step_rows(batch, self.actions.allowed(values[None]), 0, 1)
        return values

    def restart(self, batch: Batch, rows: Rows, draw: Draw, admits: Admits | None, forced: Floats | None) -> None:
        """Begin an episode in each of the rows, at the `forced` states or at random safe ones."""
        system = self.system
        # Before the start, so that a seed gives the same errors however many starts are rejected.
        if system.errors.are_bounded:
            batch.generators[rows] = draw(rows)[:, 0] * SEEDS
        starts = system.extend(self._set_out(batch, rows, draw, admits, forced))
        kernels.start_rows.unchecked(self._tables, batch, rows, np.array(starts, float, order="C"))

    def _set_out(self, batch: Batch, rows: Rows, draw: Draw, admits: Admits | None, forced: Floats | None) -> Floats:
        """Choose the new episodes, and return their first states."""
        return self._starts(rows, draw, admits) if forced is None else np.atleast_2d(forced)

    def place(self, batch: Batch, row: int, state: Floats) -> None:
        """Move a row to this declared state within its episode."""
        batch.states[row, : len(self.system.states)] = state
        kernels.sense_row(self._tables, batch, row)

    def plan_rewards(self, start: Floats, goal: Mapping[str, float], plans: Floats, seconds: float) -> Floats:
        """The reward that each plan (N, knots, nu) collects until it leaves the domain, with no regard for c."""
        repeats = math.ceil(seconds / plans.shape[1] / min(2 * self.stepping.period, self.system.time_scale))
        plant = compile_plant(self.system.equations, Stepping(seconds / plans.shape[1] / repeats, 1, "rk4"), -math.inf)
        starts, rows, totals = np.tile(start, (len(plans), 1)), np.arange(len(plans)), np.zeros((2, len(plans)))
        wanted = np.array([goal.get(name, 0.0) for name in self.system.region.names], float)
        kernels.add_plan_rewards(plant, repeats, self._planned, wanted, starts, plans, rows, totals)
        return totals[0]

    def _in_start_ranges(self, unit: Floats) -> Floats:
        return self.system.region.normalised(self._start_low + (self._start_high - self._start_low) * unit)

    def _starts(self, rows: Rows, draw: Draw, admits: Admits | None) -> Floats:
        """A safe start for each row, by rejection."""
        region = self.system.region
        starts, waiting = np.empty((len(rows), len(region.low))), np.arange(len(rows))
        for attempt in range(_ATTEMPTS):
            if attempt < self._attempts_in_ranges:
                x = self._in_start_ranges(draw(rows[waiting]))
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
