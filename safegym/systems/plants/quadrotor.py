from safegym.math import Scalar
from safegym.systems.body import Body
from safegym.systems.constraints import Cylinder, Interval
from safegym.systems.plants.benchmark import GRAVITY, Benchmark, symmetric
from safegym.systems.quantities import Positive
from safegym.systems.variables import Control, Named, State


class Quadrotor(Benchmark):
    """A quadrotor and a pillar, with no floor. v is world-frame; the body rates wx, wy, wz are body-frame."""

    mass: Positive = 1.0
    thrust_coefficient: Positive = 1.0
    gyroscopic_coupling: float = 5 / 9
    gravity: float = GRAVITY
    obstacle_radius: Positive = 0.67

    states = (
        *symmetric("px py pz", 3, "m"),
        *symmetric("qw qx qy qz", 1, ""),
        *symmetric("vx vy vz", 5, "m/s"),
        *symmetric("wx wy wz", 5, "rad/s"),
    )
    quaternion = ("qw", "qx", "qy", "qz")
    controls = (
        Control("thrust", 0, 20, "N"),
        Control("alpha_x", -8, 8, "rad/s²"),
        Control("alpha_y", -8, 8, "rad/s²"),
        Control("alpha_z", -4, 4, "rad/s²"),
    )

    def dynamics(self, x: Named, u: Named) -> tuple[Scalar, ...]:
        lift = self.thrust_coefficient * u.thrust / self.mass
        return (
            x.vx,
            x.vy,
            x.vz,
            -(x.qx * x.wx + x.qy * x.wy + x.qz * x.wz) / 2,
            (x.qw * x.wx + x.qy * x.wz - x.qz * x.wy) / 2,
            (x.qw * x.wy + x.qz * x.wx - x.qx * x.wz) / 2,
            (x.qw * x.wz + x.qx * x.wy - x.qy * x.wx) / 2,
            lift * 2 * (x.qw * x.qy + x.qx * x.qz),
            lift * 2 * (x.qy * x.qz - x.qw * x.qx),
            lift * (1 - 2 * (x.qx**2 + x.qy**2)) - self.gravity,
            u.alpha_x - self.gyroscopic_coupling * x.wy * x.wz,
            u.alpha_y + self.gyroscopic_coupling * x.wx * x.wz,
            u.alpha_z,
        )

    def constraint(self, x: Named) -> Scalar:
        return Cylinder((0, 0, 0), self.obstacle_radius)(x)


class QuadrotorRoom(Quadrotor):
    """The quadrotor and its pillar in a closed room, with limits on its speeds and body rates."""

    enclosed: bool = True


class QuadrotorForest(Quadrotor):
    """The quadrotor between the ground and the canopy, with limits on its speeds and body rates.

    It may go anywhere in the plane. Its obstacles are trunks, which are given at run time.
    """

    enclosed: bool = True

    states = (
        State("px", -10, 10, "m", enclosed=False),
        State("py", -10, 10, "m", enclosed=False),
        State("pz", 0, 5, "m", enclosed=False),
        *Quadrotor.states[3:],
    )
    body = Body(("px", "py"), radius=0.25)

    def constraint(self, x: Named) -> Scalar:
        return Interval("pz", 0.25, 4.75)(x)
