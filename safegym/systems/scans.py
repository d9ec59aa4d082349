"""A lidar's scan as rows of obstacles, as machine code."""

import math
from typing import Any

import numpy as np

from safegym.codegen.jit import inlined, inner, kernel
from safegym.codegen.structs import Matrix, Vector
from safegym.systems.obstacles import CLEAR, COLUMNS, CONE, HIT, KIND, RADIUS, VELOCITY

X, Y, YAW, ANGLE_MIN, ANGLE_INCREMENT, RANGE_MIN, RANGE_MAX, FIELDS = range(8)
"""The numbers that describe a lidar."""
NO_FAULT, BAD_ANGLES, BAD_RANGES = range(3)
_TURN = math.tau
_BRIDGED, _BRIDGED_BEAMS = math.radians(5), 2
"""A run of beams that say nothing takes after its neighbours if it is no wider, or no longer, than this."""


def find_fault(beams: int, step: float, least: float, most: float) -> int:
    if not 0 < abs(step) * max(1, beams - 1) <= 1.05 * _TURN:
        return BAD_ANGLES
    return NO_FAULT if 0 <= least < most else BAD_RANGES


@inner
def _reading(ranges: Any, lidar: Vector, beam: int) -> float:
    """NaN if the beam says nothing."""
    given = np.float64(ranges[beam])
    if given == -np.inf:
        return lidar[RANGE_MIN]
    return given if given >= lidar[RANGE_MIN] and given > 0 else np.nan


@inlined
def _aim(lidar: Vector, beam: float, row: Vector) -> None:
    bearing = lidar[YAW] + lidar[ANGLE_MIN] + lidar[ANGLE_INCREMENT] * beam
    for column in range(COLUMNS):
        row[column] = 0.0
    row[VELOCITY], row[VELOCITY + 1] = math.cos(bearing), math.sin(bearing)


@inner
def _write_beam(lidar: Vector, beam: int, reading: float, row: Vector) -> None:
    _aim(lidar, beam, row)
    reached = min(reading, lidar[RANGE_MAX])
    row[0], row[1] = lidar[X] + reached * row[VELOCITY], lidar[Y] + reached * row[VELOCITY + 1]
    # Each beam stands for all that lies nearer to it than to the next.
    row[RADIUS], row[KIND] = reached * abs(lidar[ANGLE_INCREMENT]) / 2, HIT if reading < lidar[RANGE_MAX] else CLEAR


@inner
def _write_blind(lidar: Vector, middle: float, beams: float, row: Vector) -> None:
    _aim(lidar, middle, row)
    row[0], row[KIND] = math.cos(min(beams * abs(lidar[ANGLE_INCREMENT]) / 2, math.pi)), CONE


@inner
def write(ranges: Any, lidar: Vector, table: Matrix) -> int:
    """Write at most one row more than there are ranges, and return their number."""
    beams, step, last = len(ranges), abs(lidar[ANGLE_INCREMENT]), len(ranges) - 1
    while last >= 0 and math.isnan(_reading(ranges, lidar, last)):
        last -= 1
    if last < 0:
        _write_blind(lidar, 0.0, np.inf, table[0])
        return 1
    # Many a full scan leaves out the beam that would repeat its first.
    unswept = _TURN - step * beams
    is_round = unswept <= max(_BRIDGED, 1.01 * step)
    count, before, previous = 0, last - beams if is_round else -1, _reading(ranges, lidar, last) if is_round else np.inf
    for after in range(last + 1 if is_round else beams + 1):
        reading = _reading(ranges, lidar, after) if after < beams else np.inf
        if math.isnan(reading):
            continue
        if after - before - 1 > max(_BRIDGED_BEAMS, _BRIDGED / step):
            _write_blind(lidar, (before + after) / 2, float(after - before - 1), table[count])
            count, before = count + 1, after - 1
        for beam in range(before + 1, min(after + 1, beams)):
            own = reading if beam == after else min(previous, reading)
            _write_beam(lidar, beam + beams * (beam < 0), own, table[count])
            count += 1
        before, previous = after, reading
    if not is_round:
        _write_blind(lidar, (beams - 1) / 2 + math.pi / lidar[ANGLE_INCREMENT], unswept / step, table[count])
    return count + (not is_round)


@kernel
def write_rows(ranges: Vector, lidar: Vector, table: Matrix) -> int:
    return write(ranges, lidar, table)
