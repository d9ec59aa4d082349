"""The QP with several rows or a polytope, in torch: the filter's own solver, differentiated at its solution."""

import numpy as np
import torch
from torch import Tensor

from safegym.codegen.jit import copy, kernel
from safegym.codegen.structs import Cube, Matrix
from safegym.systems.controls import ControlSet
from safegym.systems.projection import SLACK, Controls, Problem, new_problem, project

_BINDING = 1e-7
"""In normalised controls."""


@kernel
def _project_each(controls: Controls, problem: Problem, inequalities: Cube, wanted: Matrix) -> None:
    for case in range(len(wanted)):
        for row in range(len(problem.inequalities)):
            copy(inequalities[case, row], problem.inequalities[row])
        project(controls, problem, len(problem.inequalities), wanted[case])


def _solution(controls: ControlSet, wanted: Tensor, a: Tensor, b: Tensor) -> Tensor:
    gains, nearest = a.numpy(force=True) / controls.half_range, controls.to_control(wanted.numpy(force=True))
    inequalities = np.dstack([gains, b.numpy(force=True) - gains @ controls.middle])
    nearest, problem = np.ascontiguousarray(nearest), new_problem(controls.compiled, b.shape[1])
    _project_each(controls.compiled, problem, np.ascontiguousarray(inequalities), nearest)
    return torch.tensor(controls.to_action(nearest))


def _on_binding_rows(controls: ControlSet, wanted: Tensor, a: Tensor, b: Tensor, action: Tensor) -> Tensor:
    """The solution again, as the projection onto the rows that it meets with equality, which torch can differentiate.

    The rows are `project`'s: eased where no control meets one, of unit length, and with one slack where they conflict.
    """
    b = torch.maximum(b, -(a @ torch.tensor(controls.to_action(controls.vertices)).T).amax(-1))
    length = torch.linalg.vector_norm(a, dim=-1)
    length = torch.where(length > 0, length, torch.inf)
    a, b = a / length[..., None], b / length
    shortfall = (-(a @ action[..., None])[..., 0] - b).amax(-1, keepdim=True).detach()
    slack = torch.where(shortfall > _BINDING, shortfall / SLACK, 0.0)
    rows = torch.cat([a, (SLACK * slack.sign())[:, None].expand(-1, b.shape[1], 1), b[..., None]], -1)

    limits = new_problem(controls.compiled, 0)
    rows = torch.cat([torch.tensor(np.c_[limits.normals, limits.offsets]).expand(len(rows), -1, -1), rows], 1)
    point, start = torch.cat([action, slack], -1), torch.cat([wanted, 0 * slack], -1)
    rows = rows * (rows[..., :-1] @ point[..., None] + rows[..., -1:] < _BINDING)
    normals, offsets = rows[..., :-1], rows[..., -1:]
    step = torch.linalg.pinv(normals, atol=_BINDING) @ (normals @ start[..., None] + offsets)
    return (start - step[..., 0])[:, :-1]


def solve_general_qp(controls: ControlSet, wanted: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The action nearest to `wanted` (N, nu) with a·v + b ≥ 0, for a (N, rows, nu) and b (N, rows)."""
    start, a, b = (part.cpu().double() for part in (wanted, a, b))
    action = _solution(controls, start, a, b)
    if start.requires_grad or a.requires_grad or b.requires_grad:
        again = _on_binding_rows(controls, start, a, b, action)
        action = action + (again - again.detach())
    return action.to(wanted)
