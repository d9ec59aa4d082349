from safegym.math import Scalar, cos, sin
from safegym.systems.constraints import Circle
from safegym.systems.plants.benchmark import Benchmark, symmetric
from safegym.systems.quantities import Positive
from safegym.systems.variables import Control, Named, State


class KinematicBicycle(Benchmark):
    """A road vehicle and a round obstacle. It steers by the tangent of the wheel angle, and can reverse."""

    wheelbase: Positive = 2.8
    obstacle_radius: Positive = 7.0

    states = (*symmetric("px py", 25, "m"), State.angle("psi"), State("v", 0, 20, "m/s"))
    controls = (Control("tan_delta", -0.3, 0.3), Control("a", -3, 3, "m/s²"))

    def dynamics(self, x: Named, u: Named) -> tuple[Scalar, ...]:
        return x.v * cos(x.psi), x.v * sin(x.psi), x.v * u.tan_delta / self.wheelbase, u.a

    def constraint(self, x: Named) -> Scalar:
        return Circle((0, 0), self.obstacle_radius)(x)
