"""The set of controls that a plant accepts: a box, a convex polytope within one, or a few choices."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from safegym.systems import projection
from safegym.systems.variables import Control

MAX_VERTICES = 1024
"""The search expands every vertex at every level, so its cost grows with their number."""
MAX_CONTROLS = 10
TOLERANCE = 1e-9
_MOST_HULL_CONTROLS = 4
"""With more, the hull of some choices can have millions of faces. It only guides the search for a rest point."""


@dataclass(frozen=True)
class Polytope:
    """The controls u with ``matrix @ u <= bounds``, in physical units. The controls' own limits apply as well."""

    matrix: tuple[tuple[float, ...], ...]
    bounds: tuple[float, ...]

    @classmethod
    def from_inequalities(cls, matrix: ArrayLike, bounds: ArrayLike) -> Polytope:
        """The controls with ``matrix @ u <= bounds``."""
        rows, limits = _table(matrix, "inequalities"), np.asarray(bounds, dtype=float)
        if limits.shape != (len(rows),) or not np.isfinite(limits).all():
            raise ValueError(f"{len(rows)} inequalities need as many finite bounds, got {limits}")
        if not np.abs(rows).sum(1).all():
            raise ValueError("each inequality needs a coefficient other than zero")
        return cls(tuple(map(tuple, rows.tolist())), tuple(limits.tolist()))

    @classmethod
    def from_vertices(cls, vertices: ArrayLike) -> Polytope:
        """The convex hull of the given controls."""
        from scipy.spatial import ConvexHull

        points = _table(vertices, "vertices")
        if np.linalg.matrix_rank(points - points[0]) < points.shape[1]:
            raise ValueError("the control vertices enclose no volume; drop a control that depends on the others")
        if points.shape[1] == 1:
            return cls.from_inequalities([[1.0], [-1.0]], [points.max(), -points.min()])
        faces = _distinct(ConvexHull(points).equations)
        return cls.from_inequalities(faces[:, :-1], -faces[:, -1])


def _table(values: ArrayLike, name: str) -> NDArray[np.float64]:
    table = np.asarray(values, dtype=float)
    if table.ndim != 2 or not table.size or not np.isfinite(table).all():
        raise ValueError(f"control {name} must be rows of finite numbers with one column for each control")
    if len(table) > MAX_VERTICES or table.shape[1] > MAX_CONTROLS:
        raise ValueError(f"control {name} of shape {table.shape} pass the limit of {MAX_VERTICES} by {MAX_CONTROLS}")
    return table


