"""The coordinates in which a backup policy sees the state."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy

from safegym import math
from safegym.cbf import inputs
from safegym.codegen.programs import Program
from safegym.codegen.tracing import symbols
from safegym.math import primitives
from safegym.systems.system import System

_PROBES, _TURN = 32, 0.9


def _turned(values: Any, pairs: Sequence[int], cos: Any, sin: Any) -> list[Any]:
    """The components, with each pair that starts at one of `pairs` turned in its plane."""
    result = list(values)
    for i in pairs:
        result[i : i + 2] = cos * values[i] - sin * values[i + 1], sin * values[i] + cos * values[i + 1]
    return result


def _horizontal_pairs(system: System) -> tuple[int, ...]:
    """If the dynamics are the same at any yaw of the quaternion, where the world-frame (x, y) pairs start."""
    region = system.region
    if not region.quaternion:
        return ()
    w, i, j, k = region.quaternion

    def yawed(values: Any, pairs: Sequence[int]) -> Any:
        result = np.array(_turned(values.T, pairs, np.cos(_TURN), np.sin(_TURN)))
        for axes in ([w, k], [i, j]):
            result[axes] = _turned(result[axes], [0], np.cos(_TURN / 2), np.sin(_TURN / 2))
        return result.T

    def rates(x: Any) -> Any:
        return system.f(x) + system.g(x) @ system.vertices[-1]

    x = region.spread(_PROBES)
    starts = [a for a in range(len(region.low) - 1) if not {a, a + 1} & set(region.quaternion)]
    for pairs in itertools.chain(*(itertools.combinations(starts, count) for count in (1, 2, 3))):
        if min(np.diff(pairs), default=2) > 1 and np.allclose(rates(yawed(x, pairs)), yawed(rates(x), pairs)):
            return pairs
    return ()


def _attitude(q: sympy.Quaternion) -> tuple[list[Any], Any, Any]:
    """The tilt about the two body axes and the yaw, each as 2·sin(angle/2); and the yaw's cosine and sine."""
    w, i, j, k = q.args
    upright = w**2 + k**2 + 1e-12
    tilt = [2 * (w * i + j * k) / math.sqrt(upright), 2 * (w * j - i * k) / math.sqrt(upright)]
    return [*tilt, 2 * primitives.select(w, k, -k) / math.sqrt(upright)], (w**2 - k**2) / upright, 2 * w * k / upright


def derive(system: System) -> tuple[Program, Program]:
    """A policy's inputs, and the chart of offsets from a rest point.

    A flying body's horizontal vectors are taken in its own heading, so that one controller serves at any yaw.
    """
    equations, region = system.equations, system.region
    both = symbols("x", 2 * len(system.states))
    x, rest = equations.x, both[len(system.states) :]
    offsets = [a - b for a, b in zip(x, rest, strict=True)]
    for i in region.angles:
        offsets[i] = primitives.wrap_angle(offsets[i])
    features, attitude = inputs.features(system, mirrored=False), list[Any]()
    if set(region.quaternion) & set(equations.relevant):
        here, there = (sympy.Quaternion(*(state[i] for i in region.quaternion)) for state in (x, rest))
        pairs = [i for i in _horizontal_pairs(system) if {i, i + 1} <= set(equations.relevant)]
        attitude, cos, sin = _attitude(there.conjugate() * here)
        offsets = _turned(offsets, pairs, cos, -sin)
        _, cos, sin = _attitude(here)
        features += [
            part
            for i in pairs
            if i in equations.sensed
            for part in _turned(inputs.bounded(system, (i, i + 1)), [0], cos, -sin)
        ]
    chart = [offsets[i] for i in equations.relevant if i not in region.quaternion] + attitude
    return Program.of(features, x), Program.of(chart, both)
