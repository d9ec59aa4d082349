"""Gradient steps on the losses, with the optimiser and its schedule."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safegym.cbf.network import CBF
from safegym.training import losses
from safegym.training.compiled_logit import CompiledLogit
from safegym.training.losses import Collocation, Labelled
from safegym.training.recipe import Recipe

_WARM_UP = 50
_FIRST_FOCUS = 0.5
_PIECE = 2**15
"""A full batch is summed in pieces of this many rows, which bounds its memory."""
_OUTPUT_RATE = 3.0
"""With weight decay, a fast output layer makes V steep by amplitude, not by frequency, which would ripple its slope."""
_SHARED_WORK = 2.5e7
"""Below this many rows times weights, torch is quicker on one thread than several, and machine code quicker still."""


@contextlib.contextmanager
def threads_for(work: int) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if work >= _SHARED_WORK else 1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _Term(NamedTuple):
    """One loss: the rows that it draws from, how many, and its weight."""

    rows: Labelled | Collocation
    batch: int | str
    factor: float

    @property
    def rows_per_step(self) -> int:
        return len(self.rows.features) if isinstance(self.batch, str) else self.batch

    def pieces(self, generator: torch.Generator) -> list[Labelled | Collocation]:
        rows, kind = self.rows, type(self.rows)
        if isinstance(self.batch, str):
            return [kind(*parts) for parts in zip(*(column.split(_PIECE) for column in rows), strict=True)]
        chosen = torch.randint(len(rows.features), (self.batch,), generator=generator, device=generator.device)
        return [kind(*(column.index_select(0, chosen) for column in rows))]


class Descent:
    def __init__(self, cbf: CBF, recipe: Recipe, total_steps: int) -> None:
        self.cbf, self.recipe, self.settings, self.total_steps = cbf, recipe, recipe.train, total_steps
        self.vertices = next(cbf.parameters()).new_tensor(
            cbf.system.control_set.reduced_vertices(recipe.reserve or 0.0)
        )
        self.taken = 0
        self._logit: Callable[[Tensor], Tensor] = cbf.logit
        self.units: dict[str, Tensor] = {}
        """Each loss's first value, for the "norm" weighting."""
        self.optimiser: torch.optim.Optimizer
        if self.settings.optimizer == "adam":
            self.optimiser = torch.optim.Adam([{"params": cbf.parameters(), "gain": 1.0}], fused=True)
        else:
            # The library takes a second to import.
            from safegym.training.soap import SOAP

            groups = [
                {
                    "params": list(cbf.layers[:-1].parameters()),
                    "gain": 1.0,
                    "weight_decay": self.settings.weight_decay or 0.0,
                },
                {"params": list(cbf.layers[-1].parameters()), "gain": _OUTPUT_RATE, "weight_decay": 0.0},
            ]
            self.optimiser = SOAP(groups, betas=(0.95, 0.99), precondition_frequency=20)

    def state_dict(self) -> dict[str, Any]:
        return {"optimiser": self.optimiser.state_dict(), "taken": self.taken, "units": self.units}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimiser.load_state_dict(state["optimiser"])
        self.taken, self.units = state["taken"], state["units"]

    @property
    def focus(self) -> float:
        """The distance from V = 0 that matters most. It narrows as the fit goes on, to sharpen the set's edge."""
        return (
            _FIRST_FOCUS
            * ((self.settings.focus or _FIRST_FOCUS) / _FIRST_FOCUS) ** (self.taken / self.total_steps)
            * self.cbf.scale
        )

    def _rate(self) -> float:
        if self.settings.drop_at is not None:
            return self.settings.learning_rate * (0.1 if self.taken >= self.settings.drop_at else 1.0)
        return self.settings.learning_rate * min((self.taken + 1) / _WARM_UP, 1.002 - self.taken / self.total_steps)

    def _loss(self, rows: Labelled | Collocation) -> Tensor:
        robust = self.settings.loss == "robust"
        if isinstance(rows, Labelled):
            logit, caution = self._logit(rows.features), self.settings.caution or 1.0
            if robust:
                return losses.robust_loss(self.cbf, logit, rows, self.focus, self.settings.sign_weight, caution)
            return losses.squared_loss(self.cbf, logit, rows)
        if robust:
            return losses.robust_pde_loss(self.cbf, rows, self.vertices, self.cbf.tuning.horizon)
        return losses.pde_errors(self.cbf, rows, self.vertices).square().mean()

    def _step(self, terms: dict[str, _Term], sums: dict[str, Tensor], generator: torch.Generator) -> None:
        """Descend once on the terms, and add each one's loss to its sum."""
        self.optimiser.zero_grad()
        for name, term in terms.items():
            pieces, count = term.pieces(generator), term.rows_per_step
            if self.settings.pde_weight == "norm" and name not in self.units:
                first = sum(self._loss(piece).detach() * len(piece.features) / count for piece in pieces)
                self.units[name] = torch.as_tensor(first).clamp(min=1e-12)
            for piece in pieces:
                loss, share = self._loss(piece), len(piece.features) / count
                loss.backward(torch.full_like(loss, share * term.factor) / self.units.get(name, 1.0))
                sums[name].add_(loss.detach(), alpha=share)
        for group in self.optimiser.param_groups:
            group["lr"] = group["gain"] * self._rate()
        self.optimiser.step()
        self.taken += 1

    def run(
        self, data: Labelled | None, pde: Collocation | None, steps: int, batch: int | str, generator: torch.Generator
    ) -> dict[str, float]:
        """Take `steps` steps, and return each loss's mean over them."""
        weight = self.settings.pde_weight
        terms: dict[str, _Term] = {}
        if data is not None:
            terms["data"] = _Term(data, batch, 1.0 if weight == "norm" or pde is None else 1 - weight)
        if pde is not None:
            size = batch if isinstance(batch, str) else self.settings.pde_batch
            terms["pde"] = _Term(pde, size, 1.0 if weight == "norm" or data is None else weight)
        sums = {name: self.vertices.new_zeros(()) for name in terms}
        weights = sum(part.numel() for part in self.cbf.parameters())
        work = weights * sum(term.rows_per_step for term in terms.values())
        is_small = work < _SHARED_WORK and isinstance(batch, int) and self.vertices.is_cpu
        self._logit = CompiledLogit(self.cbf, int(batch)) if is_small else self.cbf.logit
        with threads_for(work):
            for _ in range(steps):
                self._step(terms, sums, generator)
        return {"step": self.taken} | {name: float(total) / steps for name, total in sums.items()}
