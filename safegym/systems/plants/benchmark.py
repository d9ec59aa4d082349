"""What the benchmark plants of VertexCBF (Derajić, Bernhard, Hönig, CoRL 2026) share."""

from safegym.math import Scalar, cos, sin, tan
from safegym.systems.system import System
from safegym.systems.variables import State

GRAVITY = 9.81
Vector = tuple[Scalar, Scalar, Scalar]


class Benchmark(System):
    """A plant that may leave its domain, as in the paper."""

    enclosed: bool = False
    dt = 0.05


def symmetric(names: str, bound: float, unit: str, *, saturated: bool = False) -> tuple[State, ...]:
    """States with the domain ±bound, one for each of the space-separated names."""
    return tuple(State(name, -bound, bound, unit, saturated=saturated) for name in names.split())


def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


def euler_rates(roll: Scalar, pitch: Scalar, spin: Vector) -> Vector:
    """The rates of ZYX Euler angles (roll, pitch, yaw) under body rates."""
    p, q, r = spin
    turn = q * sin(roll) + r * cos(roll)
    return p + turn * tan(pitch), q * cos(roll) - r * sin(roll), turn / cos(pitch)


def angular_acceleration(inertia: Vector, spin: Vector, torque: Vector) -> Vector:
    """Euler's equations, I ω̇ = torque − ω × I ω."""
    gyroscopic = cross(spin, (inertia[0] * spin[0], inertia[1] * spin[1], inertia[2] * spin[2]))
    return tuple((t - w) / i for t, w, i in zip(torque, gyroscopic, inertia, strict=True))


def rotate(roll: Scalar, pitch: Scalar, yaw: Scalar, body: Vector) -> Vector:
    """A body-frame vector in the world frame, by ZYX Euler angles."""
    x, y, z = body
    y, z = cos(roll) * y - sin(roll) * z, sin(roll) * y + cos(roll) * z
    x, z = cos(pitch) * x + sin(pitch) * z, cos(pitch) * z - sin(pitch) * x
    return cos(yaw) * x - sin(yaw) * y, sin(yaw) * x + cos(yaw) * y, z
