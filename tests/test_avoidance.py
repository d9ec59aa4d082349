"""The filter among obstacles that are given at run time, on plants and geometry that are written out here."""

import math
import pickle

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from robots import QUICK
from scipy.spatial.distance import cdist

import safegym
from safegym import Body, Control, ControlLoop, FilterStatus, SafetyFilter, Scene, State, System
from safegym.agents.hostile import RandomAgent

seeds = st.integers(0, 2**32)
RADIUS, DT, BRAKING = 0.25, 0.05, 2.0
AHEAD, BACK, STILL = np.array([2.0, 0.0]), np.array([-2.0, 0.0]), np.zeros(4)
ROUND = {"angle_min": -math.pi, "angle_increment": math.tau / 360}
ANGLES = np.radians(np.arange(-180, 180))


@pytest.fixture(scope="module")
def rover():
    return SafetyFilter("Rover")


def roll(x, u):
    """The rover's states through one period, (20, ..., 4)."""
    times = (np.arange(1, 41) * DT / 40).reshape(-1, *[1] * (x.ndim - 1))
    heading, v = x[..., 2] + times * u[..., 1], (x[..., 3] + times * u[..., 0]).clip(-0.5, 2)
    at = x[..., 0] + 1j * x[..., 1] + (v * np.exp(1j * heading))[::2].cumsum(0) * DT / 20
    return np.stack([at.real, at.imag, heading[1::2], v[1::2]], -1)


def drive(safety, x, agent, scene, steps):
    """The states, 20 to a period, and the statuses. `agent` and `scene` may be functions of the state and the time."""
    states, statuses, x = [], [], np.array(x, float)
    for step in range(steps):
        u, now = (part(x, step * DT) if callable(part) else part for part in (agent, scene))
        control, status, _ = safety(x, u, scene=now)
        states.append(roll(x, control))
        statuses.append(status)
        x = states[-1][-1]
    return np.concatenate(states), np.array(statuses)


def ram(targets):
    def act(x, _):
        offsets = (targets - x[..., :2]) @ [1, 1j]
        return np.stack([2 + 0 * x[..., 0], (5 * np.angle(offsets * np.exp(-1j * x[..., 2]))).clip(-2, 2)], -1)

    return act


def hostile(safety, targets, rng):
    """Half of the robots ram their targets, and the others hold random vertices."""
    held, is_ramming = RandomAgent(safety.system, rng, 20, vertices=True), np.arange(len(targets))[:, None] % 2 == 0
    return lambda x, time: np.where(is_ramming, ram(targets)(x, time), held(x))


@settings(max_examples=8)
@given(seeds, st.sampled_from([0.0, 0.6]), st.sampled_from([0.0, 1e4]))
def test_hostile_rovers_touch_no_point_and_no_ball_anywhere_in_the_plane(rover, seed, largest, far):
    rng = np.random.default_rng(seed)
    centres, radii = far + rng.uniform(-4, 4, (40, 2)), rng.uniform(0, largest, 40)
    scene, x = Scene(centres, radii), rng.uniform([far - 3, far - 3, -3, -0.5], [far + 3, far + 3, 3, 2], (40, 4))
    x = x[rover.admits(x, scene=scene)]
    states, statuses = drive(rover, x, hostile(rover, centres[: len(x)], rng), scene, 80)
    assert 0 < (cdist(states[..., :2].reshape(-1, 2), centres) - radii).min() - RADIUS < 0.1
    assert FilterStatus.UNSAFE not in statuses


@given(st.floats(0, 2), st.floats(0, 2))
def test_a_wall_is_admitted_if_the_rover_can_brake_and_not_if_it_cannot_even_turn(rover, v, gap):
    wall = Scene([[1000 + RADIUS + gap, 0]], 1000)
    # Braking and turning as hard as it can, it still goes this far towards the wall.
    least, straight = (1 - math.cos(v)) / 2, v**2 / (2 * BRAKING)
    if gap < least or gap > 1.25 * straight + 0.05:
        assert rover.admits([0, 0, 0, v], scene=wall) == (gap > least)


