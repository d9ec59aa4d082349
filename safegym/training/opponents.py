"""Teach a backup's opponent which way each error hurts, from the costates that backpropagation finds anyway."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from safegym.arrays import Floats
from safegym.cbf.frozen import Layer, Policy
from safegym.cbf.opponents import whims
from safegym.codegen import executors
from safegym.systems.sensitivity import prediction_error
from safegym.systems.system import System
from safegym.training.gradients import SAMPLES, Outcomes

_NUDGE, _SHARPNESS, _RATE = 1e-5, 4.0, 0.01
_RIVALS, _WIDTH, _LEAD, _MOST_SURPRISE = 4, 0.2, 0.02, 8.0


def outputs(weights: Sequence[torch.Tensor], features: torch.Tensor) -> torch.Tensor:
    *hidden, last = zip(weights[::2], weights[1::2], strict=True)
    for weight, bias in hidden:
        features = torch.nn.functional.linear(features, weight, bias).sin()
    return torch.nn.functional.linear(features, *last)


def trainable(layers: Sequence[Layer]) -> tuple[list[torch.Tensor], Any]:
    """Tensors that share the layers' memory, and their optimiser."""
    # The library takes a second to import.
    from safegym.training.soap import SOAP

    weights = [torch.from_numpy(part).requires_grad_() for layer in layers for part in layer]
    return weights, SOAP(weights, betas=(0.9, 0.99), precondition_frequency=10, weight_decay=0.0)


class OpponentTrainer:
    """`duration` is how long an error typically acts before a violation, which weighs it against the noise."""

    def __init__(self, system: System, policy: Policy, dt: float, duration: float, rng: np.random.Generator) -> None:
        self._system, self._duration, self._rng = system, duration, rng
        self._features = executors.load(policy.inputs.source("features"), "numpy").features
        self._noise = np.diag(prediction_error(system, dt))
        self._weights, self._optimiser = trainable(policy.opponent)

    def _pushes(self, x: Floats) -> Floats:
        """(N, errors, nx): what each error alone could do to the state, under some control."""
        system, errors, rng = self._system, self._system.errors, self._rng
        u = rng.uniform(system.control_set.low, system.control_set.high, (len(x), len(system.controls)))
        # For each error a row of w in which it is low, and one in which it is half its range higher.
        base = rng.uniform(errors.low, (errors.low + errors.high) / 2, (len(x), len(errors.low))).T[:, None]
        w = base + np.c_[np.zeros(len(base)), np.diag(errors.high - errors.low) / 2][..., None]
        rates = executors.stack(system.functions("numpy").rate(x.T, u.T, w), np.empty((1 + len(w), len(x))))
        noise = np.broadcast_to(self._noise[self._noise.any(1)], (len(x), *self._noise[self._noise.any(1)].shape))
        return np.concatenate([self._duration * (rates[1:] - rates[0]).swapaxes(0, 1), noise], 1)

    def contest(self, starts: Floats) -> tuple[Floats, Floats]:
        """The starts, of which the last repeat the first; and for those last, whims.

        A gradient shows only the wall that a rollout came nearest to, and another may be easier to reach.
        """
        count, starts = len(starts) // _RIVALS, starts.copy()
        starts[len(starts) - count :] = starts[:count]
        return starts, np.vstack([np.full_like(starts[count:], np.nan), whims(self._system, count, self._rng)])

    def _shares(self, outcomes: Outcomes, scale: float) -> Floats:
        """Each rollout's weight. Of two from one start only the worse counts, the more so if it was the whim's."""
        least, count = outcomes.least / scale, len(outcomes.least) // _RIVALS
        shares = np.where(outcomes.harm > 0, 1 / (1 + (least / _WIDTH) ** 2), 0)
        lead = least[:count] - least[len(least) - count :]
        surprise = (lead / _LEAD).clip(0, _MOST_SURPRISE) * (least[:count] > -_WIDTH)
        shares[len(least) - count :] = surprise / (1 + (least[len(least) - count :].clip(min=0) / _WIDTH) ** 2)
        shares[:count] *= lead <= 0
        return np.nan_to_num(shares * (outcomes.harm > 0))

    @np.errstate(all="ignore")
    def step(self, outcomes: Outcomes, scale: float, rate: float) -> None:
        """A logistic loss on the sign of one error's effect at each sample, drawn in proportion to that effect."""
        x, region = outcomes.states, self._system.region
        pushes = self._pushes(x)
        effects = np.nan_to_num(np.einsum("nki,ni->nk", pushes, outcomes.costates), posinf=0, neginf=0)
        drawn = np.arange(len(x)), (abs(effects) / self._rng.exponential(size=effects.shape)).argmax(1)
        better = pushes[drawn] * np.sign(effects[drawn])[:, None]
        better *= _NUDGE / np.linalg.norm(better / (region.high - region.low), axis=1, keepdims=True)
        here, there = (executors.stack(self._features(at.T), at[:, 0]) for at in (x, x + better))
        way = (there - here) / np.linalg.norm(there - here, axis=1, keepdims=True)
        shares = self._shares(outcomes, scale).repeat(SAMPLES)
        usable = np.isfinite(way).all(1) & (shares > 0)
        if not usable.any():
            return
        features, ways, weights = (torch.from_numpy(a[usable]).float() for a in (here, way, shares / shares.sum()))
        self._optimiser.zero_grad()
        agreement = _SHARPNESS * (outputs(self._weights, features) * ways).sum(1)
        (torch.nn.functional.softplus(-agreement) @ weights).backward()
        self._optimiser.param_groups[0]["lr"] = _RATE * rate
        self._optimiser.step()
