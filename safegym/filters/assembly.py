"""Put a filter together from CBFs, for one control period."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from safegym.arrays import Floats
from safegym.cbf import opponents
from safegym.cbf.backups import LOWEST, Backup, Certificate, Model
from safegym.cbf.barriers import compile_barrier
from safegym.cbf.frozen import FrozenCBF
from safegym.cbf.laws import compile_law
from safegym.cbf.rest import certified
from safegym.cbf.tuning import NEVER, Tuning
from safegym.codegen.integrator import Stepping
from safegym.filters import memory
from safegym.filters.check import Check, Plan, Requirement
from safegym.filters.decision import FALLBACK, PROPOSAL, RESCUE, REVISION, Attempt, Filter
from safegym.systems.plant import compile_plant
from safegym.systems.sensitivity import constraint_error
from safegym.systems.system import System

MAX_STEPS = 20_000
"""The longest rollout that one check may need."""
_REVISIONS = 2
PUSHES = 16
"""The vertices that a rescue tries, which bounds its latency."""
PUSH_PERIODS = 4
_RESCUE_SHARE = 0.5
"""Of the clearance. Model error that takes the plant just out of the admitted set is not yet an emergency."""
Scenarios = Sequence[tuple[float, ...]]


def is_longer(dt: float, tuning: Tuning) -> bool:
    return dt > 1.001 * tuning.dt


def _requirement(system: System, tuning: Tuning, dt: float) -> Requirement:
    region, relevant = system.region, system.equations.relevant
    domain = np.outer([-np.inf, np.inf], np.ones(len(region.low)))
    domain[:, relevant] = region.exit_low[relevant], region.exit_high[relevant]
    # An inequality that asks for more than V's whole margin in one period overshoots.
    alpha = min(tuning.alpha, max(0.5, tuning.alpha * tuning.dt) / dt)
    blur = constraint_error(system, dt) if system.errors.delay else 0.0
    return Requirement(alpha, tuning.margin, tuning.clearance, blur, domain)


def _certificate(cbf: FrozenCBF, tuning: Tuning, stepping: Stepping) -> Certificate:
    policy, equations, dt = cbf.policy, cbf.system.extended.equations, stepping.period
    if policy and policy.rest and policy.can_rest and not math.isclose(dt, policy.rest.period):
        if (rest := certified(cbf.system.extended, policy.rest, dt)) is None:
            raise ValueError(
                f"dt={dt:g} s is too long for this CBF, which was fitted for {tuning.dt:g} s: its backup cannot hold "
                f"the plant at rest then. Use a shorter period, or fit with dt={dt:g}."
            )
        policy = dataclasses.replace(policy, rest=rest)
    laws = (compile_law(equations, policy, tuning.clearance),) if policy else ()
    # V vouches only for a backup that acts as often as in training.
    level = math.inf if is_longer(dt, tuning) else tuning.certain
    plant, against = (
        compile_plant(equations, stepping, tuning.clearance),
        opponents.compile_opponents(equations, policy),
    )
    return Certificate(plant, compile_barrier(cbf), laws, against, level)


def _under_each(plan: Plan, scenarios: Scenarios) -> tuple[Plan, ...]:
    backups = (dataclasses.replace(plan.backup, scenario=np.array(one)) for one in scenarios)
    return plan, *(dataclasses.replace(plan, backup=backup) for backup in backups)


def pushes(system: System, backup: Backup, scenarios: Scenarios, kind: int, share: float) -> list[Attempt]:
    """Hold a vertex briefly, which takes the plant off a ridge where a smooth backup cannot choose a side.

    Every length is tried, so that what is left of a push after its first period is an attempt too.
    """
    plans = [_under_each(Plan(backup, periods, share, False), scenarios) for periods in range(1, PUSH_PERIODS + 1)]
    return [Attempt(kind, each, vertex) for each in plans for vertex in system.control_set.spread_vertices(PUSHES)]


def _attempts(
    system: System, cbfs: Sequence[Certificate], scenarios: Scenarios, tuning: Tuning, steps: int
) -> tuple[Attempt, ...]:
    nothing, damped, dt = np.empty(0), not all(cbf.laws for cbf in cbfs), cbfs[0].plant.period

    def under(own: Tuning) -> list[Backup]:
        bounds = opponents.bounds(system, dt, own.allowance)
        leaders = LOWEST, *(range(len(cbfs)) if len(cbfs) > 1 else ())
        return [Backup(leader, own.reserve, damped, bounds, nothing) for leader in leaders]

    def attempt(kind: int, plan: Plan, vertex: Floats = nothing) -> Attempt:
        return Attempt(kind, _under_each(plan, scenarios), vertex)

    backups, usual = under(tuning), under(tuning.but(allowance=0.0))[0]
    # An agent may lead only where a weaker backup still passes, or the least error would carry the plant over the edge.
    weaker = backups if damped and not system.errors.are_bounded else under(tuning.for_proposals())
    strongest = dataclasses.replace(usual, reserve=0.0)
    rescues = [attempt(RESCUE, Plan(strongest, 0, _RESCUE_SHARE, True))]
    last_hopes = []
    if system.errors.are_bounded:
        # The last check vouched for the true state, though noise may now show a worse one.
        hopeful = Plan(
            dataclasses.replace(strongest, bounds=opponents.with_benefit_of_doubt(system, dt)), 0, _RESCUE_SHARE, True
        )
        rescues.append(attempt(RESCUE, hopeful))
        # Only the opponent knows which way is better, so a scenario can refuse that wrongly.
        last_hopes.append(Attempt(RESCUE, (hopeful,), nothing))
    # Far outside the admitted set a backup has learned little, and one vertex throughout may do better.
    throughout = Plan(usual, steps, _RESCUE_SHARE, True)
    return (
        *(attempt(PROPOSAL, Plan(backup, 1, 1.0, False)) for backup in weaker),
        *[attempt(REVISION, Plan(weaker[0], 1, 1.0, False))] * _REVISIONS,
        *(attempt(FALLBACK, Plan(backup, 0, 1.0, False)) for backup in dict.fromkeys(backups + weaker)),
        *rescues,
        *pushes(system, usual, scenarios, RESCUE, _RESCUE_SHARE),
        *last_hopes,
        *(attempt(RESCUE, throughout, vertex) for vertex in system.control_set.spread_vertices(PUSHES)),
    )


def assemble(cbfs: Sequence[FrozenCBF], tunings: Sequence[Tuning], dt: float, verify: bool) -> Filter:
    system, horizon = cbfs[0].system, max(tuning.horizon for tuning in tunings)
    steps = math.ceil(horizon / dt - 1e-9)
    if verify and steps > MAX_STEPS:
        raise ValueError(
            f"dt={dt:g} s is too short: the check would look {steps} periods ahead. Run the filter every "
            f"{horizon / MAX_STEPS:g} s or more, ideally every {tunings[0].dt:g} s, and hold its control."
        )
    stepping = max(cbf.system.extended.stepping(dt) for cbf in cbfs)
    # The plain QP has no use for a backup.
    used = cbfs if verify else [dataclasses.replace(cbf, policy=None) for cbf in cbfs]
    certificates = tuple(_certificate(cbf, tuning, stepping) for cbf, tuning in zip(used, tunings, strict=True))
    requirements = tuple(
        _requirement(cbf.system.extended, tuning, dt) for cbf, tuning in zip(cbfs, tunings, strict=True)
    )
    widest = tunings[0].but(**{name: max(getattr(one, name) for one in tunings) for name in ("reserve", "allowance")})
    scenarios = [one for cbf in cbfs if cbf.policy for one in cbf.policy.scenarios]
    return Filter(
        check=Check(Model(system.control_set.compiled, certificates), requirements, steps),
        attempts=_attempts(system.extended, certificates, scenarios, widest, steps) if verify else (),
        quaternion=np.array(system.region.quaternion, np.int64),
        memory=memory.layout(system, dt),
        is_watched=True,
        doubts_fallbacks=any(cbf.policy and cbf.policy.opponent and not cbf.policy.is_well_opposed for cbf in used),
    )


def rollout_check(cbf: FrozenCBF, tuning: Tuning | None = None) -> Filter:
    """A CBF's own filter with no say for V: it admits the states that its backup truly keeps safe."""
    core = assemble([cbf], [(tuning or cbf.tuning).but(certain=NEVER)], cbf.tuning.dt, True)
    return dataclasses.replace(core, doubts_fallbacks=False)
