"""The room that a robot takes up, for obstacles that are given at run time."""

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from safegym.systems.equations import Equations


@dataclass(frozen=True)
class Body:
    """A disc or a ball.

    Args:
        position: The two or three states that give its centre in the world's frame. The dynamics must not depend on
            them. With two, obstacles are columns, however many dimensions the robot moves in.
        radius: In the units of those states.
    """

    position: Sequence[str]
    radius: float

    def __post_init__(self) -> None:
        given = self.position.split() if isinstance(self.position, str) else self.position
        names = tuple(given) if isinstance(given, Iterable) else (given,)
        if len(names) not in (2, 3) or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise ValueError(f'a Body\'s position is two or three different states, such as ("px", "py"); got {names}')
        if isinstance(self.radius, bool) or not isinstance(self.radius, numbers.Real) or not 0 < self.radius < math.inf:
            raise ValueError(f"a Body's radius must be a positive number, got {self.radius!r}")
        object.__setattr__(self, "position", names)
        object.__setattr__(self, "radius", float(self.radius))


def require_translation(equations: Equations) -> None:
    """Refuse a position that does more than say where the robot is. One fit could not serve everywhere then."""
    region = equations.region
    for index in region.position:
        name = region.names[index]
        if not region.can_leave[index]:
            raise ValueError(f"{equations.name}.body: {name!r} wraps or saturates, so it cannot be a position")
        for other, rate in zip(region.names, equations.rates, strict=True):
            if rate.has(equations.x[index]):
                raise ValueError(
                    f"{equations.name}.body: the rate of {other!r} depends on {name!r}, but a body's position may "
                    "only translate the robot. Leave that term out, and declare it as a disturbance."
                )
    if not np.any([equations.rates[index] != 0 for index in region.position]):
        raise ValueError(f"{equations.name}.body: its position never moves")
