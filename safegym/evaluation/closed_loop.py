"""Run the real filter against hostile agents, on a plant that differs a little from its model."""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from safegym.agents.hostile import Agent, hostile_agents, random_controls
from safegym.arrays import Floats
from safegym.codegen.integrator import Stepping
from safegym.evaluation.clutter import Clutter
from safegym.evaluation.hostile_errors import HostileErrors
from safegym.filters.loop import ControlLoop
from safegym.filters.safety import SafetyFilter
from safegym.filters.status import FilterStatus
from safegym.systems.equations import PROBES
from safegym.systems.plant import compile_plant
from safegym.systems.scene import Scene
from safegym.systems.system import System

MOST_UNSAFE = 0.002
"""The share of steps that may be UNSAFE in a test that holds. The test's plant is not quite the model."""
_CRUDEST = 0.02
"""The error in c, as a share of its mean, that one period of that plant mostly stays within."""


@functools.lru_cache(maxsize=64)
def _euler(system: System, dt: float) -> Stepping:
    """Eight steps for each of the model's, or more where those would make a stiff plant into quite another one."""
    model, x = system.stepping(dt), system.region.spread(PROBES)
    x = x[system.c(x) > 0]
    controls, tolerance = system.vertices[np.arange(len(x)) % len(system.vertices)], _CRUDEST * system.c(x).mean()

    def next_c(stepping: Stepping) -> Floats:
        compile_plant(system.equations, stepping).hold(ends := x.copy(), controls)
        return system.c(ends)

    exact = next_c(model)
    for factor in (8, 16, 32, 64):
        euler = Stepping(dt, factor * model.substeps)
        if np.mean((abs(next_c(euler) - exact) > tolerance) & (exact > 0)) <= 0.05 * np.mean(exact > 0):
            break
    return euler


@dataclass(frozen=True)
class Mismatch:
    """How the simulated plant departs from the model, beyond what that declares. It always integrates by Euler."""

    weakness: float = 0.0
    """The share of each control's distance from the control set's centre that the actuators lose."""
    noise: float = 0.0
    """The deviation of the measured state, as a share of each state's range."""
    delay: bool = False
    """Each control arrives one period late."""

    def hold(self, system: System, dt: float, states: Floats, controls: Floats, w: Floats | None = None) -> Floats:
        """Advance the states in place, and return the least c on each way."""
        plant = compile_plant(system.equations, _euler(system, dt))
        return plant.hold(states, controls + self.weakness * (system.vertices.mean(0) - controls), w)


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
        return self.fault is None

    @property
    def fault(self) -> str | None:
        if not self.episodes:
            return "it admits no state"
        if violated := [f"{count} under the agent {name!r}" for name, count in self.violations.items() if count]:
            return f"there were violations, {', '.join(violated)}"
        if self.unsafe_share > MOST_UNSAFE:
            return f"{self.unsafe_share:.1%} of its steps were UNSAFE, so its backup loses states that it had admitted"
        return None


def run_episodes(
    safety: SafetyFilter, agent: Agent, starts: Floats, steps: int, mismatch: Mismatch, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Which episodes violated, and how many steps had each status. An episode ends where V's domain does.

    The plant's declared errors are hostile too. With noise, the starts are the first estimates.
    """
    system, size, loop = safety.system.extended, starts.shape[1], ControlLoop(safety, len(starts))
    region, relevant, x = system.region, system.equations.relevant, system.extend(starts).copy()
    violated, counts, running = np.zeros(len(x), bool), np.zeros(len(FilterStatus), int), np.arange(len(x))
    errors = HostileErrors(safety.cbf, len(x), rng) if system.errors.are_bounded else None
    if errors:
        x[:, :size] -= errors.noise(x, running)
    clutter = Clutter(safety.cbf, len(x), rng) if system.body else None
    if clutter:
        running = clutter.make_room(starts, safety.admits)
    idle = np.tile(system.control_set.middle, (len(x), 1))
    under_way = deque(idle.copy() for _ in range(system.errors.delay + mismatch.delay))
    for step in range(steps):
        if not len(running):
            break
        state = x[running]
        seen = starts[running] if step == 0 else state[:, :size] + (errors.noise(state, running) if errors else 0.0)
        if mismatch.noise:
            spread = mismatch.noise * (region.high - region.low)[:size]
            seen = region.normalised(seen + spread * rng.standard_normal(seen.shape))
        under_way.append(idle.copy())
        under_way[-1][running], status, _ = loop(
            seen, agent(x)[running], running, scene=clutter.scene(state, running) if clutter else None
        )
        counts += np.bincount(status, minlength=len(counts))
        control = under_way.popleft()[running]
        least = mismatch.hold(system, safety.dt, state, control, errors.w(state, control, running) if errors else None)
        if clutter:
            least = np.minimum(least, clutter.least_gap(x[running], state, running))
        x[running], violated[running] = state, ~(least >= 0)
        inside = ((state >= region.exit_low) & (state <= region.exit_high))[:, relevant].all(1)
        running = running[(least >= 0) & inside]
    return violated, counts


def stress(
    safety: SafetyFilter,
    episodes: int,
    rng: np.random.Generator,
    mismatch: Mismatch | None = None,
    *,
    steps: int = 200,
    give_up: bool = False,
    on_agent: Callable[[], object] = lambda: None,
) -> ClosedLoop:
    """Run `episodes` for each hostile agent: a third from the edge of the admitted set, the rest from anywhere in it.

    Each lasts `steps` periods, or up to five times as many if the CBF's horizon is longer. With `give_up`, the first
    agent to cause a violation is the last. `on_agent` is called after each.
    """
    system, cbf = safety.system, safety.cbf
    candidates = system.region.sample(max(10_000, 30 * episodes), rng)
    admitted = candidates[safety.admits(candidates)]
    if not len(admitted):
        return ClosedLoop(0, {}, 0.0, 0.0, 0.0, 0.0)
    edge = admitted[safety.values(admitted).argsort()[: episodes // 3]]
    starts = np.vstack([edge, rng.choice(admitted, episodes - len(edge))])
    some = admitted[:2000]
    statuses = ControlLoop(safety, len(some))(
        some, random_controls(system, len(some), rng), scene=Scene() if system.body else None
    ).status

    horizon = round(cbf.tuning.horizon / safety.dt)
    is_finite = cbf.recipe.get("promise") == "horizon"
    runs, length = {}, horizon if is_finite else max(steps, min(horizon, 5 * steps))
    for name, agent in hostile_agents(cbf, rng, min(horizon, steps) / 4).items():
        runs[name] = run_episodes(safety, agent, starts, length, mismatch or Mismatch(), rng)
        on_agent()
        if give_up and runs[name][0].any():
            break
    counts = np.sum([counts for _, counts in runs.values()], 0)
    return ClosedLoop(
        episodes=episodes * len(runs),
        violations={name: int(violated.sum()) for name, (violated, _) in runs.items()},
        admitted_volume=len(admitted) / len(candidates),
        passing_share=float(np.mean(statuses == FilterStatus.PASSED)),
        backup_share=float(counts[FilterStatus.BACKUP :].sum() / max(1, counts.sum())),
        # A promise for a limited time must run out.
        unsafe_share=0.0 if is_finite else float(counts[FilterStatus.UNSAFE] / max(1, counts.sum())),
    )
