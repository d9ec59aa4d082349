"""From the world to pixels: a flat view, and a camera."""

import itertools
import math
from typing import Any

import numpy as np
import pygame
from numpy.typing import ArrayLike

from safegym.arrays import Floats


def ticks(low: float, high: float, most: int = 10) -> Floats:
    """Round numbers in the range."""
    decade = 10 ** math.floor(math.log10((high - low) / most))
    step = next(decade * factor for factor in (1, 2, 5, 10) if (high - low) / (decade * factor) <= most)
    return step * np.arange(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)


def turned(points: ArrayLike, angle: float) -> Floats:
    """Planar points, turned anticlockwise about the origin."""
    cos, sin = np.cos(angle), np.sin(angle)
    return np.asarray(points) @ np.array([[cos, sin], [-sin, cos]])


def corners(low: ArrayLike, high: ArrayLike) -> Floats:
    """A box's corners, with the last axis changing fastest."""
    return np.array(list(itertools.product(*np.transpose([low, high]))))


class Plane:
    """Shows the rectangle from `low` to `high` in the middle of an area, y up; to one scale unless `stretched`."""

    def __init__(self, low: ArrayLike, high: ArrayLike, area: pygame.Rect, stretched: bool = False) -> None:
        self.low, self.high = np.asarray(low, float), np.asarray(high, float)
        scales = np.array(area.size) / (self.high - self.low)
        self.scale = float(scales.min())
        """Pixels per unit of length."""
        self._gain = (scales if stretched else np.full(2, self.scale)) * (1, -1)
        self._origin = area.center - self._gain * (self.low + self.high) / 2
        (left, bottom), (right, top) = self([self.low, self.high]).round().tolist()
        self.area = pygame.Rect(left, top, right - left, bottom - top)

    def __call__(self, points: ArrayLike) -> Floats:
        return self._origin + self._gain * np.asarray(points)

    def grid(self) -> tuple[Floats, Floats]:
        """The world's x (1, width) and y (height, 1) at each pixel of `area`."""
        x = (np.arange(self.area.left, self.area.right) - self._origin[0]) / self._gain[0]
        y = (np.arange(self.area.top, self.area.bottom) - self._origin[1]) / self._gain[1]
        return x[None], y[:, None]


class Camera:
    """Shows the box from `low` to `high` in perspective, z up, from a direction given in degrees."""

    def __init__(self, low: Floats, high: Floats, area: pygame.Rect, azimuth: float, elevation: float) -> None:
        around, above = np.radians([azimuth, elevation])
        back = np.array([np.cos(above) * np.cos(around), np.cos(above) * np.sin(around), np.sin(above)])
        right = np.array([-np.sin(around), np.cos(around), 0.0])
        self.eye = (low + high) / 2 + 1.7 * np.linalg.norm(high - low) * back
        self._axes = np.array([right, np.cross(right, back), -back])
        self._focal, self._center = 1.0, np.zeros(2)
        outline = self(corners(low, high))
        self._focal = float((area.size / np.ptp(outline, axis=0)).min())
        self._center = area.center - self._focal * (outline.min(0) + outline.max(0)) / 2

    def __call__(self, points: ArrayLike) -> Floats:
        seen = (np.asarray(points) - self.eye) @ self._axes.T
        return self._center + self._focal * seen[..., :2] / np.maximum(seen[..., 2:], 1e-6)

    def distance(self, points: ArrayLike) -> Any:
        return np.linalg.norm(np.asarray(points) - self.eye, axis=-1)

    def scale(self, point: ArrayLike) -> float:
        """Pixels per unit of length at this point."""
        return self._focal / float(self.distance(point))

    def rays(self, pixels: Floats) -> Floats:
        """The unit directions, (3, N), through pixels (N, 2)."""
        rays = self._axes.T @ np.c_[(pixels - self._center) / self._focal, np.ones(len(pixels))].T
        return rays / np.linalg.norm(rays, axis=0)
