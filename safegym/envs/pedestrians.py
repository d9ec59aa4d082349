"""The paper's hardware experiment, simulated: a robot crosses a plaza while pedestrians walk into its path."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike, NDArray

from safegym.arrays import Floats
from safegym.envs.filterable import Telemetry
from safegym.envs.infos import outcome_info
from safegym.envs.options import refuse_unknown_options
from safegym.envs.simulated import Simulated
from safegym.envs.simulation import ONLY_ROW, Simulation
from safegym.envs.task import Task
from safegym.rendering.drawn import Drawn
from safegym.rendering.episode import Snapshot
from safegym.systems.obstacles import BALL, COLUMNS
from safegym.systems.plants.skid_steer import SkidSteer
from safegym.systems.scene import Scene

GOAL = 14.0 + 0j
"""Points of the plane are complex numbers, in metres. The robot starts at the origin, facing the goal."""
ARRIVAL_RADIUS, PEDESTRIAN_RADIUS = 0.5, 0.3
TRACKING_RANGE = 6.0
"""Pedestrians are in the scene within this distance. At 4 m, a head-on walker can already be too close to avoid."""
_MARGIN_DEVIATIONS = 6.0
"""A tracked pedestrian is wider by so many standard deviations of the position's noise: half for the velocity's."""
MAX_PEDESTRIANS = 100
_SPEEDS, _MEETING_TIMES, _AIM_ERROR, _HEAD_START = (0.5, 1.5), (3.5, 8.0), 0.2, 3.0
_START_ATTEMPTS = 10_000


Points = NDArray[np.complex128]


def _crowd(walkers: Iterable[tuple[complex, complex]], radius: float) -> Scene:
    """Of positions and velocities. `Scene`'s own checks would take longer than the filter does."""
    rows = [(at.real, at.imag, 0.0, radius, velocity.real, velocity.imag, 0.0, BALL) for at, velocity in walkers]
    return Scene._of(np.array(rows, float).reshape(1, -1, COLUMNS), 2)


