"""`Barrier`: a hand-written h, with the backup policy by which the filter checks what it proposes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import sympy

from safegym.cbf import identity, storage
from safegym.cbf.formulas import Formula, Grid
from safegym.cbf.frozen import FrozenCBF
from safegym.cbf.storage import CBFSource
from safegym.codegen.tracing import as_expression, traced
from safegym.math import Scalar
from safegym.systems import registry
from safegym.systems.equations import PROBES
from safegym.systems.system import System
from safegym.systems.variables import Named
from safegym.training import lone_backup


def _state(system: System) -> Named:
    """As `System.constraint` sees it. A lagging actuator's state can be read too, by its name."""

    class State(Named):
        def __iter__(self) -> Iterator[Any]:
            return iter(system.equations.x)

        def __len__(self) -> int:
            return len(system.states)

    return State(system.extended.states, system.extended.equations.x)


def _check(where: str, system: System, expression: sympy.Expr) -> None:
    """Refuse what cannot be meant. Whether h is a valid CBF is left open, since the check does not rely on it."""
    x = system.region.spread(PROBES)
    x = x[system.c(x) > 0]
    table = system.equations.sampled([expression, *map(expression.diff, system.equations.x)], x)
    if not (is_finite := np.isfinite(table).all(1)).all():
        raise ValueError(
            f"{where} or its slope is not finite at {system.region.describe(x[~is_finite][0])}, which the constraint "
            "allows. Keep the argument of a root or a logarithm positive, as in maximum(a, 1e-9)."
        )
    if not (table[:, 0] > 0).any():
        raise ValueError(f"{where} is positive at no state that {system.name}'s constraint allows; check its sign")


def _needs_test(lender: FrozenCBF) -> bool:
    """A terminal set is invariant whatever led to it. Without one, a fit's own test leaned on its V too."""
    holds = lender.tuning.holds
    return holds is None or (holds and not (lender.policy and lender.policy.can_rest))


class Barrier:
    """A hand-written barrier, which serves wherever a CBF does. Pass `h`, or define it in a subclass.

    It only proposes controls, through the QP's row L_fh + L_gh·u + alpha·h ≥ 0. The filter's check never trusts it, and
    follows a backup policy instead. With ``verify=False`` the filter is the textbook CBF-QP, and needs no backup.

    Args:
        system: A System, or a built-in one's name.
        h: A function of the named state, written as a System's `constraint` is. Its safe set is {h > 0}.
        alpha: In 1/s.
        backup: A CBF, or its file, that was fitted for the same system, whose backup policy the check follows. By
            default the shipped one; if none ships, the first filter that needs a backup learns and tests one.

    A subclass may give `system`, `alpha` and `backup` as class attributes.
    """

    system: System
    alpha: float = 1.0
    backup: CBFSource | None = None

    def __init__(
        self,
        system: System | str | None = None,
        h: Callable[[Named], Scalar] | None = None,
        *,
        alpha: float | None = None,
        backup: CBFSource | None = None,
    ) -> None:
        self._take(system, alpha, backup)
        if h is not None and not callable(h):
            raise TypeError(f"h must be a function of the state, such as lambda x: 1 - x.p; got {h!r}")
        where = f"{type(self).__name__}.h"
        expression = as_expression(where, traced(where, h or self.h, _state(self.system)))
        expression = self.system.extended.equations.periodic(expression)
        _check(where, self.system.extended, expression)
        self._define(expression)

    def h(self, x: Named) -> Scalar:
        """A number that is positive in the barrier's safe set."""
        raise TypeError("it must be given, as Barrier(system, h), or defined in a subclass, as h(self, x)")

    def _take(self, system: System | str | None, alpha: float | None, backup: CBFSource | None) -> None:
        """Settle the arguments, which take the place of a subclass's attributes."""
        name, given = type(self).__name__, getattr(self, "system", None) if system is None else system
        given = registry.make_system(given) if isinstance(given, str) else given
        if not isinstance(given, System):
            raise TypeError(f"{name} needs a System instance, such as MyRobot(), or a built-in's name; got {given!r}")
        self.system, self.alpha = given.declared, self.alpha if alpha is None else alpha
        source = self.backup if backup is None else backup
        self.backup = self._lender = None if source is None else storage.load_all([source], self.system)[0].frozen()
        if self._lender and not self._lender.policy:
            raise ValueError(
                "backup has no backup policy to lend: it is a maximal CBF, a barrier or a file from release 0.1. Give "
                "a CBF from a default fit, or leave backup out."
            )

    def _define(self, expression: sympy.Expr, grid: Grid | None = None) -> None:
        system = self.system.extended
        values = system.equations.sampled([expression])
        positive = values[np.isfinite(values) & (values > 0)]
        scale = float(positive.mean()) if positive.size else 1.0
        formula = Formula.of(system.equations, expression, grid)
        dt = self._lender.tuning.dt if self._lender else system.default_period
        self._plain = FrozenCBF.of_formula(self.system, formula, scale, self.alpha, dt)
        self.tuning = self._plain.tuning
        self._tested: dict[float, FrozenCBF] = {}

    def frozen(self) -> FrozenCBF:
        """As plain data, without a backup."""
        if self.system.body:
            raise ValueError(f"{self.system.name} has a body, and a barrier knows no scene; use its fitted CBF")
        return self._plain

    def backed(self, dt: float | None = None, others: Sequence[FrozenCBF] = ()) -> FrozenCBF:
        """With a backup that holds at this period whatever the barrier proposes. One of `others` may lend it."""
        dt = self.tuning.dt if dt is None else dt
        lender = self._lender or self._at_hand(others)
        if lender is None or _needs_test(lender):
            if dt not in self._tested:
                self._tested[dt] = lone_backup.tested(lender, dt) if lender else lone_backup.learned(self.system, dt)
            lender = self._tested[dt]
        return self.frozen().backed_by(lender)

    def _at_hand(self, others: Sequence[FrozenCBF]) -> FrozenCBF | None:
        for other in others:
            with contextlib.suppress(ValueError):
                identity.require_same(other.system, self.system)
                if other.policy:
                    return other
        with contextlib.suppress(ValueError):
            if registry.is_built_in(self.system):
                return storage.read(self.system.name, system=self.system)
        return None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.system.name}, alpha={self.alpha:g})"
