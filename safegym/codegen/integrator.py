"""The integrators, written once for NumPy, torch and machine code."""

from types import SimpleNamespace
from typing import Any, NamedTuple


class Stepping(NamedTuple):
    """How a control is held: for `period` seconds, in `substeps` steps of "rk4" or "euler"."""

    period: float
    substeps: int = 1
    method: str = "euler"


def step(plant: SimpleNamespace, method: str, x: Any, k1: Any, u: Any, w: Any, h: Any) -> Any:
    """The state h seconds on, before it saturates and wraps. `plant` has the generated functions; k1 is ẋ."""
    shift, rate, saturate = plant.shift, plant.rate, plant.saturate
    if method == "euler":
        return shift(x, k1, h)
    # The stages saturate too, or a position would integrate a speed that the plant cannot reach.
    k2 = rate(saturate(shift(x, k1, h * 0.5)), u, w)
    k3 = rate(saturate(shift(x, k2, h * 0.5)), u, w)
    k4 = rate(saturate(shift(x, k3, h)), u, w)
    return shift(shift(shift(shift(x, k1, h / 6), k2, h / 3), k3, h / 3), k4, h / 6)


def hold(plant: SimpleNamespace, stepping: Stepping, x: Any, u: Any, w: Any = None) -> tuple[Any, Any]:
    """In NumPy or torch: the state one period on, and the least c after any substep. By default w is the model's."""
    w = plant.nominal if w is None else w
    least, h = None, stepping.period / stepping.substeps
    for _ in range(stepping.substeps):
        x = plant.wrap(plant.saturate(step(plant, stepping.method, x, plant.rate(x, u, w), u, w, h)))
        least = plant.constraint(x) if least is None else plant.minimum(least, plant.constraint(x))
    return x, least
