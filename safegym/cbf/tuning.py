"""The filter settings that a fit chooses in closed loop and stores with the CBF."""

from typing import Annotated, Any, Self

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
    certain: NonNegative
    """The level of V at which the check may end early."""
    allowance: NonNegative = 0.1
    """The check takes the declared errors to be larger by this share, since its opponent is not quite the worst."""
    gap: NonNegative = 0.0
    """For a system with a body, the least distance from an obstacle that the check accepts."""
    slip: NonNegative = 0.25
    """The share of an Euler step's error in the position that a proposal leaves room for, in each period."""
    holds: bool | None = None
    """Whether the filter held in the fit's closed-loop test; None if it was not tested."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, stored: Any) -> Any:
        """Its check could also end on a lower level, and could keep V above a floor, without which it is untested."""
        if not isinstance(stored, dict) or "dwell" not in stored:
            return stored
        kept = {name: value for name, value in stored.items() if name not in ("trust", "dwell", "floor")}
        if not stored.get("floor"):
            return kept
        # V is never above c, so the floor kept c above it too.
        raised = {name: max(stored[name], stored["floor"]) for name in ("margin", "clearance")}
        return kept | raised | {"certain": NEVER, "holds": None if stored.get("holds") else stored.get("holds")}

    def but(self, **changes: float | None) -> Self:
        """A copy with those of the changes that are not None."""
        given = {name: new for name, new in changes.items() if new is not None}
        try:
            return self.model_validate(self.model_dump() | given)
        except pydantic.ValidationError as error:
            raise ValueError(one_line(error)) from None

    def for_proposals(self) -> Self:
        """Behind a proposed control, the backup leaves its reserve twice over, and the allowance is doubled."""
        return self.but(reserve=1 - (1 - self.reserve) ** 2, allowance=2 * self.allowance)

    def untested(self) -> Self:
        """For other weights: nothing is known of the filter, and V vouches for no state."""
        return self.model_copy(update={"holds": None, "certain": NEVER})
