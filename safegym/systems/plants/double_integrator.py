from safegym.math import Scalar
from safegym.systems.constraints import Ball, Circle, Interval
from safegym.systems.plants.benchmark import Benchmark, symmetric
from safegym.systems.quantities import Positive
from safegym.systems.variables import Control, Named, State


class DoubleIntegrator(Benchmark):
    """A point mass: the states are its positions, then its velocities, and the controls its accelerations."""

    def dynamics(self, x: Named, u: Named) -> tuple[Scalar, ...]:
        return *x[len(u) :], *u


class DoubleIntegrator1D(DoubleIntegrator):
    """A point mass between two walls."""

    wall: Positive = 1.0

    states = (State("p", -1.5, 1.5, "m"), State("v", -1.5, 1.5, "m/s"))
    controls = (Control("a", -0.5, 0.5, "m/s²"),)

    def constraint(self, x: Named) -> Scalar:
        return Interval("p", -self.wall, self.wall)(x)


class DoubleIntegrator2D(DoubleIntegrator):
    """A point mass in the plane, and a round obstacle."""

    obstacle_radius: Positive = 1.0

    states = (*symmetric("px py", 4, "m"), *symmetric("vx vy", 2, "m/s"))
    controls = (Control("ax", -1, 1, "m/s²"), Control("ay", -1, 1, "m/s²"))

    def constraint(self, x: Named) -> Scalar:
        return Circle((0, 0), self.obstacle_radius)(x)


class DoubleIntegrator3D(DoubleIntegrator):
    """A point mass in space, and a ball."""

    obstacle_radius: Positive = 1.0

    states = (*symmetric("px py pz", 3, "m"), *symmetric("vx vy vz", 2, "m/s"))
    controls = (Control("ax", -1, 1, "m/s²"), Control("ay", -1, 1, "m/s²"), Control("az", -1, 1, "m/s²"))

    def constraint(self, x: Named) -> Scalar:
        return Ball((0, 0, 0), self.obstacle_radius)(x)
