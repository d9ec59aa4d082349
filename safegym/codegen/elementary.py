"""The functions that equations call, as machine code. A NaN in gives a NaN out.

The common ones are series here, good to a few units in the last place of 1, since the C library takes one number at a
time and would undo the gain of moving several rows at once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from safegym.codegen.emitter import Emitter, Value

_PI = 3.1415926534682512, 1.2154201013012384e-10
_LOG_2 = 0.6931471803691238, 1.9082149292705877e-10
"""Each in two parts, the first short enough that its whole multiples are exact."""
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(11)]
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(11)]
_EXPONENTIAL = [1 / math.factorial(k) for k in range(14)]
_ARTANH = [1 / (2 * k + 1) for k in range(11)]
_MANTISSA_BITS, _BIAS = 52, 1023
_WHOLE = 2.0**_MANTISSA_BITS
"""Added to a whole number, it leaves that number in the lowest bits."""
_LEAST_EXPONENT, _GREATEST_EXPONENT = -708.0, 709.4


class Elementary:
    def __init__(self, emitter: Emitter) -> None:
        self._emitter, self._choose = emitter, emitter.choose
        self._fused = functools.partial(emitter.intrinsic, "fmuladd")
        self.absolute, self.sqrt, self.rint, self.atan, self.atan2 = (
            functools.partial(emitter.intrinsic, name) for name in ("fabs", "sqrt", "rint", "atan", "atan2")
        )

    def _series(self, coefficients: Sequence[Any], t: Value) -> Any:
        """By Estrin's scheme, whose terms need not wait for each other."""
        terms = list(coefficients)
        while len(terms) > 1:
            odd_one = terms[-1:] if len(terms) % 2 else []
            terms = [self._fused(high, t, low) for low, high in zip(terms[::2], terms[1::2], strict=False)] + odd_one
            t = t * t
        return terms[0]

    def _reduced(self, x: Any, unit: tuple[float, float]) -> tuple[Value, Value]:
        """The nearest whole number of units, and what is left."""
        count = self.rint(x * (1 / sum(unit)))
        return count, self._fused(count, -unit[1], self._fused(count, -unit[0], x))

    def _wave(self, angle: Any, shape: Callable[[Value], Value]) -> Value:
        half_turns, rest = self._reduced(angle, _PI)
        is_odd = self.absolute(self._fused(self.rint(half_turns * 0.5), -2.0, half_turns))
        return shape(rest) * self._fused(is_odd, -2.0, 1.0)

    def sin(self, angle: Any) -> Value:
        return self._wave(angle, lambda rest: rest * self._series(_SINE, rest * rest))

    def cos(self, angle: Any) -> Value:
        return self._wave(angle, lambda rest: self._series(_COSINE, rest * rest))

    def tan(self, angle: Any) -> Value:
        return self.sin(angle) / self.cos(angle)

    def exp(self, x: Any) -> Value:
        doublings, rest = self._reduced(x, _LOG_2)
        power = self._emitter.on_bits(doublings + (_WHOLE + _BIAS), ("shl", _MANTISSA_BITS))
        result = self._choose(x, "<", _LEAST_EXPONENT, 0.0, self._series(_EXPONENTIAL, rest) * power)
        return self._choose(x, ">", _GREATEST_EXPONENT, math.inf, result)

    def log(self, x: Any) -> Value:
        # x = 2^exponent·mantissa, with the mantissa between √½ and √2.
        scaled, on_bits = x * math.sqrt(2), self._emitter.on_bits
        exponent = on_bits(scaled, ("lshr", _MANTISSA_BITS), ("or_", (_BIAS + _MANTISSA_BITS) << _MANTISSA_BITS))
        power = on_bits(scaled, ("lshr", _MANTISSA_BITS), ("shl", _MANTISSA_BITS))
        ratio = (x - power) / (x + power)
        near_one = 2 * ratio * self._series(_ARTANH, ratio * ratio)
        result = self._choose(x, "==", math.inf, x, self._fused(exponent - (_WHOLE + _BIAS), math.log(2), near_one))
        return self._choose(x, ">", 0.0, result, self._choose(x, "==", 0.0, -math.inf, math.nan))

    def tanh(self, x: Any) -> Value:
        return 1 - 2 / (self.exp(2 * x) + 1)

    def minimum(self, a: Any, b: Any) -> Value:
        return self._choose(a, "==", a, self._choose(a, "<", b, a, b), a)

    def maximum(self, a: Any, b: Any) -> Value:
        return self._choose(a, "==", a, self._choose(a, ">", b, a, b), a)

    def logaddexp(self, a: Any, b: Any) -> Value:
        return self.maximum(a, b) + self.log(1.0 + self.exp(-self.absolute(a - b)))

    def select(self, switch: Any, if_positive: Any, otherwise: Any) -> Value:
        return self._choose(switch, ">", 0.0, if_positive, otherwise)
