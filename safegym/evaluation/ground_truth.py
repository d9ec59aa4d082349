"""The true safe sets that are known in closed form, and a CBF's overlap with a true set."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safegym.arrays import Floats
from safegym.cbf import barriers
from safegym.cbf.frozen import AnyCBF
from safegym.systems import registry
from safegym.systems.system import System

SafeSet = Callable[[Floats], NDArray[np.bool_]]


def _double_integrator(system: Any, x: Floats) -> Any:
    p, v = x.T
    braking = system.controls[0].high * (1 - system.errors.actuators[0]) - system.errors.disturbance[1]
    return (abs(p) <= system.wall) & (abs(v * abs(v) + 2 * braking * p) <= 2 * braking * system.wall)


def _drone(system: Any, x: Floats) -> Any:
    z, vz = x.T
    apex = z + vz.clip(min=0) ** 2 / (2 * (system.thrust_gain + system.gravity))
    dip = z - vz.clip(max=0) ** 2 / (2 * (system.thrust_gain - system.gravity))
    return (apex <= system.ceiling) & (dip >= system.floor)


def _pendulum(system: Any, x: Floats) -> Any:
    """The set lies between the two paths that full torque just brings to rest at the tipping angles."""
    gravity, push = system.gravity / system.length, system.controls[0].high / (system.mass * system.length**2)
    tipping = math.asin(push / gravity)

    def fastest(theta: Floats) -> Floats:
        climb = gravity * (math.cos(tipping) - np.cos(theta)) + push * (tipping - theta)
        return np.sign(tipping - theta) * np.sqrt(2 * climb.clip(min=0))

    theta, omega = x.T
    return (abs(theta) <= system.max_angle) & (-fastest(-theta) <= omega) & (omega <= fastest(theta))


_CLOSED_FORMS = {"DoubleIntegrator1D": _double_integrator, "VerticalDrone2D": _drone, "InvertedPendulum": _pendulum}


def closed_form(system: System) -> SafeSet | None:
    """The exact set, for the three built-in systems that have one, with their usual parameters.

    The double integrator's also allows for errors in its acceleration.
    """
    errors, exact = system.errors, system
    is_pushed = errors.described().keys() <= {"actuators", "disturbance"} and not errors.disturbance[0]
    if system.uncertainty and system.name == "DoubleIntegrator1D" and is_pushed:
        exact = registry.build(type(system), system.parameters | {"uncertainty": {}})
    if system.name in _CLOSED_FORMS and registry.is_stock(exact):
        return lambda states: _CLOSED_FORMS[system.name](system, states)
    return None


def iou(cbf: AnyCBF, truth: SafeSet, samples: int = 400_000) -> float:
    """The intersection over union of {V > 0} and the true set."""
    x = cbf.system.region.spread(samples)
    predicted, true = barriers.value(barriers.compile_barrier(cbf), cbf.system.extend(x)) > 0, truth(x)
    return float((predicted & true).sum() / max(1, int((predicted | true).sum())))
