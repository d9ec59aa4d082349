"""The arm and the quadruped, whose states are not a position."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from safegym.arrays import Floats
from safegym.codegen import executors
from safegym.rendering.canvas import Canvas
from safegym.rendering.episode import Snapshot
from safegym.rendering.palette import INK, MUTED, ROBOT, STEEL, WHITE, mix
from safegym.rendering.scene import Key
from safegym.rendering.scenes.flying import euler_axes
from safegym.rendering.scenes.space import CIRCLE, SpaceScene, face
from safegym.systems.constraints import ArmSphere, EndEffectorSphere, Intersection
from safegym.systems.plants.manipulator import Manipulator3DOF
from safegym.systems.plants.quadruped_trunk import QuadrupedTrunk
from safegym.systems.variables import Named


def _spheres(constraints: Iterable[Any]) -> Iterator[tuple[Any, float]]:
    for part in constraints:
        if isinstance(part, Intersection):
            yield from _spheres(part.parts)
        elif isinstance(part, ArmSphere | EndEffectorSphere):
            yield part.center, part.radius


class ArmScene(SpaceScene):
    system: Manipulator3DOF
    title, plant = "Robot arm", "arm"
    axes = gauged = ("q1", "q2", "q3")
    azimuth, elevation, shadow_radius = -84.0, 34.0, 0.08

    def __init__(self, system: Manipulator3DOF, size: tuple[int, int]) -> None:
        self._obstacles = list(_spheres(system.constraints))
        if not system.constraints:
            self._obstacles.append((system.obstacle_center, system.obstacle_radius))
        # Traced, the plant's own kinematics take a whole trail at once.
        joints = system.joints(Named(system.states, system.equations.x))
        source = executors.function_source("joints(x)", list(itertools.chain(*joints)))
        self._kinematics = executors.load(source, "numpy").joints
        super().__init__(system, size)

    def _joints(self, states: Floats) -> Floats:
        return executors.stack(self._kinematics(states.T), states.T[0]).reshape(*states.shape[:-1], -1, 3)

    def position(self, states: Floats) -> Floats:
        return self._joints(states)[..., -1, :]

    def room(self) -> tuple[Floats, Floats]:
        reach = sum(self.system.link_lengths)
        return reach * np.array([-0.25, -0.9, -0.85]), reach * np.array([1.1, 0.9, 0.45])

    def clearance(self, points: Any) -> Floats:
        gaps = [np.linalg.norm(points.T - center, axis=-1) - radius for center, radius in self._obstacles]
        return np.min([np.ones(points.shape[1:]), *gaps], axis=0)

    def draw_backdrop(self, canvas: Canvas) -> None:
        super().draw_backdrop(canvas)
        for center, radius in self._obstacles:
            canvas.polygon(self.view(self.on_floor(center) + radius * CIRCLE), mix(STEEL, WHITE, 0.3))
        foot = self.on_floor(np.zeros(3))
        canvas.polygon(self.view(foot + 0.17 * CIRCLE), MUTED)
        self.draw_link(canvas, foot + np.array([0, 0, 0.03]), np.zeros(3), STEEL, 0.11)

    def draw_shadow(self, canvas: Canvas, snapshot: Snapshot) -> None:
        for start, end in itertools.pairwise(self.view(self.on_floor(self._joints(snapshot.state)))):
            canvas.rod(start, end, STEEL, 8)
        super().draw_shadow(canvas, snapshot)

    def plant_is_hidden(self, snapshot: Snapshot) -> bool:
        joints = self._joints(snapshot.state)
        return bool(self.solids.hide(np.linspace(joints[:-1], joints[1:], 8).reshape(-1, 3)).any())

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        joints, thickness = self._joints(snapshot.state), max(2 * self.system.link_radius, 0.05)
        for link in self.far_first(joints[:-1] + joints[1:]):
            self.draw_link(canvas, joints[link], joints[link + 1], ROBOT, thickness)
        for joint in joints:
            canvas.target(self.view(joint), INK, 0.3 * thickness * self.view.scale(joint))


class QuadrupedScene(SpaceScene):
    """The plant is only a trunk: the legs are drawn to reach the ground under its hips."""

    system: QuadrupedTrunk
    title, plant, hazard = "Quadruped: height, roll and pitch", "trunk", "limit"
    axes = gauged = ("pz", "phi", "theta")
    slice_axes, azimuth, elevation, shadow_radius = ("theta", "pz"), -66.0, 16.0, 0.02
    extra_keys = (Key("foot force", MUTED, "arrow"),)

    def room(self) -> tuple[Floats, Floats]:
        half = np.array([2.1 * self.system.half_length, 2 * self.system.half_width])
        return np.r_[-half, 0], np.r_[half, self.bounds(["pz"])[1]]

    def clearance(self, points: Any) -> Floats:
        return np.ones(points.shape[1:])

    def position(self, states: Floats) -> Floats:
        """The head, which moves with both height and pitch."""
        height, _, pitch = super().position(states).T
        ahead, above = 1.32 * self.system.half_length, 0.06
        cos, sin = np.cos(pitch), np.sin(pitch)
        return np.stack([ahead * cos + above * sin, 0 * pitch, height - ahead * sin + above * cos], -1)

    def goal_position(self, snapshot: Snapshot) -> None:
        """The goal is a pose, which the gauges show."""

    def _feet(self) -> Floats:
        signs = np.array([(1, 1, 0), (1, -1, 0), (-1, 1, 0), (-1, -1, 0)])
        return signs * (self.system.half_length, self.system.half_width, 0)

    def draw_shadow(self, canvas: Canvas, snapshot: Snapshot) -> None:
        canvas.polygon(self.view(self._feet()[[0, 1, 3, 2]] * (1.15, 0.8, 0)), mix(STEEL, WHITE, 0.35))

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        (x, u), feet = self.named(snapshot), self._feet()
        at, axes = np.array([0, 0, x.pz]), euler_axes(x.phi, x.theta, 0.0)
        hips = at + feet * (1, 0.75, 0) @ axes
        for leg in (0, 2):
            self._draw_leg(canvas, hips[leg], feet[leg], u[leg])
        half = np.array([1.15 * self.system.half_length, 0.7 * self.system.half_width, 0.04])
        self._draw_block(canvas, at, axes, half)
        self._draw_block(canvas, self.position(snapshot.state), axes, np.array([0.26, 0.45, 0.85]) * half)
        eye = self.position(snapshot.state) + np.array([0.12, -0.45, 0.2]) * half @ axes
        canvas.disc(self.view(eye), 3.5, WHITE)
        for leg in (3, 1):
            self._draw_leg(canvas, hips[leg], feet[leg], u[leg])

    def _draw_block(self, canvas: Canvas, at: Floats, axes: Floats, half: Floats) -> None:
        for axis, side in itertools.product(range(3), range(2)):
            outline = at + face(-half, half, axis, side) @ axes
            if (2 * side - 1) * axes[axis] @ (self.view.eye - outline[0]) > 0:
                canvas.polygon(self.view(outline), mix(ROBOT, WHITE, (0.18, 0.0, 0.42)[axis]), mix(ROBOT, INK, 0.5))

    def _draw_leg(self, canvas: Canvas, hip: Floats, foot: Floats, force: float) -> None:
        bend = np.sqrt(max(0.23**2 - np.sum((hip - foot) ** 2) / 4, 0))
        knee = (hip + foot) / 2 - (bend, 0, 0)
        self.draw_link(canvas, knee, foot, mix(INK, WHITE, 0.15), 0.018)
        self.draw_link(canvas, hip, knee, STEEL, 0.036)
        base = foot + np.array([0.035, 0, 0])
        canvas.arrow(self.view(base), self.view(base + np.array([0, 0, 0.17 * force])), MUTED)
