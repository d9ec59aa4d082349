"""Check a call's scene against the robot, and make it a table for compiled code."""

from collections.abc import Sequence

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
    if scene.dimensions not in (0, len(position)) and (len(scene) or scene.grids):
        raise ValueError(f"the scene has {scene.dimensions} dimensions, but {system.name}'s body has {len(position)}")
    # A list is one scene for each, so a list of one does not serve a batch.
    if len(scene.table) != len(states) and (len(scene.table) != 1 or scene is not given):
        raise ValueError(f"the scene is for {len(scene.table)} robots, but there are {len(states)} states")
    # A grid lists only its obstacles' outer cells, so a robot that is within one is given a point of its own.
    if scene.grids and (is_buried := scene.buries(states[:, position])).any():
        scene = scene.with_points(states[:, position], is_buried)
    return scene.table
