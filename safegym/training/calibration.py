"""After training: choose the level of the set on fresh rollouts."""

import torch

from safegym.cbf.network import CBF
from safegym.evaluation.validation import is_kept_safe
from safegym.training.sampler import Sampler

_CANDIDATES, _NEAREST = 400_000, 2500


@torch.no_grad()
def choose_level(cbf: CBF, sampler: Sampler, cost: float) -> None:
    """Shift z, and with it the set's edge, to minimise the false-unsafe volume plus `cost` times the false-safe.

    Unlike a shift of V, this leaves alone the parts of the edge where r is zero, which are exact.
    """
    x = sampler.uniform(_CANDIDATES)
    x = x[cbf.system.extended.c(x) > 0]
    room = cbf.beta * cbf.system.extended.c(x) / cbf.scale
    logits = torch.cat([cbf.logit(cbf.features(part)) for part in x.split(2**15)])
    # The shift at which each state leaves the set: the softplus, inverted.
    exits = (room + torch.log(-torch.expm1(-room))) / cbf.beta - logits
    # Only the states nearest the edge can change sides, so they get the rollouts; weights undo the bias.
    chance = (_NEAREST / (1 + exits.abs().argsort().argsort())).clamp(max=1)
    chosen = torch.rand(len(x), generator=sampler.generator, device=x.device) < chance
    exits, order = exits[chosen].sort()
    if not len(exits):
        return
    # A filter's V is held to the backup that it learned from.
    safe = is_kept_safe(cbf, x[chosen][order], cbf.tuning.for_proposals())
    gain_by_dropping = (torch.where(safe, -1.0, cost) / chance[chosen][order]).cumsum(0)
    if gain_by_dropping.max() > 0:
        cbf.layers[-1].bias += exits[gain_by_dropping.argmax()]
