"""Default fits of awkward plants: each holds, or says why it cannot."""

import numpy as np
import pytest
from robots import QUICK

import safegym
from safegym import Control, FilterStatus, SafetyFilter, State, System, VertexCBFTrainer
from safegym.evaluation import report
from safegym.evaluation.closed_loop import ClosedLoop, stress
from safegym.math import cos, minimum, norm, pi, sin, tanh
from safegym.systems import registry
from safegym.training import config, trainer
from safegym.training.descent import Descent
from safegym.training.failures import EmptySetError


class Cart(System):
    states = (State("p", -1.2, 1.2), State("v", -2, 2))
    controls = (Control("a", -2, 2),)
    dt = 0.05

    def dynamics(self, x, u):
        return x.v, u.a

    def constraint(self, x):
        return 1 - abs(x.p)


class Battery(Cart):
    states = (*Cart.states, State("charge", 0, 1))

    def dynamics(self, x, u):
        return x.v, u.a, -1 / 600

    def constraint(self, x):
        return minimum(1 - abs(x.p), x.charge - 0.1)


class Clock(Cart):
    states = (*Cart.states, State("t", 0, 10))

    def dynamics(self, x, u):
        return x.v, u.a, 1


class Downhill(Cart):
    controls = (Control("brake", 0, 2),)

    def dynamics(self, x, u):
        return x.v, 0.5 - u.brake * tanh(5 * x.v)


class Spiral(Cart):
    """No control reaches an oscillation that slowly grows."""

    states = (*Cart.states, State("swing", -1, 1), State("rate", -1, 1))

    def dynamics(self, x, u):
        return x.v, u.a, x.rate, 0.02 * x.rate - x.swing


class Lagging(Cart):
    states = (*Cart.states, State("push", -2.2, 2.2))

    def dynamics(self, x, u):
        return x.v, x.push, (u.a - x.push) / 0.002


class CarInARoom(System):
    states = (State("px", -3, 3), State("py", -3, 3), State.angle("psi"))
    controls = (Control("turn", -2, 2),)
    dt = 0.1

    def dynamics(self, x, u):
        return 0.8 * cos(x.psi), 0.8 * sin(x.psi), u.turn

    def constraint(self, x):
        return norm(x.px - 0.5, x.py) - 0.4


class Unwrapped(CarInARoom):
    states = (*CarInARoom.states[:2], State("psi", 0, 2 * pi))


class StrongPendulum(System):
    """One period of full torque crosses most of its range of speeds."""

    states = (State("theta", -0.5, 0.5), State("omega", -3, 3))
    controls = (Control("torque", -100, 100),)
    dt = 0.02

    def dynamics(self, x, u):
        return x.omega, 30 * sin(x.theta) + u.torque

    def constraint(self, x):
        return 0.4 - abs(x.theta)


def quick(system, **settings):
    return VertexCBFTrainer(system, progress=False, **config.merged(QUICK, settings))


@pytest.mark.parametrize(
    ("system", "message"),
    [
        (Battery, "safe for ever: 'charge' only ever falls.*promise="),
        (Clock, "'t' only ever rises.*enclosed=False"),
        (Unwrapped, r"State.angle\('psi'\)"),
        (Spiral, "no safe state.*through '(swing|rate)'"),
        (Downhill, "no safe state.*through 'p'"),
    ],
)
def test_a_plant_with_no_safe_state_is_told_why_before_v_is_learned(system, message, monkeypatch):
    monkeypatch.setattr(Descent, "run", None)
    with pytest.raises(EmptySetError, match=message):
        quick(system()).fit()


def test_a_promise_for_a_limited_time_is_kept_for_that_time():
    with pytest.raises(ValueError, match="needs the horizon"):
        quick(Battery(), promise="horizon")
    safety = SafetyFilter(quick(Battery(), promise="horizon", horizon=6).fit())
    assert safety.admits([[0, 0, 0.1 + 5 / 600], [0, 0, 0.1 + 30 / 600]]).tolist() == [False, True]
    x, warned = np.array([0, 0, 0.1 + 30 / 600]), 0
    while safety.system.c(x) > 0:
        control, status, _ = safety(x, [2.0])
        x, warned = safety.predict(x, control), warned + (status == FilterStatus.UNSAFE)
    assert x[2] == pytest.approx(0.1, abs=1e-3)
    assert warned * safety.dt >= 6


def test_a_period_too_short_for_the_check_is_refused_at_once():
    with pytest.raises(ValueError, match=r"dt=0.0001 s is too short.*Fit with dt=0.0[1-9]"):
        quick("DoubleIntegrator1D", dt=1e-4)


