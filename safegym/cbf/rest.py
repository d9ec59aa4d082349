"""Where a plant can rest: a linear controller about an equilibrium, and the terminal set that it never leaves.

A chart gives the state's offset z from the equilibrium. Some offsets may be free, such as a position: the plant rests
wherever they are, so they have no part in the controller or in the distance d = ‖shape·z‖. The terminal set is

    d ≤ 1  and  c − drift·d ≥ clearance.

If each period shrinks d, and lowers c by no more than `drift` times that, then neither condition can cease to hold.
"""

from typing import Any, Self

import numpy as np
import pydantic

from safegym.arrays import Floats
from safegym.codegen import executors
from safegym.codegen.programs import Program
from safegym.systems.plant import compile_plant
from safegym.systems.quantities import NonNegative, Positive
from safegym.systems.system import System

_NUDGE = 1e-6
_ANCHORS, _SAMPLES, _WORST, _CLIMBS = 48, 4000, 40, 4
_SHRINK, _SHRINKS = 0.7, 24
_LEAST_DISTANCE = 1e-3
_ALLOWANCE = 1.2
"""The two conditions are shown by a search, so the set is this much smaller, and the drift larger, than it found."""


class Rest(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The controller's normalised control is ``action − gain·z``."""

    chart: Program
    """z, from the state followed by the equilibrium."""
    state: tuple[float, ...]
    action: tuple[float, ...]
    gain: tuple[tuple[float, ...], ...]
    shape: tuple[tuple[float, ...], ...]
    drift: NonNegative
    travel: NonNegative = 0.0
    """The same for the way that a body covers: from within the set, it moves no further than this times d."""
    period: Positive
    """The control period for which the terminal set holds."""
    is_reached: bool = True
    """False if the nearest of a few choices chatters about the equilibrium, so that there is no terminal set."""

    @pydantic.model_validator(mode="after")
    def _fits_together(self) -> Self:
        size = len(self.chart.results)
        sizes = np.shape(self.gain), np.shape(self.shape), 2 * len(self.state)
        if sizes != ((len(self.action), size), (size, size), self.chart.states):
            raise ValueError("the rest point's parts differ in size")
        return self

    @property
    def regulated(self) -> Any:
        return np.any(self.shape, 0)

    def offsets(self, x: Floats) -> Floats:
        return offsets(self.chart, np.array(self.state), x)

    def distance(self, x: Floats) -> Floats:
        return np.linalg.norm(self.offsets(x) @ np.transpose(self.shape), axis=-1)


def offsets(chart: Program, rest: Floats, x: Floats) -> Floats:
    components = np.moveaxis(x, -1, 0)
    return executors.stack(executors.load(chart.source("chart"), "numpy").chart([*components, *rest]), components[0])


def tangents(system: System, chart: Program, rest: Floats, x: Floats) -> Floats:
    """The chart's Jacobians at states, (N, nz, nx)."""
    nudges = np.diag(_NUDGE * (system.region.high - system.region.low))
    ahead, behind = (offsets(chart, rest, system.region.normalised(x[:, None] + way)) for way in (nudges, -nudges))
    return (ahead - behind).transpose(0, 2, 1) / (2 * nudges.diagonal())


def anchors(system: System, rest: Rest, rng: np.random.Generator) -> Floats:
    """Safe states at distance 0, with their free offsets anywhere, a little beyond the domain too."""
    region, regulated = system.region, rest.regulated
    x = region.sample(20 * _ANCHORS, rng)
    x += (x - (region.low + region.high) / 2) * region.can_leave * rng.uniform(0, 0.5, (len(x), 1))
    for _ in range(8 if regulated.any() else 0):
        slopes = tangents(system, rest.chart, np.array(rest.state), x)[:, regulated]
        x = region.normalised(x - (np.linalg.pinv(slopes, 1e-6) @ rest.offsets(x)[:, regulated, None])[..., 0])
    return x[(rest.distance(x) < 1e-3 * _LEAST_DISTANCE) & (system.c(x) > 0)][:_ANCHORS]


class _Trial:
    """One period of the controller from points z of the unit ball, each about an anchor."""

    def __init__(self, system: System, rest: Rest, period: float, rng: np.random.Generator) -> None:
        self._system, self._rest, self._rng = system, rest, rng
        self._plant, self.anchors = compile_plant(system.equations, system.stepping(period)), anchors(system, rest, rng)
        slopes = np.array(rest.shape) @ tangents(system, rest.chart, np.array(rest.state), self.anchors)
        self._moves = np.linalg.pinv(slopes, 1e-9)

    def _measure(self, anchor: Any, points: Floats) -> tuple[Floats, Floats, Floats]:
        """By what share d grew; and for each unit that d fell, how far c did, and how far a body moved."""
        system, rest, controls = self._system, self._rest, self._system.control_set
        x = system.region.settled(self.anchors[anchor] + (self._moves[anchor] @ points[..., None])[..., 0])
        before, c, where = rest.distance(x), system.c(x), x[:, system.region.position]
        u = controls.drawn_in(rest.action - rest.offsets(x) @ np.transpose(rest.gain))
        least = self._plant.hold(x, controls.nearest(u) if controls.is_finite and rest.is_reached else u)
        after, counts = rest.distance(x), (c > 0) & (before > _LEAST_DISTANCE * 1e-3)
        growth, fall = np.nan_to_num([after / before - 1, (c - least) / (before - after)], nan=np.inf)
        way = np.nan_to_num(np.linalg.norm(x[:, system.region.position] - where, axis=1) / (before - after), nan=np.inf)
        return np.where(counts, growth, -1.0), np.where(counts, fall, 0.0), np.where(counts, way, 0.0)

    @np.errstate(all="ignore")
    def worst(self, radius: float, measure: int) -> float:
        """The greatest of one measure within a distance, climbed to from the worst of many samples."""
        rng, regulated = self._rng, self._rest.regulated
        anchor, points = rng.integers(len(self.anchors), size=_SAMPLES), rng.standard_normal((_SAMPLES, len(regulated)))
        points *= regulated * np.minimum(_LEAST_DISTANCE ** rng.uniform(-1, 1, (_SAMPLES, 1)), 1) * radius
        for climb in range(_CLIMBS + 1):
            points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True) / radius, 1)
            values = self._measure(anchor, points)[measure]
            if measure == 0 and values.max() >= 0:
                break
            kept = values.argsort()[-_WORST:].repeat(_SAMPLES // _WORST // 4)
            anchor, points = anchor[kept], points[kept]
            reach = np.linalg.norm(points, axis=1, keepdims=True) * 0.3 * 0.6**climb
            points = points + reach * regulated * rng.standard_normal(points.shape) * (rng.random(reach.shape) > 0.1)
        return float(values.max())


def certified(system: System, rest: Rest, period: float) -> Rest | None:
    """The rest point with the largest terminal set within its own that holds at this period; None if none does."""
    trial = _Trial(system, rest, period, np.random.default_rng(0))
    if not len(trial.anchors):
        return None
    for size in _SHRINK ** np.arange(_SHRINKS):
        if trial.worst(_ALLOWANCE * size, 0) < 0:
            drift = _ALLOWANCE * max(trial.worst(size, 1), 0.0) * size
            shape = tuple(map(tuple, (np.array(rest.shape) / size).tolist()))
            travel = _ALLOWANCE * trial.worst(size, 2) * size if system.body else 0.0
            found = {"shape": shape, "drift": float(drift), "travel": float(travel), "period": period}
            return rest.model_copy(update=found)
    return None
