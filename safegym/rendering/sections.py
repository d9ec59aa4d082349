"""The constraint over a few states, with the others held. Pictures take their obstacles from here."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from safegym.arrays import Floats
from safegym.systems.system import System


def section(system: System, held: Floats, varied: Mapping[str, Any]) -> Floats:
    """c at the state `held` with some components replaced by arrays, in the shape that these broadcast to."""
    components = [varied.get(name, value) for name, value in zip(system.region.names, held, strict=True)]
    with np.errstate(all="ignore"):
        c = system.functions("numpy").constraint(components)
    # The env counts a c that is not a number as a violation.
    return np.broadcast_to(np.where(np.isnan(c), -1.0, c), np.broadcast(*varied.values()).shape)


def roomiest(system: System, names: Sequence[str]) -> Floats:
    """A state whose other components leave these the most room, so that a section shows only fixed obstacles."""
    region, probes = system.region, system.region.spread(512)
    middle = (region.low + region.high) / 2
    middle[region.quaternion] = region.rest[region.quaternion]
    varied = {name: probes[:, region.index(name)] for name in names}
    return max([middle, region.rest, *probes[:32]], key=lambda held: (section(system, held, varied) > 0).sum())


def crossings(along: Floats, c: Floats) -> tuple[Any, Floats]:
    """Where each row of c, sampled at the evenly spaced `along`, changes sign: the rows and the places."""
    rows, columns = np.nonzero((c[:, :-1] > 0) != (c[:, 1:] > 0))
    before, after = c[rows, columns], c[rows, columns + 1]
    return rows, along[columns] + (along[1] - along[0]) * before / (before - after)


def pixels_inside(field: Floats) -> Floats:
    """Roughly how many pixels each pixel of a sampled field lies within its positive region; negative outside it."""
    field = np.nan_to_num(field, nan=-1.0, posinf=1e9, neginf=-1e9)
    down, across = np.gradient(field)
    return field / (np.sqrt(down * down + across * across) + 1e-12)
