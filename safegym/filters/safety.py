"""`SafetyFilter`: the control nearest to the one asked for that keeps the plant safe."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Floats
from safegym.cbf import barriers
from safegym.cbf.storage import CBFSource, load_all
from safegym.filters import preparation, reasons
from safegym.filters.avoidance import chosen_path
from safegym.filters.dispatch import Dispatcher
from safegym.filters.explanation import Explanation
from safegym.filters.memory import new_memory
from safegym.filters.replay import Replay
from safegym.filters.scene_replay import SceneReplay
from safegym.filters.status import FilterResult, FilterStatus
from safegym.filters.surroundings import Scenes
from safegym.systems.scene import Scene
from safegym.systems.system import System


class SafetyFilter(Dispatcher):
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
        cbfs, dt = preparation.members_and_period(load_all(cbf, system), dt, verify)
        if verify and not force:
            preparation.require_tested(cbfs)
        preparation.check_body(cbfs, verify, gap)
        tunings = [
            preparation.tuning_for(one, alpha=alpha, margin=margin, clearance=clearance, gap=gap) for one in cbfs
        ]
        super().__init__(cbfs, tunings, dt, verify)
        if verify:
            for member, tuning in zip(cbfs, tunings, strict=True):
                preparation.check_longer_period(member, tuning, dt)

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

    def _one(self, method: str, x: ArrayLike, u: ArrayLike) -> tuple[Floats, Floats]:
        state, wanted = np.array(x, float), np.array(u, float)
        if (state.shape, wanted.shape) != self._shapes:
            raise ValueError(
                f"{method} takes one state and one control, of shapes {self._shapes[0]} and {self._shapes[1]}; got "
                f"{state.shape} and {wanted.shape}"
            )
        self._check_values(state, wanted)
        return state, wanted

    def explain(
        self, x: ArrayLike, u: ArrayLike, *, scene: Scenes | None = None, memory: Floats | None = None
    ) -> Explanation:
        """What ``safety(x, u)`` does for one state, and why: what binds, and where the backup would go. Print it."""
        state, wanted = self._one("explain", x, u)
        known = self._checked(memory, 1).copy()
        if scene is None and self._course is None:
            return reasons.explain(Replay(self._core, [cbf.system for cbf in self.cbfs], state, wanted, known))
        table = self._obstacles(scene, state[None])
        assert self._course
        return reasons.explain(SceneReplay(self._core, self._course, self.system, state, wanted, known, table))

    def path(self, x: ArrayLike, u: ArrayLike, scene: Scenes, *, memory: Floats | None = None) -> Floats:
        """A body's positions (N, 2 or 3) under the control that the filter gives for u, and then on its way to rest."""
        state, wanted = (part[None] for part in self._one("path", x, u))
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
