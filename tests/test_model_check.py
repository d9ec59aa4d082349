"""On somebody else's env, a wrong model raises soon and an imperfect one never does."""

import gymnasium as gym
import numpy as np
import pytest
from foreign_envs import Imitation, run, wrapped

import safegym
from safegym import Control, State, System
from safegym.filters.model_check import ModelCheck
from safegym.math import sin

MISTAKES = [
    ("DoubleIntegrator1D", {"report": lambda x: x[::-1]}, "'p' and 'v' swapped"),
    ("DoubleIntegrator1D", {"report": lambda x: x * [-1, 1]}, "sign of 'p' flipped"),
    ("DoubleIntegrator1D", {"report": lambda x: x * [1, -1]}, "sign of 'v' flipped"),
    ("DoubleIntegrator1D", {"report": lambda x: np.zeros(2)}, "'v' did not move.*a constant state"),
    ("DoubleIntegrator1D", {"act": lambda u: u / 2}, "scales the actions by about 0.5"),
    ("DoubleIntegrator1D", {"time": 2}, "lasts about 0.1 s, not dt=0.05"),
    ("InvertedPendulum", {"act": lambda u: u / 2}, "'omega' did not move.*scales the actions"),
    ("CartPole", {"report": lambda x: x[[0, 2, 1, 3]]}, "'theta' and 'v' swapped"),
    ("CartPole", {"act": np.negative, "noise": 1e-4, "delay": 1}, "negates the actions"),
    ("DoubleIntegrator2D", {"act": lambda u: u * [1, -1]}, "'vy' did not move.*negates the control 'ay'"),
]
IMPERFECTIONS = [
    {"act": lambda u: 0.8 * u, "drift": 1.2},
    {"noise": 0.01},
    {"bump": 0.1, "load": 0.1},
    {"act": lambda u: 1.2 * u, "noise": 0.001, "delay": 1, "lag": 0.7},
]


@pytest.mark.parametrize("agent", ["random", "lean"])
@pytest.mark.parametrize(("name", "errors", "cause"), MISTAKES)
def test_a_wrong_model_raises_within_twenty_steps_with_its_cause(name, errors, cause, agent):
    for seed in range(2):
        with pytest.raises(ValueError, match=cause):
            run(wrapped(name, **errors), agent, 20, seed)


def test_short_episodes_add_up():
    with pytest.raises(ValueError, match="negates"):
        run(wrapped("DoubleIntegrator2D", act=np.negative), "random", 20, seed=0, episode_steps=3)


def test_a_mistake_that_rest_hides_raises_once_the_plant_is_driven():
    env = wrapped("DoubleIntegrator1D", act=lambda u: u / 2)
    run(env, "idle", 200, seed=0, episode_steps=10)
    with pytest.raises(ValueError, match="scales the actions"):
        run(env, "random", 20, seed=0)


def test_a_state_that_freezes_later_raises():
    env = wrapped("DoubleIntegrator1D")
    run(env, "random", 200, seed=0)
    env.unwrapped.report = lambda x: np.array([0.0, 0.3])
    with pytest.raises(ValueError, match=r"'p' did not move.*constant"):
        run(env, "random", 20, seed=0)


def test_the_check_can_be_turned_off():
    env = Imitation("DoubleIntegrator1D", act=np.negative)
    env = safegym.CBFSafetyWrapper(env, "DoubleIntegrator1D", get_state=lambda env: env.seen, check_model=False)
    env.reset(seed=0)
    assert sum(env.step(np.float32([0.5]))[-1]["cost"] for _ in range(80)) > 0


@pytest.mark.parametrize("errors", IMPERFECTIONS)
@pytest.mark.parametrize("name", ["DoubleIntegrator1D", "CartPole", "DubinsCar", "LandingRocket"])
def test_an_imperfect_model_raises_nothing(name, errors):
    for seed, (agent, episode_steps) in enumerate([("lean", 200), ("random", 200), ("random", 4), ("idle", 200)]):
        run(wrapped(name, **errors), agent, 80, seed, episode_steps)


class Pendulum(System):
    states = (State("theta", -0.5, 0.5), State("omega", -3, 3))
    controls = (Control("torque", -2, 2),)

    def dynamics(self, x, u):
        return x.omega, 15 * sin(x.theta) + 3 * u.torque

    def constraint(self, x):
        return 0.3 - abs(x.theta)


def swing(seed, steps, gain=1, **options):
    """Gymnasium's pendulum under random torques, from near upright, through its fall and into its speed limit."""
    env, check, rng = (
        gym.make("Pendulum-v1", **options).unwrapped,
        ModelCheck(Pendulum(), 0.05),
        np.random.default_rng(seed),
    )
    env.reset(seed=seed, options={"x_init": 0.1, "y_init": 0.2})
    for step in range(steps):
        before, torque = env.state, rng.uniform(-2, 2, 1)
        env.step(gain * torque)
        check.add(before, torque, env.state, is_first=step == 0)


@pytest.mark.parametrize("seed", range(8))
def test_gymnasiums_pendulum_passes_with_other_gravity_but_not_with_other_torques(seed):
    swing(seed, 100, g=16)
    for gain in (0.5, -1):
        with pytest.raises(ValueError, match="'omega' did not move"):
            swing(seed, 20, gain)
