from safegym.math import Scalar, cos, sin
from safegym.systems.body import Body
from safegym.systems.system import System
from safegym.systems.variables import Control, Named, State


class Rover(System):
    """A small wheeled robot that may go anywhere. Its obstacles are given at run time."""

    states = (
        State("px", -6, 6, "m", enclosed=False),
        State("py", -6, 6, "m", enclosed=False),
        State.angle("heading"),
        State("v", -0.5, 2, "m/s", saturated=True),
    )
    controls = (Control("a", -2, 2, "m/s²"), Control("turn", -2, 2, "rad/s"))
    body = Body(("px", "py"), radius=0.25)
    dt = 0.05

    def dynamics(self, x: Named, u: Named) -> tuple[Scalar, ...]:
        return x.v * cos(x.heading), x.v * sin(x.heading), u.turn, u.a
