from safegym.math import Scalar, cos, sin
from safegym.systems.constraints import TwoDisks
from safegym.systems.plants.benchmark import Benchmark, symmetric
from safegym.systems.quantities import Positive
from safegym.systems.variables import Control, Named, State


class RelativeUnicycle(Benchmark):
    """A pedestrian who walks straight, seen from a robot that faces +x. vr is the robot's speed, vp the walker's."""

    robot_radius: Positive = 0.5
    pedestrian_radius: Positive = 0.5

    states = (
        *symmetric("px py", 4, "m"),
        State.angle("psi"),
        State("vr", 0, 1.5, "m/s", saturated=True),
        State("vp", 0, 1.5, "m/s", saturated=True),
    )
    controls = (Control("a", -1, 1, "m/s²"), Control("omega", -0.6, 0.6, "rad/s"))

    def dynamics(self, x: Named, u: Named) -> tuple[Scalar, ...]:
        return x.vp * cos(x.psi) - x.vr + u.omega * x.py, x.vp * sin(x.psi) - u.omega * x.px, -u.omega, u.a, 0

    def constraint(self, x: Named) -> Scalar:
        return TwoDisks((self.robot_radius, self.pedestrian_radius))(x)
