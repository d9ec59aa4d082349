"""A system's choices as Discrete actions: in the envs, the wrappers and the agents."""

import functools
import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from robots import Sled
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

import safegym
from safegym import Body, CBFSafetyWrapper, Control, FilterStatus, State, System, Task, VectorCBFSafetyWrapper
from safegym.agents.hostile import random_controls
from safegym.agents.mpc import MPCAgent
from safegym.commands import episodes
from safegym.sb3 import AsVecEnv


class Tug(Sled):
    """The choices are out of order, and float32 cannot hold the last."""

    choices = ((0.5,), (-0.5,), (0.1,))


class Puck(System):
    states = (
        *(State(name, -4, 4, "m", enclosed=False) for name in ("px", "py")),
        *(State(name, -1, 1, "m/s") for name in ("vx", "vy")),
    )
    controls = (Control("ax", -1, 1), Control("ay", -1, 1))
    choices = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))
    body = Body(("px", "py"), radius=0.25)
    dt = 0.1

    def dynamics(self, x, u):
        return x.vx, x.vy, u.ax - 1.2 * x.vx, u.ay - 1.2 * x.vy


SYSTEMS = {"exact": Tug(), "late": Tug(uncertainty={"delay": 2}), "among obstacles": Puck()}

BRIEF = {
    "backup": {"steps": 60, "rollouts": 64},
    "train": {"steps": 100},
    "search": {"labels": 500},
    "refine": {"rounds": 3, "steps": 60, "rollouts": 300, "batch": 256},
    "validation": {"samples": 200, "episodes": 5},
}
"""The check keeps a plant safe under a rough V too."""


@functools.cache
def fitted(system):
    return safegym.VertexCBFTrainer(system, progress=False, **BRIEF).fit()


def single(system, **options):
    return (safegym.NavigationEnv if system.body else safegym.SystemEnv)(system, **options)


def vector(system, count, **options):
    return (safegym.NavigationVectorEnv if system.body else safegym.SystemVectorEnv)(system, num_envs=count, **options)


class Foreign(gym.Env):
    """A Tug whose actions are the keys of `forces`, or else forces themselves."""

    dt, observation_space = 0.05, gym.spaces.Box(-np.inf, np.inf, (2,), float)

    def __init__(self, space, forces=None):
        self.action_space, self.forces, self.state, self.felt = space, forces, None, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.2, 0.2, 2)
        return self.state, {}

    def step(self, action):
        self.felt.append(force := self.forces[action] if self.forces else action[0])
        self.state = self.state + self.dt * np.array([self.state[1] + self.dt * force / 2, force])
        return self.state, 0.0, bool(abs(self.state[0]) > 1), False, {}


def wrap_foreign(env, cbf=None, **options):
    return CBFSafetyWrapper(env, cbf or fitted(SYSTEMS["exact"]), get_state=lambda env: env.unwrapped.state, **options)


@pytest.mark.parametrize("normalize", [True, False])
def test_action_i_applies_choice_i(normalize):
    env, envs = single(Tug(), normalize_actions=normalize), vector(Tug(), 3, normalize_actions=normalize)
    assert env.action_space == envs.single_action_space == gym.spaces.Discrete(3)
    envs.reset(options={"state": [0, 0]})
    envs.step([0, 1, 2])
    np.testing.assert_allclose(envs.state[:, 1], [0.025, -0.025, 0.005])
    for action in (0, np.array(1), 2.0):
        env.reset(options={"state": [0, 0]})
        env.step(action)
        assert env.state.tolist() == envs.state[int(action)].tolist()
    assert env.to_control(2).tolist() == [0.1] and env.to_action([[0.2], [-9.0]]).tolist() == [2, 1]


@pytest.mark.filterwarnings("ignore:.*(wrapper applied|different from the unwrapped|not having a spec)")
@pytest.mark.parametrize("name", SYSTEMS)
def test_gymnasiums_checker_passes(name):
    check_env(single(SYSTEMS[name]), skip_render_check=True)
    check_env(CBFSafetyWrapper(single(SYSTEMS[name]), fitted(SYSTEMS[name])), skip_render_check=True)


