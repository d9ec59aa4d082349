"""The picture of a system that has none of its own."""

from typing import Any

import numpy as np

from safegym.arrays import Floats
from safegym.rendering.canvas import Canvas
from safegym.rendering.episode import Snapshot
from safegym.rendering.palette import DANGER, ROBOT, WHITE
from safegym.rendering.scene import Key
from safegym.rendering.scenes.flat import FlatScene
from safegym.systems.system import System


class GenericScene(FlatScene):
    """The plane of the two leading states, and gauges for the rest. A lone state runs across."""

    plant, hazard, stretched = "state", "forbidden", True

    def __init__(self, system: System, size: tuple[int, int]) -> None:
        names = system.region.names
        self.title, self.axes, self.gauged = system.name, tuple(names * 2)[:2], tuple(names[2:])
        self.ruled = True, len(names) > 1
        self.extra_keys = (Key("limit now", DANGER, "dots"),) if self.gauged else ()
        super().__init__(system, size)

    def position(self, states: Floats) -> Floats:
        points = super().position(states)
        if not self.ruled[1]:
            points[..., 1] = (self.view.low[1] + self.view.high[1]) / 2
        return points

    def clearance(self, x: Floats, y: Floats) -> Any:
        return self.fixed_section(**{self.axes[1]: y} | {self.axes[0]: x})

    def draw_trail(self, canvas: Canvas, snapshot: Snapshot, shown: Any = True) -> None:
        periodic = [state.periodic for state in self.system.states[:2]]
        wraps = (np.abs(np.diff(snapshot.trail[:, :2], axis=0)) > np.pi) & periodic
        super().draw_trail(canvas, snapshot, shown & ~wraps.any(1))

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        if self.gauged:
            self.draw_present_limit(canvas, snapshot)
        at = self.view(self.position(snapshot.state))
        canvas.disc(at, 10, WHITE)
        canvas.disc(at, 8, ROBOT)
