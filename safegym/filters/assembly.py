"""Put a filter together from CBFs, for one control period."""

import math
from collections.abc import Sequence

import numpy as np

from safegym.cbf.backups import LOWEST, Backup, compile_model
from safegym.cbf.frozen import AnyCBF
from safegym.cbf.tuning import Tuning
from safegym.filters.check import Check, Plan, Requirement
from safegym.filters.decision import EFFORT, ESCAPE, FALLBACK, PROPOSAL, Attempt, Filter
from safegym.systems.system import System

MAX_STEPS = 20_000
"""The longest rollout that one check may need."""
ESCAPES = 16
"""The vertices that a best effort tries, which bounds its latency."""
PUSH_PERIODS = 4
"""The length of a brief push off a ridge of V."""


def is_longer(dt: float, tuning: Tuning) -> bool:
    return dt > 1.001 * tuning.dt


def _periods(seconds: float, dt: float) -> int:
    return math.ceil(seconds / dt - 1e-9)


def _requirement(system: System, tuning: Tuning, dt: float) -> Requirement:
    region, relevant = system.region, system.equations.relevant
    domain = np.outer([-np.inf, np.inf], np.ones(len(region.low)))
    domain[:, relevant] = region.exit_low[relevant], region.exit_high[relevant]
    # V vouches only for a backup that acts as often as in training.
    trust = math.inf if is_longer(dt, tuning) else tuning.trust
    floor = -math.inf if tuning.floor is None else tuning.floor
    # An inequality that asks for more than V's whole margin in one period overshoots.
    alpha = min(tuning.alpha, max(0.5, tuning.alpha * tuning.dt) / dt)
    dwell = _periods(tuning.dwell, dt)
    return Requirement(alpha, tuning.margin, tuning.clearance, floor, trust, dwell, tuning.certain, domain)


def _attempts(system: System, tunings: Sequence[Tuning], steps: int) -> tuple[Attempt, ...]:
    reserve, nothing = max(tuning.reserve for tuning in tunings), np.empty(0)
    usual, strongest = Backup(LOWEST, reserve, True), Backup(LOWEST, 0.0, True)
    backups = [usual, *(Backup(index, reserve, True) for index in range(len(tunings)) if len(tunings) > 1)]
    attempts = [Attempt(PROPOSAL, Plan(backup, 1), nothing) for backup in backups]
    attempts += [Attempt(FALLBACK, Plan(backup, 0), nothing) for backup in backups]
    attempts += [Attempt(EFFORT, Plan(backup, 0), nothing) for backup in (strongest, *backups)]
    # A vertex is held briefly, since model error leaves the plant next to states that the backup can save; or
    # throughout, since V is least accurate far outside its set.
    vertices = system.control_set.spread_vertices(ESCAPES)
    plans = [Plan(usual, periods) for periods in (1, PUSH_PERIODS, steps)]
    return (*attempts, *(Attempt(ESCAPE, plan, vertex) for plan in plans for vertex in vertices))


def assemble(cbfs: Sequence[AnyCBF], tunings: Sequence[Tuning], dt: float, verify: bool) -> Filter:
    system, horizon = cbfs[0].system, max(tuning.horizon for tuning in tunings)
    steps = _periods(horizon, dt)
    if verify and steps > MAX_STEPS:
        raise ValueError(
            f"dt={dt:g} s is too short: the check would look {steps} periods ahead. Run the filter every "
            f"{horizon / MAX_STEPS:g} s or more, ideally every {tunings[0].dt:g} s, and hold its control."
        )
    stepping = max(cbf.system.stepping(dt) for cbf in cbfs)
    model = compile_model(cbfs, stepping, [tuning.clearance for tuning in tunings])
    requirements = tuple(_requirement(cbf.system, tuning, dt) for cbf, tuning in zip(cbfs, tunings, strict=True))
    return Filter(
        check=Check(model, requirements, steps),
        attempts=_attempts(system, tunings, steps) if verify else (),
        quaternion=np.array(system.region.quaternion, np.int64),
    )
