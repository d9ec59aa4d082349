"""Labels by rollout: what the network's own policy achieves from a state."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from safegym.cbf.network import CBF
from safegym.cbf.rollouts import MOST_CELLS, roll_out
from safegym.codegen.integrator import Stepping

FLOOR = -2.0
"""A rollout stops once c falls to this many times the CBF's scale."""
_ESCAPE = 0.7
_MARKS = 5
"""The states labelled along each rollout, all in its first third."""
_DELAY_REWARD = 2.0
"""A violation at the horizon counts e to minus this as much as one now."""
_FORGETTING = 6.0
"""The pull looks about one part in this many of the horizon ahead."""
_SHRINK = 5.0
"""The pull also shrinks positive labels, so that it has a slope far from V = 0 too."""


@dataclass(frozen=True)
class RolloutLabeller:
    stepping: Stepping
    horizon: float
    reserve: float
    pull: float
    """Later nearness to V = 0 lowers a label by up to this share of the CBF's scale."""

    @property
    def steps(self) -> int:
        return max(1, round(self.horizon / self.stepping.period))

    def __call__(self, cbf: CBF, starts: Tensor) -> tuple[Tensor, Tensor]:
        """States along each rollout, the starts first, and a target for V at each."""
        marks = tuple(np.unique((np.linspace(0, 1, _MARKS) ** 2 * self.steps / 3).round().astype(int)).tolist())
        states, targets = zip(
            *(self._label(cbf, part, marks) for part in starts.split(max(1, MOST_CELLS // self.steps))), strict=True
        )
        x, target = torch.cat(states, 1).flatten(0, 1), torch.cat(targets, 1).flatten()
        # A state at which the rollout had already stopped says nothing.
        usable = (cbf.system.c(x) > 0.5 * FLOOR * cbf.scale) & x.isfinite().all(1)
        usable[: len(starts)] = True
        return x[usable], target[usable]

    def _label(self, cbf: CBF, starts: Tensor, marks: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        floor = FLOOR * cbf.scale
        # The pull depends on the whole rollout; the least c does not.
        escape = np.inf if self.pull else _ESCAPE * cbf.scale
        clearances, values, states = roll_out(
            cbf, starts, self.stepping, self.steps, self.reserve, floor, marks, escape
        )
        ahead = (torch.arange(self.steps, device=starts.device) - starts.new_tensor(marks)[:, None]) / self.steps
        # Discounting a violation leaves its sign alone, and teaches a policy that is lost everywhere to last longer.
        weighed = (clearances[:, mark:] for mark in marks)
        discount = torch.exp(-_DELAY_REWARD * ahead[0])
        target = torch.stack([torch.where(c < 0, c * discount[: c.shape[1]], c).amin(1) for c in weighed])
        if self.pull:
            # The least c alone is flat wherever the plant is moving away, which leaves the policy nothing to follow.
            # V knows of speeds that c does not, but alone it would reward its own ripples.
            relative = (clearances + values) / (2 * cbf.scale)
            nearness = 1 / (1 + relative.clamp(min=0)) + relative.clamp(FLOOR, 0) / FLOOR
            nearness = torch.where(ahead >= 0, -_FORGETTING * ahead, -torch.inf).softmax(1) @ nearness.T
            shrunk = torch.where(target > 0, target * torch.exp(-_SHRINK * self.pull * nearness), target)
            target = shrunk - self.pull * cbf.scale * nearness
        return states.transpose(0, 1), torch.minimum(target, cbf.system.c(states).T)