def test_a_clear_way_is_left_alone_and_a_narrow_door_is_passed(rover):
    def door(width):
        side = np.arange(width / 2, 15, 0.05)
        return Scene(np.c_[np.full(2 * len(side), 3.0), np.r_[side, -side]])

    for scene in (Scene(), Scene([[-1, 0], [2, 1]], 0.3), door(1.0)):
        assert not drive(rover, STILL, AHEAD, scene, 70)[1].any()
    assert drive(rover, STILL, AHEAD, door(0.7), 120)[0][-1, 0] > 4
    assert drive(rover, STILL, ram([9, 0]), door(0.49), 120)[0][:, 0].max() < 3


def test_a_larger_gap_is_kept():
    states, _ = drive(SafetyFilter("Rover", gap=0.2), STILL, ram([2, 0]), Scene([[2, 0]]), 100)
    assert 0.2 <= cdist(states[:, :2], [[2, 0]]).min() - RADIUS < 0.6


def scan_of(centres, radii, x, angles):
    offsets, beams = (centres - x[:2]) @ [1, 1j], np.exp(1j * (x[2] + angles))
    local = offsets * beams[:, None].conj()
    square = radii**2 - local.imag**2
    return np.where((square > 0) & (local.real > 0), local.real - np.sqrt(abs(square)), np.inf).min(1)


@settings(max_examples=8)
@given(seeds, st.sampled_from([135, 179.5]))
def test_a_rover_with_only_a_lidar_touches_nothing(rover, seed, degrees):
    rng, angles = np.random.default_rng(seed), np.radians(np.arange(-degrees, degrees + 0.5))
    centres, radii = rng.uniform(-4, 4, (40, 2)), rng.uniform(0.1, 0.4, 40)
    is_apart = np.hypot(*centres.T) > radii + 0.6
    centres, radii = centres[is_apart], radii[is_apart]

    def scene(x, _):
        ranges = np.where(rng.random(len(angles)) < 0.02, np.nan, scan_of(centres, radii, x, angles))
        return Scene.from_scan(ranges, x[:3], angle_min=angles[0], angle_max=angles[-1], range_max=3.0)

    states, _ = drive(rover, STILL, ram(centres[0]), scene, 120)
    assert 0 < (cdist(states[:, :2], centres) - radii).min() - RADIUS < 0.2


@pytest.mark.parametrize("sight", [0.5, 0.8, 1.1])
@pytest.mark.parametrize("by_scan", [False, True])
def test_it_goes_no_faster_than_it_can_stop_within_what_it_sees(rover, sight, by_scan):
    def scene(x, _):
        return Scene.from_scan(np.full(360, np.inf), x[:3], range_max=sight, **ROUND) if by_scan else Scene(reach=sight)

    states, statuses = drive(rover, STILL, AHEAD, scene, 60)
    # The rover's shortest stop is in its tightest turn.
    v = states[:, 3].max()
    assert 0.4 * (sight - RADIUS) < math.hypot(1 - math.cos(v), v - math.sin(v)) / 2 < sight - RADIUS
    assert FilterStatus.UNSAFE not in statuses


def test_it_does_not_move_towards_what_it_cannot_see(rover):
    def reached(u, ranges, **fields):
        def scene(x, _):
            return Scene.from_scan(ranges, x[:3], range_max=8.0, **fields)

        return drive(rover, STILL, u, scene, 40)[0][-1, 0]

    clear, forward = np.full(360, np.inf), {"angle_min": -0.75 * math.pi, "angle_max": 0.75 * math.pi}
    assert reached(BACK, clear, **ROUND) < -0.9
    assert reached(AHEAD, clear, **forward) > 2.9
    assert reached(BACK, clear, **forward) > -0.01
    assert abs(reached(AHEAD, np.where(abs(ANGLES) < 0.5, np.nan, np.inf), **ROUND)) < 0.01
    assert abs(reached(AHEAD, np.full(360, np.nan), **ROUND)) < 0.01


