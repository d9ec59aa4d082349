"""Bodies, scenes, scans and grids against plain geometry, and a path's room against brute force."""

import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist

from safegym import Body, Control, Scene, State, System
from safegym.codegen.jit import kernel
from safegym.codegen.structs import Matrix
from safegym.filters.gaps import NOTES, Margins, spare
from safegym.systems import scene as scene_module
from safegym.systems.obstacles import CLEAR, CONE, HIT, KIND, RADIUS, VELOCITY

seeds = st.integers(0, 2**32)
ROUND = {"angle_min": -math.pi, "angle_increment": math.tau / 360, "range_max": 10.0}
ORIGIN = 0.0, 0.0, 0.0


@pytest.mark.parametrize(
    ("position", "radius", "message"),
    [
        (("px",), 1, "two or three"),
        (("a", "b", "c", "d"), 1, "two or three"),
        (("px", "px"), 1, "different"),
        ((0, 1), 1, "states"),
        (None, 1, "two or three"),
        *((("px", "py"), radius, "radius") for radius in (0, -1, math.nan, math.inf, "1", True, None)),
    ],
)
def test_a_bad_body_is_refused(position, radius, message):
    with pytest.raises(ValueError, match=message):
        Body(position, radius)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dynamics": lambda self, x, u: (u.vx - 0.1 * x.py, u.vy)}, "rate of 'px' depends on 'py'"),
        ({"states": (State("px", -1, 1), State.angle("py"))}, "'py' wraps or saturates"),
        ({"states": (State("px", -1, 1, saturated=True), State("py", -1, 1))}, "'px' wraps or saturates"),
        ({"body": Body("px pz", 0.1)}, "pz"),
        ({"body": ("px", "py")}, "Body"),
    ],
)
def test_a_position_may_only_translate_the_robot(changes, message):
    members = {
        "states": (State("px", -1, 1), State("py", -1, 1)),
        "controls": (Control("vx", -1, 1), Control("vy", -1, 1)),
        "body": Body("px py", 0.1),
        "dynamics": lambda self, x, u: (u.vx, u.vy),
    }
    assert type("Dot", (System,), members)().body == Body(("px", "py"), 0.1)
    with pytest.raises((ValueError, TypeError), match=message):
        type("Dot", (System,), members | changes)()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"points": [1.0, 2.0]}, r"shape \(N, 2\)"),
        ({"points": np.zeros((3, 4))}, r"shape \(N, 2\)"),
        ({"points": 1.0}, r"shape \(N, 2\)"),
        ({"points": [[0, 0], [1]]}, "array of numbers"),
        ({"points": np.array([[1j, 0]])}, "array of numbers"),
        ({"points": [[0, 0], [math.nan, 1]]}, "point of obstacle 1.*from_scan"),
        ({"points": [[math.inf, -math.inf]]}, "point of obstacle 0"),
        ({"points": [[1e200, 0]]}, "less than 1e"),
        ({"radii": -0.1}, "negative"),
        ({"radii": [0.1, math.inf]}, "radius of obstacle 1"),
        ({"radii": [0.1] * 3}, "radii must have shape"),
        ({"radii": []}, "radii must have shape"),
        ({"radii": None}, "radius of obstacle 0"),
        ({"velocities": [[0, 0], [0, math.nan]]}, "velocity of obstacle 1"),
        ({"velocities": [0, 0, 0]}, "velocities must have shape"),
        *(({"reach": reach}, "reach") for reach in (0, -1, math.nan, [1, 2], "far")),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_bad_scene_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Scene(**{"points": [[0, 0], [1, 1]]} | arguments)


def test_scenes_that_do_not_go_together_are_refused():
    flat, solid = Scene([[0, 0]]), Scene([[0, 0, 0]])
    with pytest.raises(ValueError, match="two dimensions and in three"):
        flat + solid
    with pytest.raises(ValueError, match="2 and 3 robots"):
        Scene.stack([flat] * 2) + Scene.stack([flat] * 3)
    with pytest.raises(TypeError, match="list with a Scene"):
        Scene.stack([flat, [[0, 0]]])
    with pytest.raises(ValueError, match="positions"):
        solid.distance([0, 0])


