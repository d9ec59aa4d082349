"""Hand a filter's calls to its machine code, with checked arguments and with memory for each thread."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from safegym.arrays import Floats
from safegym.cbf import barriers
from safegym.cbf.frozen import FrozenCBF
from safegym.cbf.tuning import Tuning
from safegym.codegen.threads import over_rows
from safegym.filters.assembly import assemble
from safegym.filters.avoidance import Search, decide_in_scene, new_search
from safegym.filters.course import course
from safegym.filters.decision import Filter, Workspace, decide, new_workspace
from safegym.filters.memory import new_memory
from safegym.filters.status import FilterResult, FilterStatus
from safegym.filters.surroundings import Scenes, table_for
from safegym.systems import plant, projection

_STATUSES = {float(status): status for status in FilterStatus}
_ROWS = 256
"""The states that a workspace follows in step."""


class _Memory(NamedTuple):
    """What one thread needs for a call."""

    work: Workspace
    outcome: Floats
    search: Search | None


class Dispatcher:
    """The compiled side of a `SafetyFilter`. It is built again after pickling."""

    def __init__(self, cbfs: list[FrozenCBF], tunings: list[Tuning], dt: float, verify: bool) -> None:
        self.cbfs, self.tunings, self.dt, self.verify = cbfs, tunings, dt, verify
        self.cbf, self.system = cbfs[0], cbfs[0].system
        self._shapes = (len(self.system.states),), (len(self.system.controls),)
        self._build()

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