@pytest.mark.parametrize("action", [3, -1, 0.5, np.nan, np.inf, "1", None])
def test_an_action_that_is_no_choice_is_refused(action):
    system = SYSTEMS["exact"]
    wrapped = VectorCBFSafetyWrapper(vector(system, 2), fitted(system))
    cases = [(single(system), action), (CBFSafetyWrapper(single(system), fitted(system)), action)]
    cases += [(single(system), [0, 1]), (wrapped, [0, action])] + [(vector(system, 2), [0, action])] * (action != "1")
    for env, given in cases:
        env.reset(seed=0)
        with pytest.raises(ValueError, match="whole number from 0 to 2, for one of Tug's 3 choices"):
            env.step(given)


def test_spaces_that_do_not_fit_are_refused(sled_cbf):
    with pytest.raises(ValueError, match=r"the env has 2 actions.*Tug has 3 choices"):
        wrap_foreign(Foreign(gym.spaces.Discrete(2)))
    with pytest.raises(ValueError, match="Sled declares no choices"):
        wrap_foreign(Foreign(gym.spaces.Discrete(3)), sled_cbf)
    with pytest.raises(ValueError, match="do not reach Tug's choices"):
        wrap_foreign(Foreign(gym.spaces.Box(-0.3, 0.5, (1,))))

    class Reordered(Sled):
        choices = Tug.choices[::-1]

    with pytest.raises(ValueError, match="choices"):
        CBFSafetyWrapper(single(Reordered()), fitted(SYSTEMS["exact"]), force=True)


def test_masks_need_choices_and_a_reset(sled_cbf):
    env, system = CBFSafetyWrapper(single(Sled()), sled_cbf), SYSTEMS["exact"]
    env.reset(seed=0)
    with pytest.raises(TypeError, match="Sled has none"):
        env.action_masks()
    for wrapper, env in ((CBFSafetyWrapper, single(system)), (VectorCBFSafetyWrapper, vector(system, 2))):
        with pytest.raises(gym.error.ResetNeeded):
            wrapper(env, fitted(system)).action_masks()
    with pytest.raises(ValueError, match="must have been reset"):
        wrap_foreign(Foreign(gym.spaces.Discrete(3))).action_masks()


@pytest.mark.parametrize("name", SYSTEMS)
def test_the_mask_foretells_the_status_and_leaves_no_trace(name, rng):
    system = SYSTEMS[name]
    asked, unasked = (CBFSafetyWrapper(single(system), fitted(system)) for _ in range(2))
    refusals = 0
    for seed in range(4):
        asked.reset(seed=seed), unasked.reset(seed=seed)
        for action in np.repeat([1, *rng.integers(len(system.choices), size=2)], 60):
            mask = asked.action_masks()
            observation, _, ended, _, info = asked.step(action)
            assert mask.dtype == bool and mask.any() and info["cost"] == 0
            assert mask[action] == (info["filter_status"] == FilterStatus.PASSED) == (info["applied_action"] == action)
            assert observation.tolist() == unasked.step(action)[0].tolist()
            refusals += not mask[action]
            if ended:
                break
    assert refusals > 10


def test_where_nothing_passes_the_mask_is_what_the_filter_applies():
    env = CBFSafetyWrapper(single(SYSTEMS["exact"]), fitted(SYSTEMS["exact"]))
    # Too fast to stop before the wall.
    env.reset(options={"state": [0.95, 0.55]})
    assert env.action_masks().tolist() == [False, True, False]
    info = env.step(0)[4]
    assert (info["filter_status"], info["applied_action"]) == (FilterStatus.UNSAFE, 1)


