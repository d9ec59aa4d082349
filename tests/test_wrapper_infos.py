"""The wrappers' infos have one layout, in types that Minari and TorchRL can read."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from safegym import CBFSafetyWrapper, VectorCBFSafetyWrapper

ID = "safegym/DoubleIntegrator1D-v0"
ADDED = {
    "applied_action": np.float32,
    "intervened": bool,
    "filter_status": np.int64,
    "cbf_value": np.float64,
    "episode_cost": np.float64,
    "episode_interventions": np.int64,
}


class Foreign(gym.Env):
    observation_space, action_space, dt = gym.spaces.Box(-9, 9, (2,)), gym.spaces.Box(-0.5, 0.5, (1,)), 0.05

    def reset(self, *, seed=None, options=None):
        self.state = np.zeros(2)
        return self.state.astype(np.float32), {}

    def step(self, action):
        self.state = self.state + self.dt * np.array([self.state[1] + self.dt / 2 * action[0], action[0]])
        return self.state.astype(np.float32), 0.0, False, False, {}


def layout(info):
    return {key: (value.dtype, value.shape) for key, value in info.items()}


@pytest.mark.parametrize(
    "make",
    [
        lambda: CBFSafetyWrapper(gym.make(ID)),
        lambda: CBFSafetyWrapper(Foreign(), "DoubleIntegrator1D", get_state=lambda env: env.state),
        lambda: VectorCBFSafetyWrapper(gym.make_vec(ID, 2)),
        lambda: VectorCBFSafetyWrapper(gym.make_vec(ID, 2, vectorization_mode="sync")),
        lambda: gym.make_vec(ID, 2, vectorization_mode="sync", wrappers=[CBFSafetyWrapper]),
    ],
    ids=["single", "foreign", "native", "pool", "singles"],
)
def test_a_reset_reports_zeros_in_the_layout_of_every_step(make):
    env = make()
    _, first = env.reset(seed=0)
    assert {key: first[key].dtype for key in ADDED} == ADDED
    assert not any(first[key].any() for key in [*ADDED, "cost"])
    infos = [env.step(env.action_space.high)[4] for _ in range(80)]
    assert all(layout(info) == layout(first) for info in infos)
    assert {bool(info["intervened"].all()) for info in infos} == {False, True}
    assert not np.shares_memory(infos[-1]["intervened"], infos[-2]["intervened"])
    assert not any(env.reset()[1][key].any() for key in ADDED)


def test_a_float64_action_is_reported_exactly_and_in_one_type():
    env = CBFSafetyWrapper(gym.make(ID))
    env.reset(options={"state": [0.0, 0.0]})
    applied = [env.step(np.array([0.9]))[4]["applied_action"] for _ in range(80)]
    assert applied[0].tolist() == [0.9] != applied[-1].tolist()
    assert applied[-1].dtype == np.float64


@pytest.mark.parametrize("kind", ["vector_entry_point", "sync"])
def test_a_partial_reset_masks_the_rows_that_the_env_masks(kind):
    envs = VectorCBFSafetyWrapper(gym.make_vec(ID, 3, vectorization_mode=kind))
    envs.reset(seed=0)
    for _ in range(80):
        before = envs.step(np.ones((3, 1)))[4]["episode_interventions"]
    _, info = envs.reset(options={"reset_mask": np.array([True, False, True])})
    for key in ADDED:
        assert info[f"_{key}"].tolist() == info["_cost"].tolist() == [True, False, True]
        assert not info[key].any()
    assert envs.step(np.ones((3, 1)))[4]["episode_interventions"][1] == before[1] + 1


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_vector_wrapper_has_the_autoreset_mode(mode):
    assert VectorCBFSafetyWrapper(gym.make_vec(ID, 2, autoreset_mode=mode)).autoreset_mode is mode
