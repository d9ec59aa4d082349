from safegym.math import Scalar, cos, sin
from safegym.systems.body import Body
from safegym.systems.plants.relative_unicycle import RelativeUnicycle
from safegym.systems.quantities import Positive
from safegym.systems.system import System
from safegym.systems.variables import Named, State


class SkidSteer(System):
    """A wheeled base in a plaza. It takes RelativeUnicycle's commands, and follows each with a first-order lag."""

    drive_lag: Positive = 0.1
    turn_lag: Positive = 0.15
    enclosed: bool = False

    states = (
        State("px", -8, 22, "m"),
        State("py", -12, 12, "m"),
        State.angle("theta"),
        State("v", 0, 1.5, "m/s", saturated=True),
        State("a", -1, 1, "m/s²", saturated=True),
        State("omega", -0.6, 0.6, "rad/s", saturated=True),
    )
    controls = RelativeUnicycle.controls
    body = Body(("px", "py"), radius=0.3)
    dt = RelativeUnicycle.dt

    def dynamics(self, x: Named, u: Named) -> tuple[Scalar, ...]:
        lagging = (u.a - x.a) / self.drive_lag, (u.omega - x.omega) / self.turn_lag
        return x.v * cos(x.theta), x.v * sin(x.theta), x.omega, x.a, *lagging
