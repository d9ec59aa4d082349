"""Find the level of V above which the filter's check may end early, by searching for the states that V misjudges."""

import dataclasses

import numpy as np

from safegym.arrays import Floats
from safegym.cbf import barriers
from safegym.cbf.frozen import FrozenCBF
from safegym.cbf.tuning import NEVER
from safegym.filters.assembly import pushes, rollout_check
from safegym.filters.decision import FALLBACK, admitted
from safegym.systems.equations import significant

_SEARCHES, _ALLOWANCE, _DOUBT = 4, 1.25, 2.0
_CLIMBERS, _BROOD, _GENERATIONS = 96, 12, 30
_FIRST_REACH = 0.05


def lost_states(cbf: FrozenCBF, seeds: Floats, generations: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """States with a high V that neither the backup nor a push before it keeps safe, and their V, the highest first.

    Many climb apart from each other, each by its own step size, since V has many errors and the worst may be narrow.
    """
    region, core = cbf.system.extended.region, rollout_check(cbf)
    barrier, fallbacks = core.check.model.cbfs[0].barrier, [one for one in core.attempts if one.kind == FALLBACK]
    scenarios = cbf.policy.scenarios if cbf.policy else ()
    saving = pushes(cbf.system.extended, fallbacks[0].plans[0].backup, scenarios, FALLBACK, 1.0)
    core = dataclasses.replace(core, admissions=(*fallbacks, *saving))
    seeds = seeds[region.contains(seeds)]
    order, x = barriers.value(barrier, seeds).argsort()[::-1], seeds[:0]
    for part in np.array_split(order, max(1, len(order) // 1000)):
        x = np.vstack([x, seeds[part][~admitted(core, seeds[part])]])[:_CLIMBERS]
        if len(x) == _CLIMBERS:
            break
    value, reach = barriers.value(barrier, x), np.full(len(x), _FIRST_REACH)
    for generation in range(generations if len(x) else 0):
        reaches = reach[:, None] * 3 ** rng.uniform(-1, 1, (len(x), _BROOD))
        steps = reaches[..., None] * rng.standard_normal((*reaches.shape, x.shape[1])) * (region.high - region.low)
        # Moving along the difference of two climbers keeps to a narrow valley that both are in.
        steps[:, ::3] = np.subtract(*rng.choice(x, (2, len(x), _BROOD // 3))) * 10 * reaches[:, ::3, None]
        brood = region.settled((x[:, None] + steps).clip(region.exit_low, region.exit_high))
        values = barriers.value(barrier, brood.reshape(-1, x.shape[1])).reshape(reaches.shape)
        is_better = values > value[:, None]
        is_better[is_better] = ~admitted(core, brood[is_better])
        best, moves = np.where(is_better, values, -np.inf).argmax(1), is_better.any(1)
        chosen = np.flatnonzero(moves), best[moves]
        reach *= 0.6
        x[moves], value[moves], reach[moves] = brood[chosen], values[chosen], 1.5 * reaches[chosen]
        reach = reach.clip(1e-4, 2 * _FIRST_REACH)
        if generation % 6 == 5:
            # The lowest quarter start again beside the highest.
            order, count = value.argsort(), len(x) // 4
            low, high = order[:count], order[len(x) - count :]
            x[low], value[low], reach[low] = x[high], value[high], _FIRST_REACH
    order = value.argsort()[::-1]
    return x[order], value[order]


def safe_level(cbf: FrozenCBF, seeds: Floats, rng: np.random.Generator) -> float:
    """A level well above every lost state that was found.

    Searches that disagree have not seen the worst, so the level then lies higher by a multiple of their spread.
    """
    highest, top = [], barriers.value(barriers.compile_barrier(cbf), seeds).max()
    for index in range(_SEARCHES):
        highest.append(
            lost_states(cbf, seeds[index::_SEARCHES], _GENERATIONS, rng)[1].max(initial=cbf.tuning.clearance)
        )
        if _ALLOWANCE * highest[-1] > top:
            return NEVER
    return significant(_ALLOWANCE * max(highest) + _DOUBT * np.ptp(highest))
