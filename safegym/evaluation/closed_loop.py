"""Run the real filter against hostile agents, on a plant that differs a little from its model."""

from dataclasses import dataclass

import numpy as np

from safegym.agents.hostile import Agent, hostile_agents, random_controls
from safegym.arrays import Floats
from safegym.codegen.integrator import Stepping
from safegym.filters.safety import SafetyFilter
from safegym.filters.status import FilterStatus
from safegym.systems.plant import compile_plant


@dataclass(frozen=True)
class Mismatch:
    """How the simulated plant departs from the model. It always integrates differently: by Euler."""

    substeps: int = 8
    """Euler steps for each of the model's RK4 substeps."""
    weakness: float = 0.0
    """The share of each control's distance from the control set's centre that the actuators lose."""
    noise: float = 0.0
    """The deviation of the measured state, as a share of each state's range."""
    delay: bool = False
    """Each control arrives one period late."""
    predicted: bool = False
    """With a delay, the filter is given the state that the control under way leads to."""


@dataclass(frozen=True)
class ClosedLoop:
    episodes: int
    violations: dict[str, int]
    """By agent."""
    admitted_volume: float
    """The share of the domain that the filter admits."""
    passing_share: float
    """Of random controls at admitted states."""
    backup_share: float
    """Of all steps, those with the status BACKUP or UNSAFE."""
    unsafe_share: float

    @property
    def holds(self) -> bool:
        return self.episodes > 0 and not any(self.violations.values())


def run_episodes(
    safety: SafetyFilter, agent: Agent, starts: Floats, steps: int, mismatch: Mismatch, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Which episodes violated, and how many steps had each status. An episode ends where V's domain does."""
    system, x = safety.system, starts.copy()
    region, relevant, center = system.region, system.equations.relevant, system.vertices.mean(0)
    plant = compile_plant(
        system.equations, Stepping(safety.dt, mismatch.substeps * system.stepping(safety.dt).substeps)
    )
    violated, counts, running = np.zeros(len(x), bool), np.zeros(len(FilterStatus), int), np.arange(len(x))
    pending = None
    for _ in range(steps):
        state = seen = x[running]
        if mismatch.noise:
            seen = region.normalised(
                state + mismatch.noise * (region.high - region.low) * rng.standard_normal(state.shape)
            )
        if mismatch.predicted and pending is not None:
            seen = safety.predict(seen, pending[running])
        control, status, _ = safety(seen, agent(x)[running])
        counts += np.bincount(status, minlength=len(counts))
        if mismatch.delay:
            is_first, pending = pending is None, control.copy() if pending is None else pending
            control, pending[running] = pending[running], control
            if is_first:
                # The plant waits for its first control.
                continue
        least = plant.hold(state, control + mismatch.weakness * (center - control))
        x[running], violated[running] = state, ~(least >= 0)
        inside = ((state >= region.exit_low) & (state <= region.exit_high))[:, relevant].all(1)
        running = running[(least >= 0) & inside]
        if not len(running):
            break
    return violated, counts


def stress(
    safety: SafetyFilter,
    episodes: int,
    rng: np.random.Generator,
    mismatch: Mismatch | None = None,
    *,
    steps: int = 200,
    give_up: bool = False,
) -> ClosedLoop:
    """Run `episodes` for each hostile agent: a third from the edge of the admitted set, the rest from anywhere in it.

    Each lasts `steps` periods, or the CBF's horizon if that is longer.
    With `give_up`, the first agent to cause a violation is the last.
    """
    system, cbf = safety.system, safety.cbf
    candidates = system.region.sample(max(10_000, 30 * episodes), rng)
    admitted = candidates[safety.admits(candidates)]
    if not len(admitted):
        return ClosedLoop(0, {}, 0.0, 0.0, 0.0, 0.0)
    edge = admitted[safety.values(admitted).argsort()[: episodes // 3]]
    starts = np.vstack([edge, rng.choice(admitted, episodes - len(edge))])
    some = admitted[:2000]
    passing = np.mean(safety(some, random_controls(system, len(some), rng)).status == FilterStatus.PASSED)

    horizon = round(cbf.tuning.horizon / safety.dt)
    runs = {}
    for name, agent in hostile_agents(cbf, rng, horizon / 4).items():
        runs[name] = run_episodes(safety, agent, starts, max(steps, horizon), mismatch or Mismatch(), rng)
        if give_up and runs[name][0].any():
            break
    counts = np.sum([counts for _, counts in runs.values()], 0)
    return ClosedLoop(
        episodes=episodes * len(runs),
        violations={name: int(violated.sum()) for name, (violated, _) in runs.items()},
        admitted_volume=len(admitted) / len(candidates),
        passing_share=float(passing),
        backup_share=float(counts[FilterStatus.BACKUP :].sum() / counts.sum()),
        unsafe_share=float(counts[FilterStatus.UNSAFE] / counts.sum()),
    )
