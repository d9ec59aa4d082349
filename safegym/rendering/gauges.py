"""Bars for states that a picture cannot show, red where the constraint would be violated."""

import math
from collections.abc import Sequence

import numpy as np
import pygame

from safegym.rendering.canvas import Canvas
from safegym.rendering.episode import Snapshot
from safegym.rendering.palette import DANGER, FORBIDDEN, GOAL, GRID, MUTED, ROBOT, mix
from safegym.rendering.sections import section
from safegym.systems.system import System
from safegym.systems.variables import Variable

_ROW, _MOST, _LABEL = 21, 14, 104


def runs(flags: Sequence[bool] | np.ndarray) -> list[list[int]]:
    """The start and the stop of each stretch of true flags."""
    return np.flatnonzero(np.diff(np.concatenate([[0], flags, [0]]))).reshape(-1, 2).tolist()


def place(value: float, variable: Variable, bar: pygame.Rect) -> float:
    """The x of a value on a bar that spans the variable's range."""
    share = (value - variable.low) / (variable.high - variable.low)
    return bar.left + bar.width * min(1.0, max(0.0, share))


class Gauges:
    """Rows along the bottom of a scene."""

    def __init__(self, system: System, names: Sequence[str], size: tuple[int, int]) -> None:
        self._system, self._indices = system, [system.region.index(name) for name in names[:_MOST]]
        columns = 1 if len(names) <= 3 else 2
        rows, width = math.ceil(len(self._indices) / columns), (size[0] - 16) // columns
        self.height = rows * _ROW + 6 * bool(rows)
        self._bars = [
            pygame.Rect(16 + i // rows * width + _LABEL, size[1] - self.height + i % rows * _ROW + 4, 0, 10)
            for i in range(len(self._indices))
        ]
        for bar in self._bars:
            bar.width = width - _LABEL - 16

    def draw(self, canvas: Canvas, snapshot: Snapshot) -> None:
        for index, bar in zip(self._indices, self._bars, strict=True):
            state = self._system.states[index]
            canvas.text(state.label, (bar.left - _LABEL, bar.centery), 12, MUTED, room=_LABEL - 8)
            canvas.box(bar, GRID)
            c = section(self._system, snapshot.state, {state.name: np.linspace(state.low, state.high, bar.width)})
            for start, stop in runs(c <= 0):
                canvas.box((bar.left + start, bar.top, stop - start, bar.height), mix(FORBIDDEN, DANGER, 0.35))
            if state.name in snapshot.goal:
                canvas.target((place(snapshot.goal[state.name], state, bar), bar.centery), GOAL, 8)
            canvas.disc((place(snapshot.state[index], state, bar), bar.centery), 6, ROBOT)
