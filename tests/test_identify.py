"""`identify` against plants that are simulated here, with known errors."""

import subprocess
import sys
from collections import deque

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from robots import DiffDrive, Sled

import safegym
from safegym import Control, State, System
from safegym.identification import analyse
from safegym.math import sin
from safegym.systems.quantities import NonNegative, Positive

DT = 0.05


class Puck(System):
    mass: Positive = 1.0
    drag: NonNegative = 0.0
    motor: float = 1.0
    wall: float = 2.0

    states = (State("px", -3, 3, "m"), State("py", -3, 3, "m"), State("vx", -3, 3, "m/s"), State("vy", -3, 3, "m/s"))
    controls = (Control("fx", -2, 2, "N"), Control("fy", -2, 2, "N"))
    dt = DT

    def dynamics(self, x, u):
        return x.vx, x.vy, *((self.motor * f - self.drag * v) / self.mass for f, v in zip(u, x[2:], strict=True))

    def constraint(self, x):
        return self.wall - abs(x.px)


def puck(mass=1.0, drag=0.0, push=0.0):
    return lambda x, u: np.r_[x[2:], (u - drag * x[2:]) / mass + push]


def fly(rate, start, command, steps, *, middle=0.0, delay=0, lag=0.0, dt=DT, settle=lambda x: x):
    """RK4 under the exact course of the actuators. Returns the true states and the controls sent."""
    xs, us, queue, actuator, h = [np.array(start, float)], [], deque([middle] * delay), middle, dt / 2
    decay = np.exp(-h / 2 / np.maximum(lag, 1e-12))
    for step in range(steps):
        x = xs[-1]
        us.append(command(step, x))
        queue.append(us[-1])
        u = queue.popleft()
        for _ in range(2):
            first = np.where(np.asarray(lag) > 0, actuator, u)
            halfway, actuator = u + (first - u) * decay, u + (first - u) * decay**2
            k1 = rate(x, first)
            k2 = rate(x + h / 2 * k1, halfway)
            k3 = rate(x + h / 2 * k2, halfway)
            x = settle(x + h / 6 * (k1 + 2 * k2 + 2 * k3 + rate(x + h * k3, actuator)))
        xs.append(x)
    return np.array(xs), np.array(us)


