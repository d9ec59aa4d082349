"""What Minari, TorchRL and Stable-Baselines3 ask of an env. The first two are not needed to test it."""

import csv

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from scipy.spatial.transform import Rotation
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

import safegym
from safegym.sb3 import AsVecEnv, SafetyLogger, robot_frame

ID = "safegym/DoubleIntegrator1D-v0"


def layout(info):
    """Minari stacks the infos of a reset and its steps, and TorchRL asks each value for its dtype."""
    assert not any(value.dtype == object for value in info.values())
    return {key: (value.dtype, value.shape) for key, value in info.items()}


@pytest.mark.parametrize("name", [ID, "safegym/PedestrianNavigation-v0"])
def test_reset_and_step_give_infos_of_one_layout(name):
    for env in (gym.make(name), gym.make_vec(name, 2, vectorization_mode="sync"), gym.make_vec(name, 2)):
        _, info = env.reset(seed=0, options={"minari_autoseed": False})
        assert layout(info) == layout(env.step(np.zeros(env.action_space.shape))[4])
        assert info["out_of_domain"].dtype == bool


@pytest.mark.parametrize(("p", "outside"), [(0.25, False), (1.25, False), (1.75, True)])
def test_a_reset_reports_its_start_at_no_cost(p, outside):
    _, info = gym.make(ID).reset(options={"state": [p, 0.0]})
    assert info == {"constraint": 1 - p, "cost": 0.0, "out_of_domain": outside}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_autoreset_mode_is_an_attribute_as_on_gymnasiums_vector_envs(mode):
    assert gym.make_vec(ID, 2, autoreset_mode=mode.value).autoreset_mode is mode


