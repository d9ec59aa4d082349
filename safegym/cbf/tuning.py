"""The filter settings that a fit chooses in closed loop and stores with the CBF."""

from typing import Annotated, Self

import pydantic

from safegym.errors import one_line
from safegym.systems.quantities import NonNegative, Positive

NEVER = 1e30
"""A level that no V reaches."""
Share = Annotated[NonNegative, pydantic.Field(lt=1)]


class Tuning(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """Levels are in the units of c."""

    dt: Positive
    """The control period that the settings were chosen for."""
    horizon: Positive
    """The seconds for which the check follows the backup policy, at most."""
    reserve: Share
    """The share of the control range that the backup policy leaves unused."""
    alpha: Positive
    """The gain of the QP's row, in 1/s."""
    margin: NonNegative
    """The level of V that the QP steers by."""
    clearance: NonNegative
    """The least c that the check accepts."""
    trust: NonNegative
    """The level of V at which the check may end early..."""
    dwell: NonNegative
    """...once V has stayed above it for this many seconds."""
    certain: NonNegative
    """The level of V at which it may end at once."""
    floor: NonNegative | None = None
    """If set, the check also refuses a rollout on which V is ever below this level."""
    holds: bool | None = None
    """Whether the filter held in the fit's closed-loop test; None if it was not tested."""

    def but(self, **changes: float | None) -> Self:
        """A copy with those of the changes that are not None."""
        given = {name: new for name, new in changes.items() if new is not None}
        try:
            return self.model_validate(self.model_dump() | given)
        except pydantic.ValidationError as error:
            raise ValueError(one_line(error)) from None

    def untested(self) -> Self:
        """For other weights: nothing is known of the filter, and V vouches for no state."""
        return self.model_copy(update={"holds": None, "trust": NEVER, "certain": NEVER})
