"""`FlatScene`: a plane with the constraint painted on it."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Floats
from safegym.rendering.canvas import Canvas, picture
from safegym.rendering.episode import Snapshot
from safegym.rendering.palette import DANGER, FORBIDDEN, GRID, MUTED, STEEL, WHITE
from safegym.rendering.scene import Scene
from safegym.rendering.sections import crossings, pixels_inside, roomiest, section
from safegym.rendering.views import Plane, ticks
from safegym.systems.system import System


class FlatScene(Scene):
    """By default the plane is the domain of the two `axes`, with a grid."""

    view: Plane
    stretched = False
    ruled = (True, True)
    """Whether x and y have grid lines and numbers."""

    def __init__(self, system: System, size: tuple[int, int]) -> None:
        super().__init__(system, size)
        area = self.stage.inflate(-36, -34).move(14, -6)
        self.view = Plane(*self.extent(), area, self.stretched)

    def extent(self) -> tuple[ArrayLike, ArrayLike]:
        """The lower left and the upper right corner of what is shown."""
        return self.bounds(self.axes)

    def labels(self) -> tuple[str, str]:
        """The names of x and y."""
        states = [self.system.states[self.system.region.index(name)] for name in self.axes]
        return states[0].label, states[-1].label

    def clearance(self, x: Floats, y: Floats) -> Any:
        """A number that is negative at the points of the plane that are forbidden."""
        return self.fixed_section(**dict(zip(self.axes, (x, y), strict=True)))

    def fixed_section(self, /, **varied: Floats) -> Floats:
        return section(self.system, roomiest(self.system, list(varied)), varied)

    def draw_backdrop(self, canvas: Canvas) -> None:
        area = self.view.area
        canvas.box(area, WHITE)
        self._draw_grid(canvas)
        x, y = self.view.grid()
        depth = -pixels_inside(np.broadcast_to(self.clearance(x, y), area.size[::-1]))[..., None]
        hatching = (np.add.outer(np.arange(area.height), np.arange(area.width)) % 10 < 2)[..., None]
        ink = np.maximum((2.5 - depth).clip(0, 1), 0.16 * hatching)
        colors = ink * DANGER + (1 - ink) * FORBIDDEN
        canvas.paste(picture(np.concatenate([colors, 255 * (depth + 0.5).clip(0, 1)], -1)), area)
        canvas.box(area.inflate(2, 2), STEEL, 1)
        if len(self.axes) == 2 and self.system.enclosed:
            self._draw_enclosure(canvas)

    def _draw_enclosure(self, canvas: Canvas) -> None:
        """Where the domain's bounds join the constraint, they are walls on the picture's edge."""
        left, top, width, height = self.view.area.inflate(4, 4)
        sides = [(x, top, 3, height) for x in (left, left + width - 3)]
        ends = [(left, y, width, 3) for y in (top, top + height - 3)]
        for index, ruled, walls in zip(self._indices, self.ruled, (sides, ends), strict=True):
            if ruled and self.system.region.can_leave[index] and self.system.states[index].enclosed:
                for wall in walls:
                    canvas.box(wall, DANGER)

    def _draw_grid(self, canvas: Canvas) -> None:
        area, (low, high), (across, up) = self.view.area, (self.view.low, self.view.high), self.labels()
        if self.ruled[0]:
            for value in ticks(low[0], high[0]):
                x = round(self.view((value, 0))[0])
                canvas.box((x, area.top, 1, area.height), GRID)
                canvas.text(f"{value:g}", (x, area.bottom + 4), 11, MUTED, "midtop")
            canvas.text(across, (area.centerx, area.bottom + 17), 12, MUTED, "midtop", room=area.width)
        if self.ruled[1]:
            for value in ticks(low[1], high[1]):
                y = round(self.view((0, value))[1])
                canvas.box((area.left, y, area.width, 1), GRID)
                canvas.text(f"{value:g}", (area.left - 5, y), 11, MUTED, "midright")
            canvas.text(up, (area.left, area.top - 4), 12, MUTED, "bottomleft", room=area.width)

    def draw_present_limit(self, canvas: Canvas, snapshot: Snapshot) -> None:
        """Dots where c changes sign over the two `axes`, with the other states as they are now."""
        x, y = (np.linspace(low, high, 42)[1:-1] for low, high in zip(self.view.low, self.view.high, strict=True))
        c = section(self.system, snapshot.state, {self.axes[1]: y[:, None], self.axes[0]: x[None]})
        (rows, across), (columns, up) = crossings(x, c), crossings(y, c.T)
        for dot in self.view(np.r_[np.c_[across, y[rows]], np.c_[x[columns], up]]):
            canvas.disc(dot, 2, DANGER)
