"""A backup policy that must keep the plant safe with no help from V, as it must behind a hand-written barrier."""

import dataclasses
import functools

import numpy as np
from tqdm.auto import tqdm

from safegym.cbf import identity
from safegym.cbf.formulas import Formula
from safegym.cbf.frozen import FrozenCBF
from safegym.cbf.inputs import along
from safegym.evaluation.closed_loop import Mismatch, stress
from safegym.filters.safety import SafetyFilter
from safegym.systems.equations import significant
from safegym.systems.system import System

_EPISODES, _WIDENINGS, _WEAKNESS = 60, 4, 0.01
_OUT_OF_REACH = 1e6
"""As a multiple of c's scale, a height of V at which its inequality never binds."""


def _idle(lender: FrozenCBF) -> FrozenCBF:
    """A barrier that changes no control. Its slope, that of c a moment ahead, still shows the test where harm lies."""
    system = lender.system.extended
    c, x, drift = system.equations.c, system.equations.x, system.equations.f
    ahead = c + system.time_scale * along(c, x, drift) + _OUT_OF_REACH * lender.scale
    formula = Formula.of(system.equations, ahead)
    return FrozenCBF.of_formula(lender.system, formula, lender.scale, 1 / system.time_scale, lender.tuning.dt)


def tested(lender: FrozenCBF, dt: float) -> FrozenCBF:
    """The CBF with margins under which its check alone holds in closed loop.

    To the check, a barrier's QP is just another agent, so this one test serves every barrier.
    """
    system, first, idle, rng = lender.system, lender.tuning, _idle(lender), np.random.default_rng(0)
    plant, faults = Mismatch(weakness=0.0 if system.uncertainty else _WEAKNESS), []
    for attempt in range(_WIDENINGS + 1):
        allowance = significant(first.allowance * (1 + attempt / 2))
        tuning = first.but(clearance=first.clearance * 2**attempt, allowance=allowance, holds=True)
        lender = dataclasses.replace(lender, tuning=tuning)
        result = stress(SafetyFilter(idle.backed_by(lender), dt), _EPISODES, rng, plant, give_up=True)
        if result.holds:
            return lender
        faults.append(result.fault)
        if not result.episodes:
            break
    raise _refusal(system, f"its backup policy did not hold in closed loop, even with wider margins: {faults[0]}")


def _refusal(system: System, cause: str) -> ValueError:
    return ValueError(
        f"the filter cannot check a barrier for {system.name}, since {cause.rstrip('.')}. Give as backup= a CBF from a "
        f"fit with a larger reserve or backup.steps ({identity.fit_command(system)}), or pass verify=False for the "
        "plain QP, which promises nothing."
    )


@functools.lru_cache(maxsize=16)
def learned(system: System, dt: float) -> FrozenCBF:
    """Run the stage of a default fit that learns the backup, and test it. Only a backup that never rests needs a V."""
    # These import torch, which a filter with a backup at hand does without.
    import torch

    from safegym.cbf.network import CBF
    from safegym.training import defaults, filter_fit, margins
    from safegym.training.failures import FitError
    from safegym.training.trainer import VertexCBFTrainer

    try:
        trainer = VertexCBFTrainer(system, dt=dt, progress=False)
        recipe, scale = trainer.recipe, defaults.constraint_scale(system)
        cbf = CBF(system, (1,), scale, margins.first_tuning(recipe, scale))
        bar = tqdm(total=filter_fit.REPORTS - 1, desc="learning a backup", disable=None, leave=False)
        with bar, torch.inference_mode(False), torch.enable_grad():
            filter_fit.FilterFit(system.extended, recipe).learn_backup(cbf, np.random.default_rng(0), bar.update)
            if cbf.policy and not cbf.policy.seeks_rest:
                cbf = trainer.fit()
    except FitError as error:
        raise _refusal(system, f"it found no backup policy: {error}") from None
    return tested(cbf.frozen(), dt)
