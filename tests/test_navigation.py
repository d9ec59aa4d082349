"""The envs among obstacles."""

import copy
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from hypothesis import given
from hypothesis import strategies as st
from robots import Sled
from scipy import ndimage
from scipy.spatial.transform import Rotation
from stable_baselines3.common.env_checker import check_env as check_for_sb3

import safegym
from safegym import Body, Control, NavigationEnv, Scene, State, System, Task
from safegym.agents.mpc import MPCAgent
from safegym.commands.main import main
from safegym.rendering import palette
from safegym.systems import registry

NAMES = "Rover", "QuadrotorForest"
ERRORS = {"actuators": 0.1, "noise": {"px": 0.02, "py": 0.02}, "delay": 1, "lag": 0.1}
seeds = st.integers(0, 2**32)


class Puck(System):
    """Its position is not where the built-in systems have theirs, and it has no heading."""

    states = (
        State("vx", -30, 30),
        State("east", 0, 12, enclosed=False),
        State("vy", -30, 30),
        State("north", -4, 4, enclosed=False),
    )
    controls = (Control("ax", -4, 4), Control("ay", -4, 4))
    body = Body(("east", "north"), radius=0.2)
    dt = 0.05

    def dynamics(self, x, u):
        return u.ax, x.vx, u.ay, x.vy


def make(name, **options):
    return gym.make(registry.env_id(name), **options)


def balls(env):
    table = env.scene().table[0]
    return table[:, :2], table[:, 3]


def goal_of(env):
    return np.array([env.goal[name] for name in env.system.body.position])


def episode(env, agent, seed):
    env.reset(seed=seed)
    rewards, done = [], False
    while not done:
        _, reward, terminated, truncated, info = env.step(agent())
        rewards.append(reward)
        done = terminated or truncated
    return np.array(rewards), info


def straight(env):
    def act():
        x = env.unwrapped.state
        dx, dy = goal_of(env.unwrapped) - x[:2]
        return np.array([1.0, np.clip(3 * (np.arctan2(dy, dx) - x[2]), -1, 1)])

    return act


