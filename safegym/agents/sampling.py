"""Optimise control sequences by sampling: MPPI, CEM, iCEM and random shooting are one loop with different updates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from safegym.systems.controls import ControlSet

Method = Literal["mppi", "cem", "icem", "random_shooting"]


class Plan(NamedTuple):
    score: Tensor
    """The best score met, (N,)."""
    controls: Tensor
    """The sequence that earned it, (N, steps, nu)."""


@dataclass(frozen=True)
class SamplingOptimiser:
    control_set: ControlSet
    method: Method
    samples: int
    iterations: int = 5
    sigma: float = 0.35
    """The noise's deviation, as a share of each control's largest magnitude."""
    temperature: float = 0.1
    """MPPI's, as a share of the spread of the scores."""
    elite_share: float = 0.1
    noise_color: float = 2.0
    """iCEM's noise has a power spectrum of 1/frequency to this power."""

    def optimise(self, score: Callable[[Tensor], Tensor], mean: Tensor, generator: torch.Generator) -> Plan:
        """Maximise ``score``, which maps (N, samples, steps, nu) to (N, samples), from `mean` (N, steps, nu)."""
        limits = self.control_set
        low, high, middle, half, faces, offsets, vertices = (
            mean.new_tensor(part)
            for part in (
                *(limits.low, limits.high, limits.middle, limits.half_range),
                *(limits.faces, limits.offsets, limits.vertices),
            )
        )
        center = mean.new_tensor(limits.vertices.mean(0))

        def allowed(controls: Tensor) -> Tensor:
            """Clip to the box, then draw towards the centre until inside the polytope; or take the nearest choice."""
            controls = controls.clamp(low, high)
            if limits.is_box:
                return controls
            if limits.is_finite:
                return vertices[torch.cdist(controls / half, vertices / half).argmin(-1)]
            reach = ((controls - center) / half) @ faces.T / (offsets - faces @ ((center - middle) / half))
            return center + (controls - center) / reach.amax(-1, keepdim=True).clamp(min=1)

        rows, mean = torch.arange(len(mean), device=mean.device), mean[:, None]
        deviation = self.sigma * torch.maximum(low.abs(), high.abs())
        best = Plan(mean.new_full((len(mean),), -torch.inf), mean[:, 0])
        elites = mean
        for _ in range(self.iterations):
            noise = self._noise(mean.expand(-1, self.samples, -1, -1), generator)
            if self.method == "random_shooting":
                controls = low + (high - low) * torch.special.ndtr(noise)
            else:
                controls = mean + deviation * noise
                kept = elites[:, : -(-elites.shape[1] // 3)] if self.method == "icem" else mean
                controls[:, : kept.shape[1]] = kept
            controls = allowed(controls)
            scores = score(controls).nan_to_num(-torch.inf)
            top, winner = scores.max(1)
            better = (top > best.score)[:, None, None]
            best = Plan(torch.maximum(top, best.score), torch.where(better, controls[rows, winner], best.controls))
            if self.method == "mppi":
                weights = (scores / (self.temperature * scores.std(1, correction=0, keepdim=True) + 1e-12)).softmax(1)
                mean = (weights[..., None, None] * controls).sum(1, keepdim=True)
            elif self.method != "random_shooting":
                elites = controls[rows[:, None], scores.topk(max(1, round(self.elite_share * self.samples))).indices]
                mean, deviation = elites.mean(1, keepdim=True), elites.std(1, correction=0, keepdim=True)
        return best

    def _noise(self, like: Tensor, generator: torch.Generator) -> Tensor:
        """Noise of unit variance: white, or for iCEM correlated in time."""
        noise = torch.randn(like.shape, generator=generator, device=like.device, dtype=like.dtype)
        if self.method != "icem":
            return noise
        steps = like.shape[2]
        frequency = torch.fft.fftfreq(steps, device=like.device, dtype=like.dtype).abs().clamp(min=1 / steps)
        gain = frequency ** (-self.noise_color / 2)
        gain = (gain / gain.square().mean().sqrt())[: steps // 2 + 1, None]
        return torch.fft.irfft(torch.fft.rfft(noise, dim=2) * gain, n=steps, dim=2)
