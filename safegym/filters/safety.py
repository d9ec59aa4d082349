"""`SafetyFilter`: the control nearest to the one asked for that keeps the plant safe."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Floats
from safegym.cbf import barriers
from safegym.cbf.storage import CBFSource, load_all
from safegym.codegen.threads import over_rows
from safegym.filters import preparation
from safegym.filters.assembly import assemble
from safegym.filters.avoidance import Search, chosen_path, decide_in_scene, new_search
from safegym.filters.course import course
from safegym.filters.decision import Filter, Workspace, decide, new_workspace
from safegym.filters.memory import new_memory
from safegym.filters.status import FilterResult, FilterStatus
from safegym.filters.surroundings import Scenes, table_for
from safegym.systems import plant, projection
from safegym.systems.scene import Scene
from safegym.systems.system import System

_STATUSES = {float(status): status for status in FilterStatus}
_ROWS = 256
"""The states that a workspace follows in step."""


class _Memory(NamedTuple):
    """What one thread needs for a call."""

    work: Workspace
    outcome: Floats
    search: Search | None


class SafetyFilter:
    """Filters controls for a plant that is driven every `dt` seconds. It needs no env and keeps no state.

    A plant with a delay or a lag does have further state, so drive it through a `ControlLoop`.

    The QP proposes a control. It is applied only if, from the state that it leads to, a rollout shows that a backup
    policy stays clear of the constraint; otherwise a backup policy acts. The filter copies the CBF's weights.

    Args:
        cbf: A CBF, a `Barrier`, a built-in system's name or a file; or a list of them for one plant.
        dt: The control period in seconds; by default the one that the CBF was fitted for.
        verify: False gives the paper's plain QP, which is faster and promises nothing.
        alpha, margin: Override the stored settings of the QP's row, L_fV + L_gV·u + alpha·(V − margin) ≥ 0.
        clearance: Overrides the least c that the check accepts.
        gap: For a system with a body, overrides the least distance from an obstacle that the check accepts.
        system: Your own system, to load its CBF from a file.
        force: Take a CBF whose filter failed its closed-loop test.
    """

    def __init__(
        self,
        cbf: CBFSource | Sequence[CBFSource],
        dt: float | None = None,
        *,
        verify: bool = True,
        alpha: float | None = None,
        margin: float | None = None,
        clearance: float | None = None,
        gap: float | None = None,
        system: System | None = None,
        force: bool = False,
    ) -> None:
        self.cbfs, self.dt = preparation.members_and_period(load_all(cbf, system), dt, verify)
        self.cbf, self.system, self.verify = self.cbfs[0], self.cbfs[0].system, verify
        if verify and not force:
            preparation.require_tested(self.cbfs)
        preparation.check_body(self.cbfs, verify, gap)
        settings = {"alpha": alpha, "margin": margin, "clearance": clearance, "gap": gap}
        self.tunings = [preparation.tuning_for(member, **settings) for member in self.cbfs]
        self._shapes = (len(self.system.states),), (len(self.system.controls),)
        self._build()
        if verify:
            for member, tuning in zip(self.cbfs, self.tunings, strict=True):
                preparation.check_longer_period(member, tuning, self.dt)

    def _build(self) -> None:
        self._core = assemble(self.cbfs, self.tunings, self.dt, self.verify)
        self._unwatched = replace(self._core, is_watched=False)
        self._course = course(self.cbf, self._core.check.model, self.tunings[0]) if self.system.body else None
        self.breach_column, self._columns = self._core.memory.breach, new_memory(self.system, 1).shape[1]
        self._forgetful = None if self.system.errors.delay or self.system.lagging else np.empty((1, 0))
        # Memory is kept, and lent to one thread at a time.
        self._spare = [self._new_workspace(len(self.cbfs))]
        # Whatever a call may need is compiled now, and not inside a control loop.
        self._decide, *_ = (
            kernel.unchecked
            for kernel in (
                decide_in_scene if self._course else decide,
                plant.hold_rows,
                barriers.evaluate_rows,
                projection.project_rows,
            )
        )

    def _new_workspace(self, members: int) -> _Memory:
        sizes = len(self.system.extended.states), len(self.system.controls)
        search = new_search(self._course, *sizes) if self._course else None
        return _Memory(new_workspace(self._core, max(_ROWS, 2 * members)), np.empty((1, 2)), search)

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = "_core", "_unwatched", "_course", "_spare", "_decide"
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._build()

    def __call__(
        self, x: ArrayLike, u: ArrayLike, *, scene: Scenes | None = None, memory: Floats | None = None
    ) -> FilterResult:
        """Filter one control (nu,) at one state (nx,), or a batch of each, in physical units.

        A system with a body needs the `scene`: one for all states, or one for each. A `ControlLoop` gives `memory`.
        """
        state, wanted = np.ascontiguousarray(x, float), np.ascontiguousarray(u, float)
        if (state.shape, wanted.shape) == self._shapes:
            return self._filter_one(self._core, state[None, None], memory, wanted, len(self.cbfs), scene)
        expected = self._check_shapes(state, wanted)
        rows = state.reshape(-1, state.shape[-1])
        controls, outcomes = self.decide_rows(
            rows, wanted.reshape(-1, expected[-1]), self._checked(memory, len(rows)), scene
        )
        statuses, values = outcomes.T.reshape(2, *expected[:-1])
        return FilterResult(controls.reshape(expected), statuses.astype(np.int64), values.copy())

    def _checked(self, memory: Floats | None, rows: int) -> Floats:
        if memory is None and self._forgetful is None:
            raise ValueError(
                f"{self.system.name} has a delay or a lag, so a control depends on those sent before it. Make "
                "loop = safegym.ControlLoop(safety), and call loop(x, u) once in each period."
            )
        if memory is not None and (memory.shape != (rows, self._columns) or not memory.flags.c_contiguous):
            raise ValueError(f"this loop is for {len(memory)} of its filter's plants, but got {rows} states")
        return np.empty((rows, 0)) if memory is None else memory

    def _obstacles(self, scene: Scenes | None, states: Floats) -> Floats:
        if self._course is None:
            raise ValueError(f"{self.system.name} has no body, so it cannot be given a scene; see safegym.Body")
        return table_for(self.system, scene, states)

    def _borrow(self, members: int) -> _Memory:
        try:
            lent = self._spare.pop()
        except IndexError:
            return self._new_workspace(members)
        return lent if members <= _ROWS or members <= len(lent[0].every) else self._new_workspace(members)

    def _filter_one(
        self,
        core: Filter,
        states: Floats,
        memory: Floats | None,
        wanted: Floats,
        members: int,
        scene: Scenes | None = None,
    ) -> FilterResult:
        known = self._forgetful if memory is None else memory
        if known is None or (memory is not None and memory.shape != (1, self._columns)):
            known = self._checked(memory, 1)
        work, outcome, search = lent = self._borrow(members)
        control = wanted.copy()
        if scene is None and search is None:
            is_valid = self._decide(core, work, states, known, wanted[None], control[None], outcome)
        else:
            obstacles = self._obstacles(scene, states[0])
            is_valid = self._decide(
                core, self._course, work, search, states, obstacles, known, wanted[None], control[None], outcome
            )
        if not is_valid:
            self._check_values(states, wanted)
        ((status, value),) = outcome.tolist()
        self._spare.append(lent)
        return FilterResult(control, _STATUSES[status], value)

    def decide_rows(
        self, states: Floats, wanted: Floats, memory: Floats, scene: Scenes | None = None
    ) -> tuple[Floats, Floats]:
        """The controls, and each row's status and V side by side, for arrays that are as `decide` asks."""
        controls, outcomes = np.empty_like(wanted), np.empty((len(states), 2))
        obstacles = None if scene is None and self._course is None else self._obstacles(scene, states)

        def decide_some(rows: slice) -> None:
            work, _, search = lent = self._borrow(len(self.cbfs))
            given: tuple[Any, ...] = work, states[rows, None]
            if obstacles is not None:
                given = (
                    self._course,
                    work,
                    search,
                    states[rows, None],
                    obstacles[rows] if len(obstacles) > 1 else obstacles,
                )
            if not self._decide(self._core, *given, memory[rows], wanted[rows], controls[rows], outcomes[rows]):
                self._check_values(states[rows, : self._shapes[0][0]], wanted[rows])
            self._spare.append(lent)

        over_rows(decide_some, len(states), 64 if self.verify else 512)
        return controls, outcomes

    def _check_shapes(self, state: Floats, wanted: Floats) -> tuple[int, ...]:
        self.system.region.check_shape(state)
        if wanted.shape != (expected := state.shape[:-1] + self._shapes[1]):
            raise ValueError(
                f"for states of shape {state.shape}, the control must have shape {expected}, got {wanted.shape}"
            )
        return expected

    def _check_values(self, states: Floats, wanted: Floats) -> None:
        self.system.region.checked(states)
        self._check_controls(wanted)

    def _check_controls(self, wanted: Floats) -> None:
        if not np.isfinite(wanted).all():
            rows = np.atleast_2d(wanted)
            raise ValueError(f"the control is not finite: {rows[~np.isfinite(rows).all(1)][0]}")

    def among(self, states: ArrayLike, u: ArrayLike, *, memory: Floats | None = None) -> FilterResult:
        """Filter one control against several states (K, nx) at once, such as one for each pedestrian in range.

        Their backups can conflict, so this promises nothing. A `Body` and a `Scene` do.
        """
        if self.system.body:
            raise ValueError(f"{self.system.name} has a body: give its obstacles as safety(x, u, scene=...)")
        rows, wanted = np.ascontiguousarray(states, float), np.ascontiguousarray(u, float)
        rows = rows.reshape(0, *self._shapes[0]) if rows.shape == (0,) else rows
        if rows.ndim != 2 or wanted.shape != self._shapes[1]:
            raise ValueError(
                f"among takes states (K, nx) and one control {self._shapes[1]}, got {rows.shape}, {wanted.shape}"
            )
        self.system.region.check_shape(rows)
        return self._filter_one(self._unwatched, rows[None], memory, wanted, len(rows) * len(self.cbfs))

    def path(self, x: ArrayLike, u: ArrayLike, scene: Scenes, *, memory: Floats | None = None) -> Floats:
        """A body's positions (N, 2 or 3) under the control that the filter gives for u, and then on its way to rest."""
        state, wanted = self.system.region.checked(x)[None], np.array(u, float)[None]
        if (state.shape[1:], wanted.shape[1:]) != self._shapes:
            raise ValueError(f"path takes one state and one control, of shapes {self._shapes}")
        self._check_controls(wanted)
        given = state[None], self._obstacles(scene, state), self._checked(memory, 1), wanted, wanted.copy()
        work, outcome, search = lent = self._borrow(1)
        assert self._course and search
        self._decide(self._core, self._course, work, search, *given, outcome)
        positions = chosen_path(self._course, search)
        self._spare.append(lent)
        return positions

    def predict(self, x: ArrayLike, u: ArrayLike) -> Floats:
        """The model's state one period on, if the actuators deliver u throughout.

        As in the env, a control beyond the limits is moved to the nearest allowed one.
        """
        states, controls = self.system.region.checked(x), np.ascontiguousarray(u, float)
        expected = self._check_shapes(states, controls)
        self._check_controls(controls)
        allowed = self.system.control_set.nearest(controls.reshape(-1, expected[-1]))
        ends = np.hstack([states.reshape(-1, states.shape[-1]), allowed[:, self.system.lagging]]).copy()
        self._core.check.model.cbfs[0].plant.hold(ends, allowed)
        return ends[:, : states.shape[-1]].reshape(states.shape)

    def values(
        self,
        x: ArrayLike,
        under_way: ArrayLike | None = None,
        actuators: ArrayLike | None = None,
        *,
        scene: Scenes | None = None,
    ) -> Any:
        """V at one state or a batch, when a new control would arrive; with several CBFs, the least.

        With a `scene`, it is the room that a body's manoeuvre has to spare. For the rest, see `ControlLoop.reset`.
        """
        if scene is not None:
            return self._fallbacks(x, under_way, actuators, scene)[..., 1][()]
        states, cbfs, layout = self.system.region.checked(x), self._core.check.model.cbfs, self._core.memory
        rows = states.reshape(-1, states.shape[-1])
        memory = new_memory(self.system, len(rows), under_way, actuators)
        rows = np.hstack([rows, memory[:, layout.actuators : layout.queue]])
        for control in np.split(memory[:, layout.queue :], layout.delay, 1) if layout.delay else ():
            cbfs[0].plant.hold(rows, control.copy())
        return np.min([barriers.value(cbf.barrier, rows) for cbf in cbfs], 0).reshape(states.shape[:-1])[()]

    def admits(
        self,
        x: ArrayLike,
        under_way: ArrayLike | None = None,
        actuators: ArrayLike | None = None,
        *,
        scene: Scenes | None = None,
    ) -> Any:
        """Whether the filter can keep x safe: a bool for one state, an array for a batch.

        With noise, x is an estimate. For the other arguments, see `ControlLoop.reset`.
        """
        answers = self._fallbacks(x, under_way, actuators, scene)[..., 0] != FilterStatus.UNSAFE
        return answers if answers.ndim else bool(answers)

    def _fallbacks(
        self, x: ArrayLike, under_way: ArrayLike | None, actuators: ArrayLike | None, scene: Scenes | None
    ) -> Floats:
        """The status and the value, (..., 2), where no control is proposed."""
        states = np.ascontiguousarray(x, float)
        self.system.region.check_shape(states)
        rows = states.reshape(-1, states.shape[-1])
        memory, scene = (
            new_memory(self.system, len(rows), under_way, actuators),
            Scene() if self._course and scene is None else scene,
        )
        return self.decide_rows(rows, np.empty((len(rows), 0)), memory, scene)[1].reshape(*states.shape[:-1], 2)
