"""`VertexCBFTrainer`: a backup policy, search labels, labels by rollout, and calibration."""

import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from safegym.cbf.network import CBF
from safegym.cbf.rollouts import values
from safegym.evaluation import plots
from safegym.evaluation.closed_loop import ClosedLoop
from safegym.evaluation.validation import is_kept_safe
from safegym.systems import registry
from safegym.training import calibration, config, defaults, filter_fit, losses, manoeuvres, margins, sources
from safegym.training.checkpoint import Checkpoint
from safegym.training.descent import Descent
from safegym.training.failures import EmptySetError, FitError
from safegym.training.labels import FLOOR, VertexLabeller
from safegym.training.losses import Collocation, Labelled
from safegym.training.sampler import Sampler
from safegym.training.search import search

_STAGE = 250
"""The training steps between two checkpoints, before the refinement."""
_MEMORY = 0.3
"""The share of the rounds so far, the latest, whose labels are trained on."""
_MOST_LABELS = 600_000
_SETUP, _FINISH, _FIRST_STAGE, _BACKUP = 0, 2, 3, 2**31
"""The numbers of the random streams."""


def as_device(device: str | torch.device) -> torch.device:
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", got {device!r}') from None
    if chosen.type != "cpu" and (chosen.type != "cuda" or (chosen.index or 0) >= torch.cuda.device_count()):
        raise ValueError(f'device {str(device)!r} is not available here; use "cpu"')
    return chosen


def _step_on(bar: Any) -> None:
    """A test that has to be repeated lengthens the bar."""
    bar.total = max(bar.total, bar.n + 1)
    bar.update()


