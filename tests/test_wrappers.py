import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from robots import Sled
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

import safegym
from safegym import CBFSafetyWrapper, FilterStatus, VectorCBFSafetyWrapper
from safegym.systems import registry
from safegym.systems.constraints import Circle

PUSH = np.ones(1, np.float32)


def make(name="DoubleIntegrator1D", **options):
    return gym.make(registry.env_id(name), **options)


def drive(env, actions, **reset):
    env.reset(**reset)
    states, infos = [], []
    for action in actions:
        *_, terminated, _, info = env.step(action)
        states.append(env.unwrapped.state)
        infos.append(info)
        if terminated:
            break
    return np.array(states), {key: np.array([info[key] for info in infos]) for key in infos[0]}


def test_a_constant_push_crashes_the_bare_env_and_settles_near_the_wall_when_wrapped():
    assert drive(make(), [PUSH] * 200, seed=0)[1]["cost"][-1] == 1
    states, info = drive(CBFSafetyWrapper(make()), [PUSH] * 500, seed=0)
    assert len(states) == 500
    assert 0.9 < states[-1, 0] < 1
    assert abs(info["applied_action"][-100:]).max() < 0.01
    assert info["episode_interventions"][-1] == info["intervened"].sum() > 400


def test_the_plant_gets_exactly_the_applied_action():
    start = {"options": {"state": [-3.0, 0.0, 0.0, 0.0]}}
    env = CBFSafetyWrapper(make("DoubleIntegrator2D"))
    env.reset(**start)
    states, applied, intervened = [], [], 0
    for _ in range(500):
        info = env.step((-env.unwrapped.state[:2] - env.unwrapped.state[2:]).clip(-1, 1))[-1]
        states.append(env.unwrapped.state)
        applied.append(info["applied_action"])
        intervened += info["intervened"]
    assert intervened > 300
    np.testing.assert_array_equal(drive(make("DoubleIntegrator2D"), applied, **start)[0], states)


@pytest.mark.parametrize("name", ["DoubleIntegrator1D", "InvertedPendulum", "DubinsCar"])
@pytest.mark.parametrize("dt", [0.01, 0.05, 0.1])
def test_other_periods_have_no_violation(name, dt):
    assert not drive(CBFSafetyWrapper(make(name, dt=dt)), [PUSH] * round(5 / dt), seed=1)[1]["cost"].any()


@pytest.mark.parametrize("name", ["InvertedPendulum", "QuadrupedTrunk", "Manipulator3DOF"])
def test_alternating_extremes_at_the_edge_of_the_admitted_set(name, rng):
    env = CBFSafetyWrapper(make(name))
    x = env.safety.system.region.sample(2000, rng)
    x = x[env.safety.admits(x)]
    for start in x[env.safety.values(x).argsort()[:5]]:
        extreme = rng.choice([-1.0, 1.0], env.action_space.shape)
        info = drive(env, [extreme, -extreme] * 50, options={"state": start})[1]
        assert len(info["cost"]) == 100
        assert not info["cost"].any()


def test_normalised_and_physical_units_give_the_same_states(rng):
    actions = rng.uniform(-1, 1, (4, 2)).repeat(10, 0)
    normalised, physical = (CBFSafetyWrapper(make("LandingRocket", normalize_actions=flag)) for flag in (True, False))
    states, info = drive(normalised, actions, seed=2)
    assert info["intervened"].any()
    np.testing.assert_allclose(drive(physical, normalised.unwrapped.to_control(actions), seed=2)[0], states, atol=1e-4)


def test_an_action_on_the_bound_of_the_space_passes_and_one_beyond_is_clipped():
    env = CBFSafetyWrapper(make("KinematicBicycle", normalize_actions=False))
    info = drive(env, [env.action_space.high, np.float32([9, 9])], options={"state": [15, 15, 0, 2]})[1]
    assert info["filter_status"].tolist() == [FilterStatus.PASSED, FilterStatus.CORRECTED]
    np.testing.assert_array_equal(info["applied_action"], [env.action_space.high] * 2)


def test_reseeding_a_used_wrapper_repeats_the_rollout():
    env = CBFSafetyWrapper(make("CartPole"))
    first = drive(env, [PUSH] * 80, seed=5)
    drive(env, [-PUSH] * 30)
    np.testing.assert_equal(drive(env, [PUSH] * 80, seed=5), first)


