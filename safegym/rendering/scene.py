"""`Scene`: the picture of one env, without the title, the legend and the filter's panel around it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pygame

from safegym.arrays import Floats
from safegym.rendering.canvas import Canvas
from safegym.rendering.episode import Snapshot
from safegym.rendering.gauges import Gauges, runs
from safegym.rendering.palette import BACKUP, DANGER, FILTERED, FLAME, GOAL, ROBOT, TRAIL, WHITE, Color, mix
from safegym.rendering.views import turned
from safegym.systems.system import System
from safegym.systems.variables import Named

_BURST = np.array([turned((7.0 if k % 2 else 16.0, 0.0), k * np.pi / 8) for k in range(16)])


class Key(NamedTuple):
    """An entry of the legend."""

    label: str
    color: Color
    shape: Literal["disc", "patch", "line", "dots", "arrow", "target"] = "disc"


class Scene:
    """Subclasses set `view` and the words, and write `draw_backdrop`, which is drawn once, and `draw_plant`."""

    title: str = ""
    plant: str = "robot"
    hazard: str = "obstacle"
    extra_keys: tuple[Key, ...] = ()
    axes: tuple[str, ...] = ()
    """The states that say where the plant is."""
    slice_axes: tuple[str, ...] = ()
    """The states across and up the panel's slice of V; by default the first two of `axes`."""
    gauged: tuple[str, ...] = ()
    """States to show as bars under the picture."""
    view: Callable[[Any], Floats]
    """From points of the world to pixels."""

    def __init__(self, system: System, size: tuple[int, int]) -> None:
        self.system, self.size, self.gauges = system, size, Gauges(system, self.gauged, size)
        self.stage = pygame.Rect(0, 0, size[0], size[1] - self.gauges.height).inflate(-20, -20)
        """The pixels that are left for the picture."""
        self._indices = [system.region.index(name) for name in self.axes]

    def legend(self, snapshot: Snapshot) -> list[Key]:
        keys = [Key(self.plant, ROBOT), Key(self.hazard, DANGER, "patch"), *self.extra_keys]
        return keys + self.route_keys(snapshot)

    def route_keys(self, snapshot: Snapshot) -> list[Key]:
        keys = [Key("goal", GOAL, "target")] * bool(snapshot.goal) + [Key("trail", TRAIL, "line")]
        return keys + [Key("backup", BACKUP, "line")] * (snapshot.path is not None)

    def position(self, states: Floats) -> Floats:
        """The point of the world that the trail follows, for one state or several."""
        return states[..., self._indices]

    def goal_position(self, snapshot: Snapshot) -> Floats | None:
        """Where the goal is, if it is a place. What it leaves open follows the plant."""
        if snapshot.goal.keys().isdisjoint(self.axes):
            return None
        present = zip(self.system.region.names, snapshot.state, strict=True)
        return self.position(np.array([snapshot.goal.get(name, value) for name, value in present]))

    def draw_backdrop(self, canvas: Canvas) -> None:
        raise NotImplementedError

    def draw_plant(self, canvas: Canvas, snapshot: Snapshot) -> None:
        raise NotImplementedError

    def draw_world(self, canvas: Canvas, snapshot: Snapshot) -> None:
        """All that moves, from back to front."""
        self.draw_trail(canvas, snapshot)
        if (goal := self.goal_position(snapshot)) is not None:
            canvas.target(self.view(goal), GOAL)
        self.draw_path(canvas, snapshot)
        self.draw_plant(canvas, snapshot)

    def draw_path(self, canvas: Canvas, snapshot: Snapshot) -> None:
        """The backup's path, and a ring the size of the body where it ends."""
        body = self.system.body
        if body and snapshot.path is not None and len(snapshot.path):
            pixels = self.view(snapshot.path)
            radius = float(np.hypot(*(self.view((body.radius, 0)) - self.view((0, 0)))))
            canvas.disc(pixels[-1], radius, mix(BACKUP, WHITE, 0.85))
            canvas.disc(pixels[-1], radius, BACKUP, 2)
            canvas.line(pixels, BACKUP, 3)

    def draw_trail(self, canvas: Canvas, snapshot: Snapshot, shown: Any = True) -> None:
        """Draw the steps that are `shown`, in another colour where the filter stepped in."""
        pixels = self.view(self.position(snapshot.trail))
        filtered = np.array([note is not None and note.status.name != "PASSED" for note in snapshot.notes], bool)
        for color, steps in ((TRAIL, np.ones_like(filtered)), (FILTERED, filtered)):
            for start, stop in runs(steps & shown):
                canvas.line(pixels[start : stop + 1], color, 3)

    def draw(self, canvas: Canvas, snapshot: Snapshot) -> None:
        self.draw_world(canvas, snapshot)
        if snapshot.violated:
            at = self.view(self.position(snapshot.state))
            canvas.polygon(at + _BURST, DANGER)
            canvas.polygon(at + _BURST / 2, FLAME)
        self.gauges.draw(canvas, snapshot)

    def named(self, snapshot: Snapshot) -> tuple[Named, Named]:
        """The state, and the control as a share of its largest size; zero before the first step."""
        limits = self.system.control_set
        control = np.zeros(len(limits.low)) if snapshot.control is None else snapshot.control
        effort = np.clip(control, limits.low, limits.high) / np.maximum(-limits.low, limits.high)
        return Named(self.system.states, snapshot.state), Named(self.system.controls, effort)

    def bounds(self, names: Sequence[str]) -> tuple[Floats, Floats]:
        """The domain's low and high ends for these states."""
        region = self.system.region
        indices = [region.index(name) for name in names]
        return region.low[indices], region.high[indices]

    def ending(self, snapshot: Snapshot) -> str:
        """Why the episode ended, for the banner."""
        region, x = self.system.region, snapshot.state
        for state, value, low, high in zip(self.system.states, x, region.exit_low, region.exit_high, strict=True):
            if snapshot.outside and not low <= value <= high:
                return f"{state.name} passed its limit of {high if value > high else low:g} {state.unit}".strip()
        return "the constraint was violated" if snapshot.violated else ""
