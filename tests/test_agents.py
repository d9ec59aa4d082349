"""The MPC, and the pedestrian env that it drives."""

import gymnasium as gym
import numpy as np
import pytest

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
    predicted = x + env.dt * (env.system.f(x) + env.system.g(x) @ [acceleration, turn])
    np.testing.assert_allclose(env.step([0.5, 1.0])[0][6:9], predicted[:3], atol=0.01)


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