class VertexCBFTrainer:
    """Learns a control barrier function for an env's or a System's dynamics.

    Args:
        source: An env, a System, or a built-in system's name.
        recipe: A YAML file of settings.
        device: "cpu", or a CUDA device.
        progress: Whether to show a progress bar.
        settings: The keys of a recipe, such as ``seed=1``, ``dt=0.05``, ``maximal=True`` or ``refine={"rounds": 10}``.

    After `fit`, `history` holds the losses and `closed_loop` the filter's test against hostile agents, which a
    maximal fit leaves out.
    """

    def __init__(
        self,
        source: Any,
        recipe: str | os.PathLike[str] | None = None,
        *,
        device: str | torch.device = "cpu",
        progress: bool = True,
        **settings: Any,
    ) -> None:
        self.device, self.progress = as_device(device), progress
        given = config.merged({} if recipe is None else config.read_file(recipe), settings)
        asked = config.checked(given, "settings", whole=False)
        self.system, dt = sources.resolve(source, asked.params)
        known = {"env": self.system.name} if registry.is_built_in(self.system) else {}
        layers = config.packaged(self.system, asked.maximal), known, given, {"dt": asked.dt or dt}
        if self.system.body and asked.maximal:
            raise ValueError(f"{self.system.name} has a body, whose filter ends at rest: leave out maximal")
        self.recipe: Any = defaults.complete(config.checked(config.merged(*layers), "settings"), self.system)
        if self.system.body and self.recipe.promise != "forever":
            raise ValueError(f"{self.system.name} has a body, whose filter ends at rest: leave out promise")
        plots.slice_axes(self.system, self.recipe.plot)
        self._extended = self.system.extended
        self.stepping = defaults.rollout_stepping(self.recipe, self._extended)
        self._filter = None if self.recipe.maximal else filter_fit.FilterFit(self._extended, self.recipe)
        self.history: list[dict[str, float]] = []
        self.closed_loop: ClosedLoop | None = None

    def _sampler(self, stream: int) -> Sampler:
        """Each stage has its own random stream, so a resumed fit ends exactly as an unbroken one does."""
        return Sampler(
            self._extended, self.device, np.random.default_rng([self.recipe.seed, stream]), not self.recipe.maximal
        )

    def fit(self, checkpoint: str | os.PathLike[str] | None = None) -> CBF:
        """Train, calibrate and test a CBF. With a `checkpoint` file, save each round there and go on from it."""
        recipe = self.recipe
        stages = math.ceil(recipe.train.steps / _STAGE)
        total = stages + recipe.refine.rounds if self.system.equations.is_constrained else 0
        file = None if checkpoint is None else Checkpoint(Path(checkpoint), recipe, self.system)
        before, after = (filter_fit.REPORTS, margins.REPORTS) if self._filter else (0, 0)
        with tqdm(total=before + 1 + total + after, desc="searching", disable=not self.progress, leave=False) as bar:
            # A caller may have switched gradients off.
            with torch.enable_grad():
                self._prepare()
                if file and (state := file.load(self.device)):
                    self._restore(state)
                if self._filter and self._cbf.policy is None:
                    bar.set_description("learning the backup")
                    self._filter.learn_backup(self._cbf, self._sampler(_BACKUP).rng, bar.update)
                self._label = self._labeller()
                bar.update(before + 1 + len(self.history) - bar.n)
                for stage in range(len(self.history), total):
                    bar.set_description("training" if stage < stages else "refining")
                    self._run_stage(stage, stages)
                    if file and (file.is_due or stage == total - 1):
                        file.store(self._state())
                    bar.update()
            bar.set_description("testing the filter")
            return self._finish(lambda: _step_on(bar))

    def _prepare(self) -> None:
        recipe, sampler = self.recipe, self._sampler(_SETUP)
        scale = defaults.constraint_scale(self.system)
        tuning = margins.first_tuning(recipe, scale)
        described = recipe.model_dump(mode="json", exclude={"params"})
        cbf = CBF(self.system, recipe.network.hidden, scale, tuning, recipe.network.beta, described).to(self.device)
        cbf.initialise(sampler.generator, recipe.network.frequency)
        self._cbf, self.history = cbf, []
        self._descent = Descent(cbf, recipe, recipe.train.steps + recipe.refine.rounds * recipe.refine.steps)

        if not self.system.equations.is_constrained:
            # With obstacles alone to avoid, V has nothing to learn: it is c.
            with torch.no_grad():
                cbf.layers[-1].weight.zero_(), cbf.layers[-1].bias.fill_(-10.0)
        robust = recipe.train.loss == "robust"
        x = (sampler.grid if recipe.search.grid else sampler.first if robust else sampler.uniform)(recipe.search.labels)
        self._searched, targets = None, self._extended.c(x)
        if recipe.search.method != "none" and self.system.equations.is_constrained:
            targets = search(self._extended, x, recipe.search, sampler.generator, reserve=recipe.reserve).values
            targets = targets.clamp(min=FLOOR * scale if robust else -1e3 * scale)
            self._searched = Labelled.at(cbf, x, targets)
        self._collocation = None
        if recipe.train.pde_weight != 0:
            near_labels = robust and self._searched is not None
            draw = functools.partial(sampler.around, x) if near_labels else sampler.uniform
            self._collocation = Collocation.at(
                cbf, (sampler.grid if recipe.train.pde_grid else draw)(recipe.train.pde_states)
            )
        self._latest: tuple[Tensor, Tensor] = x, targets
        self._rounds: list[Labelled] = []

    def _labeller(self) -> Callable[[CBF, Tensor], tuple[Tensor, Tensor]]:
        if self._filter:
            return self._filter.labeller(self._cbf)
        return VertexLabeller(self.stepping, self.recipe.horizon, self.recipe.reserve)

    def _run_stage(self, stage: int, stages: int) -> None:
        sampler, train = self._sampler(_FIRST_STAGE + stage), self.recipe.train
        try:
            if stage < stages:
                steps = min(_STAGE, train.steps - stage * _STAGE)
                entry = self._descent.run(self._searched, self._collocation, steps, train.batch, sampler.generator)
            else:
                entry = self._refine(stage - stages, sampler)
        except torch.linalg.LinAlgError:
            entry = {"data": math.nan}
        finite = all(map(math.isfinite, entry.values())) and all(p.isfinite().all() for p in self._cbf.parameters())
        if not finite:
            raise FitError(f"the fit diverged at step {self._descent.taken}; lower train.learning_rate")
        self.history.append(entry)

    def _refine(self, round_: int, sampler: Sampler) -> dict[str, float]:
        """A maximal fit's rollouts take about as long as its descent, so they run beside it, for the next round.

        Against errors they do not: both players follow V, and labels that are a round late make the set shrink.
        """
        refine, entry, label = self.recipe.refine, {}, self._label
        ahead = label if isinstance(label, VertexLabeller) and not self._extended.errors.are_bounded else None

        def descend() -> None:
            entry.update(self._descent.run(self._data(round_), None, refine.steps, refine.batch, sampler.generator))

        if not ahead or not self._rounds:
            self._keep(round_, *label(self._cbf, self._starts(sampler)))
        if ahead and round_ + 1 < refine.rounds:
            self._keep(round_ + 1, *ahead(self._cbf, self._starts(sampler), descend))
        else:
            descend()
        return entry

    def _starts(self, sampler: Sampler) -> Tensor:
        cbf, refine, focus, (x, targets) = self._cbf, self.recipe.refine, self._descent.focus, self._latest
        errors = (losses.squashed(values(cbf, x), focus) - losses.squashed(targets, focus)).square()
        revisits = int(refine.revisits * refine.rollouts)
        return sampler.starts(cbf, refine.rollouts, revisits, x, errors, focus, self.stepping)

    def _keep(self, round_: int, x: Tensor, targets: Tensor) -> None:
        # A backup's labels do not go stale, as those of V's own policy do.
        kept = max(2, min(int((1 if self._filter else _MEMORY) * (round_ + 1)), _MOST_LABELS // len(x)))
        self._latest, self._rounds = (x, targets), [*self._rounds, Labelled.at(self._cbf, x, targets)][-kept:]

    def _data(self, round_: int) -> Labelled:
        """The search's labels fade out over the first quarter of the rounds."""
        fading = []
        if self._searched is not None:
            count = int(len(self._searched.c) * max(0.0, 1 - 4 * round_ / self.recipe.refine.rounds))
            fading.append([column[:count] for column in self._searched])
        return Labelled(*map(torch.cat, zip(*self._rounds, *fading, strict=True)))

    def _finish(self, report: Callable[[], object]) -> CBF:
        cbf, recipe, sampler = self._cbf, self.recipe, self._sampler(_FINISH)
        if recipe.refine.rounds and self.system.equations.is_constrained:
            calibration.choose_level(cbf, sampler, recipe.refine.false_safe_cost)
        x = sampler.first(100_000)
        inside = x[values(cbf, x) > 0][:500]
        # Without refinement, a set that is wholly false is a baseline's result, which the validation reports.
        if not len(inside) or (recipe.refine.rounds and not is_kept_safe(cbf, inside).any()):
            raise EmptySetError(
                f"the fit found no safe state of {self.system.name}. Check that its controls can hold the constraint "
                f"at all{' against its declared errors, which may be too large' * bool(self.system.uncertainty)}; if "
                "they can, narrow the domain or raise refine.rounds."
            )
        # A maximal CBF keeps the first tuning, under which every check is a full rollout.
        if self.system.body:
            fitted = manoeuvres.with_repertoire(cbf.frozen(), sampler.rng, report)
            cbf.policy, cbf.tuning = fitted.policy, fitted.tuning
        if self._filter:
            seeds = torch.cat([x, sampler.pushed(x[:20_000], self.stepping, recipe.horizon), self._latest[0]])
            self.closed_loop = margins.tune(
                cbf, seeds.cpu().double().numpy(), recipe.validation.episodes, sampler.rng, report
            )
        cbf.zero_grad()
        return cbf

    def _state(self) -> dict[str, Any]:
        return {
            "weights": self._cbf.state_dict(),
            "descent": self._descent.state_dict(),
            "history": self.history,
            "latest": self._latest,
            "rounds": [tuple(labelled) for labelled in self._rounds],
            "backup": self._filter and self._filter.state(self._cbf),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self._cbf.load_state_dict(state["weights"])
        if self._filter and state.get("backup"):
            self._filter.restore(self._cbf, state["backup"])
        self._descent.load_state_dict(state["descent"])
        self.history, self._latest = state["history"], state["latest"]
        self._rounds = [Labelled(*columns) for columns in state["rounds"]]
