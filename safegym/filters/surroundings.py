"""Check a call's scene against the robot, and make it a table for compiled code."""

from collections.abc import Sequence

import numpy as np

from safegym.arrays import Floats
from safegym.systems.scene import Scene
from safegym.systems.system import System

Scenes = Scene | Sequence[Scene]


def table_for(system: System, given: Scenes | None, states: Floats) -> Floats:
    """For the states (N, nx), the obstacles of all or of each."""
    if given is None:
        raise ValueError(f"{system.name} has a body, so pass scene=; with no obstacles that is safegym.Scene()")
    if not isinstance(given, Scene | list | tuple):
        raise TypeError(f"scene must be a safegym.Scene, as in Scene(points, radii=0.1); got {type(given).__name__}")
    scene, position = given if isinstance(given, Scene) else Scene.stack(given), system.region.position
    if scene.dimensions not in (0, len(position)) and len(scene):
        raise ValueError(f"the scene has {scene.dimensions} dimensions, but {system.name}'s body has {len(position)}")
    if len(scene.table) not in (1, len(states)):
        raise ValueError(f"the scene is for {len(scene.table)} robots, but there are {len(states)} states")
    # A grid lists only its obstacles' outer cells, so a robot that is within one is given a point of its own.
    for robots, grid in scene.grids:
        if (is_buried := grid.holds(states[:, position]) & (robots is None or np.arange(len(states)) == robots)).any():
            scene = Scene.stack(
                [
                    scene[row] + Scene(states[row : row + 1, position][: int(is_buried[row])])
                    for row in range(len(states))
                ]
            )
    return scene.table
