"""`ControlLoop`: a filter with the memory that a robot's own loop needs."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Floats
from safegym.filters.explanation import Explanation
from safegym.filters.memory import new_memory
from safegym.filters.safety import SafetyFilter
from safegym.filters.status import FilterResult
from safegym.filters.surroundings import Scenes


class ControlLoop:
    """Call it once in each period with the latest estimate of the state, and send the control that it returns.

    It remembers the controls under way and the actuators' state, and watches whether the plant keeps within its
    declared uncertainty. One `SafetyFilter` can serve any number of loops.

    Args:
        safety: The filter.
        plants: For several plants at once, their number. States and controls then have a row for each.
    """

    def __init__(self, safety: SafetyFilter, plants: int | None = None) -> None:
        if not isinstance(safety, SafetyFilter):
            raise TypeError(f"ControlLoop takes a SafetyFilter, as in ControlLoop(SafetyFilter(cbf)); got {safety!r}")
        if plants is not None and (not isinstance(plants, int | np.integer) or plants < 1):
            raise ValueError(f"plants must be a whole number of at least 1, got {plants!r}")
        self.safety, self.plants = safety, plants
        self._memory = new_memory(safety.system, plants or 1)

    def reset(self, under_way: ArrayLike | None = None, actuators: ArrayLike | None = None, rows: Any = ...) -> None:
        """Start afresh, as after a pause in which the robot did not get the filter's controls.

        Args:
            under_way: The controls (delay, nu) that are still to arrive, the oldest first, or one for all of them.
            actuators: What each actuator now delivers, (nu,). Both are otherwise at the middle of the control range.
            rows: With several plants, which of them.
        """
        self._memory[rows] = new_memory(self.safety.system, len(self._memory[rows]), under_way, actuators)

    def fork(self) -> ControlLoop:
        """A loop with a copy of this one's memory, to try a control that will not be sent."""
        twin = copy.copy(self)
        twin._memory = self._memory.copy()
        return twin

    def __call__(self, x: ArrayLike, u: ArrayLike, rows: Any = ..., *, scene: Scenes | None = None) -> FilterResult:
        """Filter u at the estimate x. With several plants, `rows` may say which of them these are for."""
        if self.plants is None:
            return self.safety(x, u, scene=scene, memory=self._memory)
        # A copy, so that a bad row leaves the others as they were.
        memory = self._memory[rows].copy()
        result = self.safety(x, u, scene=scene, memory=memory)
        self._memory[rows] = memory
        return result

    def among(self, states: ArrayLike, u: ArrayLike) -> FilterResult:
        """`SafetyFilter.among`. Its rows need not correspond from one period to the next, so they are not watched."""
        return self.safety.among(states, u, memory=self._memory)

    def path(self, x: ArrayLike, u: ArrayLike, scene: Scenes) -> Floats:
        """`SafetyFilter.path` for the next call, which this does not count as."""
        return self.safety.path(x, u, scene, memory=self._memory.copy())

    def explain(
        self, x: ArrayLike, u: ArrayLike, row: int | None = None, *, scene: Scenes | None = None
    ) -> Explanation:
        """`SafetyFilter.explain` for the next call, which this does not count as. Of several plants, give the `row`."""
        return self.explainer(x, u, row, scene=scene)()

    def explainer(
        self, x: ArrayLike, u: ArrayLike, row: int | None = None, *, scene: Scenes | None = None
    ) -> Callable[[], Explanation]:
        """The same, put off until it is called, even if the loop has moved on by then."""
        if row not in (range(self.plants) if self.plants else [None]):
            expected = f"from 0 to {self.plants - 1}" if self.plants else "left out, since this loop has one plant"
            raise ValueError(f"row must be {expected}; got {row!r}")
        memory = self._memory[[row or 0]]
        return functools.partial(self.safety.explain, np.array(x), np.array(u), scene=scene, memory=memory)

    @property
    def breach(self) -> Any:
        """The name of the state that left its declared bounds at the last call, or "". An array for several plants."""
        names = np.array([*self.safety.system.region.names, ""], object)
        indices = self._memory[:, self.safety.breach_column] if self._memory.size else np.full(len(self._memory), -1)
        return names[indices.astype(int)] if self.plants else names[int(indices[0])]
