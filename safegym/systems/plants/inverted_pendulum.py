from safegym.math import Scalar, sin
from safegym.systems.constraints import Interval
from safegym.systems.plants.benchmark import GRAVITY, Benchmark
from safegym.systems.quantities import Positive
from safegym.systems.variables import Control, Named, State


class InvertedPendulum(Benchmark):
    """A pendulum whose motor can hold it up only near the top; theta is zero upright."""

    mass: Positive = 2.0
    length: Positive = 1.0
    gravity: float = GRAVITY
    max_angle: Positive = 0.3

    states = (State("theta", -0.5, 0.5, "rad", saturated=True), State("omega", -1.5, 1.5, "rad/s"))
    controls = (Control("torque", -3.5, 3.5, "N m"),)
    dt = 0.02

    def dynamics(self, x: Named, u: Named) -> tuple[Scalar, ...]:
        return x.omega, self.gravity / self.length * sin(x.theta) + u.torque / (self.mass * self.length**2)

    def constraint(self, x: Named) -> Scalar:
        return Interval("theta", -self.max_angle, self.max_angle)(x)
