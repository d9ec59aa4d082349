"""`Replay` for a body among obstacles."""

import itertools
from dataclasses import replace

import numpy as np

from safegym.arrays import Floats
from safegym.cbf.backups import new_rollouts
from safegym.cbf.repertoire import Manoeuvre
from safegym.filters.avoidance import BINDING, LANE, PLAN, Course, Search, chosen_path, decide_in_scene, new_search
from safegym.filters.decision import BACKUP, FALLBACK, PROPOSAL, RESCUE, REVISION, UNSAFE, Filter
from safegym.filters.explanation import Outlook
from safegym.filters.paths import LEAST_C, new_paths, trace_rows
from safegym.filters.replay import NO_MEMORY, Replay
from safegym.systems.obstacles import BALL, CLEAR, CONE, HIT, KIND, RADIUS, VELOCITY
from safegym.systems.parts import least_part
from safegym.systems.system import System


def _named(index: int, row: Floats, width: int) -> str:
    place = f"({', '.join(f'{part:.3g}' for part in row[:width])})"
    names = {BALL: f"obstacle {index} at {place}", HIT: f"the scan's hit at {place}"}
    return (names | {CLEAR: f"the scan's range at {place}", CONE: "the limit of what is seen"})[int(row[KIND])]


def _approach(row: Floats, path: Floats, times: Floats, rests: bool) -> tuple[float, float]:
    """The least distance of a path from an obstacle's surface, or from the limit of sight, and when that is."""
    width = path.shape[1]
    if row[KIND] == CONE:
        gaps = row[RADIUS] - np.linalg.norm(path - path[0], axis=1)
        return float(gaps.min()), float(times[gaps.argmin()])
    velocity = row[VELOCITY : VELOCITY + width] * (row[KIND] == BALL)
    offsets = row[:width] + times[:, None] * velocity - path
    # Each step is a straight line. After the last, a robot at rest lets the obstacle go by.
    steps = np.vstack([np.diff(offsets, axis=0), velocity * rests])
    lengths, most = np.r_[np.diff(times), 1.0], np.r_[np.ones(len(path) - 1), np.inf]
    shares = (-(offsets * steps).sum(1) / (np.square(steps).sum(1) + 1e-300)).clip(0, most)
    gaps = np.linalg.norm(offsets + shares[:, None] * steps, axis=1) - row[RADIUS]
    return float(gaps.min()), float((times + shares * lengths)[gaps.argmin()])


class SceneReplay(Replay):
    def __init__(
        self, core: Filter, course: Course, system: System, state: Floats, wanted: Floats, memory: Floats, table: Floats
    ) -> None:
        self._course, self._table = course, table
        self._search = new_search(course, len(system.extended.states), len(wanted))
        super().__init__(core, [system], state, wanted, memory)
        self._rows = self._work.problem.inequalities[:1].copy()

    def _decide(self, state: Floats, memory: Floats, outcome: Floats) -> None:
        given = state[None, None], self._table, memory, self.wanted[None], self.control[None], outcome
        decide_in_scene(self.core, self._course, self._work, self._search, *given)

    def _fall_back(self, course: Course) -> tuple[Search, bool]:
        """The search for a plan to follow at once, and whether it admits the state."""
        search, outcome = new_search(course, len(self.start), len(self.wanted)), np.empty((1, 2))
        given = self.start[None, None], self._table, NO_MEMORY, NO_MEMORY, NO_MEMORY, outcome
        decide_in_scene(self.core, course, self._work, search, *given)
        return search, outcome[0, 0] != UNSAFE

    def inequalities(self) -> Floats:
        return self._rows

    def kind(self, proposal: Floats) -> int:
        if self.status < BACKUP:
            return PROPOSAL if np.array_equal(self.control, proposal) else REVISION
        return FALLBACK if self._fall_back(self._course)[1] else RESCUE

    def _chosen(self, course: Course, search: Search, control: Floats) -> Outlook:
        system, lane, index = self.systems[0], int(search.chosen[LANE]), int(search.chosen[BINDING])
        path, rests = chosen_path(course, search), bool(search.paths.remaining[lane] < np.inf)
        times, margins = (np.arange(len(path), dtype=np.float64) + self.core.memory.delay) * self.dt, course.admitting
        ending = f"it {'comes to rest after' if rests else 'is not at rest after'} {times[-1]:.3g} s"
        if index < 0 and not system.equations.is_constrained:
            # The decision overlooks all that is far away.
            is_solid = self._table[0, :, KIND] <= HIT
            gaps = np.linalg.norm(self._table[0, :, : path.shape[1]] - path[-1], axis=1) - self._table[0, :, RADIUS]
            if not is_solid.any():
                return Outlook(control, path, np.inf, 0.0, "nothing", None, ending)
            index = int(np.where(is_solid, gaps, np.inf).argmin())
        if index >= 0:
            row = self._table[0, index]
            gap, when = _approach(row, path, times, rests)
            return Outlook(control, path, gap - margins.radius, when, _named(index, row, path.shape[1]), index, ending)
        least = np.nan_to_num(search.paths.points[lane, : len(path), LEAST_C], nan=-np.inf)
        period = int(least.argmin())
        binding = least_part(system, self._state_on(course, search, control, period)[: len(system.states)])
        return Outlook(control, path, float(least[period]), float(times[period]), binding, None, ending)

    def _state_on(self, course: Course, search: Search, control: Floats, period: int) -> Floats:
        """The search keeps only positions, so its plan is traced again, in the way that gives the same point."""
        model, lane, plan = self.core.check.model, int(search.chosen[LANE]), int(search.chosen[PLAN])
        work, paths = new_rollouts(model, 1, len(self.start)), new_paths(course.route, 1, len(control))
        paths.plan[0], point, states = plan, search.paths.points[lane, period], []
        for reserve, is_held in itertools.product({course.leading.reserve, course.admitting.reserve, 0.0}, (0, 1)):
            work.x[0] = self.start
            if is_held and period:
                model.cbfs[0].plant.hold(work.x, control[None])
            if period > is_held:
                trace_rows(model, course.route, work, paths, 1, reserve, period - is_held)
            states.append(work.x[0].copy())
        position = course.route.position
        misses = abs(np.array(states)[:, position] - point[: len(position)]).sum(1)
        return states[int((misses + abs(self.systems[0].extended.c(np.array(states)) - point[LEAST_C])).argmin())]

    def applied(self) -> Outlook:
        return self._chosen(self._course, self._search, self.control)

    def refusal(self, proposal: Floats) -> tuple[Outlook, str | None]:
        course, plan = self._course, Manoeuvre(shift=(0.0,) * len(self.start), override=proposal.tolist()).row(1)
        only = replace(course, route=replace(course.route, plans=plan[None]), stops=1, coarse=1, pushes=1)
        only = replace(only, admitting=course.leading, resuming=course.leading)
        search, passes = self._fall_back(only)
        outlook = self._chosen(only, search, proposal)
        if passes and self.room > 0:
            return outlook, None
        if not search.paths.remaining[0] < np.inf and outlook.clearance > 0:
            return outlook, "a stop after it would not come to rest within the horizon"
        return outlook, f"a stop after it would not keep its margin from {outlook.binding}"
