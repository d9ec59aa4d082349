"""Choose the states worth labelling: near V = 0, near earlier errors, and where an agent would drive the plant."""

import numpy as np
import torch
from torch import Tensor

from safegym.cbf.network import CBF
from safegym.cbf.rollouts import values
from safegym.codegen import executors
from safegym.codegen.integrator import Stepping
from safegym.systems.plant import compile_plant
from safegym.systems.system import System

_CANDIDATES = 12
"""States screened for each one chosen."""
_BAND = 0.2
"""The half-width, as a share of the focus, of the band about V = 0 that is favoured."""


class Sampler:
    def __init__(
        self, system: System, device: torch.device, rng: np.random.Generator, with_faces: bool = False
    ) -> None:
        """`with_faces` suits a filter, whose worst errors matter wherever they are, and not only their volume."""
        self.system, self.device, self.rng = system, device, rng
        self._draw = system.region.sample_with_faces if with_faces else system.region.sample
        self.generator = torch.Generator(device).manual_seed(int(rng.integers(2**62)))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self.device)

    def uniform(self, count: int) -> Tensor:
        return self._tensor(self._draw(count, self.rng))

    def grid(self, count: int) -> Tensor:
        """About `count` states on a regular grid."""
        region = self.system.region
        side = max(2, round(count ** (1 / len(region.low))))
        axes = np.meshgrid(*np.linspace(region.low, region.high, side).T, indexing="ij")
        return self._on_manifold(self._tensor(np.stack(axes, -1).reshape(-1, len(axes))))

    def _on_manifold(self, x: Tensor) -> Tensor:
        plant = self.system.functions("torch")
        return executors.stack(plant.wrap(plant.saturate(x.unbind(1))), x[:, 0])

    def choose(self, states: Tensor, weights: Tensor, count: int) -> Tensor:
        """Weighted draws without replacement."""
        keys = weights / torch.empty_like(weights).exponential_(generator=self.generator)
        return states[keys.topk(min(count, len(states)), sorted=False).indices]

    def repeat(self, states: Tensor, count: int) -> Tensor:
        return states[torch.randint(len(states), (count,), generator=self.generator, device=self.device)]

    def around(self, states: Tensor, count: int, least: float = 0.003, most: float = 0.1) -> Tensor:
        """Neighbours of the states, at distances between `least` and `most` of the domain's width."""
        region = self.system.region
        reach = least * (most / least) ** self.rng.random((count, 1))
        offsets = reach * (region.high - region.low) * self.rng.standard_normal((count, len(region.low)))
        return self._on_manifold(self.repeat(states, count) + self._tensor(offsets))

    def pushed(self, states: Tensor, stepping: Stepping, horizon: float) -> Tensor:
        """Where one vertex, held for a while, takes each state. Such states pile up on saturation bounds."""
        x = states.cpu().double().numpy().copy()
        controls = self.system.vertices[self.rng.integers(len(self.system.vertices), size=len(x))]
        for rows, seconds in zip(
            np.array_split(np.arange(len(x)), 4), np.geomspace(stepping.period, horizon / 4, 5)[1:], strict=True
        ):
            part = x[rows]
            compile_plant(self.system.equations, Stepping(seconds, 8), -np.inf).hold(part, controls[rows])
            x[rows] = part
        return self._tensor(x[np.isfinite(x).all(1) & self.system.region.contains(x)])

    def first(self, count: int) -> Tensor:
        """States for the search: uniform, but mostly where c > 0, since V is negative elsewhere by construction."""
        x = self.uniform(_CANDIDATES * count)
        inside = self.system.c(x) > 0
        return self.choose(x, torch.where(inside, 1.0, (0.25 * inside.float().mean()).clamp(min=1e-4)), count)

    def starts(
        self, cbf: CBF, count: int, revisits: int, known: Tensor, errors: Tensor, focus: float, stepping: Stepping
    ) -> Tensor:
        """The starts of one round's rollouts, given the last round's states and the network's errors on them."""
        value = values(cbf, known)
        # Until some states are safe, the least unsafe stand in for them.
        level = min(0.0, float(value.quantile(0.8)))
        safe = known[value > level]
        pool = [self.uniform(_CANDIDATES * count)]
        if len(safe):
            pool += [
                self.pushed(self.repeat(safe, 2 * count), stepping, cbf.tuning.horizon),
                self.around(safe, 2 * count),
            ]
        x = torch.cat(pool)
        value, c = (values(cbf, x) - level) / focus, self.system.c(x)
        weights = (0.03 + 1 / (1 + (value / _BAND) ** 2)) * torch.where(c > 0, 1.0, 0.15)
        wrong = self.choose(known, errors + 1e-9, max(1, revisits // 2))
        return torch.cat([self.choose(x, weights, count - revisits), self.around(wrong, revisits, most=0.05)])
