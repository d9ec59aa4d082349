"""The QP, the torch layer, the safety filter and its wrappers."""

from safegym.filters.qp import solve_qp

__all__ = ["solve_qp"]
