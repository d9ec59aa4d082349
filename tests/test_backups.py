"""The learned backup: its rest points, its terminal set, its gradients, and the level at which V stands in for it."""

import dataclasses

import numpy as np
import pytest
import torch
from robots import Sled
from scipy.integrate import solve_ivp

import safegym
from safegym import Control, FilterStatus, SafetyFilter, State, System
from safegym import math as sm
from safegym.cbf.frozen import Layer, Policy
from safegym.cbf.rest import anchors, certified
from safegym.cbf.tuning import NEVER, Tuning
from safegym.filters.assembly import rollout_check
from safegym.filters.decision import admitted
from safegym.systems import registry
from safegym.training import charts, defaults, equilibria, levels
from safegym.training.gradients import SAMPLES, Backpropagation, Loss

RESTLESS = "DubinsCar", "RelativeUnicycle", "LandingRocket"


def rest_points(system, rng):
    safe = defaults.safe_samples(system, 512)
    return list(equilibria.candidates(system, charts.derive(system)[1], safe, system.default_period, rng))


def test_the_drone_hovers_at_any_height_and_a_car_that_cannot_slow_down_never_rests(rng):
    drone = safegym.make_system("VerticalDrone2D")
    found = rest_points(drone, rng)
    assert {tuple(rest.regulated) for rest in found} == {(False, True), (True, True)}
    for rest in found:
        assert (rest.state[1], rest.action[0]) == pytest.approx((0, 9.81 / 12), abs=1e-8)
    assert not rest_points(safegym.make_system("DubinsCar"), rng)


def test_a_quadrotor_rests_anywhere_and_at_any_yaw(rng):
    cbf = safegym.load_cbf("QuadrotorRoom")
    x = anchors(cbf.system, cbf.policy.rest, rng)
    assert np.ptp(x[:, :3], 0).min() > 3
    assert np.ptp(np.arctan2(x[:, 6], x[:, 3])) > 3
    np.testing.assert_allclose(x[:, [4, 5, *range(7, 13)]], 0, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in registry.NAMES if name not in RESTLESS])
def test_no_state_leaves_the_terminal_set_under_the_linear_controller(name, rng):
    cbf = safegym.load_cbf(name)
    system, rest, clearance = cbf.system, cbf.policy.rest, cbf.tuning.clearance
    centers, safety = rng.choice(anchors(system, rest, rng), 20_000), SafetyFilter(cbf)
    x = system.region.settled(
        centers + 10 ** rng.uniform(-3, 0, (20_000, 1)) * (system.region.sample(20_000, rng) - centers)
    )

    def depth(x):
        return np.minimum(1 - rest.distance(x), system.c(x) - rest.drift * rest.distance(x) - clearance)

    x = x[depth(x) >= 0]
    assert depth(x).min() < 0.1 * depth(x).max()
    for _ in range(30):
        actions = (rest.action - rest.offsets(x) @ np.transpose(rest.gain)).clip(-1, 1)
        x = safety.predict(x, system.control_set.to_control(actions))
        assert depth(x).min() >= 0


def test_a_controller_that_a_period_makes_unstable_has_no_terminal_set():
    cbf = safegym.load_cbf("InvertedPendulum")
    assert certified(cbf.system, cbf.policy.rest, 0.01) is not None
    assert certified(cbf.system, cbf.policy.rest, 1.0) is None


@pytest.mark.parametrize("name", ["CartPole", "LandingRocket"])
def test_the_compiled_backup_is_its_formula_on_another_integrator(name, rng):
    cbf = safegym.load_cbf(name)
    system, policy, tuning = cbf.system, cbf.policy, cbf.tuning
    x = defaults.safe_samples(system, 200)
    x = x[admitted(rollout_check(cbf.frozen()), x)][:5]
    features = safegym.CBF(system, [1], 1.0, tuning, inputs=policy.inputs).features(torch.tensor(x)).numpy()
    for weight, bias in policy.layers[:-1]:
        features = np.sin(features @ weight.T + bias)
    actions = features @ policy.layers[-1].weight.T + policy.layers[-1].bias
    if rest := policy.rest:
        depth = np.minimum(1 / rest.distance(x), system.c(x) / (rest.drift * rest.distance(x) + tuning.clearance))
        linear = (rest.action - rest.offsets(x) @ np.transpose(rest.gain)).clip(-1.5, 1.5)
        actions = linear + (1 - depth).clip(0, 1)[:, None] * actions
    controls = system.control_set.to_control(actions.clip(tuning.reserve - 1, 1 - tuning.reserve))
    ends = Backpropagation(system, system.stepping(), tuning)(policy, Loss(1.0), x, 1).last
    for start, u, end in zip(x, controls, ends, strict=True):
        exact = solve_ivp(lambda _, y, u=u: system.f(y) + system.g(y) @ u, (0, tuning.dt), start, rtol=1e-10).y[:, -1]
        np.testing.assert_allclose(end, system.region.settled(exact), atol=2e-3)


