"""The built-in systems by name. Importing this module imports none of them."""

import dataclasses
import functools
import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from safegym.errors import unknown
from safegym.systems.variables import identifier

if TYPE_CHECKING:
    from safegym.systems.system import System

_FIXED = {
    "InvertedPendulum": "inverted_pendulum",
    "DoubleIntegrator1D": "double_integrator",
    "VerticalDrone2D": "vertical_drone",
    "DubinsCar": "dubins_car",
    "DoubleIntegrator2D": "double_integrator",
    "KinematicBicycle": "kinematic_bicycle",
    "CartPole": "cart_pole",
    "DynamicUnicycle": "dynamic_unicycle",
    "RelativeUnicycle": "relative_unicycle",
    "DoubleIntegrator3D": "double_integrator",
    "Manipulator3DOF": "manipulator",
    "LandingRocket": "landing_rocket",
    "QuadrupedTrunk": "quadruped_trunk",
    "AUV6DoF": "auv",
    "Quadrotor": "quadrotor",
    "QuadrotorRoom": "quadrotor",
}
_ROAMING = {"Rover": "rover", "QuadrotorForest": "quadrotor", "SkidSteer": "skid_steer"}
_MODULES = _FIXED | _ROAMING
NAMES = tuple(_FIXED)
"""The systems whose obstacles are fixed."""
WITH_BODY = tuple(_ROAMING)
"""Those whose obstacles are given at run time."""
ALL_NAMES = NAMES + WITH_BODY
BENCHMARK = tuple(name for name in NAMES if name != "QuadrotorRoom")
"""The paper's 15 systems."""


def env_id(name: str) -> str:
    return f"safegym/{name}-v0"


def find(name: str) -> str | None:
    """The built-in system that a name or env id means, in any letter case."""
    spellings = {spelling.lower(): known for known in ALL_NAMES for spelling in (known, f"{known}-v0", env_id(known))}
    return spellings.get(name.strip().lower().removeprefix("safegym:"))


def system_class(name: str) -> type[System]:
    known = find(name)
    if known is None:
        raise ValueError(unknown("system", name, ALL_NAMES))
    return getattr(importlib.import_module(f"safegym.systems.plants.{_MODULES[known]}"), known)


def is_built_in(system: System) -> bool:
    return system.name in ALL_NAMES and type(system) is system_class(system.name)


def is_stock(system: System) -> bool:
    """Whether this is a built-in system with its usual parameters."""
    return is_built_in(system) and system.parameters == _with_defaults(type(system)).parameters


# Systems are immutable, so all envs can share one tracing of the usual parameters.
_with_defaults: Any = functools.cache(lambda cls: cls())


def build(cls: type[System], params: Mapping[str, Any] | None = None) -> System:
    """An instance with the given parameters; a misspelt one is named with the nearest."""
    known = [field.name for field in dataclasses.fields(cls)]
    params = {identifier(str(key)): value for key, value in (params or {}).items()}
    for key in params:
        if key not in known:
            raise ValueError(f"{cls.__name__}: {unknown('parameter', key, known)}")
    return cls(**params) if params else _with_defaults(cls)


def make_system(name: str, params: Mapping[str, Any] | None = None) -> System:
    """A built-in system, with other parameters if given."""
    return build(system_class(name), params)
