"""What `SafetyFilter.explain` returns, and how it prints."""

import enum
from dataclasses import dataclass

from safegym.arrays import Floats
from safegym.filters.status import FilterStatus


class Reason(enum.StrEnum):
    """Why a call has its status."""

    PASSED = "nothing stood in the way"
    CLIPPED = "the control is not allowed"
    """It is beyond the limits, or none of the choices."""
    INEQUALITY = "the CBF inequality"
    REVISED = "refused, and revised"
    REFUSED = "refused by the check"
    RESCUE = "only a rescue passed"
    NO_CONTROL = "no control passed"
    BREACH = "the plant left its model"
    INFEASIBLE = "the QP is infeasible"
    OUTSIDE = "outside the barrier's set"
    """These two are the plain QP's."""


@dataclass(frozen=True, eq=False)
class Outlook:
    """Where a control leads, with the backup policy after it. Under declared errors, the worst that the check tried."""

    control: Floats
    path: Floats
    """The state at each period from the control's arrival on, (N, nx); for a body, its position."""
    clearance: float
    """The least c on that path; if an obstacle binds, the body's least distance from it."""
    when: float
    """The seconds from now until then."""
    binding: str
    """The part of the constraint, or the obstacle, that is nearest then."""
    obstacle: int | None
    """If an obstacle binds, its index in the scene."""
    ending: str
    """How the path ends. The plain QP follows no backup, so its path is one state, and this is empty."""

    @property
    def nearest(self) -> str:
        measure = "c" if self.obstacle is None else "gap"
        return f"{measure} = {self.clearance:.3g} " + (f"in {self.when:.3g} s" if self.when else "now")

    def __str__(self) -> str:
        return f"{self.nearest}, at {self.binding}" + f"; {self.ending}" * bool(self.ending)


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Outlook):
    """One call of the filter: its `control`, `status` and `value`, the outlook for that control, and the reason."""

    status: FilterStatus
    value: float
    reason: Reason
    why: str
    """The reason as a sentence, with its numbers."""
    wanted: Floats
    refused: Outlook | None
    """If the check refused the QP's control, where that would have led."""
    names: tuple[str, ...]
    """Of the controls."""

    def _spelled(self, control: Floats) -> str:
        return ", ".join(f"{name} = {part:.4g}" for name, part in zip(self.names, control, strict=True))

    def __str__(self) -> str:
        rows = [("asked for", self._spelled(self.wanted))]
        if self.refused:
            rows += [("refused", self._spelled(self.refused.control)), ("  nearest", str(self.refused))]
        rows += [("applied", self._spelled(self.control)), ("  nearest", super().__str__())]
        return "\n".join([f"{self.status.name}: {self.why}", *(f"  {label:11}{text}" for label, text in rows)])

    __repr__ = __str__
