"""Plants seen from the side."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Floats
from safegym.rendering.canvas import Canvas
from safegym.rendering.episode import Snapshot
from safegym.rendering.palette import DANGER, FILTERED, FLAME, GOAL, INK, MUTED, ROBOT, STEEL, WHITE, mix
from safegym.rendering.scene import Key
from safegym.rendering.scenes.flat import FlatScene
from safegym.rendering.sections import crossings, section
from safegym.rendering.views import turned
from safegym.systems.plants.cart_pole import CartPole
from safegym.systems.plants.landing_rocket import LandingRocket


def _upright(angle: Any) -> Floats:
    """The unit vector that leans to the right by this angle."""
    return np.stack([np.sin(angle), np.cos(angle)], -1)


def _draw_flame(canvas: Canvas, nozzle: Floats, reach: Floats, width: float) -> None:
    """`reach` leads from the nozzle to the flame's tip, in pixels."""
    if (length := np.hypot(*reach)) > 2:
        across = reach[::-1] * (1, -1) / length * width
        outline = np.array([0.7 * across, across + 0.25 * reach, reach, 0.25 * reach - across, -0.7 * across])
        canvas.polygon(nozzle + outline, FILTERED)
        canvas.polygon(nozzle + 0.6 * outline, FLAME)


class PendulumScene(FlatScene):
    """Lengths are in units of the pendulum's own."""

    title, plant, hazard = "Inverted pendulum", "pendulum", "forbidden angles"
    axes, slice_axes, ruled = ("theta",), ("theta", "omega"), (False, False)
    extra_keys = (Key("torque", INK, "arrow"),)

    def extent(self) -> tuple[ArrayLike, ArrayLike]:
        widest = np.abs(self.bounds(self.axes)).max()
        half_width = max(0.7, 1.2 * np.sin(min(widest, np.pi / 2)))
        return (-half_width, min(-0.2, 1.2 * np.cos(min(widest, np.pi)))), (half_width, 1.2)

    def position(self, states: Floats) -> Floats:
        return _upright(super().position(states)[..., 0])

    def goal_position(self, snapshot: Snapshot) -> Floats | None:
        goal = super().goal_position(snapshot)
        return None if goal is None else 1.11 * goal

    def clearance(self, x: Floats, y: Floats) -> Any:
        return self.fixed_section(theta=np.arctan2(x, y))

    def draw_backdrop(self, canvas: Canvas) -> None:
        super().draw_backdrop(canvas)
        canvas.dashes(self.view((0, 0)), self.view((0, 1.2)), STEEL)
        canvas.polygon(self.view([(0, 0), (0.1, -0.14), (-0.1, -0.14)]), MUTED)
        canvas.polygon(self.view([(-0.3, -0.14), (0.3, -0.14), (0.3, -0.2), (-0.3, -0.2)]), STEEL)

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        (_, u), pivot, bob = self.named(snapshot), self.view((0, 0)), self.view(self.position(snapshot.state))
        canvas.rod(pivot, bob, mix(ROBOT, INK, 0.35), 8)
        canvas.disc(bob, 17, ROBOT)
        canvas.disc(pivot, 10, INK)
        canvas.disc(pivot, 4, WHITE)
        arc = pivot + 52 * _upright(np.linspace(0, 1.7 * u.torque, 16)) * (1, -1)
        canvas.line(arc[:-3], INK, 3)
        canvas.arrow(arc[-5], arc[-1], INK)


class RailScene(FlatScene):
    """A body that moves along its first axis. Walls stand back by half of it, so that it touches them at c = 0."""

    @property
    def half(self) -> float:
        """Half the body's length."""
        low, high = self.bounds(self.axes[:1])
        return float(high[0] - low[0]) / 20

    def span(self) -> tuple[float, float]:
        low, high = self.bounds(self.axes[:1])
        return low[0] - self.half, high[0] + self.half

    def walls(self, along: Floats) -> Floats:
        return np.maximum(*(self.fixed_section(**{self.axes[0]: along + shift}) for shift in (-self.half, self.half)))


class CartScene(RailScene):
    title, plant, hazard = "Point mass between walls", "mass", "wall"
    axes: tuple[str, ...] = ("p",)
    slice_axes, ruled = ("p", "v"), (True, False)
    extra_keys: tuple[Key, ...] = (Key("push", INK, "arrow"),)

    def extent(self) -> tuple[ArrayLike, ArrayLike]:
        left, right = self.span()
        return (left, -2 * self.half), (right, 9 * self.half)

    def position(self, states: Floats) -> Floats:
        along = super().position(states)[..., 0]
        return np.stack([along, np.zeros_like(along)], -1)

    def goal_position(self, snapshot: Snapshot) -> Floats | None:
        along = snapshot.goal.get(self.axes[0])
        return None if along is None else np.array([along, -1.5 * self.half])

    def clearance(self, x: Floats, y: Floats) -> Any:
        return self.walls(x)

    def draw_backdrop(self, canvas: Canvas) -> None:
        super().draw_backdrop(canvas)
        area, top = self.view.area, round(self.view((0, -self.half))[1])
        canvas.box((area.left, top, area.width, area.bottom - top), STEEL)

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        at, half = self.view(self.position(snapshot.state)), self.half * self.view.scale
        canvas.arrow(at, at + np.array([3.2 * half * self.named(snapshot)[1][0], 0]), INK)
        canvas.box((at[0] - half, at[1] - 0.6 * half, 2 * half, 1.2 * half), ROBOT, rounding=4)
        for side in (-0.55, 0.55):
            canvas.target(at + half * np.array([side, 0.68]), INK, 0.33 * half)


