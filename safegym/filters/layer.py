"""`CBFLayer`: the QP as a differentiable torch module."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from safegym.cbf.network import CBF
from safegym.cbf.storage import CBFSource, load_all
from safegym.filters.convex import solve_with_cvxpylayers
from safegym.filters.qp import solve_qp
from safegym.systems.system import System


class CBFLayer(nn.Module):
    """``layer(x, u)`` is the QP's control for states (..., nx) and controls (..., nu), in physical units.

    It is differentiable in u, x and the CBF's weights. It is the plain QP without the rollout check, so deploy a
    policy trained through it behind `SafetyFilter`.

    Args:
        cbf: A CBF, a built-in system's name or a file; or a list of them for one plant.
        solver: "exact" is the closed form, for one CBF and a box; "cvxpylayers" serves everything. By default, the
            closed form where it applies.
        alpha, margin: Override the stored settings of the QP's row.
    """

    def __init__(
        self,
        cbf: CBFSource | Sequence[CBFSource],
        solver: Literal["exact", "cvxpylayers"] | None = None,
        *,
        alpha: float | None = None,
        margin: float | None = None,
        system: System | None = None,
    ) -> None:
        super().__init__()
        members = [one if isinstance(one, CBF) else CBF.thawed(one.frozen()) for one in load_all(cbf, system)]
        self.cbfs, self.system = nn.ModuleList(members), members[0].system
        self.tunings = [member.tuning.but(alpha=alpha, margin=margin) for member in members]
        has_closed_form = len(members) == 1 and self.system.control_set.is_box
        self.solver = solver or ("exact" if has_closed_form else "cvxpylayers")
        if self.solver not in ("exact", "cvxpylayers"):
            raise ValueError(f'solver must be "exact" or "cvxpylayers", got {solver!r}')
        if self.solver == "exact" and not has_closed_form:
            raise ValueError('the closed form needs one CBF and a box of controls; use solver="cvxpylayers"')
        self._limits: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        controls = self.system.control_set
        if not (isinstance(x, Tensor) and isinstance(u, Tensor) and x.is_floating_point() and u.is_floating_point()):
            raise TypeError("CBFLayer takes floating-point torch tensors; SafetyFilter takes NumPy arrays")
        self.system.region.check_shape(x)
        if u.shape != (expected := (*x.shape[:-1], len(controls.low))):
            raise ValueError(
                f"for states of shape {tuple(x.shape)}, u must have shape {expected}, got {tuple(u.shape)}"
            )
        if x.device.type == "cpu" and not (x.isfinite().all() and u.isfinite().all()):
            raise ValueError(f"the {'control' if x.isfinite().all() else 'state'} is not finite")
        if (u.device, u.dtype) not in self._limits:
            with torch.inference_mode(False):
                self._limits[u.device, u.dtype] = u.new_tensor([controls.low.tolist(), controls.high.tolist()])
        low, high = self._limits[u.device, u.dtype]
        middle, half = (high + low) / 2, (high - low) / 2

        a, b = [], []
        for cbf, tuning in zip(self.cbfs, self.tunings, strict=True):
            value, drift, gains = (part.to(u.dtype) for part in cbf.lie(x))  # type: ignore[operator]
            a.append(gains * half)
            b.append(drift + gains @ middle + tuning.alpha * (value - tuning.margin))
        wanted = (u.clamp(low, high) - middle) / half
        if self.solver == "exact":
            action = solve_qp(wanted, a[0], b[0], -1.0, 1.0)
        else:
            rows = torch.stack(a, -2).reshape(-1, len(a), len(low)), torch.stack(b, -1).reshape(-1, len(b))
            action = solve_with_cvxpylayers(controls, wanted.reshape(-1, len(low)), *rows).reshape(expected)
        control = middle + half * action
        return control.detach().clamp(low, high) + (control - control.detach())
