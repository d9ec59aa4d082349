"""The data and PDE losses. All that does not depend on the weights is computed once, ahead of the steps."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, hardshrink, smooth_l1_loss

from safegym.cbf.network import CBF

_HUBER = 0.1
_OVERESTIMATE_WEIGHT, _UNSAFE_UNDERESTIMATE_WEIGHT = 2.0, 0.5
_SIGN_WIDTH = 0.1
"""In the sign loss, labels further from zero than a few of these shares of the focus count only as safe or unsafe."""
_NEGLIGIBLE = 1e-15
"""Smaller gradients are dropped: they would underflow further back, and processors are slow at subnormal numbers."""
_LEAK = 0.05
"""The share of the gradient that passes a saturated softplus; without it r can stick at zero."""


class Labelled(NamedTuple):
    """States with target values of V."""

    features: Tensor
    c: Tensor
    target: Tensor

    @classmethod
    def at(cls, cbf: CBF, states: Tensor, target: Tensor) -> Self:
        return cls(cbf.features(states), cbf.system.extended.c(states), target)


class Collocation(NamedTuple):
    """Unlabelled states. L_fV and L_gV there are affine in ∂r/∂features: ``offset + slope @ matrix``.

    Under errors they are not, since the worst of those depends on the slope. They are then found from the states.
    """

    states: Tensor
    features: Tensor
    offset: Tensor
    matrix: Tensor

    @classmethod
    def at(cls, cbf: CBF, states: Tensor) -> Self:
        features = cbf.features(states)
        count = 0 if cbf.system.errors.are_bounded else features.shape[1]
        if not count:
            return cls(states, features, features[:, :0], features[:, :0])
        rates = cbf.lie_from_slope(states[:, None], torch.eye(count + 1, count, device=states.device))
        return cls(states, features, rates[:, -1], rates[:, :-1] - rates[:, -1:])


def _guarded(logit: Tensor) -> Tensor:
    if logit.requires_grad:
        logit.register_hook(lambda gradient: hardshrink(gradient, _NEGLIGIBLE))
    return logit


def squashed(value: Tensor, focus: float) -> Tensor:
    """Errors count in full within about `focus` of V = 0, and less beyond."""
    return torch.asinh(value / focus)


def robust_loss(
    cbf: CBF, logit: Tensor, batch: Labelled, focus: float, sign_weight: float, caution: float = 1.0
) -> Tensor:
    """A Huber loss on V that is harder on overestimates, and a logistic loss on its sign.

    An unstable plant's V jumps at the edge of its set. Fitting the jump ripples the gradient, and so the policy;
    the sign loss is content with a steep ramp.
    """
    logit = _guarded(logit)
    value = batch.c - torch.add(cbf.residual(logit), logit - logit.detach(), alpha=_LEAK * cbf.scale)
    predicted, target = squashed(value, focus), squashed(batch.target, focus)
    weight = torch.where(
        predicted > target, _OVERESTIMATE_WEIGHT, torch.where(target < 0, _UNSAFE_UNDERESTIMATE_WEIGHT, 1.0)
    )
    fit = weight * smooth_l1_loss(predicted, target, reduction="none", beta=_HUBER)
    width = _SIGN_WIDTH * focus
    sign = binary_cross_entropy_with_logits(value / width, torch.sigmoid(batch.target / width), reduction="none")
    if caution != 1:
        wary = torch.where(predicted > target, caution, 1.0)
        fit, sign = wary * fit, wary * sign
    return torch.lerp(fit.mean(), sign.mean(), sign_weight)


def squared_loss(cbf: CBF, logit: Tensor, batch: Labelled) -> Tensor:
    return (batch.c - cbf.residual(_guarded(logit)) - batch.target).square().mean()


def pde_errors(cbf: CBF, batch: Collocation, vertices: Tensor, time_scale: float = 1.0) -> Tensor:
    """min(r, H), which is zero for the true V. H is the best vertex's rate of V, times `time_scale`."""
    features = batch.features.detach().requires_grad_()
    residual = cbf.residual(_guarded(cbf.logit(features)))
    (slope,) = torch.autograd.grad(residual.sum(), features, create_graph=True)
    if cbf.system.errors.are_bounded:
        rates = cbf.lie_from_slope(batch.states, slope)
    else:
        rates = batch.offset + (slope[:, :, None] * batch.matrix).sum(1)
    hamiltonian = rates[:, 0] + (rates[:, 1:] @ vertices.T).amax(1)
    return torch.minimum(residual, time_scale * hamiltonian)


def robust_pde_loss(cbf: CBF, batch: Collocation, vertices: Tensor, horizon: float) -> Tensor:
    """A Huber loss that does not depend on the units of c or of time."""
    errors = pde_errors(cbf, batch, vertices, horizon / 8) / cbf.scale
    return smooth_l1_loss(errors, torch.zeros_like(errors), beta=_HUBER)
