"""The sections of a recipe that say how its CBF is measured and drawn."""

from typing import Annotated, Any

import pydantic
from pydantic import Field

from safegym.systems.quantities import Count, Number, Seconds, Section


class Validation(Section, frozen=True):
    """The paper's protocol."""

    horizon: Seconds | None = None
    step: Seconds | None = None
    samples: Annotated[Count, Field(le=10**6)] = 10_000
    """Rollouts from the predicted set; a quarter as many start outside it."""
    episodes: Annotated[Count, Field(le=10**5)] = 200
    """Closed-loop episodes for each hostile agent."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, given: Any) -> Any:
        """Its recipes say whether the filter may keep a floor on V, which no filter needs now."""
        return {key: value for key, value in given.items() if key != "floor"} if isinstance(given, dict) else given


class Plot(Section, frozen=True):
    """The slice that is drawn."""

    axes: tuple[str, str] | None = None
    at: dict[str, Number] = Field(default_factory=dict)
    """The values of the other states; by default they are at rest."""
