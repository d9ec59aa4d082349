"""What a robot with a body can do to keep clear of obstacles. All of it is variations on one backup, which stops it."""

import numpy as np
import pydantic

from safegym.arrays import Floats
from safegym.systems.quantities import NonNegative, Positive

Growth = tuple[NonNegative, NonNegative, NonNegative]
"""A bound at the start of a rollout, and what it gains for each second and for each unit of length travelled."""


class Manoeuvre(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    shift: tuple[float, ...]
    """The backup is shown the state less this, so it steers to this motion in place of rest."""
    override: tuple[float | None, ...]
    """The controls that are held, whatever the backup wants."""

    def row(self, periods: float) -> Floats:
        """For compiled code: for how long it lasts, the shift, and the controls, with NaN for the backup's own."""
        return np.array([periods, *self.shift, *self.override], float)


class Repertoire(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    stops: tuple[Manoeuvre, ...] = pydantic.Field(min_length=1)
    """Each lasts until the robot is at rest, as braking in a turn does. The first is the backup as it is."""
    escapes: tuple[Manoeuvre, ...] = ()
    """Each lasts for some periods, and then the backup stops the robot."""
    longest: NonNegative = 0.0
    """The seconds for which an escape may last."""
    length: Positive
    """A long stopping distance, and at least the body's radius."""
    tube: tuple[Growth, Growth] = ((0.0, 0.0, 0.0), (0.0, 0.0, 0.0))
    """How far the plant's errors can move the body from a rollout's path, and how far they can lower its c."""
    lingering: NonNegative = 0.0
    """The seconds after a stop for which that tube goes on growing."""

    def fits(self, states: int, controls: int) -> bool:
        return all((len(one.shift), len(one.override)) == (states, controls) for one in self.stops + self.escapes)
