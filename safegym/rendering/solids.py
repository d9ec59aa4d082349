"""A shaded picture of any obstacle in space, made by marching rays through its constraint."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pygame

from safegym.arrays import Floats
from safegym.rendering.canvas import Canvas, picture
from safegym.rendering.palette import DANGER, FORBIDDEN, mix
from safegym.rendering.views import Camera

Clearance = Callable[[Any], Floats]
"""From points (3, ...) to a number that is negative inside an obstacle, and at best the distance to it."""
_LIGHT = np.array([-0.5, -0.55, 0.67])
_SUBPIXELS = np.c_[np.arange(8), 3 * np.arange(8) % 8] / 8 - 7 / 16
_OPACITY = 0.72
"""A robot behind an obstacle must still show."""


def _march(clearance: Clearance, eye: Floats, rays: Floats, near: Floats, far: Floats, extent: float) -> Floats:
    """The distance along each ray to its first obstacle between `near` and `far`, or infinity."""
    depth, active = np.full(len(near), np.inf), np.flatnonzero(near < far)
    at, stride = near[active], np.zeros(len(active))
    previous = np.ones(len(active))
    while len(active):
        gap = clearance(eye + at * rays[:, active])
        hit = gap <= 0
        depth[active[hit]] = at[hit] + stride[hit] * gap[hit] / (previous[hit] - gap[hit])
        going = ~hit & (at < far[active])
        active, at, previous = active[going], at[going], gap[going]
        # c need not be a distance, so strides are bounded.
        stride = np.minimum(np.clip(previous, extent / 150, extent / 16), far[active] - at + 1e-9)
        at = at + stride
    return depth


def _look(clearance: Clearance, low: Floats, high: Floats, camera: Camera, pixels: Floats) -> tuple[Floats, Floats]:
    """The colour with its opacity, (N, 4), and the depth of what is seen through each pixel."""
    eye, rays, extent = camera.eye[:, None], camera.rays(pixels), float((high - low).max())
    with np.errstate(divide="ignore"):
        planes = (low[:, None] - eye) / rays, (high[:, None] - eye) / rays
    entries = np.minimum(*planes)
    near = entries.max(0)
    depth = _march(clearance, eye, rays, near, np.maximum(*planes).min(0), extent)
    hit = np.flatnonzero(np.isfinite(depth))

    points, nudges = eye + depth[hit] * rays[:, hit], np.eye(3)[:, :, None] * extent / 1000
    normals = np.array([clearance(points + nudge) - clearance(points - nudge) for nudge in nudges])
    # Where the box cuts an obstacle, the cut takes the direction of the box's face.
    faces = -np.sign(rays[:, hit]) * (entries[:, hit] == near[hit])
    normals = np.where(depth[hit] == near[hit], faces, normals)
    light = (0.38 + 0.55 * _LIGHT @ (normals / (np.linalg.norm(normals, axis=0) + 1e-12))).clip(0, 1)[:, None]

    colors = np.tile([*DANGER, 0.0], (len(depth), 1))
    colors[hit, :3] = (1 - light) * 0.8 * np.array(DANGER) + light * np.array(mix(FORBIDDEN, DANGER, 0.12))
    colors[hit, 3] = 255 * _OPACITY
    return colors, depth


class Solids:
    """The obstacles within a box, as a translucent layer that knows what it hides."""

    def __init__(self, clearance: Clearance, low: Floats, high: Floats, camera: Camera, size: tuple[int, int]) -> None:
        pixels = np.indices(size, float).T
        colors, depth = _look(clearance, low, high, camera, pixels.reshape(-1, 2))
        image = colors.reshape(size[1], size[0], 4)
        # Only edges need more than one ray to a pixel.
        edges = np.hypot(*np.gradient(image[..., 1] + image[..., 3])) > 8
        finer = _look(clearance, low, high, camera, (pixels[edges][:, None] + _SUBPIXELS).reshape(-1, 2))[0]
        image[edges] = finer.reshape(-1, len(_SUBPIXELS), 4).mean(1)
        layer = picture(image)
        self._area: pygame.Rect = layer.get_bounding_rect()
        self._image, self._depth, self._camera = layer.subsurface(self._area), depth.reshape(size[::-1]), camera

    def draw(self, canvas: Canvas) -> None:
        canvas.paste(self._image, self._area)

    def hide(self, points: Floats) -> Any:
        """Whether each point is behind an obstacle, or in one."""
        last = np.array(self._depth.shape[::-1]) - 1
        x, y = np.fmin(np.fmax(self._camera(points), 0), last).round().astype(int).T
        return self._depth[y, x] < self._camera.distance(points)
