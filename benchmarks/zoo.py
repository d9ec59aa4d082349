"""Default fits of textbook plants from many fields, none of them built in.

python benchmarks/zoo.py [NAME ...]
"""

import sys
import time

import numpy as np
from timing import table

import safegym
from safegym import Control, State, System
from safegym.evaluation.closed_loop import stress
from safegym.math import cos, maximum, minimum, sin, sqrt


class BallOnBeam(System):
    states = (State("r", -0.5, 0.5), State("v", -1, 1), State("tilt", -0.3, 0.3), State("spin", -2, 2))
    controls = (Control("torque", -3, 3),)
    dt = 0.02

    def dynamics(self, x, u):
        spin_up = (u.torque - 0.2 * x.r * x.v * x.spin - 0.98 * x.r * cos(x.tilt)) / (0.05 + 0.1 * x.r**2)
        return x.v, 5 / 7 * (x.r * x.spin**2 - 9.81 * sin(x.tilt)), x.spin, spin_up

    def constraint(self, x):
        return 0.45 - abs(x.r)


class FourTanks(System):
    """Two pumps that each mostly fill the other's tank. Levels are in cm."""

    states = tuple(State(f"h{tank}", 0.5, 20) for tank in (1, 2, 3, 4))
    controls = (Control("v1", 0, 6), Control("v2", 0, 6))
    dt = 2.0

    def dynamics(self, x, u):
        q1, q2, q3, q4 = (hole * sqrt(1962 * maximum(h, 1e-6)) for hole, h in zip((0.071, 0.057) * 2, x, strict=True))
        return (
            (q3 - q1 + 1.35 * u.v1) / 28,
            (q4 - q2 + 1.12 * u.v2) / 32,
            (2.17 * u.v2 - q3) / 28,
            (1.79 * u.v1 - q4) / 32,
        )

    def constraint(self, x):
        return minimum(6 - abs(x.h1 - 12), 6 - abs(x.h2 - 12))


class BoostConverter(System):
    states = (State("current", 0, 12), State("voltage", 14, 34))
    controls = (Control("duty", 0.05, 0.9),)
    dt = 2e-5

    def dynamics(self, x, u):
        return (12 - (1 - u.duty) * x.voltage) / 2e-4, ((1 - u.duty) * x.current - x.voltage / 10) / 2e-4

    def constraint(self, x):
        return minimum(1 - x.current / 10, 1 - abs(x.voltage - 24) / 6)


class Glucose(System):
    """Bergman's minimal model, in minutes. Insulin can only be given, not taken back."""

    states = (State("glucose", 50, 300), State("action", 0, 0.04), State("insulin", 0, 80))
    controls = (Control("infusion", 0, 6),)
    dt = 3.0

    def dynamics(self, x, u):
        return (
            0.01 * (250 - x.glucose) - x.action * x.glucose,
            1.3e-5 * x.insulin - 0.025 * x.action,
            u.infusion - 0.09 * x.insulin,
        )

    def constraint(self, x):
        return minimum((x.glucose - 70) / 50, (280 - x.glucose) / 100)


class Compressor(System):
    """Moore and Greitzer's surge model of a jet engine."""

    states = (State("flow", -1, 1), State("pressure", -1.5, 1.5))
    controls = (Control("throttle", -1, 1),)
    dt = 0.05

    def dynamics(self, x, u):
        return -x.pressure - 1.5 * x.flow**2 - 0.5 * x.flow**3, x.flow - u.throttle

    def constraint(self, x):
        return 0.7 - abs(x.flow)


class Tanker(System):
    """A directionally unstable ship in a fairway, with a slow rudder."""

    states = (State("y", -300, 300), State("yaw", -0.6, 0.6), State("rate", -0.01, 0.01), State("rudder", -0.6, 0.6))
    controls = (Control("helm", -0.04, 0.04),)
    dt = 1.0

    def dynamics(self, x, u):
        return 7 * sin(x.yaw), x.rate, (0.02 * x.rudder + 0.3 * x.rate - 2e4 * x.rate**3) / 60, u.helm

    def constraint(self, x):
        return 250 - abs(x.y)


class FlexibleJoint(System):
    """A link under gravity, driven through a stiff spring."""

    states = (State("link", -1.2, 1.2), State("twist", -0.1, 0.1), State("speed", -3, 3), State("motor", -6, 6))
    controls = (Control("torque", -12, 12),)
    dt = 0.01

    def dynamics(self, x, u):
        return x.speed, x.motor - x.speed, (150 * x.twist - 5 * sin(x.link)) / 0.4, (u.torque - 150 * x.twist) / 0.1

    def constraint(self, x):
        return 1 - abs(x.link)


class Rendezvous(System):
    """Clohessy and Wiltshire's relative orbit, within a corridor."""

    states = (State("x", -200, 200), State("y", -200, 200), State("vx", -1, 1), State("vy", -1, 1))
    controls = (Control("ax", -0.005, 0.005), Control("ay", -0.005, 0.005))
    dt = 5.0

    def dynamics(self, x, u):
        orbit = 0.0011
        return x.vx, x.vy, 3 * orbit**2 * x.x + 2 * orbit * x.vy + u.ax, u.ay - 2 * orbit * x.vx

    def constraint(self, x):
        return 150 - abs(x.x)


class Acrobot(System):
    """Two links balanced upright by the elbow alone."""

    states = (State("a", -0.3, 0.3), State("b", -0.8, 0.8), State("da", -1, 1), State("db", -3, 3))
    controls = (Control("torque", -25, 25),)
    dt = 0.02

    def dynamics(self, x, u):
        m11, m12, m22, whirl = 3.5 + cos(x.b), 1.25 + 0.5 * cos(x.b), 1.25, 0.5 * sin(x.b)
        outer = 4.9 * sin(x.a + x.b)
        first, second = whirl * x.db * (2 * x.da + x.db) + 14.7 * sin(x.a) + outer, u.torque - whirl * x.da**2 + outer
        return (
            x.da,
            x.db,
            (m22 * first - m12 * second) / (m11 * m22 - m12**2),
            (m11 * second - m12 * first) / (m11 * m22 - m12**2),
        )

    def constraint(self, x):
        return 0.28 - abs(x.a)


ZOO = BallOnBeam, FourTanks, BoostConverter, Glucose, Compressor, Tanker, FlexibleJoint, Rendezvous, Acrobot

if __name__ == "__main__":
    row = table("Plant", "states", "seconds to fit", "admits", "passes", "violations in 1,000 episodes", "steps UNSAFE")
    for kind in [kind for kind in ZOO if kind.__name__ in sys.argv[1:]] or ZOO:
        started = time.perf_counter()
        safety = safegym.SafetyFilter(safegym.VertexCBFTrainer(kind(), progress=False).fit())
        seconds, test = time.perf_counter() - started, stress(safety, 200, np.random.default_rng(1))
        shares = f"{test.admitted_volume:.1%}", f"{test.passing_share:.0%}"
        row(
            kind.__name__, len(kind.states), seconds, *shares, sum(test.violations.values()), f"{test.unsafe_share:.2%}"
        )
