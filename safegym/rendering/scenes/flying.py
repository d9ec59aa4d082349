"""Bodies that move freely in space."""

import numpy as np

from safegym.arrays import Floats
from safegym.rendering.canvas import Canvas
from safegym.rendering.episode import Snapshot
from safegym.rendering.palette import FLAME, FORBIDDEN, INK, MUTED, ROBOT, STEEL, WHITE, mix
from safegym.rendering.scene import Key
from safegym.rendering.scenes.space import CIRCLE, SpaceScene, face
from safegym.systems.plants.benchmark import rotate


def euler_axes(roll: float, pitch: float, yaw: float) -> Floats:
    """The body's axes in the world, as rows."""
    return np.array([rotate(roll, pitch, yaw, axis) for axis in ((1, 0, 0), (0, 1, 0), (0, 0, 1))])


class PointMass3DScene(SpaceScene):
    title, plant, shadow_radius = "Point mass in space", "mass", 0.2
    extra_keys = (Key("push", INK, "arrow"),)

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        (_, u), at = self.named(snapshot), self.position(snapshot.state)
        canvas.arrow(self.view(at), self.view(at + 0.8 * np.array([u.ax, u.ay, u.az])), INK)
        canvas.disc(self.view(at), 10, ROBOT)
        canvas.disc(self.view(at) - 3, 3, mix(ROBOT, WHITE, 0.6))


class QuadrotorScene(SpaceScene):
    title, plant, hazard = "Quadrotor and pillar", "quadrotor", "pillar"
    _HUBS = 0.34 * np.array([(1, 1, 0), (1, -1, 0), (-1, -1, 0), (-1, 1, 0)])
    _ROTOR = 0.22 * CIRCLE

    def _frame(self, snapshot: Snapshot) -> tuple[Floats, Floats]:
        """The position, and the body's axes as rows."""
        x, _ = self.named(snapshot)
        skew = np.array([(0, -x.qz, x.qy), (x.qz, 0, -x.qx), (-x.qy, x.qx, 0)])
        return self.position(snapshot.state), (np.eye(3) + 2 * x.qw * skew + 2 * skew @ skew).T

    def draw_shadow(self, canvas: Canvas, snapshot: Snapshot) -> None:
        at, axes = self._frame(snapshot)
        rotors = self.view(self.on_floor(at + (self._HUBS[:, None] + self._ROTOR) @ axes))
        for rotor in rotors:
            canvas.polygon(rotor, STEEL)
        for pair in (rotors[::2], rotors[1::2]):
            canvas.line(pair.mean(1), STEEL, 3)
        canvas.dashes(self.view(self.on_floor(at)), self.view(at), MUTED)

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        at, axes = self._frame(snapshot)
        hubs, lift, middle = at + self._HUBS @ axes, 0.08 * axes[2], self.view(at)
        for hub in self.view(hubs):
            canvas.line([middle, hub], INK, 4)
        for part in self.far_first(np.vstack([hubs + lift, at])):
            if part == len(hubs):
                self.draw_link(canvas, at - 0.09 * axes[2], at, mix(INK, ROBOT, 0.3), 0.2)
                continue
            top = hubs[part] + lift
            rotor = self.view(top + self._ROTOR @ axes)
            canvas.line(self.view([top - 3 * lift, top]), INK, 3)
            canvas.polygon(rotor, mix(ROBOT, WHITE, 0.45))
            canvas.line(rotor, ROBOT, 2)
            canvas.disc(self.view(top), 2, INK)


class QuadrotorRoomScene(QuadrotorScene):
    title, hazard = "Quadrotor in a room", "pillar and walls"


class AUVScene(SpaceScene):
    title, plant, hazard = "Underwater vehicle in a tunnel", "vehicle", "tunnel wall"
    slice_axes, azimuth, elevation = ("py", "pz"), -128.0, 16.0
    _FIN = np.array([(-0.3, 0), (-0.55, 0.34), (-0.7, 0.34), (-0.62, 0), (-0.7, -0.34), (-0.55, -0.34)])

    def draw_backdrop(self, canvas: Canvas) -> None:
        """Ribs show the tunnel's near wall and its roof."""
        super().draw_backdrop(canvas)
        for along in np.linspace(self.low[0], self.high[0], 4):
            rib = face(self.low, self.high, 0, 0)
            rib[:, 0] = along
            self.draw_outline(canvas, rib, FORBIDDEN, 2)

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        (x, _), at = self.named(snapshot), self.position(snapshot.state)
        forward, left, up = euler_axes(x.phi, x.theta, x.psi)
        centers = np.array([at - 0.5 * forward, at, at + 0.1 * up + 0.05 * forward])
        for part in self.far_first(centers):
            if part == 0:
                for across in (left, up):
                    canvas.polygon(self.view(at + self._FIN @ np.array([forward, across])), FLAME, INK)
            elif part == 1:
                self.draw_link(canvas, at - 0.35 * forward, at + 0.4 * forward, ROBOT, 0.32)
                canvas.disc(self.view(at + 0.42 * forward), 0.07 * self.view.scale(at), WHITE)
            else:
                self.draw_link(canvas, centers[2], centers[2] + 0.18 * up, FLAME, 0.13)
