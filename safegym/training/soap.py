"""pytorch-optimizer's SOAP, with less overhead on small layers."""

from typing import Any

import pytorch_optimizer
from torch import Tensor


class SOAP(pytorch_optimizer.SOAP):
    """For vectors and matrices, with dimensions not merged. A test holds its steps equal to the library's."""

    def project(
        self,
        grad: Tensor,
        state: Any,
        merge_dims: bool = False,
        max_precondition_dim: int = 0,
        project_type: str = "forward",
    ) -> Tensor:
        # The library's tensordot takes several times as long to set up as these products take to run.
        for basis in state["Q"]:
            grad = grad.t().mm(basis if project_type == "forward" else basis.t()) if len(basis) else grad.t()
        return grad
