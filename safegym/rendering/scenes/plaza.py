"""The robot among pedestrians, from above."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Floats
from safegym.rendering.canvas import Canvas
from safegym.rendering.episode import Snapshot
from safegym.rendering.palette import GOAL, ROBOT, TRAIL
from safegym.rendering.scene import Key
from safegym.rendering.scenes.top import PERSON, TopScene, draw_person, draw_robot
from safegym.systems.system import System


class PlazaScene(TopScene):
    """A state is the nearest pedestrian's relative state, then (x, y, heading) of the robot and of each walker."""

    title = "Crossing a plaza"

    def __init__(self, system: System, size: tuple[int, int], body_radius: float) -> None:
        self._poses_from, self._body_radius = len(system.states), body_radius
        super().__init__(system, size)

    def extent(self) -> tuple[ArrayLike, ArrayLike]:
        return (-1.5, -6.5), (15.5, 6.5)

    def clearance(self, x: Floats, y: Floats) -> Any:
        return 1.0

    def legend(self, snapshot: Snapshot) -> list[Key]:
        return [
            Key("robot", ROBOT),
            Key("pedestrians", PERSON),
            Key("goal", GOAL, "target"),
            Key("trail", TRAIL, "line"),
        ]

    def position(self, states: Floats) -> Floats:
        return states[..., self._poses_from : self._poses_from + 2]

    def goal_position(self, snapshot: Snapshot) -> Floats:
        return np.array([snapshot.goal[name] for name in self.axes])

    def filtered_state(self, snapshot: Snapshot) -> Floats:
        return snapshot.state[: self._poses_from]

    def ending(self, snapshot: Snapshot) -> str:
        return "the robot hit a pedestrian" if snapshot.violated else "the robot left the plaza" * snapshot.outside

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        for index, pose in enumerate(snapshot.state[self._poses_from :].reshape(-1, 3)):
            if self.view.area.collidepoint(*(pixel := self.view(pose[:2]))):
                (draw_person if index else draw_robot)(canvas, pixel, pose[2], self._body_radius * self.view.scale)
