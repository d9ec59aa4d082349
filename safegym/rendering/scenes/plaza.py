"""The robot among pedestrians, from above."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Floats
from safegym.rendering.canvas import Canvas
from safegym.rendering.episode import Snapshot
from safegym.rendering.palette import ROBOT
from safegym.rendering.scene import Key
from safegym.rendering.scenes.top import PERSON, TopScene, draw_person, draw_robot
from safegym.systems.obstacles import RADIUS, VELOCITY


class PlazaScene(TopScene):
    title = "Crossing a plaza"

    def extent(self) -> tuple[ArrayLike, ArrayLike]:
        return (-1.5, -6.5), (15.5, 6.5)

    def clearance(self, x: Floats, y: Floats) -> Any:
        return 1.0

    def legend(self, snapshot: Snapshot) -> list[Key]:
        return [Key("robot", ROBOT), Key("pedestrians", PERSON), *self.route_keys(snapshot)]

    def ending(self, snapshot: Snapshot) -> str:
        return "the robot hit a pedestrian" if snapshot.violated else "the robot left the plaza" * snapshot.outside

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        assert self.system.body is not None
        x, scale = self.named(snapshot)[0], self.view.scale
        if self.view.area.collidepoint(*(pixel := self.view((x.px, x.py)))):
            draw_robot(canvas, pixel, x.theta, self.system.body.radius * scale)
        for walker in snapshot.obstacles.table[0]:
            if self.view.area.collidepoint(*(pixel := self.view(walker[:2]))):
                draw_person(canvas, pixel, np.arctan2(walker[VELOCITY + 1], walker[VELOCITY]), walker[RADIUS] * scale)
