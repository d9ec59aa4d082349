import copy
import dataclasses
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from robots import Sled
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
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
        env.reset(options={"state": [0.68, 0.5]})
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


def test_wrappers_that_must_be_outside_are_refused_at_once_and_work_there():
    with pytest.raises(ValueError, match=r"Autoreset\(CBFSafetyWrapper\(env\)\)"):
        CBFSafetyWrapper(gym.wrappers.Autoreset(make()))
    with pytest.raises(ValueError, match=r"DictInfoToList\(VectorCBFSafetyWrapper\(envs\)\)"):
        VectorCBFSafetyWrapper(gym.wrappers.vector.DictInfoToList(make_vector("native", "NextStep")))
    for kind in ("sync", "async"):
        envs = make_vector(kind, "NextStep", wrappers=[gym.wrappers.Autoreset])
        with pytest.raises(ValueError, match="inner wrapper Autoreset"):
            VectorCBFSafetyWrapper(envs)
        envs.close()
    env = gym.wrappers.Autoreset(CBFSafetyWrapper(make(max_episode_steps=3)))
    env.reset(seed=0)
    assert [env.step(PUSH)[3] for _ in range(7)] == [False, False, True, False, False, False, True]
    envs = gym.wrappers.vector.DictInfoToList(VectorCBFSafetyWrapper(make_vector("native", "NextStep")))
    envs.reset(seed=0)
    assert envs.step(np.zeros((8, 1)))[-1][7]["episode_cost"] == 0


def test_statuses_are_integers_in_gymnasiums_vector_env():
    envs = make_vector("sync", "NextStep", wrappers=[CBFSafetyWrapper])
    envs.reset(seed=0)
    assert envs.step(np.zeros((8, 1)))[-1]["filter_status"].dtype.kind == "i"


def test_a_pool_of_different_plants_is_refused():
    envs = gym.vector.SyncVectorEnv([lambda mass=mass: safegym.SystemEnv(Sled(mass=mass)) for mass in (1, 2)])
    with pytest.raises(ValueError, match="differ in their systems"):
        VectorCBFSafetyWrapper(envs)


SPAWNING_SCRIPT = """
import sys
import gymnasium as gym, numpy as np, safegym

class Sled(safegym.System):
    mass: float = 1.0
    states = (safegym.State("p", -1.5, 1.5, "m"), safegym.State("v", -0.6, 0.6, "m/s"))
    dt = 0.05

    @property
    def controls(self):
        return (safegym.Control("force", -0.5 * self.mass, 0.5 * self.mass, "N"),)

    def dynamics(self, x, u):
        return x.v, u.force / self.mass

    def constraint(self, x):
        return 1 - abs(x.p)

if __name__ == "__main__":
    path = sys.argv[1]
    wrapped = lambda: safegym.CBFSafetyWrapper(safegym.SystemEnv(Sled()), path)
    inside = gym.vector.AsyncVectorEnv([wrapped], context="spawn")
    around = gym.vector.AsyncVectorEnv([lambda: safegym.SystemEnv(Sled())], context="spawn")
    for envs in (inside, safegym.VectorCBFSafetyWrapper(around, path)):
        envs.reset(seed=0)
        infos = [envs.step(np.ones((1, 1)))[-1] for _ in range(150)]
        print(sum(info["cost"][0] for info in infos), infos[-1]["intervened"][0])
        envs.close()
"""


