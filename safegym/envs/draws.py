"""Random errors in machine code. Each row has its own generator, so its numbers do not depend on the other rows."""

import numpy as np

from safegym.codegen.jit import inner
from safegym.codegen.structs import Indices

_INCREMENT, _FIRST, _SECOND = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
SEEDS = 2**53
"""A uniform double tells so many seeds apart."""


@inner
def uniform(generators: Indices, row: int) -> float:
    """The row's next number in [0, 1), by SplitMix64, whose whole state is one integer."""
    z = np.uint64(generators[row]) + _INCREMENT
    generators[row] = np.int64(z)
    z = (z ^ (z >> np.uint64(30))) * _FIRST
    z = (z ^ (z >> np.uint64(27))) * _SECOND
    return float((z ^ (z >> np.uint64(31))) >> np.uint64(11)) / SEEDS


@inner
def within(generators: Indices, row: int, low: float, high: float) -> float:
    """At an end half of the time, since the ends are the hardest for a filter; otherwise uniform."""
    return min(max(low + (high - low) * (2 * uniform(generators, row) - 0.5), low), high)
