"""Find the levels of V above which the filter's check may end early, by searching for the states that V misjudges."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from safegym.arrays import Floats
from safegym.cbf.network import CBF
from safegym.cbf.rollouts import roll_out, stays_safe, values
from safegym.cbf.tuning import NEVER
from safegym.filters.assembly import ESCAPES, PUSH_PERIODS, assemble
from safegym.filters.decision import admitted
from safegym.systems.equations import significant
from safegym.systems.plant import compile_plant
from safegym.training.sampler import Sampler

_LEVELS = 0.05 * 1.1 ** np.arange(40)
"""As shares of the CBF's scale."""
_LEVEL_FACTOR = 1.4
"""The check trusts V only at this multiple of the highest level at which a state was seen to be lost."""
_LEAST_TRUST = 0.2
"""Dwelling may lower the level only this far, since lost states that dwell are the hardest to find."""
_SEEDS, _CLIMBERS, _NEIGHBOURS = 12_000, 40, 1200
_SHORT_CLIMB, _LONG_CLIMB = 3, 12
_STATES_FOR_EACH_SEARCH = 3
"""A climb settles on one of V's errors. A larger system has more of them, so several run apart."""


def _kept_level(cbf: CBF, x: Tensor, periods: int) -> Tensor:
    """The least V from each state on, over some periods of the backup policy."""
    level = values(cbf, x)
    if not (periods and len(x)):
        return level
    later = roll_out(cbf, x, cbf.system.stepping(cbf.tuning.dt), periods, cbf.tuning.reserve, 0.0).values
    return torch.minimum(level, later.amin(1))


def _climb(
    cbf: CBF, sampler: Sampler, lost: Tensor, keep_lost: Callable[[Tensor], Tensor], climbs: int, dwell: int = 0
) -> Tensor:
    """The lost states, and more that keep an ever higher V for `dwell` periods, found around the highest so far."""
    levels = _kept_level(cbf, lost, dwell)
    for _ in range(climbs if len(lost) else 0):
        highest = levels.topk(min(_CLIMBERS, len(lost)))
        x = sampler.around(lost[highest.indices], _NEIGHBOURS, most=0.05)
        x = x[torch.from_numpy(cbf.system.region.contains(x.cpu().numpy())).to(x.device)]
        x = keep_lost(x[_kept_level(cbf, x, dwell) > highest.values[-1]])
        lost, levels = torch.cat([lost, x]), torch.cat([levels, _kept_level(cbf, x, dwell)])
    return lost


def _lost_states(cbf: CBF, sampler: Sampler) -> Floats:
    """States with V > 0 from which the backup policy violates.

    A long climb among them ends on ridges of V, where the policy cannot choose a side but any brief push saves the
    plant, as the filter's recovery does. So of its states, only those count that no such push saves.
    """
    tuning, stepping = cbf.tuning, cbf.system.stepping(cbf.tuning.dt)
    push = compile_plant(cbf.system.equations, cbf.system.stepping(PUSH_PERIODS * tuning.dt))

    def by_backup(x: Tensor) -> Tensor:
        return x[~stays_safe(cbf, x, stepping, tuning.horizon, tuning.reserve)]

    def beyond_rescue(x: Tensor) -> Tensor:
        x = by_backup(x)
        for vertex in cbf.system.control_set.spread_vertices(ESCAPES):
            pushed, controls = np.array(x.cpu().numpy(), float), np.tile(vertex, (len(x), 1))
            clear = x.new_tensor(push.hold(pushed, controls)) > 0
            x = x[~(clear & stays_safe(cbf, x.new_tensor(pushed), stepping, tuning.horizon, tuning.reserve))]
        return x

    x = sampler.first(_SEEDS)
    x = torch.cat([x, sampler.pushed(x, stepping, tuning.horizon)])
    x, found = x[values(cbf, x) > 0], []
    searches = max(1, len(cbf.system.states) // _STATES_FOR_EACH_SEARCH)
    for part in range(searches):
        near = _climb(cbf, sampler, by_backup(x[part::searches]), by_backup, _SHORT_CLIMB)
        found.append(near)
        # The check can end in two ways, and each has its own worst states.
        for dwell in (0, math.ceil(tuning.dwell / tuning.dt)):
            far = _climb(cbf, sampler, near, by_backup, _LONG_CLIMB, dwell)
            found.append(_climb(cbf, sampler, beyond_rescue(far), beyond_rescue, _SHORT_CLIMB, dwell))
    lost = torch.cat(found)
    return np.ascontiguousarray(lost.double().cpu().numpy())


def _safe_level(cbf: CBF, lost: Floats, dwell: float) -> float:
    """A level of V well above any that a lost state keeps for `dwell` seconds."""
    for level in cbf.scale * _LEVELS:
        tuning = cbf.tuning.but(clearance=0.0, dwell=dwell, trust=level, certain=NEVER)
        lost = lost[admitted(assemble([cbf], [tuning], tuning.dt, True), lost)]
        if not len(lost):
            return significant(_LEVEL_FACTOR * level)
    return NEVER


def trusted_levels(cbf: CBF, sampler: Sampler) -> dict[str, float]:
    """The tuning's `trust` and `certain`."""
    lost = _lost_states(cbf, sampler)
    trust, certain = _safe_level(cbf, lost, cbf.tuning.dwell), _safe_level(cbf, lost, 0.0)
    return {"trust": max(trust, min(certain, significant(_LEAST_TRUST * cbf.scale))), "certain": certain}