class CartPoleScene(CartScene):
    system: CartPole
    title, plant = "Cart-pole", "cart"
    axes, slice_axes = ("x",), ("x", "v")
    extra_keys = (*CartScene.extra_keys, Key("tilt limit", DANGER, "line"))

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        (x, _), at = self.named(snapshot), self.view(self.position(snapshot.state))
        # The pole is longer than to scale, since its tilt is always small.
        pole = 7 * self.half * self.view.scale * np.array([1, -1])
        angles = np.linspace(-np.pi / 2, np.pi / 2, 128)
        for limit in crossings(angles, section(self.system, snapshot.state, {"theta": angles[None]}))[1]:
            canvas.dashes(at, at + 1.12 * pole * _upright(limit), DANGER, 2)
        super().draw_plant(canvas, snapshot)
        canvas.rod(at, at + pole * _upright(x.theta), mix(ROBOT, INK, 0.5), 6)
        canvas.disc(at + pole * _upright(x.theta), 10, ROBOT)
        canvas.disc(at, 3, WHITE)


class VerticalDroneScene(RailScene):
    title, plant, hazard = "Drone between floor and ceiling", "drone", "floor, ceiling"
    axes, slice_axes, ruled = ("z",), ("vz", "z"), (False, True)
    extra_keys = (Key("thrust", INK, "arrow"),)

    def extent(self) -> tuple[ArrayLike, ArrayLike]:
        bottom, top = self.span()
        return (-14 * self.half, bottom), (8 * self.half, top)

    def position(self, states: Floats) -> Floats:
        """The past drifts to the left, which makes the trail a plot of height over time."""
        height = super().position(states)[..., 0]
        age = np.arange(len(height))[::-1] if height.ndim else 0
        return np.stack([-age * self.half / 18, height], -1)

    def clearance(self, x: Floats, y: Floats) -> Any:
        return self.walls(y)

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        at, half = self.view(self.position(snapshot.state)), self.half * self.view.scale
        canvas.arrow(at, at - np.array([0, 3.2 * half * self.named(snapshot)[1].throttle]), INK)
        for side in (-1, 1):
            strokes = [(0, 0), (2, -0.1), (2, -0.1), (2, -0.8), (0.5, 0.2), (1, 0.9), (1, -0.88), (3, -0.88)]
            *frame, blade = (at + half * np.array(strokes) * (side, 1)).reshape(-1, 2, 2)
            for start, end in frame:
                canvas.rod(start, end, INK, 4)
            canvas.rod(blade[0], blade[1], ROBOT, 4)
        canvas.rod(at - (0.5 * half, 0), at + np.array([0.5 * half, 0]), ROBOT, 1.1 * half)


class RocketScene(FlatScene):
    system: LandingRocket
    title, plant, hazard = "Landing rocket", "rocket", "outside the funnel"
    axes = ("px", "pz")
    extra_keys = (Key("limit at this speed", DANGER, "dots"),)
    _HULL = np.array([(0, 34), (5, 26), (7, 15), (7, -13), (-7, -13), (-7, 15), (-5, 26)])
    _FINS = np.array([(7, 1), (15, -12), (15, -19), (6, -13), (-6, -13), (-15, -19), (-15, -12), (-7, 1)])

    def extent(self) -> tuple[ArrayLike, ArrayLike]:
        low, high = self.bounds(self.axes)
        margin = np.array([0, 0.09 * (high[1] - low[1])])
        return low - margin, high + margin

    def draw_backdrop(self, canvas: Canvas) -> None:
        super().draw_backdrop(canvas)
        # The state is the rocket's middle, so the ground lies a fin's length below the least height.
        area, (left, level) = self.view.area, self.view((-self.system.pad_half_width, self.bounds(["pz"])[0][0]))
        ground = round(level - self._FINS[:, 1].min())
        canvas.box((area.left, ground, area.width, area.bottom - ground), STEEL)
        canvas.box((left, ground, 2 * self.system.pad_half_width * self.view.scale, 5), GOAL)

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        self.draw_present_limit(canvas, snapshot)
        (x, u), at = self.named(snapshot), self.view(self.position(snapshot.state))
        nozzle, reach, porthole = turned([(0, -13), (0, -48 * u.thrust), (0, 14)], x.theta) * (1, -1)
        _draw_flame(canvas, at + nozzle, reach, 7)
        canvas.polygon(at + turned(self._FINS, x.theta) * (1, -1), INK)
        canvas.polygon(at + turned(self._HULL, x.theta) * (1, -1), ROBOT)
        canvas.disc(at + porthole, 3.5, WHITE)
