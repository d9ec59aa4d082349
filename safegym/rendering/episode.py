"""What a frame shows, and the short memory of an episode that it comes from."""

import enum
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from safegym.arrays import Flags, Floats
from safegym.systems.scene import Scene

if TYPE_CHECKING:
    from safegym.filters.explanation import Explanation

MEMORY = 250
"""The steps that the trail and the plot of V reach back."""
Values = Callable[[Floats], Any]
"""V (N,) at C-ordered float64 states (N, nx)."""
Explainer = Callable[[], "Explanation"]
"""It is called only for a frame that is drawn, since many envs have a render mode and never render."""
Size = tuple[int, int]


class FilterNote(NamedTuple):
    """What the safety filter did before one step, in physical units."""

    wanted: Floats
    applied: Floats
    status: enum.IntEnum
    value: float


class Lidar(NamedTuple):
    heading: float
    ends: Floats
    """Where each beam stops, (beams, 2), in the world's frame."""
    hits: Flags


@dataclass(frozen=True)
class Snapshot:
    trail: Floats
    """Recent states, oldest first, ending with the present one."""
    notes: Sequence[FilterNote | None]
    """One for each step between those states."""
    control: Floats | None
    """The last step's control in physical units, not yet clipped to its limits."""
    goal: Mapping[str, float]
    seconds: float
    violated: bool
    outside: bool
    path: Floats | None = None
    """Where the filter foresaw the body going: through the last step, and then under its backup."""
    obstacles: Scene = field(default_factory=Scene)
    lidar: Lidar | None = None
    explanation: Explanation | None = None
    """Of the filter's decision before the last step."""

    @property
    def state(self) -> Floats:
        return self.trail[-1]


class Episode:
    """The last steps of one episode. It keeps the arrays that it is given."""

    def __init__(self, start: Floats | None = None) -> None:
        self.pending: FilterNote | None = None
        """The filter's note on the step that is about to be taken."""
        self.pending_path: Floats | None = None
        self.pending_explainer: Explainer | None = None
        self._path: Floats | None = None
        self._explainer: Explainer | None = None
        self._states: deque[Floats] = deque([] if start is None else [start], MEMORY + 1)
        self._notes: deque[FilterNote | None] = deque(maxlen=MEMORY)
        self._control: Floats | None = None
        self._steps, self._violated, self._outside = 0, False, False

    def add(self, state: Floats, control: Floats, violated: bool, outside: bool) -> None:
        if self._states:
            self._notes.append(self.pending)
        self._states.append(state)
        self._control, self._violated, self._outside, self.pending = control, violated, outside, None
        self._path, self.pending_path = self.pending_path, None
        self._explainer, self.pending_explainer = self.pending_explainer, None
        self._steps += 1

    def snapshot(self, state: Floats, goal: Mapping[str, float], dt: float) -> Snapshot:
        """`state` takes the place of the last one recorded, since a caller may have set it since."""
        trail = np.array([*list(self._states)[:-1], state])
        notes, seconds = list(self._notes), self._steps * dt
        ending, explanation = (self._violated, self._outside), self._explainer() if self._explainer else None
        return Snapshot(trail, notes, self._control, goal, seconds, *ending, self._path, explanation=explanation)
