"""The integrators, written once for NumPy, torch and numba."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Stepping(NamedTuple):
    """How a control is held: for `period` seconds, in `substeps` steps of "rk4" or "euler"."""

    period: float
    substeps: int = 1
    method: str = "euler"


def integrators(scope: dict[str, Any]) -> tuple[Function, Function]:
    """Build ``hold(x, u, period, substeps) -> (end state, least c after any substep)`` by Euler and by RK4.

    `scope` holds a plant's generated functions for one executor.
    """
    jit, minimum, rate, constraint = scope["jit"], scope["minimum"], scope["rate"], scope["constraint"]
    shift, saturate, wrap = scope["shift"], scope["saturate"], scope["wrap"]

    @jit
    def euler(x: Any, u: Any, h: float) -> Any:
        return shift(x, rate(x, u), h)

    @jit
    def rk4(x: Any, u: Any, h: float) -> Any:
        # The stages saturate too, or a position would integrate a speed that the plant cannot reach.
        k1 = rate(x, u)
        k2 = rate(saturate(shift(x, k1, h / 2)), u)
        k3 = rate(saturate(shift(x, k2, h / 2)), u)
        k4 = rate(saturate(shift(x, k3, h)), u)
        return shift(shift(shift(shift(x, k1, h / 6), k2, h / 3), k3, h / 3), k4, h / 6)

    def holding(step: Function) -> Function:
        @jit
        def hold(x: Any, u: Any, period: float, substeps: int) -> Any:
            least = math.inf
            for _ in range(substeps):
                x = wrap(saturate(step(x, u, period / substeps)))
                least = minimum(least, constraint(x))
            return x, least

        return hold

    return holding(euler), holding(rk4)
