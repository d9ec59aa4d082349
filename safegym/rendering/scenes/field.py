"""A robot among round obstacles, from above: a view that follows it, and a map of the whole field."""

import numpy as np
import pygame

from safegym.arrays import Floats
from safegym.rendering.canvas import Canvas
from safegym.rendering.episode import Size, Snapshot
from safegym.rendering.palette import DANGER, FORBIDDEN, GOAL, GRID, INK, MUTED, ROBOT, SAFE, STEEL, TRAIL, WHITE, mix
from safegym.rendering.scene import Key, Scene
from safegym.rendering.scenes.top import draw_quadrotor, draw_robot
from safegym.rendering.views import Plane, ticks
from safegym.systems import registry
from safegym.systems.obstacles import RADIUS
from safegym.systems.system import System

_WORDS = {
    "Rover": ("Rover among posts", "rover", "post"),
    "QuadrotorForest": ("Quadrotor in a forest", "quadrotor", "trunk"),
}
_BODY, _MAP = 12, 96
"""In pixels: the body's radius, and the map's longer side."""
_MOST_BEAMS = 120
_BEAM = mix(TRAIL, WHITE, 0.5)


class FieldScene(Scene):
    view: Plane
    extra_keys = (Key("lidar", _BEAM, "line"),)

    def __init__(self, system: System, size: Size, arrival: float) -> None:
        assert system.body is not None
        region, self.title, self.axes = system.region, system.name, tuple(system.body.position)
        if registry.is_built_in(system) and system.name in _WORDS:
            self.title, self.plant, self.hazard = _WORDS[system.name]
        shown = region.position + region.angles + region.quaternion
        self.gauged = tuple(name for index, name in enumerate(region.names) if index not in shown)[:1]
        super().__init__(system, size)
        self._arrival, self._scale = arrival, _BODY / system.body.radius
        self._window = pygame.Rect(0, 0, size[0], size[1] - self.gauges.height - 2)
        low, high = self.bounds(self.axes)
        corner = pygame.Rect((0, 0), (_MAP * (high - low) / (high - low).max()).tolist())
        corner.topleft = 10, 10
        self._map = Plane(low, high, corner)

    def draw_backdrop(self, canvas: Canvas) -> None:
        canvas.box((0, self._window.bottom, self._window.width, 1), GRID)

    def draw_world(self, canvas: Canvas, snapshot: Snapshot) -> None:
        canvas = canvas.part(self._window)
        self._follow(self.position(snapshot.state))
        self._draw_ground(canvas)
        goal = np.array([snapshot.goal[name] for name in self.axes])
        canvas.disc(self.view(goal), self._arrival * self._scale, SAFE)
        self._draw_beams(canvas, snapshot)
        balls = snapshot.obstacles.table[0]
        for centre, radius in zip(self.view(balls[:, :2]), balls[:, RADIUS] * self._scale, strict=True):
            if self._window.inflate(2 * radius, 2 * radius).collidepoint(*centre):
                canvas.disc(centre, radius, DANGER)
                canvas.disc(centre, max(radius - 2, 0), FORBIDDEN)
        super().draw_world(canvas, snapshot)
        self._draw_map(canvas, snapshot, goal)

    def _follow(self, position: Floats) -> None:
        # A state that has run away leaves no digits for the view.
        middle, half = np.nan_to_num(position).clip(-1e6, 1e6), np.array(self._window.size) / (2 * self._scale)
        self.view = Plane(middle - half, middle + half, self._window)

    def _draw_ground(self, canvas: Canvas) -> None:
        (width, height), low, high = self._window.size, self.view.low, self.view.high
        (left, bottom), (right, top) = self.view([self._map.low, self._map.high]).clip(-9, (width + 9, height + 9))
        canvas.box((left, top, right - left, bottom - top), WHITE)
        step = np.diff(ticks(0, high[1] - low[1]))[0]
        across, up = (step * np.arange(np.ceil(a / step), b / step) for a, b in zip(low, high, strict=True))
        for x in across:
            canvas.box((round(self.view((x, 0))[0]), 0, 1, height), GRID)
        for y in up:
            canvas.box((0, round(self.view((0, y))[1]), width, 1), GRID)
        canvas.box((12, height - 12, step * self._scale, 3), MUTED)
        canvas.text(f"{step:g} {self.system.states[self._indices[0]].unit}", (12, height - 22), 12, MUTED)

    def _draw_beams(self, canvas: Canvas, snapshot: Snapshot) -> None:
        assert snapshot.lidar is not None
        at, every = self.view(self.position(snapshot.state)), -(-len(snapshot.lidar.hits) // _MOST_BEAMS)
        for end, is_hit in zip(self.view(snapshot.lidar.ends[::every]), snapshot.lidar.hits[::every], strict=True):
            canvas.line([at, end], TRAIL if is_hit else _BEAM)

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        assert snapshot.lidar is not None
        for end in self.view(snapshot.lidar.ends[snapshot.lidar.hits]):
            canvas.disc(end, 2, INK)
        draw = draw_quadrotor if self.system.quaternion else draw_robot
        draw(canvas, self.view(self.position(snapshot.state)), snapshot.lidar.heading, _BODY)

    def _draw_map(self, canvas: Canvas, snapshot: Snapshot, goal: Floats) -> None:
        view, balls, frame = self._map, snapshot.obstacles.table[0], self._map.area.inflate(10, 10)
        canvas.box(frame, WHITE, rounding=4)
        canvas.box(frame, STEEL, 1, 4)
        for centre, radius in zip(view(balls[:, :2]), balls[:, RADIUS] * view.scale, strict=True):
            canvas.disc(centre, max(radius, 1.5), mix(DANGER, WHITE, 0.3))
        trail = view(self.position(snapshot.trail).clip(view.low, view.high))
        canvas.line(trail, TRAIL, 2)
        canvas.target(view(goal), GOAL, 6)
        canvas.disc(trail[-1], 3.5, ROBOT)

    def ending(self, snapshot: Snapshot) -> str:
        if snapshot.violated and self.system.c(snapshot.state) >= 0:
            return f"the {self.plant} hit {'an' if self.hazard == 'obstacle' else 'a'} {self.hazard}"
        return super().ending(snapshot)