def test_sizes_are_limited(monkeypatch):
    with pytest.raises(ValueError, match="limit of 1,000,000"):
        Scene(np.broadcast_to(0.0, (1_000_001, 2)))
    with pytest.raises(ValueError, match="up to 100,000,000"):
        Scene.from_grid(np.broadcast_to(False, (10_001, 10_000)), 0.1)
    monkeypatch.setattr(scene_module, "MAX_OBSTACLES", 10)
    full = Scene(np.zeros((10, 2)))
    for build in (
        lambda: full + Scene([[0, 0]]),
        lambda: Scene.from_scan(np.ones(11), ORIGIN, **ROUND),
        lambda: Scene.from_grid(np.eye(11, dtype=bool), 0.1, unknown_is_free=True),
    ):
        with pytest.raises(ValueError, match=r"(limit of|1 to) 10"):
            build()


@given(seeds, st.sampled_from([2, 3]))
def test_distances_survive_joining_stacking_indexing_and_pickling(seed, size):
    rng = np.random.default_rng(seed)
    parts = [(rng.normal(size=(n, size)), rng.random(n), rng.normal(size=(n, size))) for n in rng.integers(0, 5, 4)]
    (shared, *own), at, seconds = [Scene(*part) for part in parts], rng.normal(size=(3, size)), rng.random()
    each = np.array([(cdist(at, p + seconds * v) - r).min(1, initial=np.inf) for p, r, v in parts])
    expected = np.minimum(each[0], each[1:].diagonal())
    batch = pickle.loads(pickle.dumps(Scene.stack(own) + shared + Scene(reach=0.01)))
    assert batch.distance(at, seconds) == pytest.approx(expected)
    assert batch[[2, 0]].distance(at[[2, 0]], seconds) == pytest.approx(expected[[2, 0]])
    assert batch[1].distance(at[1], seconds) == pytest.approx(expected[1])


def test_a_scene_is_not_changed_by_what_it_was_made_from():
    points, ranges = np.array([[3.0, 4.0]]), np.array([2.0, 0.0, 2.0])
    scene = Scene(points)
    points[:] = 0
    Scene.from_scan(ranges, ORIGIN, **ROUND)
    assert scene.distance([0, 0]) == 5
    assert ranges.tolist() == [2, 0, 2]


def test_a_scene_cannot_be_looped_over():
    """Indexing a scene of one robot never runs out."""
    with pytest.raises(TypeError):
        iter(Scene([[0, 0]]))


def rows(scene, kind):
    return scene.table[0][scene.table[0][:, KIND] == kind]


def is_blind(scene, degrees):
    cones, angles = rows(scene, CONE), np.radians(degrees)
    return (np.c_[np.cos(angles), np.sin(angles)] @ cones[:, VELOCITY : VELOCITY + 2].T >= cones[:, 0]).any(1).tolist()


@given(seeds, st.sampled_from([1, -1]), st.sampled_from([270, 359]))
def test_a_scan_from_within_a_round_room_lies_on_its_wall_and_covers_it(seed, way, degrees):
    rng = np.random.default_rng(seed)
    at, yaw, first = complex(*rng.uniform(-2, 2, 2)), rng.uniform(-9, 9), -way * math.radians(degrees) / 2
    beams = np.exp(1j * (yaw + np.linspace(first, -first, degrees + 1)))
    along = (at * beams.conj()).real
    ranges = np.sqrt(along**2 + 25 - abs(at) ** 2) - along
    scene = Scene.from_scan(ranges, (at.real, at.imag, yaw), angle_min=first, angle_max=-first, range_max=10)
    hits = rows(scene, HIT)
    assert hits[:, 0] + 1j * hits[:, 1] == pytest.approx(at + ranges * beams)
    assert np.hypot(hits[:, 0], hits[:, 1]) == pytest.approx(5)
    assert hits[:, RADIUS] == pytest.approx(ranges * math.radians(0.5))
    bearings = np.array([0, 134, 137, 180, -137, -134])
    assert is_blind(scene, math.degrees(yaw) + bearings) == (abs(bearings) > degrees / 2 + 0.5).tolist()


@pytest.mark.parametrize("nothing", [math.nan, 0.0, -1.0, 0.05])
@pytest.mark.parametrize("first", [100, 358])
def test_beams_that_say_nothing_are_bridged_if_few_and_blind_if_many(nothing, first):
    ranges = np.full(360, 3.0)
    ranges[first - 1], ranges[np.arange(first, first + 4) % 360] = 2.0, nothing
    few = Scene.from_scan(ranges, ORIGIN, range_min=0.1, **ROUND)
    assert sorted(np.hypot(*rows(few, HIT)[:, :2].T)) == pytest.approx([2] * 5 + [3] * 355)
    assert not any(is_blind(few, np.arange(360)))
    ranges[np.arange(first, first + 30) % 360] = nothing
    many = Scene.from_scan(ranges, ORIGIN, range_min=0.1, **ROUND)
    assert len(rows(many, HIT)) == 330
    assert is_blind(many, first - 180 + np.arange(-1, 31)) == [False] + [True] * 30 + [False]