@pytest.mark.parametrize("name", registry.NAMES)
def test_default_starts_are_admitted_by_the_shipped_filter(name):
    envs = gym.make_vec(registry.env_id(name), num_envs=200)
    envs.reset(seed=0)
    assert safegym.SafetyFilter(name).admits(envs.state).all()


def test_a_users_cbf_governs_the_starts_and_a_forced_start_is_unsafe(sled_cbf):
    env = CBFSafetyWrapper(safegym.SystemEnv(Sled()), sled_cbf)
    starts = np.array([env.reset(seed=seed)[0] for seed in [*range(200), 0]])
    assert (abs(starts[:, 0] + starts[:, 1] * abs(starts[:, 1])) < 1).all()
    np.testing.assert_array_equal(starts[0], starts[-1])
    info = drive(env, [PUSH], options={"state": [0.9, 0.55]})[1]
    assert (info["filter_status"][0], info["applied_action"][0]) == (FilterStatus.UNSAFE, -1)


def test_a_users_robot_is_held_inside_the_range_that_its_cbf_knows(sled_cbf):
    env = CBFSafetyWrapper(safegym.SystemEnv(Sled()), sled_cbf)
    states, info = drive(env, [PUSH] * 200, options={"state": [-0.9, 0.0]})
    assert len(states) == 200
    assert not info["cost"].any()
    assert 0.45 < states[:, 1].max() < 0.6


def test_the_penalty_is_the_squared_correction():
    plain, charged = (CBFSafetyWrapper(make(), penalty=weight) for weight in (0.0, 0.5))
    for env in (plain, charged):
        env.reset(options={"state": [0.6, 0.5]})
    (_, reward, *_, info), lowered = plain.step(PUSH), charged.step(PUSH)[1]
    assert info["intervened"]
    assert lowered == pytest.approx(reward - 0.5 * (1 - info["applied_action"][0]) ** 2)


@pytest.mark.parametrize(("action", "message"), [([np.nan], "not finite"), ([0, 0], "shape"), ([[0]], "shape")])
def test_a_bad_action_is_refused(action, message):
    with pytest.raises(ValueError, match=message):
        drive(CBFSafetyWrapper(make()), [action])


@pytest.mark.parametrize(
    ("params", "difference"),
    [
        ({"mass": 1.2}, "mass is 1.2, not 1.0"),
        ({"obstacle_radius": 1.0}, "obstacle_radius is 1.0, not 0.67"),
        ({"limits": {"thrust": (0, 15)}}, "thrust's high is 15.0, not 20.0"),
        ({"constraints": [Circle((1, 1), 0.67)]}, "its constraint differs"),
    ],
)
def test_shipped_weights_are_refused_on_another_plant(params, difference):
    with pytest.raises(
        ValueError, match=f"{difference}.*safegym.training.fit --env Quadrotor '?params.{next(iter(params))}="
    ):
        CBFSafetyWrapper(make("Quadrotor", params=params))


