"""The functions that generated equations call, for compiled scalar code. A NaN in gives a NaN out."""

import math
from math import atan, atan2, cos, exp, log, sin, sqrt, tan, tanh
from math import fabs as absolute

from numba.extending import register_jitable

__all__ = ["absolute", "atan", "atan2", "cos", "exp", "jit", "log", "sin", "sqrt", "tan", "tanh"]
__all__ += ["logaddexp", "maximum", "minimum", "select", "wrap_angle"]

jit = register_jitable(error_model="numpy", forceinline=True)


@jit
def minimum(a: float, b: float) -> float:
    return a if (a < b) | (a != a) else b


@jit
def maximum(a: float, b: float) -> float:
    return a if (a > b) | (a != a) else b


@jit
def logaddexp(a: float, b: float) -> float:
    return maximum(a, b) + log(1.0 + exp(-absolute(a - b)))


@jit
def select(switch: float, if_positive: float, otherwise: float) -> float:
    return if_positive if switch > 0 else otherwise


@jit
def wrap_angle(angle: float) -> float:
    return angle if absolute(angle) <= math.pi else (angle + math.pi) % (2 * math.pi) - math.pi
