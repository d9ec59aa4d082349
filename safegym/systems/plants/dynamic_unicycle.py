from safegym.math import Scalar, cos, sin
from safegym.systems.constraints import Circle
from safegym.systems.plants.benchmark import Benchmark, symmetric
from safegym.systems.quantities import Positive
from safegym.systems.variables import Control, Named, State


class DynamicUnicycle(Benchmark):
    """A wheeled robot driven by its linear and angular accelerations, and a round obstacle."""

    obstacle_radius: Positive = 1.0

    states = (
        *symmetric("px py", 4, "m"),
        State.angle("theta"),
        State("v", -2, 2, "m/s"),
        State("omega", -1, 1, "rad/s"),
    )
    controls = (Control("a", -1, 1, "m/s²"), Control("alpha", -1, 1, "rad/s²"))

    def dynamics(self, x: Named, u: Named) -> tuple[Scalar, ...]:
        return x.v * cos(x.theta), x.v * sin(x.theta), x.omega, u.a, u.alpha

    def constraint(self, x: Named) -> Scalar:
        return Circle((0, 0), self.obstacle_radius)(x)
