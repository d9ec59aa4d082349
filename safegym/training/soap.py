"""pytorch-optimizer's SOAP, with less overhead on small layers."""

import math
from typing import Any

import pytorch_optimizer
import torch
from torch import Tensor


class SOAP(pytorch_optimizer.SOAP):
    """For vectors and matrices that all have gradients. A test holds its steps equal to the library's.

    The library's own step spends most of its time setting up operations, rather than in them.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if not group.get("step"):
                self.init_group(group)
            else:
                for weights in group["params"]:
                    self._move(weights, group)
                    weights.mul_(1 - group["lr"] * group["weight_decay"])
            group["step"] += 1

    def _move(self, weights: Tensor, group: dict[str, Any]) -> None:
        state, gradient, step, (first, second) = self.state[weights], weights.grad, group["step"], group["betas"]
        assert gradient is not None
        size = -group["lr"] * math.sqrt(1 - second**step) / (1 - first**step)

        def adam(gradient: Tensor, mean: Tensor) -> Tensor:
            squares = state["exp_avg_sq"].lerp_(gradient * gradient, 1 - second)
            return mean / squares.sqrt().add_(group["eps"])

        mean = state["exp_avg"].lerp_(gradient, 1 - first)
        if weights.dim() == 1:
            weights.add_(adam(gradient, mean), alpha=size)
            return
        left, right = state["Q"]
        turn, transposed = left.T, gradient.T
        direction = adam(turn.mm(gradient).mm(right), turn.mm(mean).mm(right))
        weights.addmm_(left.mm(direction), right.T, alpha=size)
        state["GG"][0].addmm_(gradient, transposed, beta=second, alpha=1 - second)
        state["GG"][1].addmm_(transposed, gradient, beta=second, alpha=1 - second)
        if step % group["precondition_frequency"] == 0:
            state["Q"] = self.get_orthogonal_matrix_qr(state)
