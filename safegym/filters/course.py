"""Put a body's manoeuvres and margins together, for one control period."""

import math
from collections.abc import Sequence

import numpy as np

from safegym.arrays import Floats
from safegym.cbf.backups import Model
from safegym.cbf.frozen import FrozenCBF
from safegym.cbf.repertoire import Manoeuvre
from safegym.cbf.tuning import Tuning
from safegym.filters.assembly import PUSH_PERIODS, PUSHES
from safegym.filters.avoidance import Course
from safegym.filters.gaps import Margins
from safegym.filters.paths import Route
from safegym.systems import scans

COARSE = 1 / 8, 1 / 4, 1 / 2, 1.0
"""The shares of the longest escape that are tried behind a proposal."""
_FLARE, _WANDER = 0.02, 0.3
_RESCUE_SHARE, _TOLERANCE = 0.25, 0.25
"""Shares of the gap."""
_HOPE, _SLIGHT = 0.2, 1e-6
"""As shares of the stopping distance in each stopping time. The second only breaks ties."""
_PATIENCE = 2500
"""Periods, which take about half a millisecond for a quadrotor."""


def route(cbf: FrozenCBF, model: Model, tuning: Tuning, plans: Sequence[Floats]) -> Route:
    certificate, position = model.cbfs[0], np.array(cbf.system.region.position, np.int64)
    steps = math.ceil(tuning.horizon / certificate.plant.period - 1e-9)
    travel, tolerance = certificate.laws[0].travel, _TOLERANCE * max(tuning.gap, cbf.tuning.gap)
    return Route(position, np.array(plans), steps, travel, tolerance, -cbf.scale)


def coarse_periods(longest: int) -> list[int]:
    return sorted({math.ceil(share * longest) for share in COARSE})


def course(cbf: FrozenCBF, model: Model, tuning: Tuning) -> Course:
    assert cbf.system.body and cbf.policy and cbf.policy.repertoire
    # A first scan must not wait for the compiler inside a control loop.
    _ = scans.write_rows.unchecked
    known, dt, radius = cbf.policy.repertoire, model.cbfs[0].plant.period, cbf.system.body.radius
    longest = math.ceil(known.longest / dt - 1e-9)
    lengths = coarse_periods(longest)
    # What is left of an escape after its first period must be a plan too.
    periods = [*lengths, *(count for count in range(1, longest) if count not in lengths)]
    plans = [stop.row(np.inf) for stop in known.stops] + [one.row(count) for count in periods for one in known.escapes]

    pushes, still = len(plans), (0.0,) * len(cbf.system.extended.states)
    for periods_held in range(1, PUSH_PERIODS + 1):
        vertices = cbf.system.control_set.spread_vertices(PUSHES).tolist()
        plans += [Manoeuvre(shift=still, override=vertex).row(periods_held) for vertex in vertices]

    def margins(
        share: float, tube: Floats, reserve: float, *, leads: bool = False, needs_sight: bool = True, hope: float = 0.0
    ) -> Margins:
        return Margins(
            reserve=reserve,
            radius=radius,
            gap=share * tuning.gap,
            clearance=share * tuning.clearance,
            flare=_FLARE * leads,
            slip=tuning.slip * leads,
            wander=_WANDER * leads,
            tube=tube,
            lingering=known.lingering * needs_sight,
            hope=hope,
            forgives=leads,
            needs_sight=needs_sight,
            unit=known.length / cbf.scale,
            far=known.length,
            period=dt,
        )

    tube, weaker, pace = np.array(known.tube), tuning.for_proposals(), known.length / tuning.horizon
    return Course(
        route=route(cbf, model, tuning, plans),
        stops=len(known.stops),
        coarse=len(known.stops) + len(lengths) * len(known.escapes),
        pushes=pushes,
        escapes=len(known.escapes),
        leading=margins(2.0, tube * (1 + weaker.allowance), weaker.reserve, leads=True),
        admitting=margins(1.0, tube * (1 + tuning.allowance), tuning.reserve),
        resuming=margins(1.0, tube * (1 + tuning.allowance), weaker.reserve),
        # The last check vouched for the true state, though noise may now show a worse one.
        rescuing=margins(_RESCUE_SHARE, tube * [-1, 0, 0], 0.0, needs_sight=False),
        comparing=margins(_RESCUE_SHARE, tube * [-1, 1, 1], 0.0, needs_sight=False, hope=_SLIGHT * pace),
        ranking=margins(1.0, tube, 0.0, needs_sight=False, hope=_HOPE * pace),
        is_uncertain=cbf.system.errors.are_bounded,
        patience=_PATIENCE,
    )