class Tangle(System):
    """Every function that equations may use, on the way from the control to c."""

    states = (State("p", -2, 2), State("v", -2, 2), State.angle("a"))
    controls = (Control("u", -3, 3),)
    dt = 0.1

    def dynamics(self, x, u):
        wild = (
            sm.tanh(x.v)
            + sm.atan(x.p) * sm.tan(x.v / 4)
            + sm.log(3 + x.p) / sm.sqrt(4 + x.v)
            + sm.atan2(x.p, 2 + x.v**2)
        )
        tame = (
            sm.softmin(x.p, x.v, sharpness=2) + sm.clip(x.p, -0.1, 0.3) + abs(x.v) * sm.exp(-x.p) + sm.sin(x.a) + 2**x.p
        )
        return x.v, u.u * sm.cos(x.a / 3) + 0.1 * (wild + tame - 1.5), 0.3 * x.p - x.a

    def constraint(self, x):
        return 1.5 - x.p - 0.1 * sm.where(x.v > 0, x.v**2, 0)


@pytest.mark.parametrize("rests", [False, True])
def test_the_gradient_through_a_rollout_is_the_finite_difference(rests, rng):
    system, steps = Tangle(), 12
    inputs = charts.derive(system)[0]
    rest = certified(system, rest_points(system, rng)[3], 0.1) if rests else None
    rest = rest and rest.model_copy(update={"shape": 20 * np.array(rest.shape), "gain": 0.2 * np.array(rest.gain)})
    shapes = (8, len(inputs.results)), 8, (1, 8), 1
    weights = [
        (size * rng.normal(size=shape)).astype(np.float32) for size, shape in zip((1, 1, 0.05, 0), shapes, strict=True)
    ]
    tuning = Tuning(dt=0.1, horizon=1.2, reserve=0.0, alpha=1.0, margin=0.0, clearance=0.01, certain=NEVER)
    roll, loss = Backpropagation(system, system.stepping(), tuning), Loss(1.0, floor=-9.0)
    x = np.array([[0.2, 0.6, 0.5]])

    def run(weights, phase=None):
        return roll(Policy(inputs, rest, (Layer(*weights[:2]), Layer(*weights[2:]))), loss, x, steps, phase)

    found = 0.0
    for phase in np.arange(0.005, 1, 0.01):
        outcomes = run(weights, phase)
        hidden = np.sin(outcomes.features @ weights[0].T + weights[1])
        found += outcomes.sizes[0] * (outcomes.seeds * hidden).sum(0) / SAMPLES / 100
    assert outcomes.when[0] > 4
    for unit, nudge in enumerate(1e-3 * np.eye(8, dtype=np.float32)):
        lower, higher = (
            -np.arctan(run([*weights[:2], weights[2] + way, weights[3]]).least[0]) for way in (-nudge, nudge)
        )
        assert found[unit] == pytest.approx((higher - lower) / 2e-3, abs=0.01 * abs(found).max())


@pytest.mark.parametrize("error", [0.0, 0.3])
def test_v_ends_the_check_only_above_every_doomed_state(error, rng):
    cbf = safegym.load_cbf("DoubleIntegrator1D")
    with torch.no_grad():
        cbf.layers[-1].bias -= error
    x = cbf.system.region.sample(200_000, rng)
    level = levels.safe_level(cbf.frozen(), x[:20_000], rng)
    p, v = x.T
    doomed = x[abs(p + v * abs(v) / (2 * cbf.system.control_set.high[0])) > 1]
    highest = float(cbf(torch.tensor(doomed)).detach().max())
    assert highest < level < 2 * max(highest, 0) + 0.2 * cbf.scale
    assert (highest > 0.1 * cbf.scale) == bool(error)

    cbf.tuning = cbf.tuning.but(certain=level)
    assert not SafetyFilter(cbf).admits(doomed).any()


@pytest.mark.parametrize("name", ["DubinsCar", "DoubleIntegrator2D"])
def test_a_robot_that_aims_at_the_obstacles_very_centre_is_never_unsafe(name, rng):
    """A smooth backup cannot choose a side there."""
    safety, distance = SafetyFilter(name), rng.uniform(1.2, 4, 300)
    x = np.zeros((300, len(safety.system.states)))
    x[:, 0], x[:, 1] = -distance, rng.choice([-1, 1], 300) * 10 ** rng.uniform(-6, -1, 300)
    x[:, 2] = 0.0 if name == "DubinsCar" else 2.0
    x = x[safety.admits(x)]
    assert len(x) > 100
    for _ in range(100):
        control, status, _ = safety(x, np.zeros((len(x), len(safety.system.controls))))
        assert (status != FilterStatus.UNSAFE).all()
        x = safety.predict(x, control)
        assert safety.system.c(x).min() > 0


def test_a_file_keeps_the_backup(sled_cbf, tmp_path, rng):
    sled_cbf.save(tmp_path / "cbf")
    loaded = safegym.load_cbf(tmp_path / "cbf", system=Sled())
    assert (loaded.policy.rest, loaded.policy.inputs) == (sled_cbf.policy.rest, sled_cbf.policy.inputs)
    np.testing.assert_equal(loaded.policy.layers, sled_cbf.policy.layers)


def test_cbfs_with_and_without_a_learned_backup_work_together(rng):
    learned = safegym.load_cbf("DoubleIntegrator1D").frozen()
    safety = SafetyFilter([learned, dataclasses.replace(learned, policy=None)])
    x = np.array([[0.0, 0.0], [0.5, 0.6], [-0.5, -0.6]])
    for _ in range(150):
        control, status, _ = safety(x, [[0.5], [0.5], [-0.5]])
        x = safety.predict(x, control)
        assert (status != FilterStatus.UNSAFE).all()
    assert (abs(x[:, 0]) > 0.9).all()
    assert (abs(x[:, 0]) < 1).all()
