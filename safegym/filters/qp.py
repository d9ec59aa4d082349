"""The QP with one row and a box, in closed form and differentiable."""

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
        low, high = low.expand_as(u), high.expand_as(u)
    except RuntimeError:
        raise ValueError(
            f"the bounds, {tuple(low.shape)} and {tuple(high.shape)}, do not fit u, {tuple(u.shape)}"
        ) from None
    # Reading a value back would stall a GPU; there, a bad row comes out as NaN.
    if u.device.type == "cpu":
        if not (0 * (u.detach() + a.detach() + b.detach()[..., None] + low.detach() + high.detach())).sum() == 0:
            raise ValueError("u, a, b and the bounds must be finite")
        if (low > high).any():
            raise ValueError("a lower bound is above its upper bound")
    return low, high


def solve_qp(u: Tensor, a: Tensor, b: Tensor, lower: Tensor | float, upper: Tensor | float) -> Tensor:
    """Minimise ‖v − u‖² with a·v + b ≥ 0 and lower ≤ v ≤ upper; if no v does, the nearest that maximises a·v.

    u and a are (N, nu) and b is (N,). The result is exact, and so are its gradients in every argument.
    """
    low, high = _checked(u, a, b, lower, upper)
    with torch.no_grad():
        # v = clip(u + λa), and a·v + b rises with λ, linearly between the λ at which a control meets a bound.
        size = a.abs().amax(-1, keepdim=True)
        size = torch.where(size > torch.finfo(a.dtype).tiny ** 0.5, size, torch.inf)
        unit, offset = a / size, torch.where(size.isinf(), 0.0, b[..., None] / size)
        to_low, to_high = (low - u) / unit, (high - u) / unit
        enters, leaves = torch.minimum(to_low, to_high), torch.maximum(to_low, to_high)
        knots = torch.cat([torch.zeros_like(size), enters, leaves], -1).nan_to_num(0.0, 0.0, 0.0).clamp(min=0)
        at_knots = torch.addcmul(u[..., None], unit[..., None], knots[..., None, :]).clamp(
            low[..., None], high[..., None]
        )
        short = (unit[..., None] * at_knots).sum(-2) + offset < 0
        last_short = torch.where(short, knots, -1.0).amax(-1, keepdim=True)
        free = (enters <= last_short) & (last_short < leaves) & (last_short >= 0) & (unit != 0)
        spent = (leaves <= last_short) & (last_short >= 0) & (unit != 0)

    # With the active set known, the solution is a rational function that autograd can follow.
    base = torch.where(free, u, torch.where(spent, torch.where(unit > 0, high, low), u.clamp(low, high)))
    direction = torch.where(free, a / size, 0.0)
    reach = (direction * direction).sum(-1, keepdim=True)
    deficit = torch.where(reach > 0, -((a * base).sum(-1, keepdim=True) + b[..., None]), 0.0) / size
    moved = base + deficit / torch.where(reach > 0, reach, 1.0) * direction
    # Rounding must not carry a control past a hard limit, nor cut its gradient.
    return moved.detach().clamp(low.detach(), high.detach()) + (moved - moved.detach())
