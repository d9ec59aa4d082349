from safegym.math import Scalar
from safegym.systems.constraints import StateLimits
from safegym.systems.plants.benchmark import GRAVITY, Benchmark, angular_acceleration, euler_rates, rotate, symmetric
from safegym.systems.quantities import Positive, Range
from safegym.systems.variables import Control, Named, State


class QuadrupedTrunk(Benchmark):
    """A quadruped's trunk, carried by its feet: front left, front right, rear left, rear right. v is world-frame."""

    mass: Positive = 12.0
    inertia: tuple[Positive, Positive, Positive] = (0.10, 0.20, 0.25)
    half_length: Positive = 0.20
    half_width: Positive = 0.15
    gravity: float = GRAVITY
    height_range: Range = (0.18, 0.42)
    max_tilt: Positive = 0.4
    sharpness: Positive = 20.0

    states = (
        State("pz", 0.05, 0.55, "m", saturated=True),
        *symmetric("phi theta", 0.6, "rad", saturated=True),
        *symmetric("vx vy", 1.5, "m/s", saturated=True),
        *symmetric("vz", 2, "m/s", saturated=True),
        *symmetric("p q", 5, "rad/s", saturated=True),
        *symmetric("r", 2, "rad/s", saturated=True),
    )
    controls = tuple(Control(f"f{foot}", 0, 60, "N") for foot in (1, 2, 3, 4))
    dt = 0.02

    def dynamics(self, x: Named, u: Named) -> tuple[Scalar, ...]:
        spin = x.p, x.q, x.r
        ax, ay, az = rotate(x.phi, x.theta, 0, (0, 0, sum(u) / self.mass))
        torque = self.half_width * (u.f1 - u.f2 + u.f3 - u.f4), self.half_length * (u.f3 + u.f4 - u.f1 - u.f2), 0
        tilting = euler_rates(x.phi, x.theta, spin)[:2]
        return x.vz, *tilting, ax, ay, az - self.gravity, *angular_acceleration(self.inertia, spin, torque)

    def constraint(self, x: Named) -> Scalar:
        tilt = (-self.max_tilt, self.max_tilt)
        return StateLimits({"pz": self.height_range, "phi": tilt, "theta": tilt}, self.sharpness)(x)
