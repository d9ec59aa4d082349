"""A SyncVectorEnv or AsyncVectorEnv of safegym's envs, adapted to the interface that the vector wrapper uses."""

from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from safegym.cbf import identity
from safegym.envs.filterable import EnvModel, Filterable, Telemetry
from safegym.envs.portable import Portable
from safegym.envs.simulation import Admits
from safegym.systems.scene import Scene


class EnvPool(Filterable):
    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        # Calling a method that an AsyncVectorEnv's envs lack would shut its workers down.
        if not (
            isinstance(envs, SyncVectorEnv | AsyncVectorEnv) and all(envs.call("has_wrapper_attr", "portable_model"))
        ):
            raise ValueError("these are not safegym's system envs; wrap each in its own CBFSafetyWrapper instead")
        self._envs = envs

    def model(self) -> EnvModel:
        first, *others = (model() for model in self._envs.call("portable_model"))
        for other in others:
            if (other.dt, other.normalize_actions) != (first.dt, first.normalize_actions):
                raise ValueError("the envs differ in dt or normalize_actions; wrap each in its own CBFSafetyWrapper")
            try:
                identity.require_same(first.system, other.system)
            except ValueError as error:
                raise ValueError("the envs differ in their systems; wrap each in its own CBFSafetyWrapper") from error
        return first

    def telemetry(self) -> Telemetry:
        return Telemetry(*map(np.array, zip(*self._envs.call("telemetry"), strict=True)))

    def scene(self) -> Scene | None:
        return Scene.stack([Scene() if scene is None else scene for scene in self._envs.call("scene")])

    def restrict_starts(self, admits: Admits | None) -> None:
        self._envs.call("restrict_starts", None if admits is None else Portable(admits))
