from safegym.math import Scalar, cos, sin
from safegym.systems.constraints import LandingFunnel
from safegym.systems.plants.benchmark import GRAVITY, Benchmark
from safegym.systems.quantities import NonNegative, Positive
from safegym.systems.variables import Control, Named, State


class LandingRocket(Benchmark):
    """A planar lander in a funnel over its pad. The ground is a saturation, and an empty tank still thrusts."""

    inertia: Positive = 0.25
    burn_rate: NonNegative = 0.01
    gravity: float = GRAVITY
    pad_half_width: Positive = 0.5
    funnel_slope: NonNegative = 0.5
    speed_weight: NonNegative = 0.02
    tilt_weight: NonNegative = 0.1
    rounding: Positive = 0.01

    states = (
        State("px", -6, 6, "m"),
        State("pz", 0, 10, "m", saturated=True),
        State("vx", -3, 3, "m/s"),
        State("vz", -6, 3, "m/s", saturated=True),
        State("theta", -1, 1, "rad", saturated=True),
        State("omega", -3, 3, "rad/s"),
        State("m", 0.6, 1, "kg", saturated=True),
    )
    controls = (Control("thrust", 0, 15, "N"), Control("torque", -1, 1, "N m"))

    def dynamics(self, x: Named, u: Named) -> tuple[Scalar, ...]:
        ax, az = -u.thrust * sin(x.theta) / x.m, u.thrust * cos(x.theta) / x.m - self.gravity
        return x.vx, x.vz, ax, az, x.omega, u.torque / self.inertia, -self.burn_rate * u.thrust

    def constraint(self, x: Named) -> Scalar:
        return LandingFunnel(
            self.pad_half_width, self.funnel_slope, self.speed_weight, self.tilt_weight, self.rounding
        )(x)
