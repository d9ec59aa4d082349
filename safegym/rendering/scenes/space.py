"""`SpaceScene`: a cut-away room in perspective, with the constraint's obstacles in it."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Floats
from safegym.rendering.canvas import Canvas
from safegym.rendering.episode import Snapshot
from safegym.rendering.palette import DANGER, FORBIDDEN, GOAL, GRID, INK, MUTED, STEEL, WHITE, Color, mix
from safegym.rendering.scene import Scene
from safegym.rendering.sections import roomiest, section
from safegym.rendering.solids import Solids
from safegym.rendering.views import Camera, corners, ticks
from safegym.systems.system import System

_ANGLES = np.linspace(0, 2 * np.pi, 19)
CIRCLE = np.c_[np.cos(_ANGLES), np.sin(_ANGLES), 0 * _ANGLES]
"""The level unit circle."""


def face(low: Floats, high: Floats, axis: int, side: int) -> Floats:
    """The corners, in order, of a box's low (0) or high (1) face along an axis."""
    return corners(low, high).reshape(2, 2, 2, 3).take(side, axis).reshape(4, 3)[[0, 1, 3, 2]]


class SpaceScene(Scene):
    """Faces of the room that belong to the constraint are red; those that only end the domain are grey."""

    view: Camera
    axes: tuple[str, ...] = ("px", "py", "pz")
    azimuth, elevation = -72.0, 24.0
    shadow_radius = 0.3

    def __init__(self, system: System, size: tuple[int, int]) -> None:
        super().__init__(system, size)
        self._held = roomiest(system, self.axes)
        self.low, self.high = self.room()
        self.view = Camera(self.low, self.high, self.stage, self.azimuth, self.elevation)
        # Rays stay off the walls, which would hide the room.
        self._skin = 0.012 * (self.high - self.low)
        self.solids = Solids(self.clearance, self.low + self._skin, self.high - self._skin, self.view, size)

    def clearance(self, points: Any) -> Floats:
        """A number that is negative at the points, (3, ...), that are forbidden."""
        return section(self.system, self._held, dict(zip(self.axes, points, strict=True)))

    def room(self) -> tuple[Floats, Floats]:
        """The least box around the free part of the domain."""
        low, high = self.bounds(self.axes)
        ends = np.array([low, high])
        for axis in range(3):
            lines = [np.linspace(low[i], high[i], 601 if i == axis else 15) for i in range(3)]
            free = np.nonzero(self.clearance(np.meshgrid(*lines, indexing="ij", sparse=True)) > -1e-9)[axis]
            if len(free) and free.min() < free.max():
                ends[:, axis] = lines[axis][[free.min(), free.max()]]
        return ends[0], ends[1]

    def _is_wall(self, axis: int, side: int) -> bool:
        beyond = face(self.low - self._skin, self.high + self._skin, axis, side)
        middle = beyond.mean(0)
        return bool((self.clearance(np.vstack([middle, middle + 0.8 * (beyond - middle)]).T) <= 0).all())

    def draw_backdrop(self, canvas: Canvas) -> None:
        """Only the far faces are drawn: the near ones would cross the plant."""
        far = np.c_[self.view.eye > self.low, self.view.eye < self.high]
        faces = sorted(np.argwhere(far).tolist(), key=lambda which: self._is_wall(*which))
        for axis, side in faces:
            self._draw_face(canvas, axis, side)
        for axis, side in faces:
            color = mix(FORBIDDEN, DANGER, 0.5) if self._is_wall(axis, side) else STEEL
            self.draw_outline(canvas, face(self.low, self.high, axis, side), color, 1 + self._is_wall(axis, side))

    def draw_outline(self, canvas: Canvas, points: Floats, color: Color, width: float) -> None:
        outline = self.view(points)
        for edge in zip(outline, np.roll(outline, 1, 0), strict=True):
            canvas.line(edge, color, width)

    def _draw_face(self, canvas: Canvas, axis: int, side: int) -> None:
        outline, tint = face(self.low, self.high, axis, side), FORBIDDEN if self._is_wall(axis, side) else GRID
        color = mix(WHITE, tint, (0.3, 0.14, 0.45)[axis])
        canvas.polygon(self.view(outline), color)
        for other in {0, 1, 2} - {axis}:
            for value in ticks(self.low[other], self.high[other], 8):
                ends = np.array([outline.min(0), outline.max(0)])
                ends[:, other] = value
                canvas.line(self.view(ends), mix(color, MUTED, 0.2 if axis == 2 else 0.11))

    def on_floor(self, points: ArrayLike) -> Floats:
        return np.asarray(points) * (1, 1, 0) + (0, 0, self.low[2])

    def draw_shadow(self, canvas: Canvas, snapshot: Snapshot) -> None:
        at = self.position(snapshot.state)
        canvas.polygon(self.view(self.on_floor(at) + self.shadow_radius * CIRCLE), STEEL)
        canvas.dashes(self.view(self.on_floor(at)), self.view(at), MUTED)

    def draw_world(self, canvas: Canvas, snapshot: Snapshot) -> None:
        trail, goal = self.position(snapshot.trail), self.goal_position(snapshot)
        hidden = self.solids.hide(trail)
        canvas.line(self.view(self.on_floor(trail)), mix(GRID, STEEL, 0.7), 2)
        if goal is not None:
            canvas.line(self.view(self.on_floor(goal) + 0.6 * self.shadow_radius * CIRCLE), GOAL, 2)
            canvas.dashes(self.view(self.on_floor(goal)), self.view(goal), GOAL)
        self.draw_shadow(canvas, snapshot)
        for behind in (True, False):
            self.draw_trail(canvas, snapshot, hidden[1:] == behind)
            if goal is not None and self.solids.hide(goal) == behind:
                canvas.target(self.view(goal), GOAL)
            if self.plant_is_hidden(snapshot) == behind:
                self.draw_plant(canvas, snapshot)
            if behind:
                self.solids.draw(canvas)

    def plant_is_hidden(self, snapshot: Snapshot) -> bool:
        return bool(self.solids.hide(self.position(snapshot.state))) and not snapshot.violated

    def far_first(self, points: Floats) -> list[int]:
        """The order in which to paint things at these points."""
        return np.argsort(-self.view.distance(points)).tolist()

    def draw_link(self, canvas: Canvas, start: Floats, end: Floats, color: Color, thickness: float) -> None:
        """A rounded link, whose thickness is a length of the world."""
        (a, b), width = self.view([start, end]), thickness * self.view.scale(start)
        canvas.rod(a, b, mix(color, INK, 0.45), width + 2)
        canvas.rod(a, b, color, width)
