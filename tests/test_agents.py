"""The MPC, and the pedestrian env that it drives."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import safegym
from safegym.agents.mpc import MPCAgent


def episode(env, agent, seed):
    env.reset(seed=seed)
    total, done = 0.0, False
    while not done:
        _, reward, terminated, truncated, info = env.step(agent())
        total, done = total + reward, terminated or truncated
    return total, info


def test_the_blind_mpc_crashes_alone_and_reaches_its_goal_under_the_filter():
    bare = gym.make("safegym/DoubleIntegrator2D-v0")
    assert episode(bare, MPCAgent(bare), 0)[1]["cost"] == 1
    wrapped = safegym.CBFSafetyWrapper(bare)
    assert episode(wrapped, MPCAgent(wrapped), 0)[1]["episode_cost"] == 0
    assert np.linalg.norm(bare.unwrapped.state[:2] - [2, 0]) < 0.3


def plaza(**options):
    return gym.make("safegym/PedestrianNavigation-v0", **options)


def test_driving_straight_meets_the_pedestrians_and_the_filter_avoids_them():
    bare, wrapped = plaza(), safegym.CBFSafetyWrapper(plaza())
    assert sum(episode(bare, lambda: np.array([1.0, 0.0]), seed)[1]["cost"] for seed in range(10)) >= 9
    for seed in range(3):
        _, info = episode(wrapped, MPCAgent(wrapped, horizon=3.0, knots=4, samples=24, iterations=1), seed)
        assert (info["is_success"], info["episode_cost"]) == (True, 0)
        assert info["episode_interventions"] > 0


def test_tracks_are_the_pedestrians_as_the_robot_sees_them():
    env = plaza(pedestrians=1, position_noise=0, velocity_noise=0).unwrapped
    env.reset(seed=0)
    tracks = [env.step([0.5, 1.0])[0][6:10].astype(float) for _ in range(40)]
    _, _, _, speed, acceleration, turn = env.state
    assert turn == pytest.approx(0.6, abs=1e-3)
    x = np.r_[tracks[-1][:3], speed, tracks[-1][3]]
    relative = safegym.make_system("RelativeUnicycle")
    predicted = x + env.dt * (relative.f(x) + relative.g(x) @ [acceleration, turn])
    np.testing.assert_allclose(env.step([0.5, 1.0])[0][6:9], predicted[:3], atol=0.01)


@given(st.integers(0, 2**32))
def test_the_scene_has_the_observed_tracks_that_are_in_range_in_the_worlds_frame(seed):
    env = plaza(pedestrians=6, position_noise=0.1).unwrapped
    env.reset(seed=seed)
    for _ in range(20):
        observation = env.step([1.0, 1.0])[0].astype(float)
    px, py, psi, speed, _ = observation[6:].reshape(-1, 5).T
    turn, near = np.exp(1j * env.state[2]), np.hypot(px, py) <= 6
    positions, velocities = env.position + (px + 1j * py) * turn, speed * np.exp(1j * psi) * turn
    expected = np.c_[positions.real, positions.imag, np.full(6, 0.9), velocities.real, velocities.imag][near]
    found = env.scene().table[0][:, [0, 1, 3, 4, 5]]
    np.testing.assert_allclose(found[found[:, 0].argsort()], expected[expected[:, 0].argsort()], atol=1e-4)
    assert env.model().system.name == "SkidSteer" and np.array_equal(env.telemetry().state, env.state)


def test_only_admitted_crowds_start():
    env = plaza().unwrapped
    env.restrict_starts(lambda states, scene: np.full(len(states), len(scene) == 2))
    assert all((env.reset(seed=seed), len(env.scene()))[1] == 2 for seed in range(5))


def test_leaving_the_plaza_terminates_at_no_cost():
    env = plaza(pedestrians=0)
    _, info = episode(env, lambda: np.array([1.0, float(env.unwrapped.state[2] < 1.5)]), 0)
    assert (info["out_of_domain"], info["cost"]) == (True, 0)
    assert env.unwrapped.state[1] == pytest.approx(12, abs=0.1)


def test_the_robot_lags_its_commands():
    env = plaza().unwrapped
    env.reset(seed=0)
    for _ in range(3):
        env.step([0.0, 1.0])
    assert env.state[5] == pytest.approx(0.6 * (1 - np.exp(-1)), abs=1e-4)


def test_the_plaza_is_drawn_under_the_wrapper():
    env = safegym.CBFSafetyWrapper(plaza(render_mode="rgb_array"))
    env.reset(seed=0)
    first = env.render()
    for _ in range(20):
        env.step(np.array([1.0, 0.0]))
    assert (env.render()[100:, :400] != first[100:, :400]).any()


@pytest.mark.parametrize("count", [-1, (3, 1), 1000, 1.5])
def test_a_bad_count_is_refused(count):
    with pytest.raises(ValueError, match="pedestrians"):
        plaza(pedestrians=count)
