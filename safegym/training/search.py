"""Labels by search: the best running minimum of c over K Euler steps. Each is a lower bound on the K-step value."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from safegym.agents.sampling import SamplingOptimiser
from safegym.codegen import executors, integrator
from safegym.codegen.integrator import Stepping
from safegym.systems import game
from safegym.systems.system import System
from safegym.training.recipe import TREE_METHODS, Search

_CHILDREN = {"cpu": 2**17, "cuda": 2**23}
"""The nodes expanded at once. On a CPU they should stay in the cache."""
_GLANCES = 3
"""The Euler steps by which an opponent looks ahead. Each lets it see through one more integration."""


class Labels(NamedTuple):
    values: Tensor
    """(N,)"""
    controls: Tensor | None = None
    """The best path's controls, (N, K, nu), if asked for."""
    states: Tensor | None = None
    """The best path's states, (N, K + 1, nx), if asked for."""


@torch.no_grad()
def search(
    system: System,
    starts: Tensor,
    settings: Search,
    generator: torch.Generator | None = None,
    *,
    reserve: float = 0.0,
    trajectories: bool = False,
) -> Labels:
    """Label each start, (N, nx), on its own device. `settings` must give `steps` and `step`."""
    if settings.method == "none" or settings.steps is None or settings.step is None:
        raise ValueError("a search needs a method other than none, and its steps and step")
    system.region.check_shape(starts)
    generator = generator or torch.Generator(starts.device).manual_seed(0)
    on_tree = settings.method in TREE_METHODS
    nodes = settings.width * (len(system.vertices) if on_tree else max(1, settings.steps // 8))
    size = max(1, _CHILDREN.get(starts.device.type, _CHILDREN["cuda"]) // nodes)
    run = (_Tree if on_tree else _Sampled)(system, settings, generator, reserve, starts)
    values, controls = zip(*(run(part, trajectories) for part in starts.split(size)), strict=True)
    if not trajectories:
        return Labels(torch.cat(values))
    path = torch.cat(controls)
    return Labels(torch.cat(values), path, run.replay(starts, path))


class _Searcher:
    def __init__(self, system: System, settings: Any, generator: torch.Generator, reserve: float, like: Tensor) -> None:
        self.system, self.settings, self.generator = system, settings, generator
        self.plant = executors.load(game.source(system.equations), "torch")
        self.vertices = like.new_tensor(system.control_set.reduced_vertices(reserve))
        self.reserve = reserve

    def worst_errors(self, x: Any, controls: Any) -> Any:
        """The plant's w, if it has one. With no V to go by yet, it lowers the c of where the plant is heading."""
        plant, errors, center = self.plant, self.system.errors, self.vertices.mean(0).unbind(0)
        if not (len(errors.low) and self.system.equations.is_constrained):
            return None
        with torch.enable_grad():
            ahead = start = [part.clone().requires_grad_() for part in torch.broadcast_tensors(*x)]
            for _ in range(_GLANCES):
                ahead = plant.shift(
                    ahead, plant.rate(ahead, center), max(self.settings.lookahead or 0, self.settings.step) / 2
                )
            costate = torch.autograd.grad(plant.constraint(ahead).sum(), start, materialize_grads=True)
        return game.worst(plant, errors.low.tolist(), errors.high.tolist(), x, controls, costate)

    def replay(self, starts: Tensor, controls: Tensor) -> Tensor:
        """The states that controls (N, K, nu) lead through, (N, K + 1, nx)."""
        states = [starts]
        for control in controls.unbind(1):
            x, u = states[-1].unbind(1), control.unbind(1)
            states.append(
                executors.stack(
                    *integrator.hold(self.plant, Stepping(self.settings.step), x, u, self.worst_errors(x, u))
                )
            )
        return torch.stack(states, 1)


class _Tree(_Searcher):
    """Beam, stochastic beam, and branch and bound: one descent, with three rules for which children to keep."""

    def __call__(self, starts: Tensor, trajectories: bool) -> tuple[Tensor, Any]:
        best, path = self._descend(starts, None, trajectories)
        for _ in range(self.settings.passes - 1 if self.settings.method == "branch_and_bound" else 0):
            value, other = self._descend(starts, best, trajectories)
            path = torch.where((value > best)[:, None, None], other, path) if trajectories else None
            best = torch.maximum(best, value)
        return best, path

    def _descend(self, starts: Tensor, bound: Tensor | None, trajectories: bool) -> tuple[Tensor, Any]:
        # Nodes are (vertex, start, parent), so terms that do not involve the control are computed once per parent.
        plant, settings, count = self.plant, self.settings, len(self.vertices)
        controls = self.vertices.T[:, :, None, None].unbind(0)
        x = starts.T[:, :, None].unbind(0)
        least, choices = plant.constraint(x), []
        rows = torch.arange(len(starts), device=starts.device)[:, None]
        for _ in range(settings.steps):
            children, c = integrator.hold(plant, Stepping(settings.step), x, controls, self.worst_errors(x, controls))
            parents = least.shape[1]
            least = torch.minimum(least, c).nan_to_num(-torch.inf).expand(count, -1, -1)
            if count * parents <= settings.width:
                kept = torch.arange(count * parents, device=starts.device).expand(len(starts), -1)
            else:
                rank = self._rank(least, children, controls, bound).transpose(0, 1).flatten(1)
                kept = rank.topk(settings.width, sorted=False).indices
            vertex, parent = kept // parents, kept % parents
            of_parent = rows * parents + parent
            of_child = vertex * (len(starts) * parents) + of_parent
            x = tuple(part.take(of_child if part.ndim == 3 else of_parent) for part in children)
            least = least.take(of_child)
            if trajectories:
                choices.append((vertex, parent))
        value, node = least.max(1, keepdim=True)
        path: list[Tensor] = []
        for vertex, parent in reversed(choices):
            path.insert(0, vertex.gather(1, node))
            node = parent.gather(1, node)
        return value[:, 0], self.vertices[torch.cat(path, 1)] if trajectories else None

    def _rank(self, least: Tensor, children: Any, controls: Any, bound: Tensor | None) -> Tensor:
        rank = least
        if self.settings.lookahead:
            # Most paths share one running minimum; where they are heading tells them apart.
            ahead = self.plant.shift(children, self.plant.rate(children, controls), self.settings.lookahead)
            rank = (least + self.plant.constraint(ahead)).nan_to_num(-torch.inf)
        if self.settings.method == "stochastic_beam":
            rank = rank - self.settings.temperature * self._noise(rank).log()
        if bound is not None:
            ties = 1e-4 * rank.abs() * self._noise(rank)
            rank = torch.where(least > bound[:, None], rank + ties, -torch.inf)
        return rank

    def _noise(self, like: Tensor) -> Tensor:
        """Exponential noise; minus its logarithm is Gumbel noise."""
        return -torch.rand(like.shape, generator=self.generator, device=like.device).clamp(min=1e-30).log()


class _Sampled(_Searcher):
    """The baselines that search the whole control set."""

    def __call__(self, starts: Tensor, trajectories: bool) -> tuple[Tensor, Any]:
        settings, center = self.settings, self.vertices.mean(0)

        def least_c(sequences: Tensor) -> Tensor:
            x = starts.T[:, :, None].unbind(0)
            least = self.plant.constraint(x)
            for control in sequences.lerp(center, self.reserve).permute(2, 3, 0, 1).contiguous():
                u = control.unbind(0)
                x, c = integrator.hold(self.plant, Stepping(settings.step), x, u, self.worst_errors(x, u))
                least = torch.minimum(least, c)
            return least.expand(sequences.shape[:2])

        optimiser = SamplingOptimiser(
            self.system.control_set, settings.method, settings.width, settings.iterations, settings.sigma
        )
        plan = optimiser.optimise(least_c, starts.new_zeros(len(starts), settings.steps, len(center)), self.generator)
        return plan.score, plan.controls.lerp(center, self.reserve)
