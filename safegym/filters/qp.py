"""The QP with one row and a box, in closed form and differentiable."""

import math

import torch
from torch import Tensor


def _checked(u: Tensor, a: Tensor, b: Tensor, lower: Tensor | float, upper: Tensor | float) -> tuple[Tensor, Tensor]:
    if not all(isinstance(part, Tensor) and part.is_floating_point() for part in (u, a, b)):
        raise TypeError("u, a and b must be floating-point torch tensors")
    if u.ndim == 0 or a.shape != u.shape or b.shape != u.shape[:-1]:
        raise ValueError(
            f"u and a must be (N, nu) and b (N,), got {tuple(u.shape)}, {tuple(a.shape)}, {tuple(b.shape)}"
        )
    low, high = (torch.as_tensor(bound, dtype=u.dtype, device=u.device) for bound in (lower, upper))
    try:
        bounds = low.expand_as(u), high.expand_as(u)
    except RuntimeError:
        raise ValueError(
            f"the bounds, {tuple(low.shape)} and {tuple(high.shape)}, do not fit u, {tuple(u.shape)}"
        ) from None
    # Reading a value back would stall a GPU; there, a bad row comes out as NaN.
    if u.device.type == "cpu":
        with torch.no_grad():
            room = high - low
            if not math.isfinite(sum(part.sum(dtype=torch.float64).item() for part in (u, a, b, room))):
                raise ValueError("u, a, b and the bounds must be finite")
            if room.numel() and room.min() < 0:
                raise ValueError("a lower bound is above its upper bound")
    return bounds


def solve_qp(u: Tensor, a: Tensor, b: Tensor, lower: Tensor | float, upper: Tensor | float) -> Tensor:
    """Minimise ‖v − u‖² with a·v + b ≥ 0 and lower ≤ v ≤ upper; if no v does, the nearest that maximises a·v.

    u and a are (N, nu) and b is (N,). The result is exact, and so are its gradients in every argument.
    """
    low, high = _checked(u, a, b, lower, upper)
    # Controls go on the first axis: torch reduces slowly along a short last one.
    u, a, low, high = (
        u.movedim(-1, 0).contiguous(),
        a.movedim(-1, 0).contiguous(),
        low.movedim(-1, 0),
        high.movedim(-1, 0),
    )
    with torch.no_grad():
        # v = clip(u + λa), and a·v + b rises with λ, linearly between the λ at which a control meets a bound.
        size = torch.threshold(a.abs().amax(0), torch.finfo(a.dtype).tiny ** 0.5, math.inf)
        unit = a / size
        # NaN fails every comparison, which keeps a control with no effect, or a row that already holds, where it is.
        moving = unit.masked_fill(unit == 0, math.nan)
        to_low, to_high = (low - u) / moving, (high - u) / moving
        enters, leaves = torch.minimum(to_low, to_high), torch.maximum(to_low, to_high)
        knots = torch.cat([torch.zeros_like(u[:1]), enters, leaves]).nan_to_num_(0.0, 0.0, 0.0).clamp_(min=0)
        reached = (torch.addcmul(u, unit, knots[:, None]).clamp_(low, high) * unit).sum(1)
        last_short = knots.masked_fill_(reached >= -b / size, -math.inf).amax(0).nan_to_num_(neginf=math.nan)
        spent = leaves <= last_short
        free = (enters <= last_short) & ~spent
        at_high = torch.where(spent, unit > 0, u > high) & ~free
        at_low = torch.where(spent, unit < 0, u < low) & ~free
        stuck, weights = ~free.any(0), free / size

    # With the active set known, the solution is a rational function that autograd can follow.
    base, direction = torch.where(at_high, high, torch.where(at_low, low, u)), a * weights
    step = ((a * base).sum(0) + b) / size.masked_fill(stuck, math.inf) / ((direction * direction).sum(0) + stuck)
    moved = torch.addcmul(base, step, direction, value=-1)
    with torch.no_grad():
        # Rounding must not carry a control past a hard limit, nor cut its gradient.
        moved.clamp_(low, high)
    return moved.movedim(0, -1)
