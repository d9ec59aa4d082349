"""The side panel on the safety filter: its status and reason, a slice of the safe set, V and the controls."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pygame

from safegym.arrays import Floats
from safegym.rendering.canvas import Canvas, picture
from safegym.rendering.episode import MEMORY, FilterNote, Snapshot, Values
from safegym.rendering.gauges import place, runs
from safegym.rendering.palette import (
    BACKUP,
    DANGER,
    FILTERED,
    FORBIDDEN,
    GOAL,
    GRID,
    INK,
    MUTED,
    PAPER,
    ROBOT,
    SAFE,
    STEEL,
    WHITE,
    mix,
)
from safegym.rendering.scene import Scene
from safegym.rendering.sections import pixels_inside, section
from safegym.rendering.views import Plane

if TYPE_CHECKING:
    from safegym.filters.explanation import Explanation

WIDTH = 204
_LEFT, _INNER = 12, WIDTH - 24
_SAMPLES, _SHADES, _MOST_CONTROLS = 32, 8, 12
_STATUSES = {
    "PASSED": ("Filter: passed", GOAL),
    "CORRECTED": ("Filter: corrected", FILTERED),
    "BACKUP": ("Filter: backup", BACKUP),
    "UNSAFE": ("Filter: UNSAFE", DANGER),
}
# By how much of a pixel is forbidden, then by how far it is within the safe set, whose edge is a line.
_COLORS = np.array(
    [
        [
            mix(mix(mix(GRID, FORBIDDEN, red), SAFE, green), GOAL, 1 - abs(2 * green - 1))
            for green in np.linspace(0, 1, _SHADES + 1)
        ]
        for red in np.linspace(0, 1, _SHADES + 1)
    ],
    np.uint8,
).reshape(-1, 3)


def _interpolation(pixels: int) -> Floats:
    """The (pixels, samples) matrix of linear interpolation."""
    gaps = np.linspace(0, _SAMPLES - 1, pixels)[:, None] - np.arange(_SAMPLES)
    return np.maximum(1 - np.abs(gaps), 0).astype(np.float32)


class Panel:
    def __init__(self, scene: Scene, values: Values, height: int) -> None:
        self._values, self._system = values, scene.system
        self._names = scene.slice_axes or scene.axes[:2]
        self._indices = [scene.system.region.index(name) for name in self._names]
        self._row = 19 if len(scene.system.controls) <= 4 else 15
        count = min(len(scene.system.controls), _MOST_CONTROLS)
        top = height - 6 - count * self._row
        self._bars = [pygame.Rect(_LEFT + 72, top + i * self._row + 4, _INNER - 76, 8) for i in range(count)]
        # Among obstacles that are given at run time, the filter's value is no function of the state alone.
        self._has_slice = scene.system.body is None
        self._unit = "" if self._has_slice else scene.system.states[self._indices[0]].unit
        self._slice = pygame.Rect(_LEFT, 102, _INNER, min(_INNER, top - 238))
        self._plot = pygame.Rect(_LEFT, self._slice.bottom + 44, _INNER, top - self._slice.bottom - 92)
        if not self._has_slice:
            self._plot = pygame.Rect(_LEFT, 124, _INNER, self._plot.bottom - 124)
        self._view = Plane(*scene.bounds(self._names), self._slice, stretched=True)
        self._down, self._across = _interpolation(self._slice.height), _interpolation(self._slice.width).T

    def draw_backdrop(self, canvas: Canvas) -> None:
        canvas.box((0, 0, 1, canvas.surface.get_height()), GRID)
        if self._has_slice:
            self._label_slice(canvas)
        else:
            canvas.text("Least gap along the", (_LEFT, self._plot.top - 28))
        canvas.text("V over time" if self._has_slice else "backup's path", (_LEFT, self._plot.top - 11))
        canvas.box(self._plot, PAPER)
        y = self._plot.bottom + 18
        canvas.text("Controls", (_LEFT, y))
        self._mark_wanted(canvas, _LEFT + 6, y + 18)
        canvas.text("wanted", (_LEFT + 17, y + 18), 12, MUTED)
        canvas.disc((_LEFT + 84, y + 18), 4, ROBOT)
        canvas.text("applied", (_LEFT + 93, y + 18), 12, MUTED)
        for control, bar in zip(self._system.controls, self._bars, strict=False):
            canvas.text(control.name, (_LEFT, bar.centery), 12, MUTED, room=bar.left - _LEFT - 7)
            canvas.box(bar, GRID, rounding=4)

    def _label_slice(self, canvas: Canvas) -> None:
        heading = canvas.text("Safe set now, V > 0", (_LEFT, self._slice.top - 11))
        canvas.box((heading.right + 7, heading.top + 1, 12, 12), SAFE)
        canvas.box((heading.right + 7, heading.top + 1, 12, 12), GOAL, 1)
        caption = ", ".join(f"{n} {way}" for n, way in zip(dict.fromkeys(self._names), ("across", "up"), strict=False))
        canvas.text(caption, (_LEFT, self._slice.bottom + 10), 11, MUTED, room=_INNER)

    def draw(self, canvas: Canvas, snapshot: Snapshot) -> None:
        notes = [note for note in snapshot.notes if note is not None]
        label, color = _STATUSES[notes[-1].status.name] if notes else ("Filter: ready", MUTED)
        canvas.box((_LEFT, 9, _INNER, 27), color, rounding=6)
        canvas.text(label, (WIDTH / 2, 23), 17, WHITE, "center")
        if self._has_slice:
            self._draw_slice(canvas, snapshot)
        if snapshot.explanation:
            self._draw_reason(canvas, snapshot.explanation)
        if notes:
            self._draw_values(canvas, notes)
            self._draw_controls(canvas, notes[-1])

    @staticmethod
    def _draw_reason(canvas: Canvas, explanation: Explanation) -> None:
        outlook, whose = (explanation.refused, "refused") if explanation.refused else (explanation, "nearest")
        color = DANGER if explanation.refused else MUTED
        canvas.text(explanation.reason.value, (_LEFT, 46), 12, INK, room=_INNER)
        canvas.text(f"{whose}: {outlook.nearest}", (_LEFT, 60), 11, color, room=_INNER)
        canvas.text(f"at {outlook.binding}", (_LEFT, 73), 11, color, room=_INNER)

    def _draw_paths(self, canvas: Canvas, explanation: Explanation) -> None:
        """The refused control's, and the applied one's."""
        for outlook, color in ((explanation.refused, DANGER), (explanation, BACKUP)):
            if outlook:
                points = np.nan_to_num(outlook.path[:, self._indices]).clip(self._view.low, self._view.high)
                # An angle that wraps would draw a line across the slice.
                jumps = (abs(np.diff(points, axis=0)) > (self._view.high - self._view.low) / 2).any(1)
                for start, stop in runs(~jumps):
                    canvas.line(self._view(points[start : stop + 1]), color, 2)

    def _draw_slice(self, canvas: Canvas, snapshot: Snapshot) -> None:
        state = snapshot.state
        # Samples sit just within the domain, since an enclosed system's c is zero on its edge.
        shares = np.linspace(1e-3, 1 - 1e-3, _SAMPLES)[:, None]
        across, up = (self._view.low + shares * (self._view.high - self._view.low)).T
        grid = np.meshgrid(across, up[::-1])
        states = np.tile(state, (_SAMPLES, _SAMPLES, 1))
        states[..., self._indices[1]], states[..., self._indices[0]] = grid[1], grid[0]
        value = np.reshape(self._values(states.reshape(-1, len(state))), grid[0].shape)
        c = section(self._system, state, {self._names[1]: grid[1], self._names[0]: grid[0]})
        safe, free = (pixels_inside(self._down @ field.astype(np.float32) @ self._across) for field in (value, c))
        green, red = ((_SHADES * share.clip(0, 1) + 0.5).astype(np.intp) for share in (0.5 + safe / 3, 0.5 - free))
        canvas.paste(picture(_COLORS.take(red * (_SHADES + 1) + green, axis=0)), self._slice)
        canvas.box(self._slice, STEEL, 1)
        if snapshot.explanation:
            self._draw_paths(canvas, snapshot.explanation)
        at = self._view(state[self._indices].clip(self._view.low, self._view.high))
        canvas.disc(at, 7, WHITE)
        canvas.disc(at, 5, ROBOT)

    def _draw_values(self, canvas: Canvas, notes: Sequence[FilterNote]) -> None:
        values, area = np.array([note.value for note in notes]), self._plot
        # With nothing in sight, the gap is infinite.
        values = np.nan_to_num(values, posinf=values.max(where=np.isfinite(values), initial=1.0), neginf=0)
        view = Plane((0, min(values.min(), 0)), (MEMORY, max(values.max(), 1e-9)), area.inflate(0, -8), stretched=True)
        points, names = view(np.c_[np.arange(len(values)), values]), np.array([note.status.name for note in notes])
        for name in list(_STATUSES)[1:]:
            for start, stop in runs(names == name):
                width = max(1, round((stop - start) * area.width / MEMORY))
                canvas.box((points[start, 0], area.top, width, area.height), mix(_STATUSES[name][1], WHITE, 0.72))
        canvas.line(view([(0, 0), (MEMORY, 0)]), DANGER)
        canvas.line(points, INK, 2)
        reading = f"{notes[-1].value:.2f} {self._unit}".strip()
        canvas.text(reading, (area.right, area.top - 11), 13, MUTED, "midright", room=90)

    def _draw_controls(self, canvas: Canvas, note: FilterNote) -> None:
        for control, bar, *pair in zip(self._system.controls, self._bars, note.wanted, note.applied, strict=False):
            wanted, applied = (place(value, control, bar) for value in pair)
            canvas.box((min(wanted, applied), bar.top, abs(wanted - applied), bar.height), FILTERED)
            self._mark_wanted(canvas, wanted, bar.centery)
            canvas.disc((applied, bar.centery), 4, ROBOT)

    @staticmethod
    def _mark_wanted(canvas: Canvas, x: float, y: float) -> None:
        canvas.disc((x, y), 7, INK)
        canvas.disc((x, y), 5, WHITE)