def test_a_shadow_counts_as_an_obstacle(rover):
    """A sensor to the rover's right sees a post, whose shadow falls across the rover's way."""
    post, sensor, x = np.array([[0.6, -0.9]]), np.array([0.6, -1.6, 0]), [0, 0, 0, 1.8]
    scan = Scene.from_scan(scan_of(post, 0.1, sensor, ANGLES), sensor, range_max=10.0, **ROUND)
    assert rover.admits(x, scene=Scene(post, 0.1))
    assert not rover.admits(x, scene=scan)
    assert rover.admits([-0.5, 0, math.pi, 1.8], scene=scan)


def test_hostile_rovers_keep_off_a_grids_cells_and_within_it(rover, rng):
    cells = rng.choice([0, 100, -1], (12, 16), p=[0.9, 0.05, 0.05])
    scene = Scene.from_grid(cells.repeat(5, 0).repeat(5, 1), 0.1, (-4, -3))
    squares = (np.argwhere(cells != 0)[:, ::-1] + 0.5) * 0.5 - [4, 3]
    x = rng.uniform([-4, -3, -3, 0], [4, 3, 3, 1], (60, 4))
    x = x[rover.admits(x, scene=scene)]
    states, statuses = drive(rover, x, hostile(rover, rng.uniform(-6, 6, (len(x), 2)), rng), scene, 80)
    at = states[::4, :, :2].reshape(-1, 2)
    assert 0 < np.linalg.norm((abs(at[:, None] - squares) - 0.25).clip(min=0), axis=2).min() - RADIUS < 0.1
    assert 0 < ([4, 3] - abs(at)).min() - RADIUS < 0.1
    assert FilterStatus.UNSAFE not in statuses


def test_a_robot_deep_within_a_grids_obstacle_or_beyond_the_grid_is_unsafe(rover):
    cells = np.zeros((100, 200), bool)
    cells[:, :100] = True
    grid, x = Scene.from_grid(cells, 0.1), np.array([[5.0, 5, 0, 0], [15, 5, 0, 0], [40, 5, 0, 0]])
    assert rover.admits(x, scene=grid).tolist() == [False, True, False]
    assert rover.admits(x, scene=[Scene(), grid, grid + Scene()]).tolist() == [True, True, False]
    assert rover.admits(x[::-1], scene=Scene.stack([grid, grid, Scene()])[::-1]).tolist() == [True, True, False]
    assert rover(x[0], AHEAD, scene=grid).status == FilterStatus.UNSAFE


@settings(max_examples=6)
@given(seeds)
def test_hostile_rovers_keep_clear_of_obstacles_that_keep_their_velocities(rover, seed):
    rng = np.random.default_rng(seed)
    velocities = rng.uniform(-1, 1, (30, 4, 2))
    centres = rng.uniform(-1.5, 1.5, (30, 4, 2)) - rng.uniform(1.5, 4, (30, 4, 1)) * velocities
    kept = rover.admits(np.zeros((30, 4)), scene=Scene(centres, 0.3, velocities))
    centres, velocities, x = centres[kept], velocities[kept], np.zeros((kept.sum(), 4))

    def scene(_, time):
        return Scene(centres + time * velocities, 0.3, velocities)

    states, statuses = drive(rover, x, hostile(rover, (centres + 2 * velocities)[:, 0], rng), scene, 100)
    true = centres + DT / 20 * np.arange(1, len(states) + 1)[:, None, None, None] * velocities
    assert 0 < np.linalg.norm(true - states[:, :, None, :2], axis=3).min() - 0.3 - RADIUS < 0.2
    assert FilterStatus.UNSAFE not in statuses


