"""A hand-written barrier, or a grid's, in torch."""

import torch
from torch import Tensor, nn

from safegym.cbf import formulas
from safegym.cbf.frozen import FrozenCBF
from safegym.codegen import executors

_COUNTABLE = 2**24
"""The most nodes of a grid whose indices float32 holds exactly."""


class FormulaModule(nn.Module):
    """It has a `CBF`'s `lie`, and no parameters or state."""

    table: Tensor

    def __init__(self, frozen: FrozenCBF) -> None:
        super().__init__()
        assert frozen.formula
        self.system, self.tuning, self.formula = frozen.system, frozen.tuning, frozen.formula
        grid = self.formula.grid
        self.register_buffer("table", torch.tensor(grid.values if grid else []), persistent=False)

    def lie(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """V (...), L_fV (...) and L_gV (..., nu), at the worst errors."""
        x = self.system.extend(x.double() if len(self.table) > _COUNTABLE else x)
        plant, components = executors.load(self.formula.source, "torch"), x.unbind(-1)
        value, *gradient = self.formula.sloped(plant, components, lambda index: self.table[index.long()].to(x.dtype))
        rates = executors.stack(formulas.lie(plant, components, gradient), value)
        if x.is_cpu and not executors.is_exporting() and not (is_finite := rates.isfinite().all(-1)).all():
            where = self.system.extended.region.describe(x[~is_finite][0].detach().numpy())
            raise ValueError(f"the barrier has no finite slope at {where}; keep its roots and divisors above zero")
        return value, rates[..., 0], rates[..., 1:]
