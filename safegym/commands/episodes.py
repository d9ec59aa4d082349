"""``safegym rollout``: run an agent with and without the filter, and record it."""

import contextlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from safegym.agents.hostile import Adversary, RandomAgent
from safegym.agents.mpc import MPCAgent
from safegym.cbf.storage import CBFSource
from safegym.commands import loading
from safegym.envs.navigating import NavigationEnv
from safegym.envs.pedestrians import PedestrianEnv
from safegym.envs.single import SystemEnv
from safegym.errors import unknown
from safegym.filters.actions import filter_for
from safegym.filters.wrapper import CBFSafetyWrapper
from safegym.rendering.video import recording
from safegym.systems import registry
from safegym.training import config, sources


def make_env(name: str, overrides: Sequence[str] = (), seconds: float | None = None) -> gym.Env[Any, Any]:
    """The env for a built-in name, a Gymnasium id or ``file.py:Class``, ready to draw."""
    settings = config.read_overrides(overrides)
    for key in settings.keys() - {"params", "dt"}:
        raise ValueError(unknown("key", key, ("params", "dt")))
    options: dict[str, Any] = {"render_mode": "rgb_array", **settings}
    identifier = name if name in gym.registry else registry.env_id(sources.canonical(name))
    if identifier in gym.registry or (sources.runs_code(name) and ".py" not in name):
        env = gym.make(identifier if identifier in gym.registry else name, max_episode_steps=-1, **options)
        steps = gym.spec(env.spec.id).max_episode_steps if env.spec else None
    else:
        system = sources.resolve(name)[0]
        kind = NavigationEnv if system.body and len(system.body.position) == 2 else SystemEnv
        env, steps = kind(system, **options), None
    plant = env.unwrapped
    if not isinstance(plant, SystemEnv | PedestrianEnv):
        raise ValueError(f"{name} is not one of safegym's envs; wrap it in Python with CBFSafetyWrapper and get_state=")
    if seconds is not None and not 0 < seconds < math.inf:
        raise ValueError(f"--seconds must be positive, got {seconds}")
    return gym.wrappers.TimeLimit(
        env, math.ceil(seconds / plant.dt) if seconds else steps or plant.simulation.task.steps
    )


def make_agent(kind: str, env: gym.Env[Any, Any], seed: int, cbf: CBFSource | None) -> Callable[[], Any]:
    """A function that gives the next action. The adversary works against `cbf`, or the shipped one."""
    plant: Any = env.unwrapped
    if kind == "mpc":
        return MPCAgent(env, seed=seed)
    if kind == "adversary" and plant.scene() is not None:
        return _rammer(env, seed)
    agent = (
        Adversary(filter_for(cbf, plant.system, plant.dt, verify=False).cbf, steps=10)
        if kind == "adversary"
        else RandomAgent(plant.system, np.random.default_rng(seed), max(1.0, 0.5 / plant.dt))
    )
    return lambda: plant.to_action(agent(plant.telemetry().state[None])[0])


def _rammer(env: gym.Env[Any, Any], seed: int) -> Callable[[], Any]:
    """The adversary among obstacles, where V alone does not say what is dangerous: it heads for the nearest."""
    plant: Any = env.unwrapped
    planner = MPCAgent(env, seed=seed)

    def act() -> Any:
        centres = plant.scene().table[0, :, :2]
        if not len(centres):
            return planner()
        nearest = np.linalg.norm(centres - plant.state[plant.system.region.position], axis=1).argmin()
        return planner(dict(zip(plant.system.body.position, centres[nearest], strict=True)))

    return act


class Run:
    """One env's episodes, and their totals."""

    def __init__(self, env: gym.Env[Any, Any], agent: Callable[[], Any], episodes: int) -> None:
        self.env, self.agent, self.episodes, self.going = env, agent, episodes, False
        self.reward, self.violations, self.departures, self.steps, self.interventions = 0.0, 0, 0, 0, 0

    @property
    def mean_return(self) -> float:
        return self.reward / self.episodes

    def step(self) -> None:
        _, reward, terminated, truncated, info = self.env.step(self.agent())
        self.reward, self.steps, self.going = self.reward + float(reward), self.steps + 1, not (terminated or truncated)
        self.violations += info["cost"] > 0
        self.departures += info.get("out_of_domain", False) and not info["cost"]
        self.interventions += bool(info.get("intervened", False))

    def __str__(self) -> str:
        label = "filtered" if isinstance(self.env, CBFSafetyWrapper) else "unfiltered"
        return (
            f"{label:10}  return {self.mean_return:.1f}  "
            f"violations {self.violations} of {self.episodes}  left the domain {self.departures}  "
            f"interventions {self.interventions / self.steps:.1%} of {self.steps} steps"
        )


def run(
    name: str,
    overrides: Sequence[str] = (),
    *,
    agent: str = "random",
    filtered: Sequence[bool] = (True,),
    cbf: str | None = None,
    video: Path | None = None,
    seed: int = 0,
    episodes: int = 1,
    seconds: float | None = None,
) -> list[Run]:
    """Run the agent once for each entry of `filtered`, from the same starts, and return the totals."""
    envs = [make_env(name, overrides, seconds) for _ in filtered]
    plant: Any = envs[-1].unwrapped
    source = loading.barrier_in_file(cbf, plant.system) if cbf and loading.names_code(cbf) else cbf
    runs = []
    for env, with_filter in zip(envs, filtered, strict=True):
        env = CBFSafetyWrapper(env, source) if with_filter else env
        runs.append(Run(env, make_agent(agent, env, seed, source), episodes))

    # The seed draws the obstacles too, so each run must reject the same episodes.
    has_obstacles = plant.scene() is not None
    for member in runs if has_obstacles else ():
        member.env.get_wrapper_attr("restrict_starts")(plant.admits)

    def side_by_side() -> np.ndarray:
        frames: Any = [member.env.render() for member in runs]
        return np.hstack(frames)

    unrecorded = contextlib.nullcontext(lambda step, is_last: None)
    with recording(video, plant.dt, side_by_side) if video else unrecorded as record:
        for episode in range(episodes):
            options = None
            for member in reversed(runs):
                member.env.reset(seed=seed + episode, options=options)
                member.going, options = True, None if has_obstacles else {"state": plant.state}
            step = 0
            record(step, False)
            while going := [member for member in runs if member.going]:
                for member in going:
                    member.step()
                step += 1
                record(step, not any(member.going for member in runs))
    return runs
