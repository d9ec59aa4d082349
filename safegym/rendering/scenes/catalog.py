"""Which picture each system gets."""

from collections.abc import Callable
from typing import Any

from safegym.rendering.scene import Scene
from safegym.rendering.scenes import flying, jointed, side, top
from safegym.rendering.scenes.generic import GenericScene
from safegym.systems import registry
from safegym.systems.system import System

SCENES: dict[str, Callable[[Any, tuple[int, int]], Scene]] = {
    "InvertedPendulum": side.PendulumScene,
    "DoubleIntegrator1D": side.CartScene,
    "VerticalDrone2D": side.VerticalDroneScene,
    "DubinsCar": top.CarScene,
    "DoubleIntegrator2D": top.PointMassScene,
    "KinematicBicycle": top.BicycleScene,
    "CartPole": side.CartPoleScene,
    "DynamicUnicycle": top.UnicycleScene,
    "RelativeUnicycle": top.RelativeScene,
    "DoubleIntegrator3D": flying.PointMass3DScene,
    "Manipulator3DOF": jointed.ArmScene,
    "LandingRocket": side.RocketScene,
    "QuadrupedTrunk": jointed.QuadrupedScene,
    "AUV6DoF": flying.AUVScene,
    "Quadrotor": flying.QuadrotorScene,
    "QuadrotorRoom": flying.QuadrotorRoomScene,
}


def _names(system: Any) -> set[str]:
    return {variable.name for variable in (*system.states, *system.controls)}


def scene_for(system: System, size: tuple[int, int]) -> Scene:
    """The scene of the nearest built-in ancestor whose states and controls the system still has; else the generic."""
    for ancestor in type(system).__mro__:
        name = ancestor.__name__
        if name in SCENES and ancestor is registry.system_class(name) and _names(ancestor) <= _names(system):
            scene = SCENES[name](system, size)
            if ancestor is not type(system):
                scene.title = system.name
            return scene
    return GenericScene(system, size)