def test_a_mask_takes_one_filter_call_for_each_choice(monkeypatch):
    system, calls, call = SYSTEMS["exact"], [], safegym.SafetyFilter.__call__
    envs = CBFSafetyWrapper(single(system), fitted(system)), VectorCBFSafetyWrapper(vector(system, 5), fitted(system))
    monkeypatch.setattr(
        safegym.SafetyFilter, "__call__", lambda *given, **named: calls.append(1) or call(*given, **named)
    )
    for env in envs:
        env.reset(options={"state": [0.95, 0.55]})
        calls.clear()
        env.action_masks()
        assert len(calls) == 3


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("name", SYSTEMS)
def test_the_vector_wrapper_and_a_pool_agree_with_single_wrappers(name, mode, rng):
    system, cbf = SYSTEMS[name], fitted(SYSTEMS[name])

    def pool(wrap):
        return SyncVectorEnv([lambda: wrap(gym.wrappers.TimeLimit(single(system), 50))] * 3, autoreset_mode=mode)

    singles = pool(lambda env: CBFSafetyWrapper(env, cbf, penalty=0.5))
    batched = [
        VectorCBFSafetyWrapper(envs, cbf, penalty=0.5)
        for envs in (vector(system, 3, max_episode_steps=50, autoreset_mode=mode), pool(lambda env: env))
    ]
    for envs in (singles, *batched):
        envs.reset(seed=0)
    waiting, interventions = np.zeros((3, 1), bool), 0
    for actions in np.repeat(rng.integers(len(system.choices), size=(3, 3)), 40, 0):
        masks = np.array(singles.call("action_masks")) | waiting
        _, rewards, terminated, truncated, info = singles.step(actions)
        for envs in batched:
            assert envs.action_masks().tolist() == masks.tolist()
            _, own_rewards, *_, own = envs.step(actions)
            np.testing.assert_allclose(own_rewards, rewards)
            for key in ("applied_action", "filter_status"):
                assert own[key].tolist() == info[key].tolist() and own[key].dtype == info[key].dtype == np.int64
        waiting[:, 0] = (terminated | truncated) & (mode == AutoresetMode.NEXT_STEP)
        interventions += info["intervened"].sum()
    assert interventions


def test_a_foreign_space_may_start_anywhere_and_the_penalty_is_in_controls():
    plant = Foreign(gym.spaces.Discrete(3, start=-1), {-1: 0.5, 0: -0.5, 1: 0.1})
    env = wrap_foreign(plant, penalty=2.0)
    first = env.reset(seed=0)[1]
    for _ in range(200):
        _, reward, fell, _, info = env.step(-1)
        assert not fell and plant.forces[info["applied_action"]] == plant.felt[-1]
        assert reward == pytest.approx(-2 * ((0.5 - plant.felt[-1]) / 0.5) ** 2)
    assert info["episode_interventions"] > 20 and type(first["applied_action"]) is type(info["applied_action"])
    with pytest.raises(ValueError, match="from -1 to 1"):
        env.step(2)


def test_a_foreign_box_gets_only_choices():
    env = wrap_foreign(plant := Foreign(gym.spaces.Box(-1, 1, (1,))))
    env.reset(seed=0)
    assert env.step(np.float32([0.1]))[4]["filter_status"] == FilterStatus.PASSED
    assert env.step(np.float32([0.15]))[4]["filter_status"] == FilterStatus.CORRECTED
    assert not any(env.step(np.float32([0.9]))[2] for _ in range(200))
    assert set(plant.felt) == set(np.float32([0.5, -0.5, 0.1]))


def test_an_envs_own_mask_is_kept_while_it_leaves_an_action():
    plant = Foreign(gym.spaces.Discrete(3), {0: 0.5, 1: -0.5, 2: 0.1})
    plant.action_masks = lambda: [True, False, True]
    env = wrap_foreign(plant)
    env.reset(seed=0)
    assert env.action_masks().tolist() == [True, False, True]
    plant.state = np.array([0.95, 0.55])
    assert env.action_masks().tolist() == [False, True, False]


@pytest.mark.parametrize("order", [(1, 0, 2), (2, 1, 0), (0, 2, 1), (1, 2, 0)])
def test_the_model_check_names_choices_in_the_wrong_order(order, rng):
    env = wrap_foreign(Foreign(gym.spaces.Discrete(3), [Tug.choices[i][0] for i in order]))
    env.reset(seed=0)
    with pytest.raises(ValueError, match=f"Tug's choices in the order {str(order)[1:-1]}"):
        for action in rng.integers(3, size=20):
            env.step(action)