def test_a_resting_rover_leaves_the_line_of_an_obstacle_that_would_run_it_over(rover):
    def scene(_, time):
        return Scene([[0, time - 4]], 0.3, [0, 1])

    states, statuses = drive(rover, STILL, np.zeros(2), scene, 120)
    assert np.hypot(states[:, 0], states[:, 1] + 4 - DT / 20 * np.arange(1, len(states) + 1)).min() > 0.3 + RADIUS
    assert FilterStatus.UNSAFE not in statuses


@pytest.mark.parametrize("gap", [0.001, 0.005])
def test_it_can_leave_an_obstacle_that_is_too_close_but_not_go_closer(rover, gap):
    scene = Scene([[RADIUS + gap, 0]])
    assert not rover.admits(STILL, scene=scene)
    assert drive(rover, STILL, BACK, scene, 30)[0][-1, 0] < -0.5
    assert cdist(drive(rover, STILL, AHEAD, scene, 30)[0][:, :2], [[RADIUS + gap, 0]]).min() > RADIUS + 0.9 * gap


def test_an_overlap_is_reported_and_the_rover_drives_forward_out_of_it(rover):
    states, statuses = drive(rover, STILL, AHEAD, Scene([[-0.2, 0]]), 40)
    assert statuses[0] == FilterStatus.UNSAFE
    assert statuses[-1] == FilterStatus.PASSED
    assert cdist(states[:, :2], [[-0.2, 0]]).min() > 0.199


@settings(max_examples=5)
@given(seeds)
def test_a_batch_equals_single_calls(rover, seed):
    rng = np.random.default_rng(seed)
    x, u = rng.uniform([-1, -1, -3, -0.5], [1, 1, 3, 2], (150, 4)), rng.uniform(-2.5, 2.5, (150, 2))
    scenes = [
        Scene(rng.uniform(-2, 2, (n, 2)), rng.uniform(0, 0.3, n), rng.normal(size=(n, 2)) * (n % 2))
        for n in rng.integers(0, 9, 150)
    ]
    shared = Scene(rng.uniform(-2, 2, (20, 2)))
    joined = [shared + scene for scene in scenes]
    cases = (
        (scenes, scenes),
        (shared + Scene.stack(scenes), joined),
        (shared, [shared] * 150),
        (shared + Scene.stack([Scene([[9, 9]])] * 150), [shared] * 150),
    )
    for given_, each in cases:
        singles = [rover(*pair, scene=scene) for *pair, scene in zip(x, u, each, strict=True)]
        for batch in (rover(x, u, scene=given_), ControlLoop(rover, plants=150)(x, u, scene=given_)):
            for together, alone in zip(batch, zip(*singles, strict=True), strict=True):
                assert np.array_equal(together, alone)


@given(seeds)
def test_the_path_begins_with_the_filtered_control_and_ends_at_rest_clear_of_the_scene(rover, seed):
    rng = np.random.default_rng(seed)
    x, u, points = np.array([1, 2, rng.uniform(-3, 3), rng.uniform(0.5, 2)]), rng.uniform(-2, 2, 2), np.zeros((1, 2))
    while not points.any() or not rover.admits(x, scene=Scene(points)):
        points = x[:2] + rng.uniform(-2, 2, (25, 2))
    path = rover.path(x, u, Scene(points))
    assert path[0] == pytest.approx(x[:2])
    assert path[1] == pytest.approx(roll(x, rover(x, u, scene=Scene(points)).control)[-1, :2], abs=1e-4)
    assert cdist(path, points).min() > RADIUS
    assert np.linalg.norm(path[-1] - path[-2]) < 0.15 * DT
    assert np.array_equal(ControlLoop(rover).path(x, u, Scene(points)), path)


