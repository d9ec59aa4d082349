"""Choose a body's manoeuvres by what they save in random encounters, and measure what its errors do to their paths."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize

from safegym.arrays import Flags, Floats
from safegym.cbf.backups import new_rollouts
from safegym.cbf.frozen import FrozenCBF
from safegym.cbf.repertoire import Growth, Manoeuvre, Repertoire
from safegym.filters.assembly import rollout_check
from safegym.filters.course import coarse_periods, route
from safegym.filters.paths import LEAST_C, new_paths, trace_rows
from safegym.systems.equations import significant
from safegym.systems.sensitivity import prediction_error
from safegym.training.failures import EmptySetError

_STATES, _ENCOUNTERS, _TUBE_ROLLOUTS = 2000, 192, 1500
_MOST_STOPS, _MOST_ESCAPES, _PAIRED = 4, 8, 4
_WORTHWHILE = 0.015
"""A manoeuvre must save this share of the encounters that the others lose."""
_SHIFTS = 0.4, 0.9
_LONGEST_PERIODS, _COVERED = 80, 0.995
_GAP_OF_RADIUS, _GAP_OF_LENGTH = 0.04, 0.005


class _Traced(NamedTuple):
    points: Floats
    """(N, steps, 4). After a path's end, its last point repeats."""
    ends: np.ndarray
    is_good: Flags
    """Whether it came to rest within the system's own constraint."""


class _Chooser:
    def __init__(self, cbf: FrozenCBF, rng: np.random.Generator) -> None:
        assert cbf.system.body and cbf.policy and cbf.policy.rest
        self.cbf, self.system, self.rng, self.rest = cbf, cbf.system.extended, rng, cbf.policy.rest
        self.model, self.radius, self.dt = rollout_check(cbf).check.model, cbf.system.body.radius, cbf.tuning.dt
        self.plain = Manoeuvre(shift=(0.0,) * len(self.system.states), override=(None,) * len(self.system.controls))

    def trace(self, plan: Floats, x: Floats, steps: int = 0, errors: tuple[Floats, Floats] | None = None) -> _Traced:
        way, work = route(self.cbf, self.model, self.cbf.tuning, [plan]), new_rollouts(self.model, *x.shape)
        paths, work.x[:] = (
            new_paths(dataclasses.replace(way, steps=max(way.steps, steps)), len(x), len(self.system.controls)),
            x,
        )
        if errors:
            work.errors[:], work.moves.shift[:] = errors
        trace_rows(self.model, way, work, paths, len(x), self.cbf.tuning.reserve, steps)
        kept = np.minimum(np.arange(paths.ends.max() + 1), paths.ends[:, None])
        points = np.take_along_axis(paths.points, kept[..., None], 1)
        is_clear = points[:, 1:, LEAST_C].min(1) >= self.cbf.tuning.clearance
        return _Traced(points, paths.ends, is_clear & np.isfinite(paths.remaining))

    def directions(self, count: int) -> Floats:
        unit = self.rng.standard_normal((count, 3)) * (np.arange(3) < len(self.system.region.position))
        return unit / np.linalg.norm(unit, axis=1, keepdims=True)

    def clears(self, path: _Traced, centres: Floats, velocities: Floats) -> Flags:
        """Whether each path keeps clear of its own ball, for ever."""
        offsets = (
            centres[:, None]
            + velocities[:, None] * self.dt * np.arange(path.points.shape[1])[:, None]
            - path.points[..., :3]
        )
        later = (-np.sum(offsets[:, -1] * velocities, 1) / (np.square(velocities).sum(1) + 1e-300)).clip(min=0)
        passing = np.linalg.norm(offsets[:, -1] + later[:, None] * velocities, axis=1)
        return path.is_good & (np.minimum(np.linalg.norm(offsets, axis=2).min(1), passing) > 1.5 * self.radius)

    def overrides(self, shares: Sequence[float]) -> list[Manoeuvre]:
        controls, count = self.system.control_set, len(self.system.controls)
        held = [
            (j, float(controls.to_control([way * share] * count)[j]))
            for j in range(count)
            for share in shares
            for way in (-1, 1)
        ]
        return [
            self.plain.model_copy(update={"override": tuple(u if k == j else None for k in range(count))})
            for j, u in held
        ]

    def shifts(self) -> list[Manoeuvre]:
        """Steady motions: each of the user's states that the backup brings to rest, part of the way to each end."""
        region, rest, found = self.system.region, np.array(self.rest.state), []
        for i in range(len(self.cbf.system.states)):
            for end, share in itertools.product((region.low[i], region.high[i]), _SHIFTS):
                shift = (np.arange(len(rest)) == i) * share * (end - rest[i])
                if i not in region.quaternion + region.angles and self.rest.distance(rest + shift) > 1e-6:
                    found.append(self.plain.model_copy(update={"shift": tuple(shift.tolist())}))
        return found


