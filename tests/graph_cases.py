"""A plant with all that an exported graph could get wrong, and CBFs to export."""

import torch

from safegym import CBF, Control, State, System
from safegym.cbf.tuning import Tuning
from safegym.math import sin

ERRORS = {"parameters": {"mass": (0.8, 1.3)}, "disturbance": {"speed": 0.1}, "delay": 1, "lag": {"torque": 0.2}}


class Arm(System):
    mass: float = 1.0

    states = (State.angle("ϕ"), State("speed", -2, 2, "rad/s", saturated=True))
    controls = (Control("torque", -1, 3, "N·m"), Control("fan", -1, 1, "N"))
    dt = 0.05

    def dynamics(self, x, u):
        return x.speed, sin(x.ϕ) + (u.torque + 0.5 * u.fan) / self.mass

    def constraint(self, x):
        return 1 - x.ϕ**2


def untrained(system):
    tuning = Tuning(dt=0.05, horizon=1, reserve=0.1, alpha=2, margin=0.05, clearance=0, certain=1)
    cbf = CBF(system, (16, 16), 1.0, tuning)
    cbf.initialise(torch.Generator().manual_seed(0), 2.0)
    return cbf
