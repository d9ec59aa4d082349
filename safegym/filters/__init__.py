"""The QP, the torch layer, the safety filter and its wrappers."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from safegym.filters.qp import solve_qp

__all__ = ["solve_qp"]


def __getattr__(name: str) -> Any:
    """`solve_qp` is loaded on first use, since the filter and the wrappers do without torch."""
    if name != "solve_qp":
        raise AttributeError(f"module 'safegym.filters' has no attribute {name!r}")
    from safegym.filters.qp import solve_qp

    return solve_qp
