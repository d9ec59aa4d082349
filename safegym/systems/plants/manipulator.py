from safegym.math import Scalar, cos, sin
from safegym.systems.constraints import ArmSphere
from safegym.systems.plants.benchmark import GRAVITY, Benchmark, Vector, rotate, symmetric
from safegym.systems.quantities import NonNegative, Point3, Positive
from safegym.systems.variables import Control, Named


class Manipulator3DOF(Benchmark):
    """An arm beside a sphere: yaw q1, shoulder pitch q2 (positive lifts), elbow q3. At zero it lies along +x."""

    link_masses: tuple[Positive, Positive] = (2.0, 2.0)
    link_lengths: tuple[Positive, Positive] = (0.5, 0.5)
    mass_centers: tuple[Positive, Positive] = (0.25, 0.25)
    joint_inertias: tuple[Positive, Positive, Positive] = (0.0417, 0.0417, 0.0417)
    gravity: float = GRAVITY
    obstacle_center: Point3 = (0.6, 0.0, -0.2)
    obstacle_radius: Positive = 0.2
    link_radius: NonNegative = 0.1
    sharpness: Positive = 20.0

    states = (
        *symmetric("q1 q2 q3", 1, "rad", saturated=True),
        *symmetric("dq1", 3, "rad/s", saturated=True),
        *symmetric("dq2 dq3", 6, "rad/s", saturated=True),
    )
    controls = (Control("tau1", -10, 10, "N m"), Control("tau2", -20, 20, "N m"), Control("tau3", -10, 10, "N m"))
    dt = 0.02

    def dynamics(self, x: Named, u: Named) -> tuple[Scalar, ...]:
        (m1, m2), (l1, _), (c1, c2) = self.link_masses, self.link_lengths, self.mass_centers
        forearm = x.q2 + x.q3
        reach, height = l1 * cos(x.q2) + c2 * cos(forearm), l1 * sin(x.q2) + c2 * sin(forearm)
        m11 = m1 * (c1 * cos(x.q2)) ** 2 + m2 * reach**2 + self.joint_inertias[0]
        m22 = m1 * c1**2 + m2 * (l1**2 + c2**2 + 2 * l1 * c2 * cos(x.q3)) + self.joint_inertias[1]
        m23 = m2 * (c2**2 + l1 * c2 * cos(x.q3))
        m33 = m2 * c2**2 + self.joint_inertias[2]

        # Lagrange's equations need −½ ∂m11/∂q2, −½ ∂m11/∂q3 and −∂m23/∂q3.
        fold2 = m1 * c1**2 * sin(x.q2) * cos(x.q2) + m2 * reach * height
        fold3 = m2 * reach * c2 * sin(forearm)
        coupling = m2 * l1 * c2 * sin(x.q3)
        yaw = u.tau1 + 2 * x.dq1 * (fold2 * x.dq2 + fold3 * x.dq3)
        shoulder = u.tau2 - fold2 * x.dq1**2 + coupling * x.dq3 * (2 * x.dq2 + x.dq3)
        shoulder -= self.gravity * (m1 * c1 * cos(x.q2) + m2 * reach)
        elbow = u.tau3 - fold3 * x.dq1**2 - coupling * x.dq2**2 - self.gravity * m2 * c2 * cos(forearm)

        determinant = m22 * m33 - m23**2
        pitching = (m33 * shoulder - m23 * elbow) / determinant, (m22 * elbow - m23 * shoulder) / determinant
        return x.dq1, x.dq2, x.dq3, yaw / m11, *pitching

    def joints(self, x: Named) -> list[Vector]:
        """The positions of the shoulder, the elbow and the end effector."""
        joints: list[Vector] = [(0.0, 0.0, 0.0)]
        for length, pitch in zip(self.link_lengths, (x.q2, x.q2 + x.q3), strict=True):
            link = rotate(0.0, -pitch, x.q1, (length, 0, 0))
            joints.append(tuple(start + along for start, along in zip(joints[-1], link, strict=True)))
        return joints

    def constraint(self, x: Named) -> Scalar:
        return ArmSphere(self.obstacle_center, self.obstacle_radius, self.link_radius, self.sharpness)(x, self)
