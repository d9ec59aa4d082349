"""Antialiased shapes and plain text, in pixels: x to the right, y down."""

import functools
from typing import Any

import numpy as np
import pygame
from numpy.typing import ArrayLike

from safegym.arrays import Floats
from safegym.rendering.palette import INK, WHITE, Color

_FAR = 4000.0
"""pygame walks every row of a shape, so a runaway state must not reach it."""
_FINER = 3
"""Text is set larger and scaled down: at its own size the font spaces its letters unevenly."""


def _pixels(points: Any) -> Floats:
    return np.fmin(np.fmax(points, -_FAR), _FAR)


@functools.cache
def _font(size: int) -> pygame.font.Font:
    pygame.font.init()
    return pygame.font.Font(pygame.font.get_default_font(), size)


@functools.lru_cache(maxsize=512)
def _lettering(text: str, size: int, color: Color) -> pygame.Surface:
    text = "".join(letter if letter.isprintable() else " " for letter in text) or " "
    try:
        large = _font(_FINER * size).render(text, True, color)
    except pygame.error:
        # Fonts die when another env shuts pygame down.
        _font.cache_clear()
        large = _font(_FINER * size).render(text, True, color)
    return pygame.transform.smoothscale_by(large, 1 / _FINER)


def picture(colors: Any) -> pygame.Surface:
    """A surface from a (height, width, 3 or 4) array of values up to 255."""
    height, width, channels = colors.shape
    data = np.ascontiguousarray(colors, np.uint8).tobytes()
    return pygame.image.frombytes(data, (width, height), "RGB" if channels == 3 else "RGBA")


class Canvas:
    def __init__(self, surface: pygame.Surface) -> None:
        self.surface = surface

    def part(self, area: pygame.Rect) -> Canvas:
        """A canvas over this area, with its origin at the area's corner."""
        return Canvas(self.surface.subsurface(area))

    def paste(self, image: pygame.Surface, corner: Any = (0, 0)) -> None:
        self.surface.blit(image, corner)

    def box(self, area: Any, color: Color, width: int = 0, rounding: int = 0) -> None:
        """A rectangle (left, top, width, height): filled, or its outline if that has a `width`."""
        pygame.draw.rect(self.surface, color, area, width, rounding)

    def disc(self, center: ArrayLike, radius: float, color: Color, width: int = 0) -> None:
        pygame.draw.aacircle(self.surface, color, _pixels(center).round().tolist(), min(radius, _FAR), width)

    def polygon(self, points: ArrayLike, color: Color, outline: Color | None = None) -> None:
        corners = _pixels(points).round().tolist()
        pygame.draw.polygon(self.surface, color, corners)
        pygame.draw.aalines(self.surface, outline or color, True, corners)

    def line(self, points: ArrayLike, color: Color, width: float = 1) -> None:
        """A line through any number of points."""
        path = _pixels(points)
        if len(path) > 2:
            # pygame leaves gaps between segments that are shorter than a pixel.
            travelled = np.abs(path[1:] - path[:-1]).sum(1).cumsum() // 4
            path = path[np.concatenate([[True], travelled[1:] > travelled[:-1], [True]])]
        if len(path) < 2:
            return
        if width <= 1:
            self._strand(path, color)
            return
        padded = np.concatenate([path[:1], path, path[-1:]])
        along = padded[2:] - padded[:-2]
        across = along[:, ::-1] * (1, -1) / (np.hypot(*along.T)[:, None] + 1e-9)
        strands = int(1.5 * width)
        for strand in range(strands):
            offset = (width - 1) * (strand / (strands - 1) - 0.5)
            self._strand(path + offset * across, color)

    def _strand(self, path: Floats, color: Color) -> None:
        # Given only two points, aalines reads a third from beyond its memory, and frames then differ from run to run.
        if len(path) == 2:
            pygame.draw.aaline(self.surface, color, *path.tolist())
        else:
            pygame.draw.aalines(self.surface, color, False, path.tolist())

    def rod(self, start: ArrayLike, end: ArrayLike, color: Color, width: float) -> None:
        """A thick line with round ends."""
        a, b = _pixels([start, end])
        across = (b - a)[::-1] * (1, -1) * (width - 1) / 2 / (np.hypot(*(b - a)) + 1e-9)
        self.polygon([a + across, b + across, b - across, a - across], color)
        self.disc(a, width / 2, color)
        self.disc(b, width / 2, color)

    def dashes(self, start: ArrayLike, end: ArrayLike, color: Color, width: float = 1) -> None:
        a, b = _pixels([start, end])
        for dash in np.linspace(a, b, 2 * int(np.hypot(*(b - a)) / 11) + 2).reshape(-1, 2, 2):
            self.line(dash, color, width)

    def arrow(self, start: ArrayLike, end: ArrayLike, color: Color, width: float = 3) -> None:
        a, b = _pixels([start, end])
        if (length := np.hypot(*(b - a))) > 3:
            head = (b - a) / length * min(3.5 * width, length)
            wing = head[::-1] * (0.55, -0.55)
            self.line([a, b - head], color, width)
            self.polygon([b, b - head + wing, b - head - wing], color)

    def target(self, center: ArrayLike, color: Color, radius: float = 11) -> None:
        for share, ring in ((1.0, color), (0.72, WHITE), (0.4, color)):
            self.disc(center, share * radius, ring)

    def text(
        self, text: str, at: Any, size: int = 13, color: Color = INK, anchor: str = "midleft", room: float = _FAR
    ) -> pygame.Rect:
        """Write with the `anchor` of the text's rectangle `at` a point, shortened to `room` pixels if need be."""
        image = _lettering(text, size, color)
        while image.get_width() > room and text:
            text = text[: min(len(text) - 1, int(len(text) * room / image.get_width()))]
            image = _lettering(text + "…", size, color)
        area = image.get_rect(**{anchor: _pixels(at).round().tolist()})
        self.paste(image, area)
        return area
