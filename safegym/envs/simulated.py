"""The attributes that the single and the vector env share."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Floats
from safegym.envs.filterable import EnvModel, Filterable
from safegym.envs.kernels import Batch
from safegym.envs.options import refuse_unknown_options
from safegym.envs.portable import Portable
from safegym.envs.simulation import Simulation
from safegym.envs.task import Task
from safegym.systems.system import System


class Simulated(Filterable):
    """What both envs expose of their simulation."""

    simulation: Simulation
    observes_state = True
    """Whether the observation is the state, and then any waypoint."""
    _batch: Batch
    _simulate: Callable[..., Simulation] = Simulation
    _reset_options: tuple[str, ...] = ("state",)

    @property
    def system(self) -> System:
        return self.simulation.system

    @property
    def task(self) -> Task:
        return self.simulation.task

    @property
    def dt(self) -> float:
        """The control period in seconds."""
        return self.simulation.stepping.period

    @property
    def normalize_actions(self) -> bool:
        return self.simulation.normalize_actions

    @property
    def vertices(self) -> Floats:
        """The corners of the control set, or the choices, in physical units, (M, nu)."""
        return self.system.vertices

    def f(self, x: Any) -> Any:
        return self.system.f(x)

    def g(self, x: Any) -> Any:
        return self.system.g(x)

    def to_control(self, action: ArrayLike) -> Floats:
        return self.simulation.actions.to_control(action)

    def to_action(self, control: ArrayLike) -> Any:
        """For a system with choices, the action of the nearest one."""
        return self.simulation.actions.to_action(control)

    def model(self) -> EnvModel:
        return EnvModel(self.system, self.dt, self.normalize_actions)

    def portable_model(self) -> Portable:
        """`model`, to be called in another process."""
        return Portable(functools.partial(EnvModel, *self.model()))

    def _forced_start(self, options: Mapping[str, Any] | None, shape: tuple[int, ...]) -> Floats | None:
        refuse_unknown_options(options, self._reset_options)
        if options is None or options.get("state") is None:
            return None
        x = self.system.region.checked(options["state"])
        if x.shape not in (shape, shape[-1:]):
            raise ValueError(f'options["state"] must have shape {shape}, got {x.shape}')
        return np.broadcast_to(x, shape)
