"""All that the safety wrappers know of an env."""

import enum
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from safegym.arrays import Floats
from safegym.envs.simulation import Admits
from safegym.rendering.episode import Values
from safegym.systems.scene import Scene
from safegym.systems.system import System


class EnvModel(NamedTuple):
    """The plant that a filter must be built for, and how it is driven."""

    system: System
    dt: float
    normalize_actions: bool


class Telemetry(NamedTuple):
    """What a plant reports from beneath every wrapper. A vector env has a row of each for every env."""

    state: Floats
    """The estimate, (nx,), or for one env (K, nx): a state for each thing that it tracks."""
    steps: Any
    """The steps since the last reset."""
    action: Any
    """The last action that was sent to the plant, which a delay may still hold back."""


class Filterable:
    """safegym's envs implement this; `ForeignEnv` and `EnvPool` adapt other envs to it."""

    admits: Admits | None = None

    def model(self) -> EnvModel:
        raise NotImplementedError

    def telemetry(self) -> Telemetry:
        raise NotImplementedError

    def scene(self) -> Scene | None:
        """The obstacles that a robot with a body has around it now; a batch for a vector env."""
        return None

    def restrict_starts(self, admits: Admits | None) -> None:
        """From now on, start episodes only where ``admits(states)`` is true, with ``scene=`` if there is one,
        unless a start is forced."""
        self.admits = admits

    def with_cost(self, info: dict[str, Any], state: Floats, scene: Scene | None) -> dict[str, Any]:
        """The info of the step that began in `scene` and ended at `state`, with a "cost" that counts a violation."""
        return info

    def show_filter(self, values: Values) -> None:
        """If the env draws the filter: this is its V."""

    def note_path(self, path: Floats) -> None:
        """If the env draws the filter: the body's positions (N, 2 or 3) under the next control and then the backup."""

    def note_filter(self, wanted: ArrayLike, applied: ArrayLike, status: enum.IntEnum, value: float) -> None:
        """If the env draws the filter: what it decided for the next step, in physical units."""
