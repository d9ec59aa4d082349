import copy
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode
from robots import DiffDrive, Sled
from stable_baselines3.common.env_checker import check_env as check_for_sb3

import safegym
from safegym.systems import registry

EVERY_ERROR = {
    "parameters": {"pole_mass": (0.4, 0.6)},
    "actuators": 0.1,
    "disturbance": {"omega": 0.05},
    "noise": {"x": 0.005, "theta": 0.001},
    "delay": 2,
    "lag": 0.07,
}
VARIANTS = {"exact": {}, "uncertain": {"params": {"uncertainty": EVERY_ERROR}}}
VARIANTS["going on"] = {"terminate_on_violation": False}


def make(name, **options):
    return gym.make(registry.env_id(name), **options)


@pytest.mark.parametrize("name", [*registry.NAMES, "PedestrianNavigation"])
def test_checkers_pass_without_warnings(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(make(name).unwrapped, skip_render_check=True)
        check_for_sb3(make(name))


def test_an_uncertain_env_passes_the_checker_and_is_drawn():
    options = VARIANTS["uncertain"] | {"render_mode": "rgb_array"}
    env, envs = make("CartPole", **options), gym.make_vec("safegym/CartPole-v0", 2, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(env.unwrapped, skip_render_check=True)
    env.reset(seed=0), envs.reset(seed=0)
    env.step([1.0]), envs.step(np.ones((2, 1)))
    np.testing.assert_array_equal(env.render(), envs.render()[0])


@pytest.mark.parametrize("name", registry.NAMES)
def test_driving_into_the_constraint_terminates_with_a_cost(name, rng):
    env = make(name).unwrapped
    x = env.system.region.sample(20_000, rng)
    c = env.system.c(x)
    later = env.system.c(x + 0.5 * env.dt * (env.f(x) + env.g(x) @ env.vertices[0]))
    env.reset(options={"state": x[np.where(c > 0, later, np.inf).argmin()]})
    _, reward, terminated, _, info = env.step(env.to_action(env.vertices[0]))
    assert (terminated, info["cost"], reward) == (True, 1.0, 0.0)
    assert info["constraint"] < 0


def test_a_violation_between_samples_is_seen():
    env = make("DoubleIntegrator2D", dt=2.0)
    env.reset(options={"state": [-2, 0, 2, 0]})
    _, _, terminated, _, info = env.step(np.zeros(2))
    assert env.unwrapped.system.c(env.unwrapped.state) == pytest.approx(1)
    assert terminated
    assert info["constraint"] == pytest.approx(-1, abs=1e-6)


def test_leaving_the_domain_terminates_at_no_cost():
    env = make("DoubleIntegrator2D")
    env.reset(options={"state": [3.99, 0, 2, 0]})
    observation, _, terminated, _, info = env.step(np.zeros(2))
    assert (terminated, info["cost"], info["out_of_domain"]) == (True, 0.0, True)
    assert observation in env.observation_space


def test_costs_add_up_until_the_domain_is_left_if_a_violation_does_not_terminate():
    env = make("DoubleIntegrator1D", dt=0.1, terminate_on_violation=False)
    env.reset(options={"state": [0.75, 1.0]})
    _, rewards, terminated, _, infos = zip(*(env.step([0.0]) for _ in range(8)), strict=True)
    positions = 0.75 + 0.1 * np.arange(1, 9)
    assert [info["cost"] for info in infos] == (positions > 1).tolist()
    assert list(terminated) == [info["out_of_domain"] for info in infos] == (positions > 1.5).tolist()
    np.testing.assert_allclose(rewards, (positions < 1.5) / (1 + ((1.05 - positions) / 0.5) ** 2))


def test_the_robot_can_drive_on_through_a_pedestrian():
    env = make("PedestrianNavigation", terminate_on_violation=False)
    env.reset(seed=0)
    cost, terminated = 0.0, False
    while not terminated:
        _, _, terminated, _, info = env.step([1.0, 0.0])
        cost += info["cost"]
    assert cost > 1
    assert info["is_success"]


@pytest.mark.parametrize("terminate", [True, False])
def test_a_state_that_is_not_finite_ends_the_episode_and_spares_the_learner(terminate):
    class Leaky(Sled):
        states = (*Sled.states, safegym.State("level", 0, 1))

        def dynamics(self, x, u):
            return x.v, u.force, -(x.level**0.5)

    env = safegym.SystemEnv(Leaky(enclosed=False), terminate_on_violation=terminate)
    env.reset(options={"state": [0.0, 0.0, 1e-6]})
    observation, reward, terminated, _, info = env.step([0.0])
    assert np.isnan(env.state[2])
    assert (reward, terminated, info["cost"], info["out_of_domain"]) == (0.0, True, 1.0, True)
    assert observation in env.observation_space


def test_terminate_on_violation_must_be_a_bool():
    with pytest.raises(TypeError, match="True or False"):
        safegym.SystemEnv(Sled(), terminate_on_violation="no")


def test_a_step_is_the_closed_form_and_actions_are_clipped():
    env = make("DoubleIntegrator1D", dt=0.5)
    env.reset(options={"state": [0.0, 0.4]})
    _, reward, *_ = env.step([7.0])
    np.testing.assert_allclose(env.unwrapped.state, [0.2625, 0.65])
    assert reward == pytest.approx(1 / (1 + ((1.05 - 0.2625) / 0.5) ** 2))


def test_controls_outside_a_polytope_are_projected():
    env = safegym.SystemEnv(DiffDrive(), dt=0.1)
    env.reset(options={"state": [1.0, 1.0, 0.0]})
    env.step([1.0, 1.0])
    assert env.state[2] == pytest.approx(0.5 * 4 * 0.1)


def test_waypoints_take_turns_and_are_observed():
    env = safegym.SystemEnv(Sled(), safegym.Task([{"p": 0.0}, {"p": 0.5}], reach=0.5, start={}, waypoint_seconds=0.1))
    env.reset(seed=0)
    steps = [env.step([0.0]) for _ in range(5)]
    assert [step[1] for step in steps] == [1, 1, 0.5, 0.5, 1]
    assert [step[0][-1] for step in steps] == [0, 0.5, 0.5, 0, 0]


@pytest.mark.parametrize(("action", "message"), [([np.nan], "not finite"), ([np.inf], "not finite"), ([0, 0], "shape")])
def test_a_bad_action_is_refused_and_changes_nothing(action, message):
    env = safegym.SystemEnv(Sled())
    env.reset(options={"state": [0.1, 0.2]})
    with pytest.raises(ValueError, match=message):
        env.step(action)
    assert env.state.tolist() == [0.1, 0.2]


@pytest.mark.parametrize("state", [[0, np.nan], [0, 0, 0], [[0, 0], [0, 0]]])
def test_a_bad_start_is_refused(state):
    with pytest.raises(ValueError, match="state"):
        safegym.SystemEnv(Sled()).reset(options={"state": state})


@pytest.mark.parametrize("dt", [0, -1, np.nan, "fast", 1e9])
def test_a_bad_period_is_refused(dt):
    with pytest.raises(ValueError, match="dt"):
        safegym.SystemEnv(Sled(), dt=dt)


@pytest.mark.parametrize("variant", VARIANTS)
def test_copies_go_on_as_the_original_does(variant):
    env = make("CartPole", **VARIANTS[variant])
    env.reset(seed=1)
    env.step([0.3])
    copies = [copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    expected = env.step([0.5])[0], env.reset()[0]
    for other in copies:
        np.testing.assert_array_equal((other.step([0.5])[0], other.reset()[0]), expected)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_vector_env_equals_gymnasiums_loop_over_single_envs(mode, variant, rng):
    options = {"id": "safegym/CartPole-v0", "num_envs": 5, "max_episode_steps": 25} | VARIANTS[variant]
    native = gym.make_vec(**options, autoreset_mode=mode)
    looped = gym.make_vec(**options, vectorization_mode="sync", vector_kwargs={"autoreset_mode": mode})
    assert isinstance(native, safegym.SystemVectorEnv)
    np.testing.assert_equal(native.reset(seed=3), looped.reset(seed=3))
    ends = np.zeros(2)
    for _ in range(120):
        actions = rng.uniform(0, 1, (5, 1)) * np.linspace(0, 1, 5)[:, None]
        (*ours, info), (*theirs, expected) = native.step(actions), looped.step(actions)
        np.testing.assert_equal(ours, theirs)
        assert info.keys() == expected.keys()
        for key in expected:
            np.testing.assert_equal(
                list(info[key]) if key == "final_obs" else info[key],
                list(expected[key]) if key == "final_obs" else expected[key],
            )
        ends += ours[2].sum(), ours[3].sum()
        if mode == AutoresetMode.DISABLED and (ended := ours[2] | ours[3]).any():
            np.testing.assert_equal(*(env.reset(options={"reset_mask": ended}) for env in (native, looped)))
    assert ends[1] and (ends[0] or variant == "going on")


@pytest.mark.parametrize(("limit", "truncated_at"), [(-1, []), (None, [200]), (150, [150])])
@pytest.mark.parametrize("mode", ["vector_entry_point", "sync"])
def test_the_vector_time_limit_is_gymnasiums(limit, truncated_at, mode):
    envs = gym.make_vec("safegym/DoubleIntegrator1D-v0", vectorization_mode=mode, max_episode_steps=limit)
    envs.reset(options={"state": [0.0, 0.0]})
    assert [step for step in range(1, 203) if envs.step(np.zeros((1, 1)))[3][0]] == truncated_at


@pytest.mark.parametrize("limit", [0, -2, 1.5])
def test_a_bad_time_limit_is_refused(limit):
    with pytest.raises(ValueError, match="max_episode_steps"):
        safegym.SystemVectorEnv(Sled(), max_episode_steps=limit)


@pytest.mark.parametrize(
    ("options", "message"), [({"params": {"mass": 2}}, "make another env"), ({"stat": [0, 0]}, "unknown reset option")]
)
def test_an_option_that_reset_cannot_apply_is_refused(options, message):
    for env in (safegym.SystemEnv(Sled()), safegym.SystemVectorEnv(Sled()), make("PedestrianNavigation")):
        with pytest.raises(ValueError, match=message):
            env.reset(options=options)