def test_infinite_ranges_and_a_scan_that_says_nothing():
    ranges = np.full(360, math.inf)
    ranges[[0, 270]] = 12.0, -math.inf
    scene = Scene.from_scan(ranges, (1, 2, 0), range_min=0.2, **ROUND)
    assert rows(scene, HIT)[:, :2] == pytest.approx(np.array([[1, 2.2]]))
    assert np.hypot(*(rows(scene, CLEAR)[:, :2] - [1, 2]).T) == pytest.approx([10] * 359)
    for beams in (270, 357, 360, 370):
        assert all(is_blind(Scene.from_scan(np.full(beams, math.nan), ORIGIN, **ROUND), np.arange(0.25, 360)))


def test_a_scans_message_gives_what_its_fields_do(rng):
    ranges = rng.uniform(1, 12, 360)
    message = ROUND | {"ranges": ranges.tolist(), "angle_max": math.pi, "range_min": 0.1, "intensities": []}
    for scan in (message, SimpleNamespace(**message)):
        assert np.array_equal(Scene.from_scan(scan, (1, 2, 3)).table, Scene.from_scan(ranges, (1, 2, 3), **ROUND).table)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"angle_increment": 1.0}, "radians"),
        ({"angle_increment": 0.0}, "at most one turn"),
        ({"angle_max": 0.0}, "do not lead"),
        ({"range_max": None}, "needs angle_min"),
        ({"range_max": math.inf}, "range_max must be a finite number"),
        ({"range_min": 11}, "range_min < range_max"),
        ({"max_range": 3}, "max_range"),
        ({"pose": (0, 0)}, "3 finite numbers"),
        ({"pose": (0, math.nan, 0)}, "3 finite numbers"),
        ({"scan": []}, "one row"),
        ({"scan": np.ones((2, 180))}, "one row"),
        ({"scan": "far"}, "must be numbers"),
    ],
)
def test_a_bad_scan_is_refused(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Scene.from_scan(**{"scan": np.ones(360), "pose": ORIGIN, **ROUND, **changes})


@given(seeds, st.sampled_from([2, 3]), st.booleans())
def test_a_grid_is_as_near_as_its_nearest_blocked_cell(seed, size, unknown_is_free):
    rng = np.random.default_rng(seed)
    cells = rng.choice([0, 49, 50, 100, -1], rng.integers(2, 7, size), p=[0.5, 0.1, 0.1, 0.2, 0.1])
    side, origin, yaw = rng.uniform(0.05, 2), rng.normal(size=size), rng.uniform(-4, 4) * (size == 2)
    scene = Scene.from_grid(cells, side, [*origin, yaw][:3], unknown_is_free=unknown_is_free)
    # In the grid's own frame and units, x first.
    at = rng.uniform(0, cells.shape[::-1], (50, size))
    blocked = np.argwhere((cells >= 50) | ((cells < 0) & (not unknown_is_free)))[:, ::-1]
    true = np.linalg.norm((abs(at[:, None] - blocked - 0.5) - 0.5).clip(min=0), axis=2).min(1, initial=np.inf)
    true = side * (true if unknown_is_free else np.minimum(true, np.minimum(at, cells.shape[::-1] - at).min(1)))
    turned = (at[:, 0] + 1j * at[:, 1]) * np.exp(1j * yaw)
    world = origin + side * np.c_[turned.real, turned.imag, at[:, 2:]]
    found, is_free = scene.distance(world), true > 0
    assert (found <= true + 1e-9).all()
    assert (found >= true - side * (math.sqrt(size) - 1) / 2 - 1e-9)[is_free].all()


def test_only_the_outer_cells_of_a_grid_are_listed(rng):
    cells = np.pad(ndimage.binary_dilation(rng.random((60, 80)) < 0.005, iterations=6), 1)
    outer = np.argwhere(cells & ~ndimage.binary_erosion(cells))[:, ::-1] + 0.5
    found = Scene.from_grid(cells, 1.0, unknown_is_free=True).table[0, :, :2]
    assert sorted(found.tolist()) == sorted(outer.tolist())
    assert len(outer) < cells.sum() / 2


def test_an_occupancy_grids_message():
    quarter = SimpleNamespace(x=0, y=0, z=math.sqrt(0.5), w=math.sqrt(0.5))
    origin = SimpleNamespace(position=SimpleNamespace(x=10, y=20, z=0), orientation=quarter)
    message = SimpleNamespace(info=SimpleNamespace(width=3, height=2, resolution=2.0, origin=origin))
    message.data = [0, 0, 100, 0, 0, 0]
    assert Scene.from_grid(message, unknown_is_free=True).table[0, :, :2] == pytest.approx(np.array([[9, 25]]))
    message.data = [0] * 5
    with pytest.raises(ValueError, match="5 cells"):
        Scene.from_grid(message)
    with pytest.raises(ValueError, match="OccupancyGrid"):
        Scene.from_grid({"info": {"width": 1, "height": 1}, "data": [0]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": [0, 100]}, "indexed"),
        ({"grid": np.zeros((0, 3))}, "indexed"),
        ({"grid": [["a"]]}, "indexed"),
        ({"grid": [[0, 255]]}, "an image"),
        ({"grid": [[0, -2]]}, "0 to 100"),
        ({"grid": [[0, 0.9]]}, "percentages"),
        ({"resolution": None}, "resolution"),
        ({"resolution": 0}, "positive resolution"),
        ({"origin": (0, math.inf)}, "origin"),
        ({"grid": np.zeros((2, 2, 2)), "origin": (0, 0)}, "3 finite numbers"),
        ({"occupied": 101}, "occupied"),
    ],
)
def test_a_bad_grid_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        Scene.from_grid(**{"grid": [[0, 100]], "resolution": 0.1} | changes)


def test_nan_is_an_unknown_cell():
    cells = np.zeros((9, 9))
    cells[4, 5] = math.nan
    assert Scene.from_grid(cells, 1.0).distance([4.5, 4.5]) == pytest.approx(1 - math.sqrt(0.5))
    assert len(Scene.from_grid(cells, 1.0, unknown_is_free=True)) == 0


@kernel
def room_of(wanted: Margins, points: Matrix, remaining: float, start: float, table: Matrix, notes: Matrix) -> float:
    return spare(wanted, points, remaining, start, table, notes)[0]


@given(seeds, st.sampled_from([2, 3]), st.booleans(), st.booleans())
def test_the_room_of_a_path_is_that_of_a_finely_sampled_one(seed, size, is_moving, comes_to_rest):
    rng, dt, radius, gap = np.random.default_rng(seed), 0.1, 0.2, 0.01
    steps, count, start = rng.integers(1, 40), rng.integers(1, 30), rng.choice([0, 0.3])
    path = (rng.normal(0, 0.05, (steps + 1, size)).cumsum(0)).cumsum(0)
    centres, radii = rng.uniform(-6, 6, (count, size)), rng.uniform(0, 0.5, count)
    velocities = is_moving * rng.normal(size=(count, size)) * (rng.random((count, 1)) < 0.5)
    points = np.c_[path, np.zeros((steps + 1, 3 - size)), np.full(steps + 1, 1e6)]
    growth = dict.fromkeys(("clearance", "flare", "slip", "wander", "lingering", "hope", "reserve"), 0.0)
    wanted = Margins(
        radius=radius, gap=gap, tube=np.zeros((2, 3)), forgives=False, needs_sight=True, unit=1.0, far=50.0, period=dt,
        **growth,
    )  # fmt: skip
    table, remaining = Scene(centres, radii, velocities).table[0], 0.0 if comes_to_rest else math.inf
    found = room_of(wanted, points, remaining, float(start), table, np.zeros((steps + 1, NOTES)))

    times = np.linspace(0, steps * dt, 100 * steps + 1)
    times = np.r_[times, times[-1] + np.geomspace(1e-3, 1e3, 8000 * comes_to_rest)]
    robot = np.stack([np.interp(times, dt * np.arange(steps + 1), axis) for axis in path.T], 1)
    gaps = np.linalg.norm(centres + (start + times)[:, None, None] * velocities - robot[:, None], axis=2) - radii
    assert -5e-3 < found - (gaps.min() - radius - gap) < 1e-9
