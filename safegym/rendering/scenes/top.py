"""Vehicles seen from above."""

import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Floats
from safegym.rendering.canvas import Canvas
from safegym.rendering.episode import Snapshot
from safegym.rendering.palette import BACKUP, INK, ROBOT, WHITE, Color, mix
from safegym.rendering.scene import Key
from safegym.rendering.scenes.flat import FlatScene
from safegym.rendering.views import turned
from safegym.systems.plants.relative_unicycle import RelativeUnicycle

PERSON = BACKUP
_CAR = np.array([(-1, -0.42), (-0.9, -0.5), (0.7, -0.5), (1, -0.3), (1, 0.3), (0.7, 0.5), (-0.9, 0.5), (-1, 0.42)])
_WINDSCREEN = np.array([(0.15, -0.32), (0.5, -0.38), (0.58, 0), (0.5, 0.38), (0.15, 0.32)])
_REAR_WINDOW = np.array([(-0.75, -0.33), (-0.55, -0.3), (-0.55, 0.3), (-0.75, 0.33)])


def _posed(points: ArrayLike, at: ArrayLike, heading: float, size: float) -> Floats:
    """The pixels of a figure that faces +x in its own frame."""
    return np.asarray(at) + size * turned(points, heading) * (1, -1)


def draw_robot(canvas: Canvas, at: ArrayLike, heading: float, radius: float) -> None:
    """A round robot on two wheels. `at` and `radius` are in pixels."""
    canvas.disc(at, radius, ROBOT)
    for side in (-0.85, 0.85):
        back, front = _posed([(-0.35, side), (0.35, side)], at, heading, radius)
        canvas.rod(back, front, INK, 0.36 * radius)
    canvas.polygon(_posed([(0.75, 0), (-0.25, 0.42), (0, 0), (-0.25, -0.42)], at, heading, radius), WHITE)


def draw_quadrotor(canvas: Canvas, at: ArrayLike, heading: float, radius: float) -> None:
    """Four rotors within the disc that it takes up, the front ones darker. `at` and `radius` are in pixels."""
    hubs = _posed(0.42 * np.array([(1, 1), (1, -1), (-1, -1), (-1, 1)]), at, heading, radius)
    for hub, paleness in zip(hubs, (0.0, 0.0, 0.55, 0.55), strict=True):
        canvas.disc(hub, 0.42 * radius, ROBOT)
        canvas.disc(hub, 0.42 * radius - 1, mix(ROBOT, WHITE, paleness))
    for arm in (hubs[::2], hubs[1::2]):
        canvas.line(arm, INK, 2)
    canvas.disc(at, 0.24 * radius, INK)


def draw_person(canvas: Canvas, at: ArrayLike, heading: float, radius: float, color: Color = PERSON) -> None:
    """Shoulders, head and feet in the disc that a person takes up. `at` and `radius` are in pixels."""
    figure = [(0, 0.5), (0, -0.5), (0.1, 0), (0, 0.22), (0.62, 0.22), (0, -0.22), (-0.45, -0.22)]
    left, right, head, *feet = _posed(figure, at, heading, radius)
    canvas.disc(at, radius, mix(color, WHITE, 0.78))
    for heel, toe in (feet[:2], feet[2:]):
        canvas.rod(heel, toe, mix(color, INK, 0.5), 0.26 * radius)
    canvas.rod(left, right, color, 0.55 * radius)
    canvas.disc(head, 0.3 * radius, INK)


class TopScene(FlatScene):
    axes = ("px", "py")


class PointMassScene(TopScene):
    title, plant = "Point mass in the plane", "mass"
    extra_keys = (Key("push", INK, "arrow"),)

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        (_, u), at = self.named(snapshot), self.view(self.position(snapshot.state))
        canvas.arrow(at, at + 36 * np.array([u.ax, -u.ay]), INK)
        canvas.disc(at, 9, ROBOT)


class CarScene(TopScene):
    title, plant = "Dubins car", "car"
    heading, steering = "theta", "omega"

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        x, u = self.named(snapshot)
        pose = self.view(self.position(snapshot.state)), x[self.heading], 17
        for axle, angle in ((-0.58, 0.0), (0.58, 0.5 * u[self.steering])):
            for side in (-0.55, 0.55):
                back, front = _posed(turned([(-0.16, 0), (0.16, 0)], angle) + np.array([axle, side]), *pose)
                canvas.rod(back, front, INK, 4)
        canvas.polygon(_posed(_CAR, *pose), ROBOT)
        for glass in (_WINDSCREEN, _REAR_WINDOW):
            canvas.polygon(_posed(glass, *pose), mix(ROBOT, WHITE, 0.8))


class BicycleScene(CarScene):
    title = "Car (kinematic bicycle)"
    heading, steering = "psi", "tan_delta"


class UnicycleScene(TopScene):
    title = "Wheeled robot (unicycle)"

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        draw_robot(canvas, self.view(self.position(snapshot.state)), self.named(snapshot)[0].theta, 13)


class RelativeScene(TopScene):
    system: RelativeUnicycle
    title, hazard = "A walker, seen from the robot", "too close"
    extra_keys = (Key("walker", PERSON),)

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        (x, _), scale = self.named(snapshot), self.view.scale
        draw_robot(canvas, self.view((0, 0)), 0.0, scale * self.system.robot_radius)
        draw_person(canvas, self.view((x.px, x.py)), x.psi, scale * self.system.pedestrian_radius)
