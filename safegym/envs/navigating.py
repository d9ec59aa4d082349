"""The Gymnasium envs for a robot among obstacles."""

import functools
from typing import Any

from safegym.envs.course import Course
from safegym.envs.navigation import Navigation, Scan
from safegym.envs.simulated import Simulated
from safegym.envs.single import SystemEnv
from safegym.envs.task import Task
from safegym.envs.vector import SystemVectorEnv
from safegym.rendering.episode import Size
from safegym.systems.scene import Scene
from safegym.systems.system import System


class _Navigating(Simulated):
    """What both envs add to those of a system. List it before them among the bases."""

    simulation: Navigation
    observes_state = False

    def __init__(
        self,
        system: System | str,
        task: Task | None = None,
        *,
        density: float | None = None,
        radii: float | tuple[float, float] | None = None,
        beams: int = 32,
        lidar_range: float | None = None,
        heading: str | None = "auto",
        **options: Any,
    ) -> None:
        self._simulate = functools.partial(Navigation, Course(density, radii, beams, lidar_range, heading))
        super().__init__(system, task, **options)  # type: ignore[call-arg]

    def scene(self) -> Scene:
        return self.simulation.scene(self._batch)

    def make_scene(self, size: Size) -> Any:
        from safegym.rendering.scenes.field import FieldScene

        return FieldScene(self.system, size, self.simulation.terrain.arrival)


class NavigationEnv(_Navigating, SystemEnv):
    """A system with a body in the plane crosses the ranges of its position, among new obstacles in each episode.

    The observation is the state without the position; the cosine and sine of the goal's bearing, and its distance as a
    share of the field's length; and for each beam of a lidar, 1 − range / `lidar_range`. The reward is for coming
    nearer to the goal than before, and for arriving, which terminates with ``info["is_success"]``. It is never
    negative.

    Args:
        task: For the other states: the ranges that they start in, and values that earn a little reward on the way.
        density: Obstacles per unit of area. By default a straight drive meets two or three.
        radii: The obstacles' radius, or the least and the greatest; by default 0.5 to 1.3 times the body's.
        beams: They are spread evenly over a full turn, anticlockwise from behind.
        lidar_range: By default 16 times the body's radius.
        heading: The state that turns the robot's frame, or None to keep it parallel to the world's. By default it is
            the quaternion's yaw, or the only angle.
        options: As for `SystemEnv`.
    """

    def scan(self) -> Scan:
        """What the lidar sees now: ``Scene.from_scan(*env.scan())``."""
        return self.simulation.scan(self._batch, 0)


class NavigationVectorEnv(_Navigating, SystemVectorEnv):
    """`NavigationEnv` in `num_envs` rows, each with its own obstacles. It takes `SystemVectorEnv`'s options too."""

    def scan(self) -> list[Scan]:
        return [self.simulation.scan(self._batch, row) for row in range(self.num_envs)]
