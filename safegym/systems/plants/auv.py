from safegym.math import Scalar, cos, sin
from safegym.systems.constraints import StateLimits
from safegym.systems.mirrors import Mirror
from safegym.systems.plants.benchmark import (
    GRAVITY,
    Benchmark,
    angular_acceleration,
    cross,
    euler_rates,
    rotate,
    symmetric,
)
from safegym.systems.quantities import NonNegative, Positive
from safegym.systems.variables import Control, Named, State

Six = tuple[NonNegative, NonNegative, NonNegative, NonNegative, NonNegative, NonNegative]


class AUV6DoF(Benchmark):
    """A neutrally buoyant vehicle in a square tunnel along x. z is up; u, v, w, p, q, r are body-frame."""

    mass: Positive = 30.0
    inertia: tuple[Positive, Positive, Positive] = (0.5, 2.0, 2.0)
    buoyancy_height: float = 0.02
    gravity: float = GRAVITY
    linear_drag: Six = (3.0, 3.0, 3.0, 0.3, 0.5, 0.5)
    quadratic_drag: Six = (5.0, 5.0, 5.0, 0.3, 1.0, 1.0)
    tunnel_half_width: Positive = 2.0
    sharpness: Positive = 20.0

    states = (
        *symmetric("px py pz", 3, "m"),
        State.angle("phi"),
        State("theta", -1, 1, "rad", saturated=True),
        State.angle("psi"),
        *symmetric("u v w", 2, "m/s", saturated=True),
        *symmetric("p q r", 1.5, "rad/s", saturated=True),
    )
    controls = (
        Control("fx", -80, 80, "N"),
        Control("fy", -10, 10, "N"),
        Control("fz", -10, 10, "N"),
        *(Control(f"tau_{axis}", -20, 20, "N m") for axis in "xyz"),
    )
    mirrors = (
        Mirror("py phi psi v p r"),  # the tunnel's sides
        Mirror("pz phi theta w p q"),  # its floor and ceiling
        Mirror("psi px phi v p r", turned="psi"),  # its ends
        Mirror("u px theta psi q r"),  # bow and stern
    )

    def dynamics(self, x: Named, u: Named) -> tuple[Scalar, ...]:
        velocity, spin = (x.u, x.v, x.w), (x.p, x.q, x.r)
        terms = zip(u, (*velocity, *spin), self.linear_drag, self.quadratic_drag, strict=True)
        net = [push - (linear + quadratic * abs(speed)) * speed for push, speed, linear, quadratic in terms]
        righting = self.buoyancy_height * self.mass * self.gravity
        torque = net[3] - righting * cos(x.theta) * sin(x.phi), net[4] - righting * sin(x.theta), net[5]
        return (
            *rotate(x.phi, x.theta, x.psi, velocity),
            *euler_rates(x.phi, x.theta, spin),
            *(force / self.mass - turning for force, turning in zip(net[:3], cross(spin, velocity), strict=True)),
            *angular_acceleration(self.inertia, spin, torque),
        )

    def constraint(self, x: Named) -> Scalar:
        across = (-self.tunnel_half_width, self.tunnel_half_width)
        return StateLimits({"py": across, "pz": across}, self.sharpness)(x)