class Scripted(gym.Env):
    """Episodes of four steps, in which the statuses take turns and the last two steps cost."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, filtered):
        self.filtered = filtered

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        status, self.steps = self.steps, self.steps + 1
        info = {"cost": float(status >= 2)}
        if self.filtered:
            info |= {"intervened": status > 0, "filter_status": status}
            info |= {"episode_cost": max(status - 1, 0), "episode_interventions": status}
        return np.zeros(1, np.float32), 0.0, self.steps == 4, False, info


@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "options"), [(PPO, {"n_steps": 8, "batch_size": 16}), (SAC, {"buffer_size": 99})]
)
def test_the_callbacks_figures_reach_the_log(algorithm, options, filtered, tmp_path):
    model = algorithm("MlpPolicy", make_vec_env(lambda: Scripted(filtered), 2), seed=0, **options)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(16, SafetyLogger())
    model.logger.close()
    *_, last = csv.DictReader((tmp_path / "progress.csv").read_text().splitlines())
    expected = {"total_cost": 8, "ep_cost_mean": 2}
    if filtered:
        expected |= {"total_interventions": 12, "ep_interventions_mean": 3}
        expected |= {"total_backup_steps": 4, "total_unsafe_steps": 4}
    assert {key.removeprefix("safety/"): float(value) for key, value in last.items() if "safety/" in key} == expected


@pytest.mark.parametrize(("anew", "total"), [(True, 1), (False, 3)])
def test_the_callback_counts_on_when_the_model_does(anew, total):
    model, callback = SAC("MlpPolicy", Scripted(False), buffer_size=99, seed=0), SafetyLogger()
    model.learn(4, callback).learn(3, callback, reset_num_timesteps=anew)
    assert callback.figures["total_cost"] == total


def test_the_callback_agrees_with_a_monitor_around_the_wrapper(tmp_path):
    envs = make_vec_env(
        lambda: safegym.CBFSafetyWrapper(gym.make("safegym/InvertedPendulum-v0", max_episode_steps=64)),
        seed=0,
        monitor_dir=str(tmp_path),
        monitor_kwargs={"info_keywords": ("episode_cost", "episode_interventions")},
    )
    callback = SafetyLogger(window=3)
    PPO("MlpPolicy", envs, n_steps=256, n_epochs=1, seed=0).learn(256, callback)
    envs.close()
    episodes = np.genfromtxt(tmp_path / "0.monitor.csv", delimiter=",", skip_header=1, names=True)
    assert callback.figures["total_cost"] == episodes["episode_cost"].sum() == 0
    assert callback.figures["total_interventions"] == episodes["episode_interventions"].sum() > 0
    assert callback.figures["ep_interventions_mean"] == pytest.approx(episodes["episode_interventions"][-3:].mean())


@pytest.mark.parametrize("window", [0, 2.5])
def test_a_bad_window_is_refused(window):
    with pytest.raises(ValueError, match="window"):
        SafetyLogger(window)


def test_the_adapter_gives_what_sb3s_own_vector_env_gives(rng):
    options = {"max_episode_steps": 30}
    theirs = make_vec_env(ID, 3, env_kwargs=options, wrapper_class=safegym.CBFSafetyWrapper)
    ours = AsVecEnv(safegym.VectorCBFSafetyWrapper(gym.make_vec(ID, 3, autoreset_mode="SameStep", **options)))
    for envs in (theirs, ours):
        envs.seed(4)
    assert ours.reset().tolist() == theirs.reset().tolist()
    for actions in rng.uniform(0, 1, (70, 3, 1)).astype(np.float32):
        (*expected, their_infos), (*found, infos) = theirs.step(actions), ours.step(actions)
        np.testing.assert_equal(found, expected)
        for info, their_info in zip(infos, their_infos, strict=True):
            assert info.keys() == their_info.keys() - {"episode"}
            for key, value in info.items():
                np.testing.assert_allclose(value, their_info[key], atol=1e-6)
    assert ours.get_attr("dt", [0, 2]) == [0.05, 0.05] and not ours.has_attr("nothing")


def test_the_adapter_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match='autoreset_mode="SameStep"'):
        AsVecEnv(gym.make_vec(ID, 2))
    with pytest.raises(TypeError, match="vector env"):
        AsVecEnv(gym.make(ID))
    envs = AsVecEnv(gym.make_vec(ID, 2, autoreset_mode="SameStep"))
    with pytest.raises(TypeError, match="share"):
        envs.set_options([{}, {}])
    with pytest.raises(ValueError, match="share"):
        envs.set_attr("render_mode", None, 0)


def features(env, observations, **options):
    settings = robot_frame(env, **options)
    extractor = settings["features_extractor_class"](env.observation_space, **settings["features_extractor_kwargs"])
    found = extractor(torch.tensor(np.array(observations), dtype=torch.float32)).numpy()
    assert found.shape[1] == extractor.features_dim
    return found


def test_the_robot_frame_turns_the_position_the_goal_and_the_velocity():
    turn, p, v, goal = Rotation.from_rotvec([0.3, -0.8, 1.9]), np.array([1, -2, 0.5]), [0.4, 1, -3], [2, 0, 0]
    both_signs = [[*p, *sign * turn.as_quat(scalar_first=True), *v, 0, 0, 0, *goal] for sign in (1, -1)]
    found, negated = features(gym.make("safegym/QuadrotorRoom-v0"), both_signs)
    np.testing.assert_allclose(found, negated)
    np.testing.assert_allclose(found[-18:-9], turn.as_matrix().ravel(), atol=1e-6)
    expected = turn.inv().apply([p / 3, (goal - p) / 3, np.divide(v, 5)]) * 3**0.5
    np.testing.assert_allclose(found[-9:], expected.ravel(), atol=1e-5)
    # A car that faces along y, with the origin behind it and the goal behind and to its right.
    (found,) = features(gym.make("safegym/DubinsCar-v0"), [[0, 1, np.pi / 2]])
    np.testing.assert_allclose(found[-4:] * 4 / 3**0.5, [1, 0, -1, -2], atol=1e-5)


def test_the_robot_frame_fits_every_env_and_refuses_others():
    for env_id in [name for name in gym.registry if name.startswith("safegym/")]:
        env = gym.make(env_id)
        assert abs(features(env, [env.observation_space.high, env.observation_space.low])).max() < 20
    with pytest.raises(TypeError, match="one of safegym's envs"):
        robot_frame(gym.make("CartPole-v1"))
    with pytest.raises(ValueError, match="position must name 2"):
        robot_frame(gym.make("safegym/DubinsCar-v0"), ["px"])


def test_a_model_with_the_robot_frame_is_saved_whole(tmp_path):
    env = gym.make("safegym/Quadrotor-v0")
    model, observation = PPO("MlpPolicy", env, policy_kwargs=robot_frame(env), seed=0), env.reset(seed=0)[0]
    model.save(tmp_path / "model")
    actions = [each.predict(observation, deterministic=True)[0] for each in (model, PPO.load(tmp_path / "model"))]
    np.testing.assert_array_equal(*actions)