def puck_logs(rate=None, *, noise=0.0, normal=False, reach=2.0, hold=6, flights=4, steps=150, seed=0, **timing):
    rng, states, controls = np.random.default_rng(seed), [], []
    for _ in range(flights):
        shakes = rng.uniform(-1.5 * reach, 1.5 * reach, (steps, 2))

        def command(step, x, shakes=shakes):
            return np.clip(shakes[step // hold] - 0.5 * x[:2] - 0.7 * x[2:], -reach, reach)

        x, u = fly(rate or puck(), np.zeros(4), command, steps, middle=np.zeros(2), **timing)
        states.append(x + noise * (rng.normal(size=x.shape) if normal else rng.uniform(-1, 1, x.shape)))
        controls.append(u)
    return states, controls


def breaches(system, states, controls):
    """The share of steps at which an interval observer of the puck's velocities is left with nothing."""
    errors, count = system.errors, 0
    noise, growth = errors.noise[2:], DT * (errors.disturbance[2:] + 2 * errors.actuators)
    for x, u in zip(states, controls, strict=True):
        timing = {"middle": np.zeros(2), "delay": errors.delay, "lag": errors.lags}
        surprises = (x - fly(puck(), x[0], lambda step, _, u=u: u[step], len(u), **timing)[0])[:, 2:]
        low, high = surprises[0] - noise, surprises[0] + noise
        for seen in surprises[1:]:
            low, high = np.maximum(low - growth, seen - noise), np.minimum(high + growth, seen + noise)
            if (low > high + 1e-5).any():
                count, low, high = count + 1, seen - noise, seen + noise
    return count / sum(map(len, controls))


NOISE = np.array([0.01, 0.01, 0.03, 0.03])
DECLARED = {"noise": dict(zip(("px", "py", "vx", "vy"), NOISE.tolist(), strict=True))}


@pytest.fixture(scope="module")
def exact():
    return puck_logs()


@pytest.fixture(scope="module")
def windy():
    return puck_logs(puck(push=np.array([0.4, 0.0])), noise=NOISE, delay=2, lag=0.15, flights=8)


def test_an_exact_model_gets_no_uncertainty(exact):
    assert not safegym.identify(Puck(), *exact, quiet=True).uncertainty
    assert not safegym.identify(Puck(), exact[0][0], exact[1][0], quiet=True).uncertainty


@settings(max_examples=8)
@given(st.floats(0.6, 2.5), st.floats(0.1, 1), st.integers(0, 8), st.sampled_from([0, 0.04, 0.1, 0.35]))
def test_parameters_delay_and_lag_are_recovered(mass, drag, delay, lag):
    logs = puck_logs(puck(mass, drag), delay=delay, lag=lag, flights=2)
    found = safegym.identify(Puck(), *logs, parameters=["mass", "drag"], quiet=True)
    assert (found.mass, found.drag) == pytest.approx((mass, drag), rel=0.01)
    assert found.errors.delay == delay
    assert found.errors.lags == pytest.approx([lag, lag], rel=0.02)
    assert not found.errors.noise.any() and found.errors.disturbance.max() < 0.03


@settings(max_examples=5)
@given(st.floats(0.1, 0.6), st.floats(0.7, 1.3), st.integers(0, 3), st.sampled_from([0, 0.12]), st.integers(0, 99))
def test_bounds_from_gentle_flights_hold_in_harsh_ones_and_are_not_loose(push, gain, delay, lag, seed):
    plant = {"rate": puck(1 / gain, push=push), "noise": NOISE, "delay": delay, "lag": lag}
    found = analyse(Puck(uncertainty=DECLARED), *puck_logs(**plant, reach=1.0, seed=seed)).system
    assert breaches(found, *puck_logs(**plant, hold=15, flights=2, seed=seed + 1)) <= 0.01
    assert (found.errors.disturbance[2:] + 2 * found.errors.actuators < 1.5 * (push + 2 * abs(gain - 1)) + 0.1).all()
    assert not found.errors.disturbance[:2].any()


def test_wind_is_told_from_noise_delay_and_lag(windy):
    report = analyse(Puck(), *windy)
    errors = report.system.errors
    assert errors.delay == 2 and errors.lags == pytest.approx([0.15, 0.15], rel=0.1) and not errors.actuators.any()
    assert (errors.noise >= NOISE).all() and (errors.noise < 1.6 * NOISE).all()
    assert 0.4 <= errors.disturbance[2] <= 0.55 and np.delete(errors.disturbance, 2).max() < 0.05
    vy = report.states[3]
    # Two uniform errors, of the start and of the end.
    assert vy.forecast_error == pytest.approx(0.03 * np.sqrt(2 / 3), rel=0.2) and vy.given_error > 5 * vy.forecast_error
    assert (report.steps, report.held_out_steps, report.notes) == (1200, 300, ())


def test_normal_noise_is_bounded_in_its_tails():
    logs = puck_logs(noise=NOISE, normal=True, flights=8)
    errors = analyse(Puck(), *logs).system.errors
    assert (errors.noise > 3 * NOISE).all() and (errors.noise < 4.5 * NOISE).all() and errors.disturbance.max() < 0.1
    assert "standard deviation of 0.03" in str(analyse(Puck(uncertainty=DECLARED), *logs))


def test_each_control_has_its_own_lag_and_a_gain_error_is_none():
    errors = analyse(Puck(), *puck_logs(puck(1.25), lag=np.array([0.2, 0.0]), noise=NOISE)).system.errors
    assert errors.delay == 0 and errors.lags == pytest.approx([0.2, 0], rel=0.1)
    assert errors.actuators == pytest.approx([0.2, 0.2], abs=0.025)


def test_what_is_declared_is_kept(windy):
    stated = {"delay": 0, "lag": {"fx": 0.0}, "actuators": 0.05, "noise": {"px": 0.5}, "disturbance": {"vx": 0.01}}
    report = analyse(Puck(wall=1.5, uncertainty=stated), *windy)
    found = report.system.uncertainty
    assert (found.delay, found.lag["fx"], found.actuators, found.noise["px"]) == (0, 0, 0.05, 0.5)
    assert found.lag["fy"] > 0.2 and found.noise["py"] > 0 and found.disturbance["vx"] == 0.01
    assert report.system.wall == 1.5 and "disturbance on 'vx', 0.01, is kept" in report.notes[0]


def test_a_declared_range_is_not_counted_twice():
    found = analyse(Puck(uncertainty={"parameters": {"mass": (0.7, 1.4)}}), *puck_logs(puck(1.3), delay=1)).system
    assert found.mass == 1 and found.errors.described() == {"parameters": {"mass": [0.7, 1.4]}, "delay": 1}


def test_flights_may_start_in_mid_air():
    states, controls = puck_logs(delay=3, lag=0.1)
    errors = analyse(Puck(), [x[40:] for x in states], [u[40:] for u in controls]).system.errors
    assert errors.delay == 3 and errors.lags == pytest.approx([0.1, 0.1], rel=0.02) and errors.disturbance.max() < 0.02


def test_a_bound_that_fails_on_the_held_out_flight_is_raised():
    calm, gusty = puck_logs(puck(push=0.1), flights=3), puck_logs(puck(push=0.5), flights=1, seed=1)
    report = analyse(Puck(), calm[0] + gusty[0], calm[1] + gusty[1])
    vx = report.states[2]
    assert vx.enlarged and vx.held_out_need == pytest.approx(0.5, rel=0.01) and 0.5 < vx.disturbance < 0.7
    assert "failed on the held-out steps" in str(report)


def test_fast_logs_and_a_wrong_period():
    logs = puck_logs(puck(push=0.3), noise=NOISE, delay=6, dt=0.005, hold=60, flights=1, steps=2500)
    errors = analyse(Puck(uncertainty=DECLARED), *logs, dt=0.005).system.errors
    assert errors.delay * 0.005 + errors.lags == pytest.approx([0.03, 0.03], abs=0.006)
    assert errors.disturbance[2:] == pytest.approx([0.36, 0.36], abs=0.06)
    assert "period is 0.075 s" in str(analyse(Puck(), *puck_logs(dt=0.075)))


def test_angles_wrap(rng):
    def rate(x, u):
        return np.array([u[0] * np.cos(x[2]), u[0] * np.sin(x[2]), u[1] + 1.0])

    commands = rng.uniform(-1, 1, (100, 2)) * [0.5, 2]
    x, u = fly(rate, np.zeros(3), lambda step, _: commands[step // 4], 400, middle=np.zeros(2), delay=1)
    x[:, 2] %= 2 * np.pi
    errors = analyse(DiffDrive(), x, u, dt=DT).system.errors
    assert errors.delay == 1 and 1 < errors.disturbance[2] < 1.4 and errors.disturbance[:2].max() < 0.02


class Wheel(System):
    """Its speed saturates, and its radius is part of the constraint too."""

    radius: float = 1.0

    states = (State("ϕ", -np.pi, np.pi, "$\\bad{$", periodic=True), State("speed", -1, 1, saturated=True))
    controls = (Control("torque", 0, 4),)
    dt = DT

    def dynamics(self, x, u):
        return x.speed, (u.torque - 2) / self.radius

    def constraint(self, x):
        return 0.5 - self.radius * sin(x.ϕ)


def test_saturation_is_no_disturbance_and_names_stay_text(rng, tmp_path, capsys):
    def rate(x, u):
        return np.array([np.clip(x[1], -1, 1), (u[0] - 2) / 0.8])

    commands, limits = rng.uniform(0, 4, (100, 1)), np.array([np.inf, 1])
    timing = {"middle": np.full(1, 2.0), "delay": 2, "settle": lambda x: x.clip(-limits, limits)}
    x, u = fly(rate, np.zeros(2), lambda step, _: commands[step // 8], 800, **timing)
    assert (abs(x[:, 1]) == 1).mean() > 0.15
    x += 0.01 * rng.uniform(-1, 1, x.shape)
    found = safegym.identify(Wheel(), x, u[:, 0], parameters="radius", plot=tmp_path / "new/fit.png")
    assert found.radius == pytest.approx(0.8, rel=0.02) and found.errors.delay == 2
    assert found.errors.disturbance.max() < 0.05 and not found.errors.lags.any()
    assert (tmp_path / "new/fit.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert "delay: 2 periods" in printed and "\nϕ " in printed and "radius = 0." in printed


def test_a_quaternion_may_be_noisy_and_flip_its_sign(rng):
    env = safegym.SystemEnv("Quadrotor", params={"mass": 1.2})
    noise = np.repeat([0.01, 0.003, 0.02, 0.02], [3, 4, 3, 3])

    def measure(env):
        x = env.state + noise * rng.uniform(-1, 1, 13)
        x[3:7] *= rng.choice([-1, 1])
        return x

    found = analyse(safegym.make_system("Quadrotor"), env, get_state=measure, parameters=["mass"], steps=1000).system
    assert found.mass == pytest.approx(1.2, rel=0.01) and found.errors.described().keys() <= {"noise", "disturbance"}
    assert (found.errors.noise > 0.95 * noise).all() and found.errors.disturbance.max() < 0.1


def test_one_of_our_envs_needs_no_get_state_and_the_seed_decides():
    env = gym.wrappers.RescaleAction(safegym.SystemEnv(Sled(mass=1.6)), np.float32(-2), np.float32(2))
    first, second = (analyse(Sled(), env, parameters=["mass"], steps=400, seed=3) for _ in range(2))
    assert first.system.mass == 1.6 and not first.system.uncertainty and first.states == second.states


class ClassicCartPole(System):
    push: float = 0.7

    states = (State("x", -2.4, 2.4), State("v", -3, 3), State("theta", -0.25, 0.25), State("omega", -3, 3))
    controls = (Control("force", -10, 10),)
    choices = ((-10,), (10,))
    dt = 0.02

    def dynamics(self, x, u):
        turn = (9.8 * x.theta - self.push * u.force / 1.1) / (0.5 * (4 / 3 - 0.1 / 1.1))
        return x.v, (self.push * u.force - 0.05 * turn) / 1.1, x.omega, turn

    def constraint(self, x):
        return 0.2 - abs(x.theta)


def test_somebody_elses_unstable_env_with_discrete_actions():
    options = {"get_state": lambda env: env.unwrapped.state, "parameters": ["push"], "steps": 800}
    found = analyse(ClassicCartPole(), gym.make("CartPole-v1"), **options).system
    assert found.push == pytest.approx(1, rel=0.02) and found.errors.delay == 0 and not found.errors.lags.any()
    # That env takes Euler steps, which leave out half a step's acceleration, at most about 18 rad/s².
    assert 0.15 < found.errors.disturbance[2] < 0.25


def each(change):
    return lambda x, u: tuple(map(list, zip(*map(change, x, u, strict=True), strict=True)))


def glitch(x, u):
    return x + 2.0 * np.outer(np.arange(len(x)) == 70, [1, 0, 0, 0]), u


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (each(lambda x, u: (x[:21], u[:20])), "too short: they have 80 steps"),
        (lambda x, u: ([], []), "too short"),
        (each(lambda x, u: (x, u * [1, 0.001])), "too still: 'fy' barely moves"),
        (each(lambda x, u: (x, u[:, [0, 0]])), "too still: 'fx' moves only in step"),
        (each(lambda x, u: (x[1:], u)), "misaligned: flight 0 has 150 states and 150 controls"),
        (lambda x, u: (x, u[1:]), "misaligned: 4 flights of states, but 3"),
        (each(lambda x, u: (x[1:], u[:-1])), "misaligned: the states respond 1 step before"),
        (each(lambda x, u: (x[20:], u[:-20])), "misaligned: the states respond 20 steps before"),
        (each(lambda x, u: (x, u[:, ::-1])), "misaligned: column 1 of the controls, 'fy', acts as 'fx'"),
        (each(lambda x, u: (x, u * [1, -1])), "misaligned: 'fy' acts with the opposite sign"),
        (lambda x, u: (x, u[::-1]), "misaligned or too still"),
        (each(lambda x, u: (x[:, [2, 3, 0, 1]], u)), "misaligned"),
        (each(lambda x, u: (x[:, [1, 0, 2, 3]], u)), "misaligned: 'px' does not move as its rate says"),
        (each(glitch), "'px' jumps by .* after row 69 of flight 0"),
        (each(lambda x, u: (x, 10 * u)), "outside its limits"),
        (each(lambda x, u: (1000 * x, u)), "lie in the domain.*units"),
        (each(lambda x, u: (x[:, :3], u)), "4 columns px, py, vx, vy"),
        (each(lambda x, u: (x * [1, np.nan, 1, 1], u)), "'py' is not finite in row 0"),
        (lambda x, u: ("log.csv", u), "states must be an array"),
    ],
)
def test_bad_logs_are_refused_with_their_fault(exact, spoil, message):
    with pytest.raises(ValueError, match=message):
        safegym.identify(Puck(), *spoil(*exact))


def test_a_delay_past_the_limit_is_misalignment():
    states, controls = puck_logs(steps=400, flights=2)
    with pytest.raises(ValueError, match="about 60 periods late"):
        safegym.identify(Puck(), [x[:-60] for x in states], [u[60:] for u in controls])


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (["mass", "motor"], "too still to determine 'mass' and 'motor'"),
        (["mas"], "did you mean 'mass'"),
        (["wall"], "parameters: the dynamics do not depend on 'wall'"),
    ],
)
def test_parameters_that_cannot_be_fitted_are_named(exact, parameters, message):
    with pytest.raises(ValueError, match=message):
        safegym.identify(Puck(), *exact, parameters=parameters)


def test_bad_calls_say_what_would_work(exact):
    for call, message in [
        (lambda: safegym.identify(Puck, *exact), "System instance"),
        (lambda: safegym.identify(Puck(), exact[0]), r"identify\(system, states, controls\)"),
        (lambda: safegym.identify(DiffDrive(), *exact), "pass dt="),
        (lambda: safegym.identify(Puck(), *puck_logs(puck(0.4))), "2.5 times as strongly"),
        (lambda: safegym.identify(Puck(), gym.make("Pendulum-v1")), "pass get_state="),
        (lambda: safegym.identify(Puck(), safegym.SystemEnv(Sled())), "Box of Puck's 2 controls"),
        (lambda: safegym.identify(Sled(), safegym.SystemEnv(Sled()), dt=0.1), "differs from the env's"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_neither_torch_nor_matplotlib_is_imported():
    program = "import sys, safegym; safegym.identify; print({'torch', 'matplotlib'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"
