"""The sections of a recipe that say how its CBF is measured and drawn."""

from typing import Annotated

from pydantic import Field

from safegym.systems.quantities import Count, Number, Seconds, Section


class Validation(Section, frozen=True):
    """The paper's protocol."""

    horizon: Seconds | None = None
    step: Seconds | None = None
    samples: Annotated[Count, Field(le=10**6)] = 10_000
    """Rollouts from the predicted set; a quarter as many start outside it."""
    episodes: Annotated[Count, Field(le=10**5)] = 100
    """Closed-loop episodes for each hostile agent."""
    floor: bool = True
    """Whether the filter may, as a last resort, give up the states where V is low."""


class Plot(Section, frozen=True):
    """The slice that is drawn."""

    axes: tuple[str, str] | None = None
    at: dict[str, Number] = Field(default_factory=dict)
    """The values of the other states; by default they are at rest."""