@pytest.mark.parametrize(
    ("system", "admits", "passes"), [(Lagging, 0.6, 0.5), (CarInARoom, 0.75, 0.8), (StrongPendulum, 0.7, 0.5)]
)
def test_an_awkward_plant_gets_a_filter_that_holds(system, admits, passes, rng):
    cbf = quick(system()).fit()
    result = stress(SafetyFilter(cbf), 50, rng, steps=400)
    assert result.holds
    assert result.admitted_volume > admits
    assert result.passing_share > passes
    assert cbf.tuning.horizon < 300 * cbf.tuning.dt


def test_the_printed_figures_describe_the_policy_that_the_filter_runs(rng):
    wide = {"domain": {"p": (-2.2, 2.2), "v": (-2.5, 2.5)}, "limits": {"a": (-4, 4)}}
    cbf = quick(type("Wide", (Cart,), {"constraint": lambda self, x: 2 - abs(x.p)})(**wide), dt=0.03).fit()
    metrics = report.measure(cbf, rng, None, None)
    p, v = cbf.system.region.sample(100_000, rng).T
    assert metrics["false_safe_rate"] < 0.02
    assert metrics["effective_volume"] == pytest.approx(np.mean((abs(p) < 2) & (abs(p + v * abs(v) / 8) < 2)), abs=0.04)


@pytest.mark.parametrize("throttle", [1.0, -1.0])
def test_the_drone_settles_at_hover_under_a_constant_throttle(throttle):
    safety, x, applied = SafetyFilter("VerticalDrone2D"), np.array([1.5, 0.0]), []
    for _ in range(500):
        applied.append(safety(x, [throttle]).control)
        x = safety.predict(x, applied[-1])
    assert abs(x[0] - 1.5) > 1.3
    np.testing.assert_allclose(applied[-50:], 9.81 / 12, atol=0.01)


def test_unsafe_steps_count_against_the_verdict_which_names_its_cause():
    assert ClosedLoop(500, {"adversary": 0}, 0.4, 0.8, 0.1, 0.0).holds
    assert "26.0% of its steps were UNSAFE" in ClosedLoop(500, {"adversary": 0}, 0.4, 0.8, 0.3, 0.26).fault
    assert "3 under the agent 'held'" in ClosedLoop(500, {"adversary": 0, "held": 3}, 0.4, 0.8, 0.1, 0.0).fault


def test_the_progress_bar_moves_during_the_test_and_ends_full(monkeypatch):
    seen = []

    class Bar(trainer.tqdm):
        def update(self, count=1):
            self.n += count
            seen.append((self.desc, self.n, self.total))

    monkeypatch.setattr(trainer, "tqdm", Bar)
    VertexCBFTrainer(Cart(), **QUICK).fit()
    assert sum("testing" in description for description, _, _ in seen) >= 5
    assert seen[-1][1] == seen[-1][2]


@pytest.mark.parametrize("name", registry.NAMES)
def test_a_shipped_filter_has_the_settings_that_any_user_gets(name):
    system = safegym.make_system(name)
    assert config.packaged(system, maximal=False).keys() <= {"plot"}
    assert safegym.load_cbf(name).recipe == VertexCBFTrainer(name).recipe.model_dump(mode="json", exclude={"params"})


def test_another_parameter_keeps_a_maximal_recipes_sizes_and_derives_its_times():
    usual, changed = (
        VertexCBFTrainer("DoubleIntegrator1D", maximal=True, params=params).recipe
        for params in ({}, {"limits": {"a": (-0.05, 0.05)}})
    )
    assert (changed.network, changed.sharp) == (usual.network, True)
    assert changed.horizon > 2 * usual.horizon


def test_a_resumed_default_fit_keeps_its_backup_and_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    unbroken, run = quick(Cart()).fit(), Descent.run
    monkeypatch.setattr(Descent, "run", lambda self, *given: run(self, *given) if self.taken < 300 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        quick(Cart()).fit(tmp_path / "checkpoint")
    monkeypatch.undo()
    monkeypatch.setattr(trainer.filter_fit.FilterFit, "learn_backup", None)
    resumed = quick(Cart()).fit(tmp_path / "checkpoint")
    assert resumed.tuning == unbroken.tuning
    np.testing.assert_equal(
        (resumed.frozen().layers, resumed.policy.layers), (unbroken.frozen().layers, unbroken.policy.layers)
    )
