"""The QP through cvxpylayers."""

import functools
import threading
from typing import Any

import torch
from torch import Tensor

from safegym.systems.controls import ControlSet

_SLACK_WEIGHT = 1e3
"""The linear cost of a row's slack: above every multiplier that matters, so feasible rows get none."""
_TOLERANCE = 1e-3
_SOLVER_LOCK = threading.Lock()
"""Neither cvxpy nor the solver may be used by two threads at once, forwards or backwards."""


def layer_class() -> Any:
    """cvxpylayers' torch layer, or an error that says why it is missing."""
    try:
        from cvxpylayers.torch import CvxpyLayer
    except ImportError as error:
        raise ImportError(
            f'solver="cvxpylayers" needs the cvxpylayers extra ({error}). Installing it takes a C++ compiler, on '
            "x86-64 Linux or Apple silicon. The default solver serves every CBFLayer without it."
        ) from error
    return CvxpyLayer


@functools.lru_cache(maxsize=16)
def _layer(controls: ControlSet, rows: int) -> Any:
    """Built on first use and kept outside the module, since a layer is slow to import and cannot be copied."""
    import cvxpy as cp

    count = len(controls.low)
    # A variable bounded at zero would force the interior-point solver, whose gradients are smoothed by a few percent.
    action, raised_slack = cp.Variable(count), cp.Variable(rows)
    slack = raised_slack - 1
    wanted, a, b = cp.Parameter(count), cp.Parameter((rows, count)), cp.Parameter(rows)
    constraints = [a @ action + b + slack >= 0, raised_slack >= 1, action >= -1, action <= 1]
    if not controls.is_box:
        constraints.append(controls.faces @ action <= controls.offsets)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(action - wanted) + _SLACK_WEIGHT * cp.sum(slack)), constraints)
    return layer_class()(problem, parameters=[wanted, a, b], variables=[action], solver_args={"solver": "active_set"})


class _OneAtATime(torch.autograd.Function):
    """The layer on a graph of its own, so that its backward pass holds the lock too, in whichever thread it runs."""

    @staticmethod
    def forward(ctx: Any, controls: ControlSet, wanted: Tensor, a: Tensor, b: Tensor) -> Tensor:
        with _SOLVER_LOCK, torch.inference_mode(False), torch.enable_grad():
            ctx.leaves = [part.detach().clone().requires_grad_() for part in (wanted, a, b)]
            (ctx.action,) = _layer(controls, a.shape[1])(*ctx.leaves)
        return ctx.action.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        with _SOLVER_LOCK:
            return None, *torch.autograd.grad(ctx.action, ctx.leaves, outer, retain_graph=True)


def solve_with_cvxpylayers(controls: ControlSet, wanted: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The action nearest to `wanted` (N, nu) with a·v + b ≥ 0, for a (N, rows, nu) and b (N, rows)."""
    if not len(wanted):
        return wanted
    dtype, device = wanted.dtype, wanted.device
    wanted, a, b = (part.cpu().double() for part in (wanted, a, b))
    vertices = torch.tensor(controls.to_action(controls.vertices))
    # The solver is accurate only on rows of unit size, and a row far from the box only hurts it.
    length = torch.linalg.vector_norm(a.detach(), dim=-1).clamp(min=1e-30)
    a, b = a / length[..., None], b / length
    reach = (a @ vertices.T).detach()
    b = b.clamp(-reach.amax(-1) - 1, -reach.amin(-1) + 1)
    action = _OneAtATime.apply(controls, wanted, a, b)

    # On failure the solver returns zeros in silence, so hold the result to the cost of each vertex.
    with torch.no_grad():

        def cost(points: Tensor) -> Tensor:
            slack = (-(points @ a.mT + b[:, None])).clamp(min=0).sum(-1)
            return (points - wanted[:, None]).square().sum(-1) + _SLACK_WEIGHT * slack

        beaten = (
            cost(action[:, None])[:, 0] > cost(vertices.expand(len(b), -1, -1)).amin(1) + _SLACK_WEIGHT * _TOLERANCE
        )
        beyond = action @ torch.tensor(controls.faces).T - torch.tensor(controls.offsets) > _TOLERANCE
        if (failed := beaten | beyond.any(1) | ~(action.abs() <= 1 + _TOLERANCE).all(1)).any():
            raise RuntimeError(f"cvxpylayers did not solve the QP of row {int(failed.nonzero()[0])}")
    return (action.detach().clamp(-1, 1) + (action - action.detach())).to(dtype).to(device)