def _joined(a: Manoeuvre, b: Manoeuvre) -> Manoeuvre | None:
    """Both at once, if they do not clash."""
    overrides = list(zip(a.override, b.override, strict=True))
    if np.multiply(a.shift, b.shift).any() or any(None not in pair for pair in overrides):
        return None
    return Manoeuvre(
        shift=tuple(np.add(a.shift, b.shift).tolist()), override=tuple(u if v is None else v for u, v in overrides)
    )


def _cover(saves: dict[Manoeuvre, Flags], most: int) -> list[Manoeuvre]:
    """Greedily, those that save the most encounters that are still lost."""
    chosen: list[Manoeuvre] = []
    while saves and len(chosen) < most:
        best = max(saves, key=lambda one: saves[one].sum())
        if saves[best].mean() < _WORTHWHILE:
            break
        chosen.append(best)
        saves = {one: saved & ~saves[best] for one, saved in saves.items()}
    return chosen


def _stops(chooser: _Chooser, x: Floats) -> list[Manoeuvre]:
    """The encounters are with a ball near the end of the plain stop."""
    plain = chooser.trace(chooser.plain.row(np.inf), x)
    centres = plain.points[:, -1, :3] + 1.5 * chooser.radius * chooser.rng.random(
        (len(x), 1)
    ) ** 0.5 * chooser.directions(len(x))
    candidates = chooser.overrides([1.0, 0.5])
    paths = {one: chooser.trace(one.row(np.inf), x) for one in candidates}
    # One that seldom comes to rest would cost a whole horizon at every call.
    saves = {
        one: chooser.clears(path, centres, 0 * centres) for one, path in paths.items() if path.is_good.mean() > 0.5
    }
    return [chooser.plain, *_cover(saves, _MOST_STOPS)]


def _escapes(chooser: _Chooser, x: Floats, speed: float, longest: int) -> list[Manoeuvre]:
    """The encounters are with a ball that would run over the resting robot, a wall to leave, and its own constraint."""
    system, rng, count = chooser.system, chooser.rng, len(x)
    # Half of them start from nearly at rest.
    rest, is_free = (
        np.array(chooser.rest.state),
        chooser.rest.distance(np.array(chooser.rest.state) + np.diag(1e-3 * (system.region.high - system.region.low)))
        < 1e-9,
    )
    x = np.where((np.arange(count)[:, None] % 2 == 0) & ~is_free, rest, x)
    x = system.region.settled(x)
    plain, velocities = (
        chooser.trace(chooser.plain.row(np.inf), x),
        speed * rng.uniform(0.2, 1, (count, 1)) * chooser.directions(count),
    )
    seconds = chooser.dt * (plain.ends + longest * rng.uniform(0.15, 1, count))
    centres = (
        plain.points[:, -1, :3]
        + chooser.radius * rng.random((count, 1)) * chooser.directions(count)
        - seconds[:, None] * velocities
    )
    ends, normals = plain.points[:, -1, LEAST_C], chooser.directions(count)
    is_cramped = plain.is_good & (ends < np.quantile(ends, 0.3))

    def saved(one: Manoeuvre) -> Flags:
        paths = [chooser.trace(one.row(periods), x) for periods in coarse_periods(longest)]
        freed = [
            is_cramped & path.is_good & (path.points[:, -1, LEAST_C] > ends + 0.1 * chooser.cbf.scale) for path in paths
        ]
        away = [
            np.einsum("nti,ni->nt", path.points[..., :3] - path.points[:, :1, :3], normals) / chooser.radius
            for path in paths
        ]
        left = [path.is_good & (way[:, -1] > 1) & (way.min(1) > -0.1) for path, way in zip(paths, away, strict=True)]
        dodged = [chooser.clears(path, centres, velocities) for path in paths]
        return np.r_[np.any(dodged, 0), np.any(left, 0)[::2], np.any(freed, 0)]

    singles = chooser.shifts() + chooser.overrides([1.0])
    saves = {one: saved(one) for one in singles}
    pairs = (_joined(*pair) for pair in itertools.product(_cover(saves, _PAIRED), singles))
    return _cover(saves | {one: saved(one) for one in dict.fromkeys(pairs) if one}, _MOST_ESCAPES)


def _envelope(needed: Floats, terms: Floats) -> Growth:
    """The growth with the least mean that covers nearly every rollout. `terms` is (rollouts, steps, 3)."""
    if not (needed > 0).any():
        return 0.0, 0.0, 0.0
    # Each round leaves out a few of the rollouts that bind, so that no single wild one sets the bound.
    kept = np.ones(len(needed), bool)
    while True:
        rows = (needed > 0) & kept[:, None]
        growth = (
            scipy.optimize.linprog(terms.mean((0, 1)), -terms[rows], -needed[rows]).x if rows.any() else np.zeros(3)
        )
        rest = kept & ((needed < terms @ growth - 1e-9) | (needed <= 0)).all(1)
        # Noise at its bounds makes all rollouts bind at once, and none of those is wild.
        if rest.mean() < _COVERED or rest.sum() == kept.sum():
            return significant(growth[0]), significant(growth[1]), significant(growth[2])
        kept = rest


