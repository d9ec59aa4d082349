"""Three robots that are not built in. Fit one with: safegym fit --env examples/robots.py:PlanarQuadrotor"""

from safegym import Control, Polytope, State, System
from safegym.math import cos, minimum, sin
from safegym.systems.constraints import Circle, Rectangle


class Pendulum(System):
    """A model of Gymnasium's Pendulum-v1, to be kept near upright."""

    mass: float = 1.0

    states = (State("theta", -0.5, 0.5, "rad"), State("omega", -3.0, 3.0, "rad/s"))
    controls = (Control("torque", -2.0, 2.0, "N m"),)

    def dynamics(self, x, u):
        return x.omega, 15 * sin(x.theta) + 3 * u.torque / self.mass

    def constraint(self, x):
        return 0.3 - abs(x.theta)


class DifferentialDrive(System):
    """Each wheel's speed is limited, so speed and turn rate share a diamond. The domain's bounds are the walls."""

    states = (State("px", -3.0, 3.0, "m"), State("py", -3.0, 3.0, "m"), State.angle("heading"))
    controls = (Control("speed", -1.0, 1.0, "m/s"), Control("turn", -4.0, 4.0, "rad/s"))
    control_polytope = Polytope.from_vertices([(1, 0), (0, 4), (-1, 0), (0, -4)])

    def dynamics(self, x, u):
        return u.speed * cos(x.heading), u.speed * sin(x.heading), u.turn

    def constraint(self, x):
        return minimum(Circle((-1.2, 1.0), 0.6)(x), Circle((1.3, 0.8), 0.5)(x), Rectangle((0.0, -1.3), (1.6, 0.7))(x))


class PlanarQuadrotor(System):
    """Two rotors in a vertical plane. The domain's bounds are the floor, the ceiling and the walls."""

    mass: float = 1.0
    arm: float = 0.15
    inertia: float = 0.04

    states = (
        State("px", -3.0, 3.0, "m"),
        State("pz", 0.0, 4.0, "m"),
        State("tilt", -1.0, 1.0, "rad"),
        State("vx", -3.0, 3.0, "m/s"),
        State("vz", -3.0, 3.0, "m/s"),
        State("spin", -5.0, 5.0, "rad/s"),
    )
    controls = (Control("left", 0.0, 10.0, "N"), Control("right", 0.0, 10.0, "N"))

    def dynamics(self, x, u):
        lift, torque = (u.left + u.right) / self.mass, self.arm * (u.right - u.left)
        return x.vx, x.vz, x.spin, -lift * sin(x.tilt), lift * cos(x.tilt) - 9.81, torque / self.inertia

    def constraint(self, x):
        return Circle((0.0, 2.0), 0.6, states=("px", "pz"))(x)
