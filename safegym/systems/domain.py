"""The box of states that is sampled, and that volumes are fractions of."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from safegym.systems.variables import State, position


class Domain:
    def __init__(
        self,
        states: Sequence[State],
        quaternion: Sequence[str],
        position: Sequence[str] = (),
        roaming: Sequence[str] = (),
    ) -> None:
        """`position` is a body's, and its `roaming` states may go anywhere: their ranges serve only for sampling."""
        self.names = [state.name for state in states]
        if len(set(quaternion)) not in (0, 4):
            raise ValueError(f"quaternion must name four states (w, x, y, z), got {quaternion}")
        self.quaternion = [self.index(name) for name in quaternion]
        self.low = np.array([state.low for state in states])
        self.high = np.array([state.high for state in states])
        self.angles = [index for index, state in enumerate(states) if state.periodic]
        self.can_leave = np.array([not (s.periodic or s.saturated or s.name in quaternion) for s in states])
        self.position = [self.index(name) for name in position]
        has_exit = self.can_leave & ~np.isin(np.arange(len(states)), [self.index(name) for name in roaming])
        self.exit_low, self.exit_high = np.where(has_exit, self.low, -np.inf), np.where(has_exit, self.high, np.inf)
        self.rest = np.where((self.low <= 0) & (self.high >= 0), 0.0, (self.low + self.high) / 2)
        """Zero where the range allows it, the middle elsewhere, and no rotation."""
        self.rest[self.quaternion[:1]] = 1.0

    def index(self, name: str) -> int:
        return position("state", name, self.names)

    def contains(self, x: NDArray[np.float64]) -> Any:
        return ((x >= self.exit_low) & (x <= self.exit_high)).all(-1)

    def sample(self, count: int, rng: np.random.Generator) -> NDArray[np.float64]:
        """Uniform states, (count, nx)."""
        return self.from_unit_cube(rng.random((count, len(self.low))))

    def sample_with_faces(self, count: int, rng: np.random.Generator) -> NDArray[np.float64]:
        """States of which many lie on the domain's faces and corners, where what is learned is at its worst."""
        unit = rng.random((count, len(self.low)))
        stretched = (0.5 + (unit - 0.5) / (1 - 0.7 * rng.random((count, 1)) ** 2)).clip(0, 1)
        stretched[:, self.angles + self.quaternion] = unit[:, self.angles + self.quaternion]
        return self.from_unit_cube(stretched)

    def spread(self, count: int) -> NDArray[np.float64]:
        """Evenly spread states that are the same everywhere and need no seed: an additive recurrence."""
        ratio = 2.0
        for _ in range(64):
            ratio = (1 + ratio) ** (1 / (len(self.low) + 1))
        steps = ratio ** -np.arange(1.0, len(self.low) + 1)
        return self.from_unit_cube((0.5 + np.arange(1, count + 1)[:, None] * steps) % 1)

    def from_unit_cube(self, unit: NDArray[Any]) -> NDArray[np.float64]:
        x = self.low + (self.high - self.low) * unit
        if self.quaternion:
            # Two circles whose squared radii sum to one cover the sphere uniformly.
            share, first, second = unit[:, self.quaternion[:3]].T
            circles = np.sqrt([share, 1 - share]) * np.exp(2j * np.pi * np.array([first, second]))
            x[:, self.quaternion] = np.vstack([circles.real, circles.imag]).T
        return x

    def normalised(self, x: NDArray[np.float64]) -> NDArray[np.float64]:
        """The states, with any quaternion scaled to unit length in place."""
        if self.quaternion:
            x[..., self.quaternion] /= np.linalg.norm(x[..., self.quaternion], axis=-1, keepdims=True)
        return x

    def settled(self, x: NDArray[np.float64]) -> NDArray[np.float64]:
        """The states as the plant would have them: saturated, wrapped and normalised."""
        x = x.copy()
        x[..., self.angles] -= math.tau * np.rint(x[..., self.angles] / math.tau)
        return np.where(self.can_leave, x, self.normalised(x).clip(self.low, self.high))

    def change(self, before: NDArray[np.float64], after: NDArray[np.float64]) -> NDArray[np.float64]:
        """after − before, the short way round for angles and rotations."""
        if self.quaternion:
            after = after.copy()
            alignment = (before[..., self.quaternion] * after[..., self.quaternion]).sum(-1, keepdims=True)
            after[..., self.quaternion] *= np.where(alignment < 0, -1, 1)
        difference = after - before
        difference[..., self.angles] -= math.tau * np.rint(difference[..., self.angles] / math.tau)
        return difference

    def describe(self, x: NDArray[np.float64]) -> str:
        return ", ".join(f"{name}={value:.4g}" for name, value in zip(self.names, x, strict=True))

    def check_shape(self, x: Any) -> None:
        if x.ndim == 0 or x.shape[-1] != len(self.names):
            raise ValueError(
                f"a state has {len(self.names)} components ({', '.join(self.names)}), but got shape {tuple(x.shape)}"
            )

    def checked(self, state: ArrayLike) -> NDArray[np.float64]:
        """A fresh float64 copy of one state or a batch, with its angles in ±π. A bad shape or value is refused."""
        x = np.array(state, dtype=float, order="C")
        self.check_shape(x)
        if not np.isfinite(x).all():
            rows = x.reshape(-1, len(self.names))
            raise ValueError(f"the state is not finite: {self.describe(rows[~np.isfinite(rows).all(1)][0])}")
        if self.quaternion and (np.abs(np.linalg.norm(x[..., self.quaternion], axis=-1) - 1) > 0.1).any():
            raise ValueError(
                f"the state's quaternion ({', '.join(self.names[i] for i in self.quaternion)}) needs length 1"
            )
        for index in self.angles:
            x[..., index] -= math.tau * np.rint(x[..., index] / math.tau)
        return x