class PedestrianEnv(Drawn, Simulated, gym.Env[NDArray[np.float32], NDArray[np.float32]]):
    """Drive to the goal. Each pedestrian walks a straight course that would meet the robot, driving straight.

    The observation is the robot's state, then for each pedestrian, nearest first, the noisy track (px, py, psi, vp) in
    the robot's frame and a 1; unused slots are zero. The reward is the progress made, 1 at top speed. Arriving
    terminates with ``info["is_success"]``, and coming within 0.6 m of a pedestrian with ``info["cost"]`` 1.0.

    To a safety wrapper, the plant is SkidSteer, and the scene has a moving ball for each pedestrian within 6 m.

    Args:
        pedestrians: Their number, or the least and the most.
        position_noise, velocity_noise: The tracks' standard deviations on each axis, in m and m/s.
        terminate_on_violation: If False, each step in a collision costs 1.0 and the episode goes on.
    """

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    observes_state = False

    def __init__(
        self,
        pedestrians: int | tuple[int, int] = (1, 3),
        *,
        position_noise: float = 0.03,
        velocity_noise: float = 0.05,
        params: dict[str, Any] | None = None,
        dt: float | None = None,
        normalize_actions: bool = True,
        terminate_on_violation: bool = True,
        render_mode: str | None = None,
    ) -> None:
        counts = np.broadcast_to(pedestrians, 2)
        if counts.dtype.kind != "i" or not 0 <= counts[0] <= counts[1] <= MAX_PEDESTRIANS:
            raise ValueError(
                f"pedestrians must be a count or (least, most), up to {MAX_PEDESTRIANS}; got {pedestrians}"
            )
        if not (0 <= position_noise < math.inf and 0 <= velocity_noise < math.inf):
            raise ValueError(f"the noise must be zero or positive, got {position_noise} and {velocity_noise}")
        self._counts, self._noise = counts, np.array([[position_noise], [velocity_noise]])
        task = Task({"px": GOAL.real, "py": GOAL.imag}, reach=8.0)
        self.simulation = Simulation(SkidSteer(), task, params, dt, normalize_actions, terminate_on_violation)
        if self.system.uncertainty:
            raise ValueError(
                "PedestrianNavigation takes no uncertainty: its robot is exact. Its errors are those of the tracks, "
                "position_noise and velocity_noise."
            )

        robot, self.action_space = self.simulation.spaces()
        low = np.r_[robot.low, np.tile([-60, -60, -math.pi, 0, 0], counts[1])].astype(np.float32)
        high = np.r_[robot.high, np.tile([60, 60, math.pi, _SPEEDS[1], 1], counts[1])].astype(np.float32)
        self.observation_space, self._bounds = gym.spaces.Box(low, high), (low, high)
        self._batch, self._action = self.simulation.new_batch(1), np.zeros(2)
        self.positions = self.velocities = np.empty(0, complex)
        self._tracks = np.empty((2, 0), complex)
        self.set_rendering(render_mode, self.dt)

    @property
    def state(self) -> Floats:
        """The robot's true state."""
        return self._batch.states[0].copy()

    @property
    def position(self) -> complex:
        return complex(self._batch.states.item(0), self._batch.states.item(1))

    @property
    def goal(self) -> dict[str, float]:
        return self.simulation.goal(self._batch, 0)

    def telemetry(self) -> Telemetry:
        return Telemetry(self.state, self._batch.elapsed.item(), self._action)

    def scene(self) -> Scene:
        """The tracks that the observation shows, in the world's frame."""
        here, tracks = self.position, zip(*self._tracks.tolist(), strict=True)
        near = [track for track in tracks if abs(track[0] - here) <= TRACKING_RANGE]
        return _crowd(near, PEDESTRIAN_RADIUS + _MARGIN_DEVIATIONS * self._noise.item(0))

    def _clearance(self, offsets: Points) -> float:
        return float(abs(offsets).min(initial=100.0)) - (PEDESTRIAN_RADIUS + SkidSteer.body.radius)

    def _intercepting(self) -> tuple[complex, complex]:
        """One pedestrian's position and velocity."""
        rng, robot = self.np_random, self.system
        top_speed = robot.states[3].high
        while True:
            time, velocity = rng.uniform(*_MEETING_TIMES), rng.uniform(*_SPEEDS) * np.exp(1j * rng.uniform(0, math.tau))
            reached = top_speed * (time - top_speed / (2 * robot.controls[0].high))
            position = reached + complex(*rng.uniform(-_AIM_ERROR, _AIM_ERROR, 2)) - velocity * time
            if abs(position) >= _HEAD_START:
                return position, velocity

    def _observe(self) -> NDArray[np.float32]:
        noise = self._noise * self.np_random.standard_normal((2, len(self.positions), 2)).view(complex)[..., 0]
        self._tracks = np.array([self.positions, self.velocities]) + noise
        self._tracks[1] *= _SPEEDS[1] / abs(self._tracks[1]).clip(min=_SPEEDS[1])
        offsets, velocities = (self._tracks - [[self.position], [0]]) * np.exp(-1j * self._batch.states[0, 2])
        columns = offsets.real, offsets.imag, np.angle(velocities), abs(velocities), np.ones(len(offsets))
        slots = np.zeros((self._counts[1], 5))
        slots[: len(offsets)] = np.column_stack(columns)[abs(offsets).argsort()]
        return np.concatenate([self._batch.states[0], slots.ravel()]).astype(np.float32).clip(*self._bounds)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        refuse_unknown_options(options, ())
        super().reset(seed=seed)
        origin = np.zeros_like(self._batch.states)
        self.simulation.restart(self._batch, ONLY_ROW, lambda _: self.np_random.random(origin.shape), None, origin)
        observation = self._draw_crowd()
        if self.render_mode is not None:
            self.record_reset(self.state)
        return observation, outcome_info(self._clearance(self.positions - self.position), 0.0, False, False)

    def _draw_crowd(self) -> NDArray[np.float32]:
        """Place pedestrians until any filter admits them all, and return the observation."""
        for _ in range(_START_ATTEMPTS):
            count = self.np_random.integers(self._counts[0], self._counts[1] + 1)
            self.positions, self.velocities = (
                np.array([self._intercepting() for _ in range(count)], complex).reshape(-1, 2).T
            )
            observation = self._observe()
            if self.admits is None or np.all(self.admits(self.state[None], scene=self.scene())):
                return observation
        raise ValueError(f"the filter admits none of {_START_ATTEMPTS} crowds; use fewer pedestrians")

    def step(self, action: ArrayLike) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        start = self.position
        self._action = self.simulation.step_one(self._batch, action)
        # The system may roam, but the plaza ends with the ranges of its position.
        outside = not all(s.low <= at <= s.high for s, at in zip(self.system.states[:2], self.state, strict=False))
        # The least distance within the step, along which both move almost straight.
        offsets, moves = self.positions - start, self.velocities * self.dt - (self.position - start)
        nearest = (-(offsets * moves.conj()).real / np.maximum(abs(moves) ** 2, 1e-18)).clip(0, 1)
        clearance = self._clearance(offsets + nearest * moves)
        self.positions = self.positions + self.velocities * self.dt

        collided = clearance < 0
        arrived = abs(GOAL - self.position) <= ARRIVAL_RADIUS and not collided
        progress = (abs(GOAL - start) - abs(GOAL - self.position)) / (self.system.states[3].high * self.dt)
        observation = self._observe()
        if self.render_mode is not None:
            self.record_step(self.state, self.to_control(self._action), collided, outside)
        terminated = (collided and self.simulation.terminate_on_violation) or arrived or outside
        return observation, progress, terminated, False, outcome_info(clearance, collided, outside, arrived)

    def snapshot(self) -> Snapshot:
        crowd = _crowd(zip(self.positions, self.velocities, strict=True), PEDESTRIAN_RADIUS)
        return dataclasses.replace(self.simulation.snapshot(self._batch, 0, self.episode), obstacles=crowd)

    def make_scene(self, size: tuple[int, int]) -> Any:
        from safegym.rendering.scenes.plaza import PlazaScene

        return PlazaScene(self.system, size)