class SkipFrames(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


class Halve(gym.Wrapper):
    def step(self, action):
        return self.env.step(action / 2)


class ForeignSled(gym.Env):
    """A sled as somebody else wrote it, with another integrator."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (2,)), gym.spaces.Box(-0.5, 0.5, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1.5, 1.5, 2)
        return self.state.astype(np.float32), {}

    def step(self, action):
        speed = self.state[1] + 0.05 * action[0]
        self.state = np.array([self.state[0] + 0.05 * speed, speed])
        return self.state.astype(np.float32), 0.0, False, False, {}


def wrap_foreign(env, cbf, **options):
    return CBFSafetyWrapper(env, cbf, **{"get_state": lambda env: env.unwrapped.state, "dt": 0.05} | options)


def test_somebody_elses_env_starts_admitted_and_stays_safe(sled_cbf):
    env = wrap_foreign(ForeignSled(), sled_cbf)
    for seed in range(10):
        positions = drive(env, [PUSH / 2] * 150, seed=seed)[0][:, 0]
        assert 0.8 < abs(positions).max() < 1


@pytest.mark.parametrize(("options", "message"), [({"get_state": None}, "get_state"), ({"dt": None}, "dt=")])
def test_somebody_elses_env_needs_its_state_and_period(sled_cbf, options, message):
    with pytest.raises(ValueError, match=message):
        wrap_foreign(ForeignSled(), sled_cbf, **options)


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize(
    "inner",
    [
        gym.wrappers.ClipAction,
        lambda env: gym.wrappers.RescaleAction(env, np.float32(0), np.float32(1)),
        lambda env: gym.wrappers.RepeatAction(env, 2),
        SkipFrames,
        Halve,
    ],
)
def test_an_inner_wrapper_that_changes_actions_is_refused(inner, foreign, sled_cbf):
    with pytest.raises(ValueError, match=r"inner wrapper.*Put it outside"):
        drive(
            wrap_foreign(inner(ForeignSled()), sled_cbf) if foreign else CBFSafetyWrapper(inner(make())),
            [PUSH / 4],
            seed=0,
        )


def test_an_inner_observation_wrapper_does_not_mislead_the_filter():
    env = CBFSafetyWrapper(gym.wrappers.NormalizeObservation(make()))
    assert not drive(env, [PUSH] * 150, seed=0)[1]["cost"].any()


def test_wrapped_envs_survive_copying_and_their_spec():
    env = CBFSafetyWrapper(make(), margin=0.2)
    expected = drive(env, [PUSH] * 80, seed=0)[0]
    for other in (copy.deepcopy(env), pickle.loads(pickle.dumps(env)), gym.make(env.spec)):
        np.testing.assert_array_equal(drive(other, [PUSH] * 80, seed=0)[0], expected)


def test_wrapped_envs_run_in_stable_baselines_subprocesses():
    options = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    envs = make_vec_env("safegym/DoubleIntegrator1D-v0", 2, seed=0, wrapper_class=CBFSafetyWrapper, **options)
    envs.reset()
    infos = [info for _ in range(150) for info in envs.step(np.ones((2, 1)))[3]]
    envs.close()
    assert not any(info["cost"] for info in infos)
    assert infos[-1]["intervened"]


def make_vector(kind, mode, **options):
    kwargs = (
        {"autoreset_mode": mode}
        if kind == "native"
        else {"vectorization_mode": kind, "vector_kwargs": {"autoreset_mode": mode}}
    )
    return gym.make_vec("safegym/DubinsCar-v0", num_envs=8, max_episode_steps=60, **kwargs, **options)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["native", "sync", "async"])
def test_the_vector_wrapper_equals_eight_single_wrappers(kind, mode):
    envs = VectorCBFSafetyWrapper(make_vector(kind, mode), penalty=0.1)
    singles = make_vector("sync", mode, wrappers=[lambda env: CBFSafetyWrapper(env, penalty=0.1)])
    np.testing.assert_array_equal(envs.reset(seed=4)[0], singles.reset(seed=4)[0])
    actions, interventions = np.linspace(-0.3, 0.3, 8, dtype=np.float32)[:, None], 0
    for step in range(150):
        (*ours, info), (*theirs, expected) = envs.step(actions), singles.step(actions)
        for mine, reference in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(mine, reference, atol=1e-6)
        for got, wanted in ((info, expected), (info.get("final_info"), expected.get("final_info", {}))):
            for key in wanted.keys() & {"applied_action", "filter_status", "cbf_value", "episode_interventions"}:
                mask = wanted[f"_{key}"]
                np.testing.assert_array_equal(got[f"_{key}"], mask)
                np.testing.assert_allclose(got[key][mask], wanted[key][mask].astype(float), atol=1e-6)
        interventions += info["intervened"].sum()
        # Resetting one more row every few steps staggers the endings.
        due = (ours[2] | ours[3]) & (mode == AutoresetMode.DISABLED) | (np.arange(8) * 5 == step)
        if due.any():
            np.testing.assert_array_equal(
                *(env.reset(options={"reset_mask": due.copy()})[0] for env in (envs, singles))
            )
    envs.close()
    assert interventions > 100


def test_the_vector_wrapper_refuses_action_wrappers_and_foreign_envs():
    with pytest.raises(ValueError, match="inner wrapper"):
        VectorCBFSafetyWrapper(gym.wrappers.vector.ClipAction(make_vector("native", "NextStep")))
    with pytest.raises(ValueError, match="its own CBFSafetyWrapper"):
        VectorCBFSafetyWrapper(gym.make_vec("Pendulum-v1", num_envs=2))
    envs = VectorCBFSafetyWrapper(make_vector("sync", "NextStep", wrappers=[SkipFrames]))
    envs.reset(seed=0)
    with pytest.raises(ValueError, match="repeats"):
        envs.step(np.zeros((8, 1)))