def _tube(chooser: _Chooser, x: Floats, plans: list[Floats], steps: int) -> tuple[Growth, Growth]:
    """From rollouts under steady errors at their bounds, beside the model's."""
    system, rng, samples = chooser.system, chooser.rng, []
    for plan in plans:
        starts = rng.choice(x, _TUBE_ROLLOUTS // len(plans))
        starts = starts[chooser.trace(plan, starts).is_good]
        if not len(starts):
            continue
        noise = rng.choice([-1, 1], starts.shape) * prediction_error(system, chooser.dt)
        true_starts, errors = system.region.settled(starts - noise), (system.errors.draw_ends(len(starts), rng), noise)
        model, real = chooser.trace(plan, starts, steps).points, chooser.trace(plan, true_starts, steps, errors).points
        real[:, 0, LEAST_C] = system.c(true_starts)
        way = np.linalg.norm(np.diff(model[..., :3], axis=1, prepend=model[:, :1, :3]), axis=2).cumsum(1)
        terms = np.stack(np.broadcast_arrays(1.0, chooser.dt * np.arange(steps + 1), way), 2)
        # c matters only where it is low, and a path's least c is compared with the least so far.
        low = np.minimum(model[..., LEAST_C], 0.5 * chooser.cbf.scale)
        fall = np.minimum.accumulate(low, 1) - real[..., LEAST_C]
        samples.append((np.linalg.norm(real[..., :3] - model[..., :3], axis=2), fall, terms))
    some = np.unique(np.geomspace(1, steps + 1, 12).astype(int)) - 1
    distance, fall, terms = (np.nan_to_num(np.concatenate(part)[:, some]) for part in zip(*samples, strict=True))
    return _envelope(distance, terms), _envelope(fall, terms)


def with_repertoire(cbf: FrozenCBF, rng: np.random.Generator, report: Callable[[], object]) -> FrozenCBF:
    """The CBF with its manoeuvres, and with the gap that it keeps from obstacles."""
    assert cbf.system.body and cbf.policy
    radius, dt, policy = cbf.system.body.radius, cbf.tuning.dt, cbf.policy
    cbf = dataclasses.replace(cbf, tuning=cbf.tuning.but(gap=_GAP_OF_RADIUS * radius))
    chooser = _Chooser(cbf, rng)
    x = chooser.system.region.sample(20 * _STATES, rng)
    x = x[chooser.system.c(x) > 0][: 5 * _STATES]
    plain = chooser.trace(chooser.plain.row(np.inf), x)
    if not plain.is_good.any():
        raise EmptySetError(f"the fit found no state from which {cbf.system.name} can stop within its constraint")
    x, points, ends = (part[plain.is_good][:_STATES] for part in (x, plain.points[..., :3], plain.ends))
    length = max(radius, np.quantile(np.linalg.norm(points[:, -1] - points[:, 0], axis=1), 0.9))
    system = chooser.system
    velocities = (system.f(x)[..., None] + system.g(x) @ system.vertices.T)[:, system.region.position]
    speed, stopping = np.quantile(np.linalg.norm(velocities, axis=1).max(1), 0.7), np.quantile(ends, 0.9)
    longest = int(np.clip(max(1.5 * stopping, 8 * radius / speed / dt), 4, _LONGEST_PERIODS))
    stops = _stops(chooser, rng.choice(x, 4 * _ENCOUNTERS))
    report()
    escapes = _escapes(chooser, rng.choice(x, _ENCOUNTERS), speed, longest)
    known = Repertoire(stops=tuple(stops), escapes=tuple(escapes), longest=longest * dt, length=significant(length))
    if system.errors.are_bounded:
        plans = [one.row(np.inf) for one in stops] * 2 + [one.row(math.ceil(longest / 4)) for one in escapes]
        known = known.model_copy(
            update={"tube": _tube(chooser, x, plans, int(1.5 * stopping) + 4), "lingering": stopping * dt / 2}
        )
    # Within a period, the path bulges beyond the straight line that is checked.
    bulge = np.linalg.norm(np.diff(points, 2, 1), axis=2).max(initial=0.0) / 8
    gap = significant(max(_GAP_OF_RADIUS * radius, _GAP_OF_LENGTH * length, 3 * bulge))
    return dataclasses.replace(
        cbf, tuning=cbf.tuning.but(gap=gap), policy=dataclasses.replace(policy, repertoire=known)
    )
