"""Labels by rollout: what a policy achieves from a state."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from safegym.arrays import Floats
from safegym.cbf.laws import DEEPEST
from safegym.cbf.network import CBF
from safegym.cbf.rollouts import MOST_CELLS, roll_out
from safegym.codegen.integrator import Stepping
from safegym.codegen.threads import idle
from safegym.systems.system import System
from safegym.training.defaults import SPAN
from safegym.training.gradients import Backpropagation, Loss

FLOOR = -2.0
"""A rollout stops once c falls to this many times the CBF's scale."""
_BACKUP_FLOOR = -1.0
"""The same for a learned backup. V's fall at the edge of its set is then less, and so is the blur of that edge."""
_DOUBT = 0.15
"""A least c that lies far ahead counts for this share of the scale less.

V then rises along the backup's path, so the QP can win back what it loses to V's errors.
"""
_REACTION, _STANDOFF = 4.0, 0.05
"""A filter's V allows for this many periods of an approach that no control slows at once, as a position's is.

The least c alone has no slope in a speed near rest, so the QP would let go and catch up by turns, and never settle.
The standoff, a share of the scale, keeps that slope on both sides of rest, where r ≥ 0 would cut it off.
"""
_MOST_SCENARIOS = 3
"""Each label tries this many of the check's scenarios, in turn."""
_ESCAPE = 0.7
_MARKS = 5
"""The states labelled along each rollout, all in its first third."""
_DELAY_REWARD = 2.0
"""A violation at the horizon counts e to minus this as much as one now."""


@dataclass(frozen=True)
class VertexLabeller:
    """For a maximal CBF: the least c under the vertex that raises V fastest."""

    stepping: Stepping
    horizon: float
    reserve: float

    @property
    def steps(self) -> int:
        return max(1, round(self.horizon / self.stepping.period))

    def __call__(self, cbf: CBF, starts: Tensor, meanwhile: Callable[[], object] = idle) -> tuple[Tensor, Tensor]:
        """States along each rollout, the starts first, and a target for V at each. See `roll_out` for `meanwhile`."""
        marks = tuple(np.unique((np.linspace(0, 1, _MARKS) ** 2 * self.steps / 3).round().astype(int)).tolist())
        *parts, last = starts.split(max(1, MOST_CELLS // self.steps))
        labels = [self._label(cbf, part, marks, idle) for part in parts]
        states, targets = zip(*labels, self._label(cbf, last, marks, meanwhile), strict=True)
        x, target = torch.cat(states, 1).flatten(0, 1), torch.cat(targets, 1).flatten()
        # A state at which the rollout had already stopped says nothing.
        usable = (cbf.system.extended.c(x) > 0.5 * FLOOR * cbf.scale) & x.isfinite().all(1)
        usable[: len(starts)] = True
        return x[usable], target[usable]

    def _label(
        self, cbf: CBF, starts: Tensor, marks: tuple[int, ...], meanwhile: Callable[[], object]
    ) -> tuple[Tensor, Tensor]:
        floor = FLOOR * cbf.scale
        clearances, states = roll_out(
            cbf, starts, self.stepping, self.steps, self.reserve, floor, marks, _ESCAPE * cbf.scale, meanwhile
        )
        # Discounting a violation leaves its sign alone, and teaches a policy that is lost everywhere to last longer.
        weighed = (clearances[:, mark:] for mark in marks)
        discount = torch.exp(-_DELAY_REWARD * torch.arange(self.steps, device=starts.device) / self.steps)
        target = torch.stack([torch.where(c < 0, c * discount[: c.shape[1]], c).amin(1) for c in weighed])
        return states.transpose(0, 1), torch.minimum(target, cbf.system.extended.c(states).T)


@np.errstate(all="ignore")
def _best_rate(system: System, x: Floats, c: Floats) -> Floats:
    """The highest rate of c that any control gives."""
    moment, gains = 1e-6 * system.time_scale, system.g(x)
    drift, *slopes = ((system.c(x + moment * field) - c) / moment for field in (system.f(x), *np.moveaxis(gains, 2, 0)))
    return drift + (np.transpose(slopes) @ system.vertices.T).max(1)


@dataclass(frozen=True)
class BackupLabeller:
    """For a filter's CBF: the least c under its learned backup."""

    rollouts: Backpropagation
    steps: int
    patience: int
    """The periods within which most violations come."""

    def __call__(self, cbf: CBF, starts: Tensor) -> tuple[Tensor, Tensor]:
        assert cbf.policy is not None
        x = starts.cpu().double().contiguous().numpy()
        ending = Loss(cbf.scale, floor=_BACKUP_FLOOR * cbf.scale, depth=0.75 * DEEPEST)
        outcomes, c = self.rollouts(cbf.policy, ending, x, self.steps), cbf.system.extended.c(x)
        least, when, scenarios = outcomes.least.clip(min=ending.floor), outcomes.when, np.array(cbf.policy.scenarios)
        for turn in range(min(len(scenarios), _MOST_SCENARIOS)):
            rows = np.flatnonzero(least > 0)
            steady = scenarios[
                (_MOST_SCENARIOS * rows + turn) % len(scenarios)
                if len(scenarios) > _MOST_SCENARIOS
                else 0 * rows + turn
            ]
            other = self.rollouts(cbf.policy, ending, x[rows], self.steps, whims=steady)
            is_worse = other.least < least[rows]
            least[rows[is_worse]], when[rows[is_worse]] = (
                other.least[is_worse].clip(min=ending.floor),
                other.when[is_worse],
            )
        target = np.where(least < 0, least * np.exp(-_DELAY_REWARD * when / self.patience), least)
        # An opponent that is stronger than the real errors already makes V rise.
        target -= (0.0 if cbf.policy.is_well_opposed else _DOUBT) * cbf.scale * -np.expm1(-SPAN * when / self.patience)
        heading = (
            c
            - _STANDOFF * cbf.scale
            + _REACTION * self.rollouts.stepping.period * _best_rate(cbf.system.extended, x, c)
        )
        target = np.min([target, c, np.fmax(heading, np.minimum(c, 0))], 0)
        return starts, starts.new_tensor(target)
