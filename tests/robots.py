"""Systems as a user would write them."""

from safegym import Control, Polytope, State, System
from safegym.math import cos, sin
from safegym.systems.constraints import Circle

QUICK = {
    "backup": {"steps": 120, "rollouts": 128},
    "train": {"steps": 200},
    "search": {"labels": 2000},
    "refine": {"rounds": 8, "steps": 100, "rollouts": 700, "batch": 512},
    "validation": {"samples": 1000, "episodes": 20},
}
TINY = {
    "maximal": True,
    "train": {"steps": 20},
    "search": {"labels": 300},
    "refine": {"rounds": 3, "steps": 10, "rollouts": 100},
    "validation": {"samples": 100, "step": 0.05},
}


class Sled(System):
    mass: float = 1.0

    states = (State("p", -1.5, 1.5, "m"), State("v", -0.6, 0.6, "m/s"))
    controls = (Control("force", -0.5, 0.5, "N"),)
    dt = 0.05

    def dynamics(self, x, u):
        return x.v, u.force / self.mass

    def constraint(self, x):
        return 1 - abs(x.p)


class DiffDrive(System):
    states = (State("px", -2, 2, "m"), State("py", -2, 2, "m"), State.angle("heading"))
    controls = (Control("speed", -1, 1, "m/s"), Control("turn", -4, 4, "rad/s"))
    control_polytope = Polytope.from_vertices([(1, 0), (0, 4), (-1, 0), (0, -4)])

    def dynamics(self, x, u):
        return u.speed * cos(x.heading), u.speed * sin(x.heading), u.turn

    def constraint(self, x):
        return Circle((0, 0), 0.5)(x)
