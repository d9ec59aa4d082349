"""Put a filter together from CBFs, for one control period."""

import math
from collections.abc import Sequence
from dataclasses import replace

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
"""The vertices that a rescue tries."""
PUSH_PERIODS = 4
_RESCUE_SHARE = 0.5
"""Of the clearance. Model error that takes the plant just out of the admitted set is not yet an emergency."""
_PATIENCE, _PATIENT_HORIZONS = 800, 5
"""A call gives up on rescues after this many periods, or this many horizons if that is more. Few come any later."""
_DETOUR = 0.25
"""The share of the horizon for which a detour holds its vertex."""
_WHIMS = 32
_NO_VERTEX = np.empty(0)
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
        policy = replace(policy, rest=rest)
    laws = (compile_law(equations, policy, tuning.clearance),) if policy else ()
    # V vouches only for a backup that acts as often as in training.
    level = math.inf if is_longer(dt, tuning) else tuning.certain
    plant, against = (
        compile_plant(equations, stepping, tuning.clearance),
        opponents.compile_opponents(equations, policy),
    )
    barrier = compile_barrier(cbf)
    return Certificate(plant, barrier, compile_barrier(cbf.outlook) if cbf.outlook else barrier, laws, against, level)


def _under_each(plan: Plan, scenarios: Scenarios) -> tuple[Plan, ...]:
    """Against the opponent, and then under any steady errors."""
    if not len(scenarios):
        return (plan,)
    return plan, replace(plan, backup=replace(plan.backup, scenarios=np.array(scenarios)))


def pushes(system: System, backup: Backup, scenarios: Scenarios, kind: int, share: float) -> list[Attempt]:
    """Hold a vertex briefly, which takes the plant off a ridge where a smooth backup cannot choose a side.

    Every length is tried, so that what is left of a push after its first period is an attempt too.
    """
    plans = [_under_each(Plan(backup, periods, share, False), scenarios) for periods in range(1, PUSH_PERIODS + 1)]
    return [Attempt(kind, each, vertex) for each in plans for vertex in system.control_set.spread_vertices(PUSHES)]


def _along_v(system: System) -> tuple[float, ...]:
    """The scenario whose errors follow V's gradient, as to one side of an obstacle and then back."""
    return (math.nan,) * len(system.states)


class _Attempts:
    """What a filter tries."""

    def __init__(
        self, system: System, cbfs: Sequence[Certificate], scenarios: Scenarios, tuning: Tuning, ends_in_set: bool
    ) -> None:
        self._ends_in_set = ends_in_set
        self._system, self._scenarios, self._tuning, self._dt = system, scenarios, tuning, cbfs[0].plant.period
        self._damped = not all(cbf.laws for cbf in cbfs)
        self._leaders = LOWEST, *(range(len(cbfs)) if len(cbfs) > 1 else ())
        self._tunings = [tuning] if self._damped and not system.errors.are_bounded else [tuning, tuning.for_proposals()]
        """An agent may lead only where a weaker backup still passes, or the least error would carry the plant over."""

    def _backup(self, tuning: Tuning, leader: int = LOWEST) -> Backup:
        reserve = 0.0 if self._system.control_set.is_finite else tuning.reserve
        bounds = opponents.bounds(self._system, self._dt, tuning.allowance)
        return Backup(leader, reserve, self._damped, bounds, np.empty((0, 0)))

    def _attempt(self, kind: int, plan: Plan, vertex: Floats = _NO_VERTEX) -> Attempt:
        return Attempt(kind, _under_each(plan, self._scenarios), vertex)

    def _with_reserve(self, kind: int, tuning: Tuning, leader: int, scenarios: Scenarios) -> Attempt:
        """Choices can leave no reserve, so their backup must pass both as it is and as if they did."""
        plan = Plan(self._backup(tuning, leader), int(kind != FALLBACK), 1.0, False, self._ends_in_set)
        supposed = replace(plan, backup=replace(plan.backup, reserve=tuning.reserve))
        return Attempt(
            kind, _under_each(plan, scenarios) + (supposed,) * self._system.control_set.is_finite, _NO_VERTEX
        )

    def proposals(self) -> list[Attempt]:
        """Where the opponent needs the help of scenarios, it also misses errors that change on the way."""
        weaker, scenarios = self._tunings[-1], self._scenarios and [*self._scenarios, _along_v(self._system)]
        revisions = [self._with_reserve(REVISION, weaker, LOWEST, scenarios)] * _REVISIONS
        return [self._with_reserve(PROPOSAL, weaker, leader, scenarios) for leader in self._leaders] + revisions

    def fallbacks(self, steps: int, seeks_rest: bool) -> list[Attempt]:
        """A backup that would only outlast the horizon gives way to a detour that ends where V is positive.

        It may stand still before a slow approach, since it learned by gradients, and turning on the spot has none.
        """
        backups = (self._backup(tuning, leader) for tuning in self._tunings for leader in self._leaders)
        plans = [Plan(backup, 0, 1.0, False) for backup in backups]
        lasting = [self._attempt(FALLBACK, plan) for plan in plans]
        if seeks_rest or not self._ends_in_set:
            return lasting
        ending = [replace(plan, ends_in_set=True) for plan in plans]
        detour = replace(ending[-1], periods=math.ceil(_DETOUR * steps))
        detours = [self._attempt(FALLBACK, detour, one) for one in self._system.control_set.spread_vertices(PUSHES)]
        return [*(self._attempt(FALLBACK, plan) for plan in ending), *detours, *lasting]

    def admissions(self, more: Scenarios) -> list[Attempt]:
        """The fallbacks, under `more` scenarios."""
        scenarios = [*self._scenarios, *more]
        return [
            self._with_reserve(FALLBACK, one, leader, scenarios) for one in self._tunings for leader in self._leaders
        ]

    def rescues(self, steps: int) -> list[Attempt]:
        system, usual = self._system, self._backup(self._tuning.but(allowance=0.0))
        strongest = Plan(replace(usual, reserve=0.0), 0, _RESCUE_SHARE, True)
        first, last_hopes = [self._attempt(RESCUE, strongest)], []
        if system.errors.are_bounded:
            # The last check vouched for the true state, though noise may now show a worse one.
            doubted = replace(strongest.backup, bounds=opponents.with_benefit_of_doubt(system, self._dt))
            first.append(self._attempt(RESCUE, hopeful := replace(strongest, backup=doubted)))
            # Only the opponent knows which way is better, so a scenario can refuse that wrongly.
            last_hopes.append(Attempt(RESCUE, (hopeful,), _NO_VERTEX))
        # Far outside the admitted set a backup has learned little, and one vertex throughout may do better.
        throughout, vertices = Plan(usual, steps, _RESCUE_SHARE, True), system.control_set.spread_vertices(PUSHES)
        last_hopes += [self._attempt(RESCUE, throughout, vertex) for vertex in vertices]
        return first + pushes(system, usual, self._scenarios, RESCUE, _RESCUE_SHARE) + last_hopes


