"""Several CBFs on one plant: each may have its own constraint, and together they must keep the plant's."""

from collections.abc import Sequence

import numpy as np

from safegym.arrays import Floats
from safegym.systems.system import System

_PROBES, _CLIMBERS, _NEIGHBOURS = 30_000, 50, 1000
_REACHES = np.geomspace(0.05, 1e-4, 15)
"""Of each round of the search, as shares of the domain's width."""
_ROUNDING = 1e-9


def require_cover(members: Sequence[System], system: System) -> None:
    """Refuse if some state that every member's constraint allows violates the system's.

    An obstacle may lie between any fixed probes, so the search follows the system's c down, relative to the members'.
    """
    region, rng = system.region, np.random.default_rng(0)
    if any(member.equations.c == system.equations.c for member in members):
        return

    @np.errstate(all="ignore")
    def ratios(x: Floats) -> Floats:
        allowed = np.min([member.c(x) for member in members], 0)
        return np.where(allowed > _ROUNDING, (system.c(x) + _ROUNDING) / allowed, np.inf)

    def around(x: Floats, reach: float) -> Floats:
        """Neighbours may lie beyond the domain, whose bounds can be part of the constraint."""
        moved = x + reach * (region.high - region.low) * rng.standard_normal(x.shape)
        return region.normalised(np.where(region.can_leave, moved, moved.clip(region.low, region.high)))

    x = around(region.spread(_PROBES), _REACHES[0])
    for reach in _REACHES:
        x = x[ratios(x).argsort()[:_CLIMBERS]]
        if ratios(x[:1])[0] < 0:
            raise ValueError(
                f"these CBFs do not cover {system.name}'s constraint: they all allow {region.describe(x[0])}, which "
                "violates it. Add a CBF for that part of the constraint, or train one for the whole."
            )
        x = np.vstack([x, around(rng.choice(x, _NEIGHBOURS), reach)])
