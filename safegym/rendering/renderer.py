"""A whole frame: the title, the scene, the legend, the filter's panel and the banner."""

from collections.abc import Callable

import numpy as np
import pygame
from numpy.typing import NDArray

from safegym.rendering import panel
from safegym.rendering.canvas import Canvas
from safegym.rendering.episode import Size, Snapshot, Values
from safegym.rendering.palette import BACKUP, DANGER, FILTERED, FORBIDDEN, GRID, INK, MUTED, PAPER, WHITE
from safegym.rendering.scene import Key, Scene

WIDTH, HEIGHT = 640, 480
_HEADER, _FOOTER = 38, 30


def _draw_key(canvas: Canvas, key: Key, x: int, y: int) -> None:
    match key.shape:
        case "disc":
            canvas.disc((x + 9, y), 6, key.color)
        case "patch":
            canvas.box((x + 2, y - 7, 14, 14), FORBIDDEN)
            canvas.box((x + 2, y - 7, 14, 14), key.color, 2)
        case "line":
            canvas.line([(x, y), (x + 16, y)], key.color, 3)
        case "dots":
            for offset in (2, 8, 14):
                canvas.disc((x + offset, y), 2, key.color)
        case "arrow":
            canvas.arrow((x, y), (x + 17, y), key.color)
        case "target":
            canvas.target((x + 9, y), key.color, 8)


class Renderer:
    """It keeps nothing of an episode, so one serves every row of a vector env."""

    def __init__(self, make_scene: Callable[[Size], Scene], values: Values | None) -> None:
        height = HEIGHT - _HEADER - _FOOTER
        self._area = pygame.Rect(0, _HEADER, WIDTH if values is None else WIDTH - panel.WIDTH, height)
        self._side = pygame.Rect(self._area.right, 0, panel.WIDTH, HEIGHT - _FOOTER)
        self._scene = make_scene(self._area.size)
        self._panel = None if values is None else panel.Panel(self._scene, values, self._side.height)
        self._canvas, self._backdrop = (Canvas(pygame.Surface((WIDTH, HEIGHT), depth=32)) for _ in range(2))
        self._keys: list[Key] = []
        self._draw_backdrop(self._backdrop)

    def _draw_backdrop(self, canvas: Canvas) -> None:
        canvas.box((0, 0, WIDTH, HEIGHT), WHITE)
        canvas.box(self._area, PAPER)
        self._scene.draw_backdrop(canvas.part(self._area))
        canvas.box((0, _HEADER - 1, self._area.width, 1), GRID)
        canvas.box((0, self._area.bottom, WIDTH, 1), GRID)
        canvas.text(self._scene.title, (12, _HEADER / 2), 19, room=self._area.width - 116)
        if self._panel is not None:
            self._panel.draw_backdrop(canvas.part(self._side))

    def frame(self, snapshot: Snapshot) -> NDArray[np.uint8]:
        keys = self._scene.legend(snapshot) + [Key("filter acted", FILTERED, "line")] * (self._panel is not None)
        if keys != self._keys:
            self._draw_legend(keys)
        canvas = self._canvas
        canvas.paste(self._backdrop.surface)
        canvas.text(f"t = {snapshot.seconds:.2f} s", (self._area.right - 96, _HEADER / 2), 15, MUTED)
        self._scene.draw(canvas.part(self._area), snapshot)
        if self._panel is not None:
            self._panel.draw(canvas.part(self._side), snapshot)
        if snapshot.violated or snapshot.outside:
            self._draw_banner(snapshot)
        frame = np.empty((HEIGHT, WIDTH, 3), np.uint8)
        pygame.image.frombuffer(frame.data, (WIDTH, HEIGHT), "RGB").blit(canvas.surface)
        return frame

    def _draw_legend(self, keys: list[Key]) -> None:
        self._keys, canvas, y = keys, self._backdrop, HEIGHT - _FOOTER // 2
        for size in range(15, 8, -1):
            canvas.box((0, HEIGHT - _FOOTER + 1, WIDTH, _FOOTER), WHITE)
            x = 10
            for key in keys:
                _draw_key(canvas, key, x, y)
                x = canvas.text(key.label, (x + 22, y), size, INK).right + size
            if x <= WIDTH + size / 2:
                break

    def _draw_banner(self, snapshot: Snapshot) -> None:
        """It takes the title's place, so as to hide nothing of what happened."""
        word, color = ("CRASH", DANGER) if snapshot.violated else ("OUT OF DOMAIN", BACKUP)
        canvas, right = self._canvas, self._area.right
        canvas.box((0, 0, right, _HEADER + 2), color)
        canvas.box(self._area, color, 5)
        left = canvas.text(word, (12, 22), 30 if snapshot.violated else 22, WHITE).right + 12
        canvas.text(self._scene.ending(snapshot), (left, 12), 14, WHITE, room=right - left - 6)
        canvas.text(f"at t = {snapshot.seconds:.2f} s", (left, 29), 14, WHITE)
