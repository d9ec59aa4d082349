"""Let any policy run a robot without crashing. Importing this package registers its Gymnasium ids."""

import importlib
from typing import TYPE_CHECKING, Any

from safegym.envs.registration import register_envs

if TYPE_CHECKING:
    from safegym.cbf.network import CBF, load_cbf
    from safegym.envs.navigating import NavigationEnv, NavigationVectorEnv
    from safegym.envs.single import SystemEnv
    from safegym.envs.task import Task
    from safegym.envs.vector import SystemVectorEnv
    from safegym.filters.explanation import Explanation, Reason
    from safegym.filters.layer import CBFLayer
    from safegym.filters.loop import ControlLoop
    from safegym.filters.safety import SafetyFilter
    from safegym.filters.status import FilterResult, FilterStatus
    from safegym.filters.vector_wrapper import VectorCBFSafetyWrapper
    from safegym.filters.wrapper import CBFSafetyWrapper
    from safegym.identification.procedure import identify
    from safegym.systems.body import Body
    from safegym.systems.controls import Polytope
    from safegym.systems.mirrors import Mirror
    from safegym.systems.registry import make_system
    from safegym.systems.scene import Scene
    from safegym.systems.system import System
    from safegym.systems.uncertainty import Uncertainty
    from safegym.systems.variables import Control, State
    from safegym.training.barrier import Barrier
    from safegym.training.trainer import VertexCBFTrainer

__all__ = [
    "CBF",
    "Barrier",
    "Body",
    "CBFLayer",
    "CBFSafetyWrapper",
    "Control",
    "ControlLoop",
    "Explanation",
    "FilterResult",
    "FilterStatus",
    "Mirror",
    "NavigationEnv",
    "NavigationVectorEnv",
    "Polytope",
    "Reason",
    "SafetyFilter",
    "Scene",
    "State",
    "System",
    "SystemEnv",
    "SystemVectorEnv",
    "Task",
    "Uncertainty",
    "VectorCBFSafetyWrapper",
    "VertexCBFTrainer",
    "identify",
    "load_cbf",
    "make_system",
]

# Loaded on first use: torch, numba and SymPy take seconds to import.
_HOMES = {
    "Barrier": "training.barrier",
    "Body": "systems.body",
    "CBF": "cbf.network",
    "CBFLayer": "filters.layer",
    "CBFSafetyWrapper": "filters.wrapper",
    "Control": "systems.variables",
    "ControlLoop": "filters.loop",
    "Explanation": "filters.explanation",
    "FilterResult": "filters.status",
    "FilterStatus": "filters.status",
    "Mirror": "systems.mirrors",
    "NavigationEnv": "envs.navigating",
    "NavigationVectorEnv": "envs.navigating",
    "Polytope": "systems.controls",
    "Reason": "filters.explanation",
    "SafetyFilter": "filters.safety",
    "Scene": "systems.scene",
    "State": "systems.variables",
    "System": "systems.system",
    "SystemEnv": "envs.single",
    "SystemVectorEnv": "envs.vector",
    "Task": "envs.task",
    "Uncertainty": "systems.uncertainty",
    "VectorCBFSafetyWrapper": "filters.vector_wrapper",
    "VertexCBFTrainer": "training.trainer",
    "identify": "identification.procedure",
    "load_cbf": "cbf.network",
    "make_system": "systems.registry",
}


def __getattr__(name: str) -> Any:
    if name in ("agents", "cbf", "filters", "identification", "math", "training"):
        return importlib.import_module(f"safegym.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'safegym' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"safegym.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


register_envs()
