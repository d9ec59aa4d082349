"""The QP with one row and a box, in closed form and differentiable."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safegym.codegen.executors import is_exporting


def _library(like: Tensor) -> Any:
    """The work is many small operations, and on a CPU each takes NumPy a third of torch's time."""
    return np if like.is_cpu and like.dtype in (torch.float32, torch.float64) and not is_exporting() else torch


def _in_library(xp: Any, part: Tensor) -> Any:
    return part.numpy(force=True) if xp is np else part.detach()


def _transposed(part: Any) -> Any:
    """Of a transposed view, torch asks whether it has just one row, which would fix an exported graph's batch size."""
    return part.T.clone(memory_format=torch.contiguous_format) if is_exporting() else part.T


def _controls_first(xp: Any, part: Tensor, shape: torch.Size) -> Any:
    """(nu, rows), since reductions along a short last axis are slow. A scalar stays one."""
    values = _in_library(xp, part)
    if not values.ndim:
        return values
    rows = (values if values.shape == shape else xp.broadcast_to(values, shape)).reshape(-1, shape[-1])
    return rows.T.copy() if xp is np else _transposed(rows).contiguous()


def _restored(xp: Any, part: Any, shape: torch.Size) -> Tensor:
    rows = (_transposed(part) if part.ndim == 2 else part).reshape(shape)
    return torch.from_numpy(rows.copy()) if xp is np else rows  # type: ignore[no-any-return, unused-ignore]


class _Projection(torch.autograd.Function):
    """v = clip(u + λa). a·v + b rises with λ, linearly between the knots at which a control meets a bound."""

    @staticmethod
    @np.errstate(all="ignore")
    def forward(ctx: Any, wanted: Tensor, slopes: Tensor, offsets: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        xp = ctx.xp = _library(wanted)
        u, a, low, high = (_controls_first(xp, part, wanted.shape) for part in (wanted, slopes, lower, upper))
        b = _in_library(xp, offsets).reshape(-1)
        # Reading a value back would stall a GPU; there, a bad row comes out as NaN.
        if wanted.is_cpu and not is_exporting():
            if not (xp.isfinite(u + a + (high - low)).all() and xp.isfinite(b).all()):
                raise ValueError("u, a, b and the bounds must be finite")
            if (low > high).any():
                raise ValueError("a lower bound is above its upper bound")
        size = xp.amax(abs(a), 0)
        size = xp.where(size > torch.finfo(wanted.dtype).tiny ** 0.5, size, math.inf)
        a, needed = a / size, -b / size
        to_low, to_high = (low - u) / a, (high - u) / a
        knots = xp.concatenate([0 * u[:1], to_low, to_high])
        knots = xp.where((knots > 0) & (knots < math.inf), knots, 0.0)
        reached = (xp.minimum(xp.maximum(u + a * knots[:, None], low), high) * a).sum(1)

        # The solution lies on the segment after the last knot that falls short; λ is 0 if none does.
        short = reached < needed
        knot, moves = xp.amax(knots * short, 0), short[0] & (a != 0)
        past_low, past_high = to_low <= knot, to_high <= knot
        free, pushed = (past_low ^ past_high) & moves, past_low & past_high & moves
        direction = a * free
        reach = (direction * direction).sum(0)
        inverse = xp.where(reach > 0, 1 / reach, 0.0)
        step = knot + xp.where(reach > 0, needed - xp.amax(xp.where(short, reached, -math.inf), 0), 0.0) * inverse
        unclipped = u + a * step
        # A control that the row pushed to a bound is held there, even if rounding stopped it just short.
        at_high = ((unclipped > high) & ~moves) | (moves & ~free & ((pushed & (a > 0)) | (~pushed & (a < 0))))
        at_low = ((unclipped < low) & ~moves) | (moves & ~free & ~at_high)
        v = xp.where(at_high, high, xp.where(at_low, low, xp.minimum(xp.maximum(unclipped, low), high)))
        ctx.parts = a, size, v + 0, direction, inverse, step, free, at_low, at_high
        return _restored(xp, v, wanted.shape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        """The free controls move along a to keep a·v + b = 0, and the others stay at their bounds."""
        a, size, v, direction, inverse, step, free, at_low, at_high = ctx.parts
        xp, shape = ctx.xp, outer.shape
        gradient = _controls_first(xp, outer, shape)
        along = (gradient * direction).sum(0) * inverse
        across = gradient - a * along
        to_u, to_a = across * ~(at_low | at_high), (across * free * step - v * along) / size
        sides = zip((at_low, at_high), ctx.needs_input_grad[3:], strict=True)
        to_bounds = (_restored(xp, across * side, shape) if wanted else None for side, wanted in sides)
        to_b = _restored(xp, -along / size, shape[:-1])
        return _restored(xp, to_u, shape), _restored(xp, to_a, shape), to_b, *to_bounds


def working_dtype(u: Tensor) -> torch.dtype:
    """At least float32. With fewer digits, the knots of the QP and the phases of a sine network are lost."""
    return torch.promote_types(u.dtype, torch.float32)


def rounded_within(v: Tensor, dtype: torch.dtype, low: Tensor, high: Tensor) -> Tensor:
    """v in a type that may have fewer digits, and never rounded past a bound."""
    rounded = v.to(dtype)
    if dtype == v.dtype:
        return rounded
    plain = rounded.detach()
    inwards = torch.where(plain.to(v.dtype) > high, -math.inf, torch.where(plain.to(v.dtype) < low, math.inf, plain))
    return rounded + (plain.nextafter(inwards.to(dtype)) - plain)


def solve_qp(u: Tensor, a: Tensor, b: Tensor, lower: Tensor | float, upper: Tensor | float) -> Tensor:
    """Minimise ‖v − u‖² with a·v + b ≥ 0 and lower ≤ v ≤ upper; if no v does, the nearest that maximises a·v.

    u and a are (N, nu) and b is (N,). The result is exact, and so are its first derivatives in every argument.
    """
    if not all(isinstance(part, Tensor) and part.is_floating_point() for part in (u, a, b)):
        raise TypeError("u, a and b must be floating-point torch tensors")
    if u.ndim == 0 or a.shape != u.shape or b.shape != u.shape[:-1]:
        raise ValueError(
            f"u and a must be (N, nu) and b (N,), got {tuple(u.shape)}, {tuple(a.shape)}, {tuple(b.shape)}"
        )
    dtype = working_dtype(u)
    low, high = (torch.as_tensor(bound, dtype=dtype, device=u.device) for bound in (lower, upper))
    for bound in (low, high):
        if bound.ndim > u.ndim or any(n not in (1, m) for n, m in zip(bound.shape[::-1], u.shape[::-1], strict=False)):
            raise ValueError(f"a bound of shape {tuple(bound.shape)} does not fit u, {tuple(u.shape)}")
    problem = u.to(dtype), a.to(dtype), b.to(dtype), low, high
    # An exported graph has no backward pass, and no operator for a custom function.
    v = _Projection.forward(SimpleNamespace(), *problem) if is_exporting() else _Projection.apply(*problem)
    return rounded_within(v, u.dtype, low, high)
