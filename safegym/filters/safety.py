"""`SafetyFilter`: the control nearest to the one asked for that keeps the plant safe."""

import functools
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Floats
from safegym.cbf import compiled
from safegym.cbf.policy import Walkers, new_walkers
from safegym.cbf.storage import CBFSource, load_all
from safegym.codegen import native
from safegym.codegen.threads import over_rows
from safegym.filters import general
from safegym.filters.check import Guard, admitted
from safegym.filters.decision import decide_rows
from safegym.filters.guard import build_guard
from safegym.filters.status import FilterResult, FilterStatus
from safegym.systems.system import System, check_period

_STATUSES = {float(status): status for status in FilterStatus}
_TRACKING_GAIN = 5.0
"""In `among`, alpha is at most this over the horizon."""


class SafetyFilter:
    """Filters controls for a plant that is driven every `dt` seconds. It needs no env and keeps no state.

    The QP proposes a control. It is applied only if, from the state that it leads to, a rollout shows that the backup
    policy stays clear of the constraint; otherwise the backup policy acts. The filter copies the CBF's weights.

    Args:
        cbf: A CBF, a built-in system's name or a file; or a list of them for one plant.
        dt: The control period in seconds; by default the one that the CBF was fitted for.
        verify: False gives the paper's plain QP, which is faster and promises nothing.
        alpha, margin: Override the stored settings of the QP's row, L_fV + L_gV·u + alpha·(V − margin) ≥ 0.
        clearance: Overrides the least c that the check accepts. Raise it to allow for noise or model error.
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
        system: System | None = None,
        force: bool = False,
    ) -> None:
        self.cbfs = [member.frozen() for member in load_all(cbf, system)]
        self.cbf, self.system, self.verify = self.cbfs[0], self.cbfs[0].system, verify
        if verify and not force and any(member.tuning.holds is False for member in self.cbfs):
            raise ValueError(
                "this CBF's filter did not hold in its closed-loop test, so it is not safe to rely on. Fit again with "
                "more rounds or a larger reserve, or pass force=True to use it all the same."
            )
        self.dt = check_period(self.cbf.tuning.dt if dt is None else dt)
        self.tunings = [member.tuning.but(alpha=alpha, margin=margin, clearance=clearance) for member in self.cbfs]
        self._tracking_gain = _TRACKING_GAIN if verify and alpha is None else np.inf
        self._shapes = (len(self.system.states),), (len(self.system.controls),)
        self._in_one_kernel = len(self.cbfs) == 1 and self.system.control_set.is_box
        self._build()

    @native.compiling()
    def _build(self) -> None:
        self._guards: list[Guard] = [
            build_guard(member, tuning, self.dt, self.verify)
            for member, tuning in zip(self.cbfs, self.tunings, strict=True)
        ]
        self._tracking_guards = [
            guard._replace(alpha=min(guard.alpha, self._tracking_gain / tuning.horizon))
            for guard, tuning in zip(self._guards, self.tunings, strict=True)
        ]
        # Memory for single calls is kept, and lent to one thread at a time.
        self._spare = [self._new_memory()]
        # Called directly, the compiled function skips numba's type dispatch, which takes longer than the filter.
        kinds = numba.typeof(self._guards[0]), numba.typeof(self._spare[0][0]), *[numba.float64[:, ::1]] * 4
        self._decide_rows = decide_rows.compile(kinds)

    def _new_walkers(self, rows: int) -> Walkers:
        return new_walkers(self._guards[0].backup, 2 * rows, len(self.system.states))

    def _new_memory(self) -> tuple[Walkers, Floats]:
        """For a single call: its walkers and its outcome."""
        return self._new_walkers(1), np.empty((1, 2))

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = "_guards", "_tracking_guards", "_spare", "_decide_rows"
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._build()

    def __call__(self, x: ArrayLike, u: ArrayLike) -> FilterResult:
        """Filter one control (nu,) at one state (nx,), or a batch of each, in physical units."""
        state, wanted = np.ascontiguousarray(x, float), np.ascontiguousarray(u, float)
        if self._in_one_kernel and (state.shape, wanted.shape) == self._shapes:
            try:
                walkers, outcome = memory = self._spare.pop()
            except IndexError:
                walkers, outcome = memory = self._new_memory()
            control = wanted.copy()
            if not self._decide_rows(self._guards[0], walkers, state[None], wanted[None], control[None], outcome):
                self._check_values(state, wanted)
            ((status, value),) = outcome.tolist()
            self._spare.append(memory)
            return FilterResult(control, _STATUSES[status], value)

        return self._filter(self._guards, state, wanted)

    def _filter(self, guards: list[Guard], state: Floats, wanted: Floats) -> FilterResult:
        expected = self._check_shapes(state, wanted)
        controls, outcomes = self._filter_rows(
            guards, state.reshape(-1, state.shape[-1]), wanted.reshape(-1, expected[-1])
        )
        if state.ndim == 1:
            return FilterResult(controls[0], _STATUSES[outcomes.item(0)], outcomes.item(1))
        statuses, values = outcomes.T.reshape(2, *expected[:-1])
        return FilterResult(controls.reshape(expected), statuses.astype(np.int64), values.copy())

    def _filter_rows(self, guards: list[Guard], states: Floats, wanted: Floats) -> tuple[Floats, Floats]:
        """The controls, and each row's status and V side by side."""
        limits = self.system.control_set
        controls, outcomes = np.empty_like(wanted), np.empty((len(states), 2))
        if not self._in_one_kernel:
            self._check_values(states, wanted)
        if len(guards) > 1:
            for row, (x, u) in enumerate(zip(states, wanted, strict=True)):
                controls[row], *outcomes[row] = general.decide(limits, guards, [x] * len(guards), u)
            return controls, outcomes
        if not limits.is_box:
            controls = general.propose(limits, guards[0], states, wanted)

        def decide(rows: slice) -> None:
            walkers = self._new_walkers(len(states[rows]))
            if not self._decide_rows(guards[0], walkers, states[rows], wanted[rows], controls[rows], outcomes[rows]):
                self._check_values(states[rows], wanted[rows])

        over_rows(decide, len(states), 32 if self.verify else 512)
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
        if not np.isfinite(wanted).all():
            rows = np.atleast_2d(wanted)
            raise ValueError(f"the control is not finite: {rows[~np.isfinite(rows).all(1)][0]}")

    def among(self, states: ArrayLike, u: ArrayLike) -> FilterResult:
        """Filter one control against several states (K, nx) at once, such as one for each pedestrian in range.

        Tracks are noisy and their backups can conflict, so the rows act earlier than usual, unless `alpha` was given.
        """
        rows, wanted = np.ascontiguousarray(states, float), np.ascontiguousarray(u, float)
        if rows.ndim != 2 or wanted.shape != self._shapes[1]:
            raise ValueError(
                f"among takes states (K, nx) and one control {self._shapes[1]}, got {rows.shape}, {wanted.shape}"
            )
        self._check_values(rows, wanted)
        if len(rows) == 1:
            return self._filter(self._tracking_guards, rows[0], wanted)
        guards = [guard for guard in self._tracking_guards for _ in rows]
        return general.decide(self.system.control_set, guards, list(rows) * len(self._guards), wanted)

    def predict(self, x: ArrayLike, u: ArrayLike) -> Floats:
        """The state one period on. If controls arrive a period late, filter at ``predict(x, control under way)``."""
        states, controls = np.array(x, float, order="C"), np.ascontiguousarray(u, float)
        self._check_shapes(states, controls)
        self._check_values(states, controls)
        rows, backup = states.reshape(-1, states.shape[-1]), self._guards[0].backup
        native.hold_rows(backup.hold, rows, controls.reshape(len(rows), -1), backup.period, backup.substeps)
        return states

    def values(self, x: ArrayLike) -> Any:
        """V at one state or a batch; with several CBFs, the least."""
        states = self.system.region.checked(x)
        rows = states.reshape(-1, states.shape[-1])
        least = np.min([compiled.value(guard.backup.barrier, rows) for guard in self._guards], 0)
        return least.reshape(states.shape[:-1])[()]

    def admits(self, x: ArrayLike) -> Any:
        """Whether the filter can keep x safe: a bool for one state, an array for a batch."""
        states = self.system.region.checked(x)
        rows = states.reshape(-1, states.shape[-1])
        answers = functools.reduce(np.logical_and, (admitted(guard, rows) for guard in self._guards))
        return bool(answers[0]) if states.ndim == 1 else answers.reshape(states.shape[:-1])