def _distinct(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    return rows[np.unique(rows.round(9) + 0.0, axis=0, return_index=True)[1]]


class ControlSet:
    """A system's controls. Normalised controls, or actions, map the box of limits to [−1, 1]."""

    def __init__(
        self, controls: Sequence[Control], polytope: Polytope | None, choices: ArrayLike | None = None
    ) -> None:
        if len(controls) > MAX_CONTROLS:
            raise ValueError(f"{len(controls)} controls pass the limit of {MAX_CONTROLS} ({MAX_VERTICES} vertices)")
        self.low = np.array([control.low for control in controls])
        self.high = np.array([control.high for control in controls])
        self.middle, self.half_range = (self.high + self.low) / 2, (self.high - self.low) / 2
        self.kind = projection.FINITE if choices is not None else projection.POLYTOPE if polytope else projection.BOX
        self.is_box, self.is_finite = self.kind == projection.BOX, self.kind == projection.FINITE
        self.faces, self.offsets = np.empty((0, len(controls))), np.empty(0)
        """``faces @ action <= offsets``: what the polytope, or the hull of the choices, adds to the box."""
        if choices is not None:
            self._list(choices, controls, polytope)
        elif polytope is None:
            self.vertices = np.array(list(itertools.product(*zip(self.low, self.high, strict=True))))
        else:
            self._cut(polytope)
        self.vertices.flags.writeable = False

    def _list(self, choices: ArrayLike, controls: Sequence[Control], polytope: Polytope | None) -> None:
        if polytope is not None:
            raise ValueError("choices already say which controls exist, so leave out control_polytope")
        try:
            given = np.array(choices, float)
        except TypeError, ValueError:
            given = np.empty(0)
        # A single control's choices need no brackets of their own.
        self.vertices = _table(given[:, None] if given.ndim == len(controls) == 1 else given, "choices")
        if self.vertices.shape[1] != len(controls):
            raise ValueError(
                f"each of the choices needs {len(controls)} numbers, one for each control; got {choices!r}"
            )
        if len(np.unique(self.vertices, axis=0)) < max(2, len(self.vertices)):
            raise ValueError(f"choices must be at least two, and all different; got {choices!r}")
        for row, j in np.argwhere((self.vertices < self.low) | (self.vertices > self.high)):
            raise ValueError(
                f"choices[{row}] has {controls[j].name}={self.vertices[row, j]:g}, beyond its limits of "
                f"{self.low[j]:g} to {self.high[j]:g}"
            )
        actions = self.to_action(self.vertices)
        if len(controls) <= _MOST_HULL_CONTROLS and np.linalg.matrix_rank(actions - actions[0]) == len(controls):
            hull = Polytope.from_vertices(actions)
            self.faces, self.offsets = np.array(hull.matrix), np.array(hull.bounds)

    def _cut(self, polytope: Polytope) -> None:
        from scipy.optimize import linprog
        from scipy.spatial import HalfspaceIntersection

        matrix, count = np.array(polytope.matrix), len(self.low)
        if matrix.shape[1] != count:
            raise ValueError(f"control_polytope has {matrix.shape[1]} columns, but the system has {count} controls")
        if count == 1:
            raise ValueError("a single control needs no control_polytope: give its range in Control(name, low, high)")
        lengths = np.linalg.norm(matrix * self.half_range, axis=1)
        self.faces = matrix * self.half_range / lengths[:, None]
        self.offsets = (np.array(polytope.bounds) - matrix @ self.middle) / lengths
        faces = np.vstack([self.faces, np.eye(count), -np.eye(count)])
        offsets = np.r_[self.offsets, np.ones(2 * count)]
        # The centre of the largest ball inside, from which Qhull finds the corners.
        ball = linprog(np.r_[np.zeros(count), -1], np.c_[faces, np.ones(len(faces))], offsets, bounds=(None, None))
        if ball.x[-1] < 1e-6:
            raise ValueError("control_polytope leaves no volume within the controls' limits")
        corners = _distinct(HalfspaceIntersection(np.c_[faces, -offsets], ball.x[:-1]).intersections)
        if len(corners) > MAX_VERTICES:
            raise ValueError(f"control_polytope has {len(corners)} vertices, past the limit of {MAX_VERTICES}")
        self.vertices = self.to_control(corners.round(12)).clip(self.low, self.high)

    def scaling(self, normalized: bool) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The offset and the gain that make an env's actions controls: offset + gain·action."""
        return (self.middle, self.half_range) if normalized else (np.zeros_like(self.low), np.ones_like(self.low))

    def to_control(self, action: ArrayLike) -> NDArray[np.float64]:
        return self.middle + self.half_range * np.asarray(action, dtype=float)

    def to_action(self, control: ArrayLike) -> NDArray[np.float64]:
        return (np.asarray(control, dtype=float) - self.middle) / self.half_range

    def reduced_vertices(self, reserve: float) -> NDArray[np.float64]:
        """The vertices, drawn towards their mean by the share `reserve`."""
        return self.vertices + reserve * (self.vertices.mean(0) - self.vertices)

    def nearest(self, controls: NDArray[np.float64]) -> NDArray[np.float64]:
        """The nearest allowed control to each row, by distance between actions. An allowed row is unchanged."""
        nearest = controls.clip(self.low, self.high)
        if not self.is_box:
            projection.project_rows(self.compiled, projection.new_problem(self.compiled, 0), nearest)
        return nearest

    def drawn_in(self, actions: NDArray[np.float64], reserve: float = 0.0) -> NDArray[np.float64]:
        """Each row of actions as a control in the set, or in the hull of its choices: see `projection.draw_in`."""
        controls = np.array(actions, float, order="C")
        projection.draw_rows_in(self.compiled, reserve, controls)
        return controls

    def spread_vertices(self, count: int) -> NDArray[np.float64]:
        """About `count` vertices that lie far apart, and between them reach both limits of every control."""
        actions, chosen = self.to_action(self.vertices), [0]
        at_limit = np.c_[actions <= actions.min(0) + TOLERANCE, actions >= actions.max(0) - TOLERANCE]
        while (missing := ~at_limit[chosen].any(0)).any() or len(chosen) < min(count, len(actions)):
            distances = np.linalg.norm(actions[:, None] - actions[chosen], axis=2).min(1)
            chosen.append(int(np.lexsort((distances, at_limit[:, missing].sum(1)))[-1]))
        return self.vertices[sorted(chosen)]

    @functools.cached_property
    def compiled(self) -> projection.Controls:
        limits, vertices = np.array([self.low, self.high]), np.array(self.vertices)
        return projection.Controls(self.kind, limits, vertices, vertices.mean(0), np.c_[-self.faces, self.offsets])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "compiled"}
