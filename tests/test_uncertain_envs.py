"""The envs simulate the errors that a system declares."""

import gymnasium as gym
import numpy as np
import pytest
from robots import DiffDrive, Sled

import safegym
from safegym.envs import draws


class Tank(safegym.System):
    """Its level is the integral of what the plant feels, so a step shows the control and the errors."""

    gain: float = 1.0

    states = (safegym.State("level", -1000, 1000),)
    controls = (safegym.Control("flow", 1, 3),)
    dt = 0.1

    def dynamics(self, x, u):
        return (self.gain * u.flow,)

    def constraint(self, x):
        return 900 - x.level


def tank(**uncertainty):
    return safegym.SystemEnv(Tank(uncertainty=uncertainty), normalize_actions=False)


def mean_rates(env, controls, seed=0):
    env.reset(seed=seed, options={"state": [0.0]})
    levels = [0.0]
    for control in controls:
        env.step([control])
        assert env.telemetry().action == [control]
        levels.append(env.state.item())
    return np.diff(levels) / env.dt


@pytest.mark.parametrize("delay", [1, 3])
def test_a_control_arrives_late_and_a_reset_empties_the_queue(delay, rng):
    env, controls = tank(delay=delay), rng.uniform(0, 4, 11)
    for _ in range(2):
        np.testing.assert_allclose(mean_rates(env, controls), np.r_[[2] * delay, controls.clip(1, 3)][:11])


@pytest.mark.parametrize("lag", [0.002, 0.2])
def test_the_lag_follows_the_delay_as_in_closed_form(lag):
    env, since_arrival = tank(delay=2, lag=lag), (0.1 * np.arange(-2, 9)).clip(0)
    surplus = since_arrival - lag * (1 - np.exp(-since_arrival / lag))
    for _ in range(2):
        np.testing.assert_allclose(mean_rates(env, [3.0] * 10), 2 + np.diff(surplus) / 0.1, atol=1e-4)
    assert env.state.shape == env.telemetry().state.shape == env.observation_space.shape == (1,)


@pytest.mark.parametrize(
    ("uncertainty", "low", "high"),
    [
        ({"parameters": {"gain": (0.5, 2.0)}}, 1.0, 4.0),
        ({"disturbance": {"level": 0.3}}, 1.7, 2.3),
        # A lag would smooth an offset that was added before it.
        ({"actuators": 0.25, "lag": 0.2}, 1.75, 2.25),
    ],
)
def test_errors_last_a_while_and_fill_their_bounds(uncertainty, low, high):
    env = tank(**uncertainty)
    lasting = mean_rates(env, [2.0] * 2500).round(8)
    changes = np.flatnonzero(np.diff(lasting)) + 1
    assert 50 < len(changes) < 130
    for rates in (lasting[changes], np.ravel([mean_rates(env, [2.0], seed) for seed in range(100)]).round(8)):
        assert (rates.min(), rates.max()) == (low, high)
        assert 0.1 < np.mean(rates == low) < 0.4
        assert 0.1 < np.mean(rates == high) < 0.4


def test_the_seed_decides_the_errors_whatever_the_start():
    env = tank(disturbance={"level": 0.3})
    first, again, other = (mean_rates(env, [2.0] * 100, seed) for seed in (1, 1, 2))
    assert first.tolist() == again.tolist() != other.tolist()
    env.restrict_starts(lambda x: abs(x[:, 0]) < 50)
    levels = [env.reset(seed=1)[0], *(env.step([2.0])[0] for _ in range(100))]
    np.testing.assert_allclose(np.diff(np.ravel(levels)) / env.dt, first, atol=1e-3)


def test_the_generator_is_splitmix64():
    env = tank(noise={"level": 1.0})
    env.reset(seed=0, options={"state": [0.0]})
    state = int(np.random.default_rng(0).random() * draws.SEEDS)
    for _ in range(20):
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            z = (z ^ z >> shift) * factor % 2**64
        assert env.telemetry().state == pytest.approx(np.clip(4 * z / 2**64 - 2, -1, 1))
        env.state = [0.0]


def test_noise_is_fresh_and_bounded_and_touches_only_the_estimate(rng):
    task = safegym.Task({"p": 0.5})
    noisy, exact = (safegym.SystemEnv(Sled(uncertainty=given), task) for given in ({"noise": {"p": 0.2}}, {}))
    errors = []
    for env in (noisy, exact):
        env.reset(seed=0, options={"state": [0.9, 0.0]})
    for action in rng.uniform(-1, 1, (30, 1)).tolist() + [[1.0]] * 15:
        observation, *outcome = noisy.step(action)
        assert outcome == list(exact.step(action)[1:])
        assert noisy.state.tolist() == exact.state.tolist()
        for _ in range(2):
            np.testing.assert_array_equal(observation, noisy.telemetry().state.astype(np.float32))
        errors.append(noisy.telemetry().state - noisy.state)
    np.testing.assert_allclose([np.min(errors, 0), np.max(errors, 0)], [[-0.2, 0], [0.2, 0]])
    assert len(np.unique(np.round(errors, 9))) > 15


def test_an_estimate_at_the_edge_of_the_domain_is_still_the_observation():
    envs = safegym.SystemVectorEnv(DiffDrive(uncertainty={"noise": {"px": 0.1, "heading": 0.1}}), num_envs=50)
    observations, _ = envs.reset(seed=0, options={"state": [1.99, 0.0, 3.14]})
    estimates = envs.telemetry().state
    np.testing.assert_array_equal(observations, estimates.astype(np.float32))
    assert estimates[:, 2].min() < -3
    assert abs(np.angle(np.exp(1j * (estimates - envs.state)))).max() == pytest.approx(0.1)


def test_starts_are_admitted_on_the_true_declared_state():
    envs = safegym.SystemVectorEnv(Tank(uncertainty={"noise": {"level": 300}, "lag": 0.2}), num_envs=50)
    envs.restrict_starts(lambda x: abs(x.squeeze(1)) < 100)
    observations, _ = envs.reset(seed=0)
    assert abs(envs.state).max() < 100 < abs(observations).max()


def test_a_row_does_not_depend_on_the_pieces_that_a_batch_is_stepped_in(rng):
    system = Tank(uncertainty={"actuators": 0.2, "noise": {"level": 1.0}, "delay": 1})
    envs, env = safegym.SystemVectorEnv(system, num_envs=2500), safegym.SystemEnv(system)
    envs.reset(seed=0, options={"state": [0.0]}), env.reset(seed=2499, options={"state": [0.0]})
    for actions in rng.uniform(-1, 1, (5, 2500, 1)):
        assert envs.step(actions)[0][-1] == env.step(actions[-1])[0]


def test_the_pedestrian_env_refuses_an_uncertainty():
    with pytest.raises(ValueError, match=r"no uncertainty.*position_noise"):
        gym.make("safegym/PedestrianNavigation-v0", params={"uncertainty": {"delay": 1}})
