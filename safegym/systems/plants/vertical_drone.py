from safegym.math import Scalar
from safegym.systems.constraints import Interval
from safegym.systems.plants.benchmark import GRAVITY, Benchmark
from safegym.systems.quantities import Positive
from safegym.systems.variables import Control, Named, State


class VerticalDrone2D(Benchmark):
    """A drone between a floor and a ceiling, with little thrust to spare."""

    thrust_gain: Positive = 12.0
    gravity: float = GRAVITY
    floor: float = 0.0
    ceiling: float = 3.0

    states = (State("z", -0.5, 3.5, "m"), State("vz", -4, 4, "m/s"))
    controls = (Control("throttle", -1, 1),)
    dt = 0.02

    def dynamics(self, x: Named, u: Named) -> tuple[Scalar, ...]:
        return x.vz, self.thrust_gain * u.throttle - self.gravity

    def constraint(self, x: Named) -> Scalar:
        return Interval("z", self.floor, self.ceiling)(x)
