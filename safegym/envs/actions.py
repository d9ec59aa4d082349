"""What an env's actions mean: scaled controls, or the numbers of a system's choices."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from safegym.arrays import Flags, Floats
from safegym.systems.system import System


class ScaledActions:
    """A control is offset + gain·action."""

    def __init__(self, system: System, normalized: bool) -> None:
        self._controls = system.control_set
        self.offset, self.gain = self._controls.scaling(normalized)
        self.shape: tuple[int, ...] = self.offset.shape

    def space(self) -> gym.Space[Any]:
        low, high = (self.to_action(limit).astype(np.float32) for limit in (self._controls.low, self._controls.high))
        return gym.spaces.Box(low, high)

    def to_control(self, action: ArrayLike) -> Floats:
        return self.offset + self.gain * np.asarray(action, dtype=float)

    def to_action(self, control: ArrayLike) -> Any:
        return (np.asarray(control, dtype=float) - self.offset) / self.gain

    def read_one(self, action: ArrayLike) -> Any:
        """A checked copy of one action."""
        values = np.array(action, dtype=float, ndmin=1)
        if values.shape != self.shape:
            raise ValueError(f"the action must have shape {self.shape}, got {np.shape(action)}")
        if not all(map(math.isfinite, values.tolist())):
            raise ValueError(f"the action is not finite: {values}")
        return values

    def check_rows(self, actions: Floats, ignored: Flags) -> None:
        if not np.isfinite(actions).all() and (bad := ~np.isfinite(actions).all(1) & ~ignored).any():
            raise ValueError(f"the action is not finite: {actions[bad][0]}")

    def allowed(self, actions: Floats) -> Floats:
        """Rows of actions, moved into a polytope of controls. The env's kernel scales them and clips them to a box."""
        if self._controls.is_box:
            return actions
        return self.to_action(self._controls.nearest(self.to_control(np.nan_to_num(actions))))


class ChoiceActions:
    """Action `start` + i is the system's ``choices[i]``."""

    shape: tuple[int, ...] = ()

    def __init__(self, system: System, start: int = 0) -> None:
        self._name, self._choices, self._units = system.name, system.vertices, system.control_set.half_range
        self.offset, self.gain = system.control_set.scaling(normalized=False)
        self.numbers = range(start, start + len(self._choices))
        self._by_value = {tuple(choice): n for n, choice in zip(self.numbers, self._choices.tolist(), strict=True)}

    def space(self) -> gym.Space[Any]:
        return gym.spaces.Discrete(len(self.numbers), start=self.numbers.start)

    def _refusal(self, action: Any) -> ValueError:
        return ValueError(
            f"the action must be a whole number from {self.numbers[0]} to {self.numbers[-1]}, for one of "
            f"{self._name}'s {len(self.numbers)} choices; got {action!r}"
        )

    def to_control(self, action: ArrayLike) -> Floats:
        given = np.asarray(action)
        if not given.ndim:
            return self._choices[self.read_one(given) - self.numbers.start].copy()
        if given.dtype.kind not in "biuf":
            raise self._refusal(action)
        if (bad := (given != np.floor(given)) | (given < self.numbers.start) | (given >= self.numbers.stop)).any():
            raise self._refusal(given[bad][0].item())
        return self._choices[given.astype(np.int64) - self.numbers.start]

    def to_action(self, control: ArrayLike) -> Any:
        """The action of the nearest choice."""
        given = np.asarray(control, dtype=float)
        if given.ndim == 1 and (number := self._by_value.get(tuple(given.tolist()))) is not None:
            return np.int64(number)
        if given.shape[-1:] != self._units.shape or not np.isfinite(given).all():
            raise ValueError(f"a control of {self._name} is finite and has shape {self._units.shape}, got {given}")
        distances = np.square((given[..., None, :] - self._choices) / self._units).sum(-1)
        return distances.argmin(-1) + self.numbers.start

    def read_one(self, action: ArrayLike) -> Any:
        """One action, checked, as an integer."""
        given = np.asarray(action)
        if given.ndim or given.item() not in self.numbers:
            raise self._refusal(given.tolist())
        return np.int64(given.item())

    def check_rows(self, actions: Floats, ignored: Flags) -> None:
        self.to_control(actions[~ignored])

    def allowed(self, actions: Floats) -> Floats:
        """The controls for rows of checked actions. Those of ignored rows may be anything."""
        return self._choices.take(np.nan_to_num(actions).clip(0, self.numbers[-1]).astype(np.int64), 0)


Actions = ScaledActions | ChoiceActions


def choice_actions(system: System, space: gym.spaces.Discrete[Any]) -> ChoiceActions:
    """What the actions of somebody's discrete space mean. A space that does not fit the system is refused."""
    if not system.control_set.is_finite:
        raise ValueError(
            f"the env's actions are {space}, but {system.name} declares no choices: give it "
            f"`choices`, with the controls that each of the {space.n} actions applies, in their order"
        )
    if space.n != len(system.vertices):
        raise ValueError(
            f"the env has {space.n} actions, {space}, but {system.name} has {len(system.vertices)} choices"
        )
    return ChoiceActions(system, int(space.start))