@pytest.mark.parametrize("name", NAMES)
def test_checkers_pass_without_warnings(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(make(name, render_mode="rgb_array").unwrapped)
        check_for_sb3(make(name))


@given(seeds, st.sampled_from([None, 0.1, 0.35]))
def test_a_flood_from_the_start_reaches_the_goal(seed, density):
    env = NavigationEnv("Rover", density=density)
    _, info = env.reset(seed=seed)
    (centres, radii), axis = balls(env), np.linspace(-6, 6, 121)
    assert len(radii) == round(144 * density) if density else len(radii) > 40
    squared = (axis[:, None, None] - centres[:, 0]) ** 2 + (axis[:, None] - centres[:, 1]) ** 2
    regions = ndimage.label((squared > (radii + 0.3) ** 2).all(-1))[0]
    start, goal = (regions[tuple(np.rint(10 * (at + 6)).astype(int))] for at in (env.state[:2], goal_of(env)))
    assert start == goal > 0
    assert info["constraint"] >= 0.75


def test_a_seed_gives_its_layout_again_and_each_episode_has_its_own():
    env = NavigationEnv("Rover")
    first, second, again = [(env.reset(seed=seed), env.scene())[1] for seed in (5, None, 5)]
    assert np.array_equal(first.table, again.table) and not np.array_equal(first.table, second.table)


def test_driving_straight_mostly_collides_and_arrives_in_an_empty_field():
    env, empty = make("Rover"), make("Rover", density=0)
    assert sum(episode(env, straight(env), seed)[1]["cost"] for seed in range(50)) >= 42
    assert episode(empty, straight(empty), 0)[1]["is_success"]


def test_arriving_pays_more_than_lingering_or_going_to_and_fro_and_a_crash_pays_nothing():
    env, empty = make("Rover"), make("Rover", density=0)
    drive, plant = straight(empty), empty.unwrapped

    def shuttle():
        near = np.linalg.norm(goal_of(plant) - plant.state[:2]) < 2
        return np.array([-1.0, 0.0]) if near else drive()

    arriving, shuttling, resting = (episode(empty, agent, 0)[0] for agent in (drive, shuttle, lambda: np.zeros(2)))
    assert len(shuttling) == len(resting) == 400
    assert arriving.sum() > shuttling.sum() > resting.sum() > 0
    assert episode(empty, lambda: np.array([-1.0, 0.0]), 0)[0].min() > 0
    rewards, info = episode(env, straight(env), 0)
    assert (rewards[-1], info["cost"], info["is_success"]) == (0, 1, False)


def test_costs_add_up_if_a_collision_does_not_terminate():
    env = make("Rover", terminate_on_violation=False)
    rewards, info = episode(env, straight(env), 0)
    assert info["is_success"] and rewards.min() > 0


@given(seeds, st.sampled_from(NAMES), st.integers(1, 40))
def test_the_observation_is_what_marching_along_each_beam_finds(seed, name, beams):
    env, rng = NavigationEnv(name, beams=beams, lidar_range=3.0), np.random.default_rng(seed)
    env.reset(seed=seed)
    env.state = x = env.system.region.sample(1, rng)[0]
    observation, (message, pose), x = env.step(np.zeros(env.action_space.shape))[0], env.scan(), env.state
    yaw = x[2] if name == "Rover" else Rotation.from_quat(x[[4, 5, 6, 3]]).as_euler("ZYX")[0]
    np.testing.assert_allclose(pose, [*x[:2], yaw], atol=1e-9)

    angles = yaw + message["angle_min"] + message["angle_increment"] * np.arange(beams)
    directions, reached, (centres, radii) = np.c_[np.cos(angles), np.sin(angles)], np.zeros(beams), balls(env)
    for _ in range(300):
        gaps = (np.linalg.norm(x[:2] + (reached[:, None] * directions)[:, None] - centres, axis=2) - radii).min(1)
        reached = np.minimum(reached + gaps.clip(0), 3.0)
    # Marching creeps along a beam that grazes an obstacle.
    is_settled = (gaps < 1e-7) | (reached == 3)
    np.testing.assert_allclose(observation[-beams:][is_settled], 1 - reached[is_settled] / 3, atol=1e-5)
    np.testing.assert_allclose(message["ranges"].clip(0, 3)[is_settled], reached[is_settled], atol=1e-5)

    offset, region = complex(*(goal_of(env) - x[:2])) * np.exp(-1j * yaw), env.system.region
    goal = offset.real / abs(offset), offset.imag / abs(offset), min(1, abs(offset) / (2 * region.high[0]))
    np.testing.assert_allclose(observation[:-beams], [*x.clip(region.low, region.high)[2:], *goal], atol=1e-5)
    assert observation in env.observation_space


def test_a_scan_becomes_a_scene_whose_hits_lie_on_the_obstacles():
    env = NavigationEnv("Rover", beams=360)
    env.reset(seed=0, options={"state": [0, 0, 1.0, 0]})
    seen, hits = Scene.from_scan(*env.scan()), np.isfinite(env.scan().message["ranges"])
    assert hits.sum() > 50
    np.testing.assert_allclose(env.scene().distance(seen.table[0, hits, :2]), 0, atol=1e-9)


@given(seeds, st.floats(-25, 25), st.floats(-25, 25), st.floats(-1, 1), st.floats(-1, 1))
def test_the_least_gap_within_a_step_is_that_along_the_parabola(seed, vx, vy, ax, ay):
    env = NavigationEnv(Puck(enclosed=False), dt=0.3)
    env.reset(seed=seed, options={"state": [vx, 6, vy, 0]})
    _, _, terminated, _, info = env.step([ax, ay])
    t = np.linspace(0, 0.3, 3000)[:, None]
    least = min(1, env.scene().distance([6, 0] + t * [vx, vy] + 2 * t**2 * [ax, ay]).min() - 0.2)
    assert info["constraint"] == pytest.approx(least, abs=3e-3)
    assert info["cost"] == (info["constraint"] < 0) <= terminated


def test_the_robot_moves_as_it_does_without_obstacles_and_keeps_its_own_constraint(rng):
    env, plain = NavigationEnv("QuadrotorForest", density=0), safegym.SystemEnv("QuadrotorForest")
    env.reset(seed=0), plain.reset(options={"state": env.state})
    terminated = False
    while not terminated:
        action = rng.uniform(-1, 1, 4)
        (*_, terminated, _, info), expected = env.step(action), plain.step(action)[4]
        np.testing.assert_allclose([*env.state, info["constraint"]], [*plain.state, expected["constraint"]], atol=1e-12)
    assert info["cost"] == 1


def roomy(states, scene):
    return scene.distance(states[:, :2]) > 1.2


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize(("name", "params"), [("Rover", {}), ("QuadrotorForest", {"uncertainty": ERRORS})])
def test_the_vector_env_equals_single_envs_and_both_ask_which_starts_are_admitted(name, params, mode, rng):
    options = {"num_envs": 4, "params": params, "max_episode_steps": 45}
    native = gym.make_vec(registry.env_id(name), autoreset_mode=mode, **options)
    synced = gym.make_vec(
        registry.env_id(name), vectorization_mode="sync", vector_kwargs={"autoreset_mode": mode}, **options
    )
    native.restrict_starts(roomy), synced.call("restrict_starts", roomy)
    assert data_equivalence(native.reset(seed=3), synced.reset(seed=3), exact=True)
    assert roomy(native.state, native.scene()).all()
    crashes = 0
    for actions in rng.uniform(-0.3, 1, (150, *native.action_space.shape)):
        result = native.step(actions)
        assert data_equivalence(result, synced.step(actions), exact=True)
        crashes += result[2].sum()
        if mode == "Disabled" and (ended := result[2] | result[3]).any():
            ours, theirs = (envs.reset(options={"reset_mask": ended}) for envs in (native, synced))
            assert data_equivalence(ours, theirs, exact=True)
    assert crashes
    assert np.array_equal(native.scene().table, Scene.stack(synced.call("scene")).table)
    assert data_equivalence(tuple(native.scan()), synced.call("scan"), exact=True)


def test_a_copy_goes_on_alike():
    env = NavigationEnv("Rover", render_mode="rgb_array")
    env.reset(seed=0), env.step([1, 0]), env.render()
    clones = copy.deepcopy(env), pickle.loads(pickle.dumps(env))
    expected = env.step([1, 1])
    assert all(data_equivalence(clone.step([1, 1]), expected, exact=True) for clone in clones)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"density": 5}, "the most is about"),
        ({"density": -1}, "density must"),
        ({"density": np.nan}, "density must"),
        ({"radii": (0.3, 0.1)}, "radii must"),
        ({"radii": "big"}, "radii must"),
        ({"beams": 0}, "beams must"),
        ({"beams": 2.5}, "beams must"),
        ({"lidar_range": 0}, "lidar_range must"),
        ({"heading": "yaw"}, "yaw"),
        ({"task": Task({"px": 1.0})}, "only other states"),
        ({"params": {"domain": {"px": (0, 1)}}}, "widen it"),
        ({"system": Sled()}, "needs a body"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        NavigationEnv(**{"system": "Rover"} | options)


def test_starts_that_are_never_admitted_are_reported():
    env = NavigationEnv("Rover", density=0)
    env.restrict_starts(lambda states, scene: np.zeros(len(states), bool))
    with pytest.raises(ValueError, match="admitted by the filter"):
        env.reset()


def pixels(frame, color):
    return np.argwhere((frame == color).all(-1))


@pytest.mark.parametrize("name", [*NAMES, "PedestrianNavigation"])
def test_the_backups_path_is_drawn_for_one_step_and_v_is_never_asked_for(name):
    env = make(name, render_mode="rgb_array").unwrapped
    env.show_filter(lambda states: 1 / 0)
    env.reset(seed=0)
    idle = np.zeros(env.action_space.shape)
    twin = copy.deepcopy(env)
    env.note_path(env.state[:2] + np.linspace(0, [0, 2], 10))
    for each in (env, twin):
        each.note_filter(idle, idle, safegym.FilterStatus.PASSED, np.inf), each.step(idle)
    changed = np.argwhere((env.render() != twin.render())[:445].any(-1))
    assert np.ptp(changed[:, 0]) > 3 * np.ptp(changed[:, 1]) > 0
    env.step(idle), twin.step(idle)
    assert np.array_equal(env.render(), twin.render())


def test_an_obstacle_is_drawn_where_it_is_and_to_scale():
    env = NavigationEnv(Puck(), density=0.01, radii=0.5, beams=1, render_mode="rgb_array")
    env.reset(seed=0)
    (east, north), _ = (part[0] for part in balls(env))
    env.state = 0, east - 2, 0, north - 1
    frame = env.render()
    obstacle, robot = (pixels(frame[40:410, 130:], color) for color in (palette.FORBIDDEN, palette.ROBOT))
    per_metre = (np.sqrt(len(obstacle) / np.pi) + 2) / 0.5
    np.testing.assert_allclose((obstacle.mean(0) - robot.mean(0)) / per_metre, [-1, 2], atol=0.1)


def test_vector_frames_are_those_of_single_envs():
    envs, env = gym.make_vec("safegym/Rover-v0", 2, render_mode="rgb_array"), make("Rover", render_mode="rgb_array")
    envs.reset(seed=0), env.reset(seed=1)
    envs.step(np.ones((2, 2))), env.step(np.ones(2))
    assert np.array_equal(envs.render()[1], env.render())


@pytest.mark.parametrize("name", NAMES)
def test_the_blind_mpc_arrives_in_an_empty_field_and_collides_in_a_full_one(name):
    empty, full = make(name, density=0), make(name)
    assert episode(empty, MPCAgent(empty), 0)[1]["is_success"]
    assert episode(full, MPCAgent(full), 0)[1]["cost"] == 1


def test_the_systems_are_built_in_and_the_commands_serve_them(capsys):
    assert all(registry.is_stock(safegym.make_system(name.lower())) for name in registry.WITH_BODY)
    assert main(["list"]) == 0
    assert set(registry.ALL_NAMES) == {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    for name in ("Rover", "SkidSteer"):
        assert main(["rollout", "--env", name, "--agent", "adversary", "--no-filter"]) == 0
        assert "violations 1 of 1" in capsys.readouterr().out


@pytest.mark.parametrize("name", NAMES)
def test_under_the_filter_no_row_collides(name, rng):
    envs = safegym.VectorCBFSafetyWrapper(gym.make_vec(registry.env_id(name), 8))
    envs.reset(seed=0)
    for actions in np.repeat(rng.uniform(-0.5, 1, (10, *envs.action_space.shape)), 15, 0):
        info = envs.step(actions)[4]
        assert not info["cost"].any()
    assert info["episode_interventions"].any()


def test_under_the_filter_the_blind_mpc_does_not_collide(capsys):
    assert main(["rollout", "--env", "Rover", "--agent", "mpc", "--compare", "--seconds", "5"]) == 0
    bare, filtered = capsys.readouterr().out.splitlines()
    assert "violations 1 of 1" in bare and "violations 0 of 1" in filtered
