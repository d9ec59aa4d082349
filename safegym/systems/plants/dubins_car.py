from safegym.math import Scalar, cos, sin
from safegym.systems.constraints import Circle
from safegym.systems.plants.benchmark import Benchmark, symmetric
from safegym.systems.quantities import Positive
from safegym.systems.variables import Control, Named, State


class DubinsCar(Benchmark):
    """A car that cannot slow down, and a round obstacle."""

    speed: Positive = 1.0
    obstacle_radius: Positive = 1.0

    states = (*symmetric("px py", 4, "m"), State.angle("theta"))
    controls = (Control("omega", -0.5, 0.5, "rad/s"),)

    def dynamics(self, x: Named, u: Named) -> tuple[Scalar, ...]:
        return self.speed * cos(x.theta), self.speed * sin(x.theta), u.omega

    def constraint(self, x: Named) -> Scalar:
        return Circle((0, 0), self.obstacle_radius)(x)