def test_the_model_check_takes_noisy_choices_of_another_strength(rng):
    plant = Foreign(gym.spaces.Discrete(3), [0.8 * force for (force,) in Tug.choices])
    env = CBFSafetyWrapper(plant, fitted(SYSTEMS["exact"]), get_state=lambda _: plant.state + rng.normal(0, 0.003, 2))
    env.reset(seed=0)
    assert not any(env.step(action)[2] for action in rng.integers(3, size=400))


def test_the_picture_gets_controls():
    env = CBFSafetyWrapper(single(SYSTEMS["exact"], render_mode="rgb_array"), fitted(SYSTEMS["exact"]))
    env.reset(options={"state": [0.95, 0.55]})
    noted = []
    env.unwrapped.note_filter = lambda wanted, applied, *_: noted.append([*wanted, *applied])
    before = env.render()
    env.step(2)
    assert noted == [[0.1, -0.5]] and (env.render() != before).any()
    envs = vector(Tug(), 2, render_mode="rgb_array", max_episode_steps=1)
    envs.reset(seed=0), envs.step([0, 2])
    # Rows that only reset may be given anything.
    envs.step([7, np.nan])
    assert len(envs.render()) == 2


def test_random_choices_are_equally_likely(rng):
    values, counts = np.unique(random_controls(Tug(), 3000, rng), return_counts=True)
    assert values.tolist() == [-0.5, 0.1, 0.5] and counts.min() > 900


def test_the_mpc_holds_a_goal_between_the_choices():
    env = safegym.SystemEnv(Tug(), Task({"p": 0.6}, 0.3))
    env.reset(options={"state": [0, 0]})
    agent = MPCAgent(env, iterations=2)
    for _ in range(90):
        action = agent()
        assert env.action_space.contains(action)
        env.step(action)
    assert env.state == pytest.approx([0.6, 0], abs=0.08)


@pytest.mark.parametrize("agent", ["random", "adversary", "mpc"])
def test_the_rollout_command_drives_choices(agent, tmp_path):
    fitted(SYSTEMS["exact"]).save(path := tmp_path / "cbf.safetensors")
    script = tmp_path / "tug.py"
    script.write_text(f"from robots import Sled\n\nclass Tug(Sled):\n    choices = {Tug.choices}\n")
    (run,) = episodes.run(f"{script}:Tug", agent=agent, cbf=str(path), seconds=2)
    assert (run.steps, run.violations) == (40, 0)


def test_sb3_contrib_finds_the_masks_through_its_vector_envs():
    system, cbf = SYSTEMS["exact"], fitted(SYSTEMS["exact"])
    for envs in (
        make_vec_env(lambda: CBFSafetyWrapper(single(system), cbf), 2),
        AsVecEnv(VectorCBFSafetyWrapper(vector(system, 2, autoreset_mode="SameStep"), cbf)),
    ):
        envs.set_options({"state": [0.95, 0.55]})
        envs.reset()
        assert is_masking_supported(envs) and get_action_masks(envs).tolist() == [[False, True, False]] * 2


@pytest.fixture(scope="module")
def cart_pole():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/cart_pole_discrete.py"))
    return example["train"], fitted(example["GymCartPole"]())


def test_cart_pole_v1s_euler_steps_do_not_topple_a_held_push(cart_pole):
    env = CBFSafetyWrapper(gym.make("CartPole-v1"), cart_pole[1], get_state=lambda env: env.unwrapped.state, dt=0.02)
    for seed in range(40):
        env.reset(seed=seed)
        assert not any(env.step(seed % 2)[2] for _ in range(300))


def test_dqn_and_maskable_ppo_train_on_cart_pole_v1_with_no_fall(cart_pole):
    train, cbf = cart_pole
    assert train(DQN, None, 300)[0] > 5
    falls, interventions = train(DQN, cbf, 1000)
    assert falls == 0 < interventions
    assert train(MaskablePPO, cbf, 1000) == (0, 0)