def test_a_system_from_the_users_script_runs_in_spawned_workers(sled_cbf, tmp_path):
    sled_cbf.save(tmp_path / "sled.safetensors")
    (tmp_path / "script.py").write_text(SPAWNING_SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tmp_path / "sled.safetensors"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.stdout == "0.0 True\n" * 2, done.stderr


def test_two_cbfs_on_somebody_elses_env_keep_their_own_margins(sled_cbf):
    first = sled_cbf.frozen()
    second = dataclasses.replace(first, tuning=first.tuning.but(margin=0.3, clearance=0.2))
    together = wrap_foreign(ForeignSled(), [first, second]).safety.tunings
    for cbf, tuning in zip((first, second), together, strict=True):
        # One Euler step is off by a·dt²/2 in position.
        assert tuning.clearance - cbf.tuning.clearance == pytest.approx(2 * 0.5 * 0.05**2 / 2, rel=0.3)
        assert tuning.margin - cbf.tuning.margin == pytest.approx(5 * 0.5 * 0.05**2 / 2, rel=0.3)


class ScalesInPlace(ForeignSled):
    def step(self, action):
        action *= 100
        return super().step(action / 100)


@pytest.mark.parametrize("inner", [lambda env: env, gym.wrappers.OrderEnforcing])
def test_an_env_may_scale_its_action_in_place(inner, sled_cbf):
    action = PUSH / 2
    states, info = drive(wrap_foreign(inner(ScalesInPlace()), sled_cbf), [action] * 150, seed=0)
    assert abs(states[:, 0]).max() < 1
    assert action == 0.5 == abs(info["applied_action"]).max()


class FilmedSled(ForeignSled):
    metadata, render_mode = {"render_modes": ["rgb_array"], "render_fps": 20}, "rgb_array"

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


def test_recorders_inside_the_wrapper_see_one_reset_for_each_episode(sled_cbf, tmp_path):
    bare = FilmedSled()
    limited = gym.wrappers.TimeLimit(bare, 3)
    monitor = Monitor(gym.wrappers.RecordVideo(limited, tmp_path / "videos", lambda _: True), allow_early_resets=False)
    env = wrap_foreign(monitor, sled_cbf)
    for seed in range(3):
        assert not env.safety.admits(ForeignSled().reset(seed=seed)[0])
        observation, _ = env.reset(seed=seed)
        assert env.safety.admits(observation)
        for _ in range(3):
            env.step(PUSH / 2)
    env.close()
    assert monitor.get_episode_lengths() == [3, 3, 3]
    assert len(list((tmp_path / "videos").iterdir())) == 3
    assert limited.env is bare


class Remembers(gym.ObservationWrapper):
    def observation(self, observation):
        self.last = observation
        return observation


class Scatters(gym.Wrapper):
    def reset(self, **arguments):
        super().reset(**arguments)
        self.unwrapped.state = self.np_random.uniform(-1.5, 1.5, 2)
        return self.unwrapped.state, {}


@pytest.mark.parametrize(("inner", "options"), [(Remembers, {"get_state": lambda env: env.last}), (Scatters, {})])
def test_starts_are_admitted_when_an_inner_wrapper_holds_or_sets_the_state(inner, options, sled_cbf):
    env = wrap_foreign(inner(ForeignSled()), sled_cbf, **options)
    assert all(env.safety.admits(env.reset(seed=seed)[0]) for seed in range(10))


def test_an_env_with_no_admitted_start_is_refused(sled_cbf):
    with pytest.raises(ValueError, match=r"admits none.*p=1\.4, v=0"):
        wrap_foreign(ForeignSled(), sled_cbf, get_state=lambda env: [1.4, 0]).reset(seed=0)


class Charges(gym.Wrapper):
    def step(self, action):
        *outcome, _ = self.env.step(action)
        return *outcome, {"cost": 0.25}


@pytest.mark.parametrize(("inner", "own"), [(lambda env: env, 0.0), (Charges, 0.25)])
def test_the_cost_counts_violations_on_somebody_elses_env(inner, own, sled_cbf):
    env = wrap_foreign(inner(ForeignSled()), sled_cbf)
    env.reset(seed=0)
    env.unwrapped.state, expected = np.array([0.9, 0.55]), []
    for _ in range(30):
        info = env.step(PUSH / 2)[-1]
        expected.append(1.0 if env.unwrapped.state[0] > 1 else own)
        assert info["cost"] == expected[-1]
    assert set(expected) == {own, 1.0}
    assert info["episode_cost"] == sum(expected)


def test_rows_of_states_need_not_correspond_between_steps(sled_cbf, rng):
    def tracks(env):
        return [[[0.2, 0.1], [-0.3, 0.2]], [[0.0, -0.2]], []][rng.integers(3)]

    info = drive(wrap_foreign(ForeignSled(), sled_cbf, get_state=tracks), [PUSH / 4] * 60, seed=0)[1]
    assert info["cost"].tolist() == [0.0] * 60
