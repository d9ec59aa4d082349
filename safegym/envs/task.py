"""What an agent is asked to do, apart from the physics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Task:
    """Be near a goal. The reward is 1/(1 + d²), where d is the distance to it in units of `reach`.

    It is never negative, so ending an episode early never pays. With no goal, it is 1 for each step survived.
    """

    goal: Mapping[str, float] | Sequence[Mapping[str, float]] = field(default_factory=dict)
    """Wanted values of some states, or a cycle of such waypoints. The active waypoint joins the observation."""
    reach: float | Mapping[str, float] | None = None
    """The distance at which the reward is halved, for all of the goal's states or each; else a quarter of the range."""
    start: Mapping[str, tuple[float, float]] | None = None
    """Ranges that episodes start in, with other states at rest. With None they start anywhere that is safe."""
    steps: int = 500
    """The time limit of the task's registered env."""
    waypoint_seconds: float = 6.0

    def __post_init__(self) -> None:
        if any(waypoint.keys() != self.waypoints[0].keys() for waypoint in self.waypoints):
            raise ValueError("every waypoint must name the same states")
        if isinstance(self.reach, Mapping) and self.reach.keys() != self.waypoints[0].keys():
            raise ValueError(f"reach must name the goal's states, {', '.join(self.waypoints[0])}")
        reaches = self.reach.values() if isinstance(self.reach, Mapping) else [1 if self.reach is None else self.reach]
        if not all(0 < value < math.inf for value in [*reaches, self.waypoint_seconds]):
            raise ValueError(f"reach and waypoint_seconds must be positive, got {self.reach}, {self.waypoint_seconds}")
        if not all(math.isfinite(value) for waypoint in self.waypoints for value in waypoint.values()):
            raise ValueError(f"the goal must be finite, got {self.goal}")
        for name, (low, high) in (self.start or {}).items():
            if not -math.inf < low <= high < math.inf:
                raise ValueError(f"the start range of {name!r} must be finite with low <= high, got [{low}, {high}]")

    @property
    def waypoints(self) -> Sequence[Mapping[str, float]]:
        return [self.goal] if isinstance(self.goal, Mapping) else self.goal or [{}]