def _further_scenarios(cbfs: Sequence[FrozenCBF]) -> Scenarios:
    """A start can lie anywhere, so it must withstand more varied errors than a control loop has time for."""
    system, opposed = cbfs[0].system.extended, [cbf.policy for cbf in cbfs if cbf.policy and cbf.policy.opponent]
    count = 0 if all(policy.is_well_opposed for policy in opposed) else _WHIMS
    steady = opponents.whims(system, count, np.random.default_rng(0)).tolist()
    return [_along_v(system), *map(tuple, steady)] if opposed else []


def _sees_further(cbf: FrozenCBF) -> bool:
    """Without a terminal set a rollout ends at the horizon, and a learned V has a view of what comes after it."""
    is_learned = not (cbf.outlook or cbf).formula
    return bool(cbf.policy and not cbf.policy.can_rest) and is_learned and cbf.recipe.get("promise") != "horizon"


def assemble(
    cbfs: Sequence[FrozenCBF], tunings: Sequence[Tuning], dt: float, verify: bool, *, heeds_v: bool = True
) -> Filter:
    system, horizon = cbfs[0].system, max(tuning.horizon for tuning in tunings)
    steps = math.ceil(horizon / dt - 1e-9)
    if verify and steps > MAX_STEPS:
        raise ValueError(
            f"dt={dt:g} s is too short: the check would look {steps} periods ahead. Run the filter every "
            f"{horizon / MAX_STEPS:g} s or more, ideally every {tunings[0].dt:g} s, and hold its control."
        )
    stepping = max(cbf.system.extended.stepping(dt) for cbf in cbfs)
    # The plain QP has no use for a backup.
    used = cbfs if verify else [replace(cbf, policy=None) for cbf in cbfs]
    certificates = tuple(_certificate(cbf, tuning, stepping) for cbf, tuning in zip(used, tunings, strict=True))
    requirements = tuple(
        _requirement(cbf.system.extended, tuning, dt) for cbf, tuning in zip(cbfs, tunings, strict=True)
    )
    widest = tunings[0].but(**{name: max(getattr(one, name) for one in tunings) for name in ("reserve", "allowance")})
    scenarios = [one for cbf in cbfs if cbf.policy for one in cbf.policy.scenarios]
    plans = _Attempts(system.extended, certificates, scenarios, widest, heeds_v and all(map(_sees_further, used)))
    seeks_rest = all(cbf.policy and cbf.policy.seeks_rest for cbf in cbfs)
    return Filter(
        check=Check(Model(system.control_set.compiled, certificates), requirements, steps),
        attempts=(*plans.proposals(), *plans.fallbacks(steps, seeks_rest), *plans.rescues(steps)) if verify else (),
        admissions=tuple(plans.admissions(_further_scenarios(used))),
        patience=max(_PATIENCE, _PATIENT_HORIZONS * steps) * (1 + len(scenarios)),
        quaternion=np.array(system.region.quaternion, np.int64),
        memory=memory.layout(system, dt),
        is_watched=True,
        is_wary=bool(scenarios),
    )


def most_periods(core: Filter) -> int:
    """The most periods of the plant that one call with a control simulates in its checks, for each CBF."""

    def most(attempt: Attempt) -> int:
        return sum((core.check.steps + 1) * max(1, len(plan.backup.scenarios)) for plan in attempt.plans)

    certain = sum(most(attempt) for attempt in core.attempts if attempt.kind != RESCUE)
    rescues = [most(attempt) for attempt in core.attempts if attempt.kind == RESCUE]
    return min(max(certain, core.patience) + max(rescues, default=0), certain + sum(rescues))


def rollout_check(cbf: FrozenCBF, tuning: Tuning | None = None) -> Filter:
    """A CBF's own filter with no say for V: it admits the states that its backup truly keeps safe."""
    return assemble([cbf], [(tuning or cbf.tuning).but(certain=NEVER)], cbf.tuning.dt, True, heeds_v=False)
