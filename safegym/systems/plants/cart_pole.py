from safegym.math import Scalar, cos, sin
from safegym.systems.constraints import StateLimits
from safegym.systems.plants.benchmark import GRAVITY, Benchmark
from safegym.systems.quantities import Positive
from safegym.systems.variables import Control, Named, State


class CartPole(Benchmark):
    """A pole on a cart on a short track; theta is zero upright."""

    cart_mass: Positive = 2.0
    pole_mass: Positive = 0.5
    length: Positive = 0.5
    gravity: float = GRAVITY
    max_position: Positive = 1.2
    max_angle: Positive = 0.25
    sharpness: Positive = 30.0

    states = (
        State("x", -1.5, 1.5, "m"),
        State("theta", -0.35, 0.35, "rad", saturated=True),
        State("v", -1, 1, "m/s", saturated=True),
        State("omega", -1, 1, "rad/s", saturated=True),
    )
    controls = (Control("force", -5, 5, "N"),)
    dt = 0.02

    def dynamics(self, x: Named, u: Named) -> tuple[Scalar, ...]:
        mass = self.cart_mass + self.pole_mass * sin(x.theta) ** 2
        swing = self.pole_mass * sin(x.theta) * (self.length * x.omega**2 - self.gravity * cos(x.theta))
        acceleration = (u.force + swing) / mass
        return x.v, x.omega, acceleration, (self.gravity * sin(x.theta) - acceleration * cos(x.theta)) / self.length

    def constraint(self, x: Named) -> Scalar:
        limits = {"x": (-self.max_position, self.max_position), "theta": (-self.max_angle, self.max_angle)}
        return StateLimits(limits, self.sharpness)(x)