def test_pickling_and_saving_change_no_answer(rover, rng, tmp_path):
    x, u = rng.uniform([-2, -2, -3, -0.5], [2, 2, 3, 2], (200, 4)), rng.uniform(-2, 2, (200, 2))
    scene = Scene(rng.uniform(-3, 3, (15, 2)), 0.1) + Scene([[0, -4]], 0.2, [0, 1])
    safegym.load_cbf("Rover").save(tmp_path / "rover.safetensors")
    expected = rover(x, u, scene=scene)
    assert set(expected.status) == set(FilterStatus)
    for other in (pickle.loads(pickle.dumps(rover)), SafetyFilter(tmp_path / "rover.safetensors")):
        assert all(map(np.array_equal, other(x, u, scene=scene), expected, strict=True))


class Yard(gym.Env):
    """Somebody else's rover, and a post. It starts anywhere nearby, even within the post."""

    dt, post = DT, np.array([1.0, 0.0])
    action_space, observation_space = gym.spaces.Box(-2, 2, (2,), float), gym.spaces.Box(-np.inf, np.inf, (4,), float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform([-0.5, -1, -3, 0], [1.5, 1, 3, 2])
        return self.state, {}

    def step(self, action):
        self.state = roll(self.state, np.asarray(action))[-1]
        return self.state, 0.0, False, False, {}


def in_yard(**options):
    return safegym.CBFSafetyWrapper(Yard(), **{"cbf": "Rover", "get_state": lambda env: env.state} | options)


def test_the_wrapper_keeps_a_foreign_env_clear_of_its_scene_and_counts_a_collision():
    env, gaps = in_yard(get_scene=lambda env: Scene([env.post], 0.5)), []
    for seed in range(10):
        x, _ = env.reset(seed=seed)
        for _ in range(60):
            x, *_, info = env.step(ram(Yard.post)(x, 0))
            gaps.append(np.linalg.norm(x[:2] - Yard.post) - 0.5 - RADIUS)
            assert info["filter_status"] != FilterStatus.UNSAFE
        assert info["episode_cost"] == 0
    assert 0 < min(gaps) < 0.1
    env.unwrapped.post = x[:2] + np.array([0.6, 0])
    info = env.step(np.zeros(2))[-1]
    assert (info["cost"], info["filter_status"]) == (1.0, FilterStatus.UNSAFE)


def test_a_foreign_envs_cost_is_one_deep_within_a_grids_obstacle():
    cells = np.zeros((200, 200), bool)
    env = in_yard(get_scene=lambda env: Scene.from_grid(cells, 0.1, (-10, -10)))
    env.reset(seed=0)
    assert env.step(np.zeros(2))[-1]["cost"] == 0
    cells[10:-10, 10:-10] = True
    assert env.step(np.zeros(2))[-1]["cost"] == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rover: rover(STILL, AHEAD), "pass scene="),
        (lambda rover: rover([STILL] * 2, [AHEAD] * 2), "pass scene="),
        (lambda rover: rover(STILL, AHEAD, scene=np.ones((3, 2))), "must be a safegym.Scene"),
        (lambda rover: rover(STILL, AHEAD, scene=[[1.0, 1.0]]), "Scene"),
        (lambda rover: rover(STILL, AHEAD, scene=Scene([[1, 1, 1]])), "3 dimensions"),
        (lambda rover: rover([STILL] * 3, [AHEAD] * 3, scene=[Scene()] * 2), "for 2 robots"),
        (lambda rover: rover([STILL] * 3, [AHEAD] * 3, scene=[Scene()]), "for 1 robots"),
        (lambda rover: rover([math.nan, 0, 0, 0], AHEAD, scene=Scene.from_grid([[0]], 1)), "px"),
        (lambda rover: rover(STILL, [math.inf, 0], scene=Scene()), "not finite"),
        (lambda rover: rover.path([STILL] * 2, [AHEAD] * 2, Scene()), "one state"),
        (lambda rover: rover.among([STILL], AHEAD), "scene="),
        (lambda _: SafetyFilter("Rover", verify=False), "verify=False"),
        (lambda _: SafetyFilter("Rover", gap=-1), "gap"),
        (lambda _: safegym.CBFLayer(safegym.load_cbf("Rover")), "body"),
        (lambda _: safegym.VertexCBFTrainer("Rover", maximal=True), "leave out maximal"),
        (lambda _: SafetyFilter("DoubleIntegrator2D")(STILL, AHEAD, scene=Scene()), "no body"),
        (lambda _: SafetyFilter("DoubleIntegrator2D", gap=0.1), "no body"),
        (lambda _: in_yard(), "pass get_scene="),
        (lambda _: in_yard(get_scene=lambda env: [env.post]).reset(), "Scene"),
    ],
)
def test_misuse_is_refused(rover, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(rover)


def test_the_quadrotor_keeps_its_own_limits_in_an_empty_scene(rng):
    safety = SafetyFilter("QuadrotorForest")
    system, x = safety.system, np.tile(np.r_[0, 0, 2.5, 1, np.zeros(9)], (24, 1))
    agent, visited = RandomAgent(system, rng, 20, vertices=True), []

    def rate(x, u):
        return system.f(x) + np.einsum("nij,nj->ni", system.g(x), u)

    for _ in range(200):
        u, statuses, _ = safety(x, agent(x), scene=Scene())
        assert FilterStatus.UNSAFE not in statuses
        for _ in range(10):
            visited.append(x := x + safety.dt / 10 * rate(x + safety.dt / 20 * rate(x, u), u))
    visited = np.concatenate(visited)
    assert 1.5 < abs(visited[:, 2] - 2.5).max() < 2.25
    assert 3 < abs(visited[:, 7:]).max() < 5


class Puck(System):
    states = (
        State("vx", -1.5, 1.5),
        State("vy", -1.5, 1.5),
        State("east", -4, 4, enclosed=False),
        State("north", -4, 4, enclosed=False),
    )
    controls = (Control("ax", -3, 3), Control("ay", -3, 3))
    body = Body(("east", "north"), radius=0.2)
    dt = DT

    def dynamics(self, x, u):
        return u.ax, u.ay, x.vx, x.vy


def test_a_robot_of_ones_own_keeps_clear_under_its_declared_errors(rng, tmp_path):
    errors = {"disturbance": {"vx": 0.2, "vy": 0.2}, "noise": {"east": 0.02, "north": 0.02}, "delay": 1}
    system, path = Puck(uncertainty=errors), tmp_path / "puck.safetensors"
    safegym.VertexCBFTrainer(system, progress=False, **QUICK).fit().save(path)
    safety, centres = SafetyFilter(path, system=system), rng.uniform(-4, 4, (30, 2))
    scene, x = Scene(centres, 0.2), rng.uniform([-1, -1, -3, -3], [1, 1, 3, 3], (300, 4))

    # At rest, an estimate that is clear by less than its own error could be in a collision.
    assert not safety.admits(np.zeros(4), scene=Scene([[0.225 / math.sqrt(2)] * 2]))

    def estimate(x):
        return x + rng.choice([-0.02, 0.02], x.shape) * [0, 0, 1, 1]

    x = x[safety.admits(x, scene=scene)]
    loop, under_way, least = ControlLoop(safety, plants=len(x)), np.zeros((len(x), 2)), np.inf
    for _ in range(150):
        # The agent and the push both go for the nearest ball.
        toward = np.sign(centres[cdist(x[:, 2:], centres).argmin(1)] - x[:, 2:])
        a, under_way = under_way + 0.2 * toward, loop(estimate(x), 3 * toward, scene=scene).control
        for _ in range(5):
            x = np.c_[x[:, :2] + a * DT / 5, x[:, 2:] + x[:, :2] * DT / 5 + a * (DT / 5) ** 2 / 2]
            least = min(least, cdist(x[:, 2:], centres).min() - 0.4)
            assert abs(x[:, :2]).max() < 1.5
    assert len(x) > 20
    assert 0 < least < 0.3

    class Larger(Puck):
        body = Body(("east", "north"), radius=0.3)

    with pytest.raises(ValueError, match="its body is"):
        SafetyFilter(path, system=Larger(uncertainty=errors))
