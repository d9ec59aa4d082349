"""Hand-written barriers and grids: their QP against closed forms and daqp, and their safety against NumPy rollouts."""

import dataclasses
import functools
import json
import multiprocessing
import pickle

import daqp
import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from robots import QUICK, DiffDrive, Sled

import safegym
from safegym import Barrier, CBFLayer, FilterStatus, SafetyFilter
from safegym.cbf import barriers
from safegym.commands.main import main
from safegym.math import cos, exp, log, maximum, minimum, sin, sqrt
from safegym.training import config
from safegym.training.grid import GridSolution

LINE = safegym.make_system("DoubleIntegrator1D")
DT, BRAKING = 0.05, 0.5


def room_to_brake(x):
    return minimum(1 - x.p - maximum(x.v, 0) ** 2, 1 + x.p - minimum(x.v, 0) ** 2)


INVALID = {
    "relative degree 2": lambda x: 1 - abs(x.p),
    "positive beyond the wall": lambda x: 4 - x.p**2 - x.v**2,
    "ignores the limits": lambda x: 1 - abs(x.p + x.v * abs(x.v) / 20),
    "sign error": lambda x: 1 - x.p + x.v * abs(x.v),
    "pushes at the wall": lambda x: x.p + x.v - 0.5,
    "NaN beyond the wall": lambda x: sqrt(1 - x.p**2) - x.v / 5,
    "overflows": lambda x: exp(400 * (x.v + x.p / 9)) / 1e30,
    "creeps through the wall": lambda x: 0.02 - abs(x.v - 0.03),
    "constant": lambda x: 1,
}


def furthest(safety, x, agent, steps, push=lambda x: 0.0):
    """The greatest |p| of exact double integrators under the filter, and whether any step was UNSAFE."""
    loop, reach, was_unsafe = safegym.ControlLoop(safety, len(x)), 0.0, False
    for step in range(steps):
        u, status, value = loop(x, agent(step))
        assert np.isfinite(u).all() and np.isfinite(value).all()
        a = u[:, 0] + push(x)
        x = x + DT * np.c_[x[:, 1] + DT * a / 2, a]
        reach, was_unsafe = max(reach, abs(x[:, 0]).max()), was_unsafe or (status == FilterStatus.UNSAFE).any()
    return reach, was_unsafe


def under_attack(safety, rng, steps=300, **plant):
    x = safety.system.region.sample(400, rng)
    x = x[safety.admits(x)][:24]
    assert len(x)
    held = rng.choice([-BRAKING, 0.0, BRAKING], (steps // 100 + 1, len(x), 1))
    return furthest(safety, x, lambda step: held[step // 100], steps, **plant)


@pytest.fixture
def _quick_fits(monkeypatch):
    start = safegym.VertexCBFTrainer.__init__
    monkeypatch.setattr(
        safegym.VertexCBFTrainer, "__init__", lambda self, *a, **k: start(self, *a, **config.merged(k, QUICK))
    )


@pytest.fixture(scope="module")
def grid():
    return GridSolution(LINE, 5.0, 101, alpha=2.0)


def test_the_plain_filter_and_the_layer_solve_the_textbook_qp(rng):
    system, alpha = safegym.make_system("DoubleIntegrator2D"), 3.0
    barrier = Barrier(system, lambda x: x.px**2 + x.py**2 - 1 + 2 * (x.px * x.vx + x.py * x.vy), alpha=alpha)
    x, wanted = system.region.sample(1500, rng), rng.uniform(-1, 1, (1500, 2))
    p, v = x[:, :2], x[:, 2:]
    h = (p * p + 2 * p * v).sum(1) - 1
    a, b = 2 * p, (2 * p * v + 2 * v * v).sum(1) + alpha * h
    # A long period must not change a textbook's alpha.
    control, status, value = SafetyFilter(barrier, 0.5, verify=False)(x, wanted)
    np.testing.assert_allclose(value, h, atol=1e-12)
    is_feasible = abs(a).sum(1) + b >= 0
    np.testing.assert_array_equal(status == FilterStatus.UNSAFE, ~is_feasible | (h <= 0))
    for i in np.flatnonzero(is_feasible):
        best = daqp.solve(np.eye(2), -wanted[i], a[i : i + 1], np.array([1, 1, 1e30]), np.array([-1, -1, -b[i]]))[0]
        np.testing.assert_allclose(control[i], best, atol=1e-5)
    assert (control != wanted)[is_feasible].any(1).sum() > 50
    np.testing.assert_allclose(CBFLayer(barrier)(torch.tensor(x), torch.tensor(wanted)), control, atol=1e-8)


def test_the_layers_gradients_match_finite_differences(grid):
    for barrier in (Barrier(LINE, room_to_brake), grid):
        x, u = torch.tensor([[0.407, 0.603]], dtype=float, requires_grad=True), torch.tensor([[0.4]], dtype=float)
        assert -0.5 < CBFLayer(barrier)(x, u) < 0.3
        assert torch.autograd.gradcheck(CBFLayer(barrier), (x, u.requires_grad_()))


def test_a_polytope_and_an_angle(rng):
    system = DiffDrive()
    barrier = Barrier(system, lambda x: x.px + 0.3 * x.heading + 1, alpha=0.2)
    x, wanted = system.region.sample(50, rng), rng.uniform(-1, 1, (50, 2)) * [1, 4]
    control, status, value = SafetyFilter(barrier, verify=False)(x + np.array([0, 0, 2 * np.pi]), wanted)
    np.testing.assert_allclose(value, x[:, 0] + 0.3 * x[:, 2] + 1, atol=1e-12)
    slack = np.cos(x[:, 2]) * control[:, 0] + 0.3 * control[:, 1] + 0.2 * value
    assert slack[status != FilterStatus.UNSAFE].min() == pytest.approx(0, abs=1e-7)
    assert (abs(control) @ [1, 0.25]).max() <= 1 + 1e-9


def test_declared_errors_enter_the_inequality_at_their_worst(rng):
    system = Sled(uncertainty={"disturbance": {"v": 0.1}, "parameters": {"mass": (1.0, 2.0)}})
    barrier, x = Barrier(system, lambda x: 1 - x.p - x.v), system.region.sample(20, rng)
    _, drift, gains = barriers.lie(barriers.compile_barrier(barrier), x, 1)
    np.testing.assert_allclose(drift - 0.5 * gains[:, 0], -x[:, 1] - 0.1 + 0.5 / 2)
    np.testing.assert_allclose(drift + 0.5 * gains[:, 0], -x[:, 1] - 0.1 - 0.5 / 1)
    wanted = np.full((20, 1), 0.5)
    expected = SafetyFilter(barrier, verify=False)(x, wanted).control
    np.testing.assert_allclose(CBFLayer(barrier)(torch.tensor(x), torch.tensor(wanted)), expected, atol=1e-9)


def test_a_lagging_actuator_is_read_by_name_and_left_out_of_unpacking():
    def h(x):
        p, v = x
        return 1 - p - v - x.force_actuator

    safety = SafetyFilter(Barrier(Sled(uncertainty={"lag": 0.1}), h), verify=False)
    assert safety.values([0.2, 0.3], actuators=[0.4]) == pytest.approx(0.1)


@pytest.mark.parametrize("name", INVALID)
def test_an_invalid_barrier_fails_alone_and_is_safe_under_the_check(name, rng):
    barrier, steps = Barrier(LINE, INVALID[name]), 1500 if name.startswith("creeps") else 300
    start, pushing = np.array([[0.0, 0.03]]), lambda step: np.array([[BRAKING]])
    plain = SafetyFilter(barrier, verify=False)
    assert max(furthest(plain, start, lambda step, s=s: s * pushing(step), steps)[0] for s in (1, -1)) > 1
    reach, was_unsafe = under_attack(SafetyFilter(barrier), rng, steps)
    assert 0.8 < reach < 1 and not was_unsafe


@settings(max_examples=8)
@given(st.lists(st.integers(-30, 30), min_size=5, max_size=5), st.sampled_from([sin, abs, sqrt, log, exp]))
def test_any_barrier_is_safe_or_refused(numbers, shape):
    a, b, c, d, e = (number / 10 for number in numbers)
    try:
        barrier = Barrier(LINE, lambda x: a + b * x.v * cos(x.p) + shape(c * x.p + d * x.v + e), alpha=1 + 9 * abs(a))
    except ValueError as error:
        assert "not finite" in str(error) or "check its sign" in str(error)
        return
    reach, was_unsafe = under_attack(SafetyFilter(barrier), np.random.default_rng(0), 150)
    assert reach < 1 and not was_unsafe


def test_what_is_admitted_owes_nothing_to_h_and_can_truly_stop(rng):
    x = LINE.region.sample(3000, rng)
    first, second = (SafetyFilter(Barrier(LINE, h)).admits(x) for h in (room_to_brake, INVALID["overflows"]))
    can_stop = (abs(x[:, 0]) < 1) & (abs(x[:, 0] + x[:, 1] * abs(x[:, 1]) / (2 * BRAKING)) < 1)
    np.testing.assert_array_equal(first, second)
    assert can_stop[first].all() and first.sum() > 0.9 * can_stop.sum()


@pytest.mark.usefixtures("_quick_fits")
def test_a_backup_is_learned_for_a_plant_with_errors_and_travels_with_the_barrier(rng, monkeypatch):
    barrier = Barrier(Sled(uncertainty={"disturbance": {"v": 0.1}}), INVALID["positive beyond the wall"])
    SafetyFilter(barrier)
    monkeypatch.setattr(safegym.VertexCBFTrainer, "__init__", None)
    safety = SafetyFilter(pickle.loads(pickle.dumps(barrier)))
    reach, _ = under_attack(safety, rng, 200, push=lambda x: 0.1 * np.sign(x[:, 0] + x[:, 1]))
    assert 0.7 < reach < 1
    explanation = safety.explain([0.6, 0.5], [0.5])
    assert explanation.control == safety([0.6, 0.5], [0.5]).control
    assert explanation.refused.path[1, 1] > 0.5 + DT * (explanation.refused.control[0] + 0.1)


def test_a_given_or_listed_cbf_lends_its_backup(sled_cbf, rng, monkeypatch):
    monkeypatch.setattr(safegym.VertexCBFTrainer, "__init__", None)
    h = INVALID["sign error"]
    for source in (Barrier(Sled(), h, backup=sled_cbf), [Barrier(Sled(), h), sled_cbf]):
        assert under_attack(SafetyFilter(source), rng)[0] < 1


def test_a_backup_that_cannot_hold_is_refused(sled_cbf):
    frozen = sled_cbf.frozen()
    # With no terminal set, this check looks one period ahead.
    policy = dataclasses.replace(frozen.policy, rest=None)
    blind = dataclasses.replace(frozen, policy=policy, tuning=frozen.tuning.but(horizon=DT, clearance=1e-3))
    with pytest.raises(ValueError, match=r"did not hold in closed loop.*violations"):
        SafetyFilter(Barrier(Sled(), room_to_brake, backup=blind))


def test_a_plant_with_no_safe_policy_is_refused():
    class Falling(Sled):
        def dynamics(self, x, u):
            return 0.1 + 0 * x.v, u.force

    with pytest.raises(ValueError, match=r"found no backup policy.*verify=False"):
        SafetyFilter(Barrier(Falling(), lambda x: 1 - x.p))


def test_a_list_keeps_every_inequality(rng):
    slow, x = Barrier(LINE, lambda x: 0.3 - x.v), np.array([[-0.5, 0.2]])
    members = [slow, "DoubleIntegrator1D", Barrier(LINE, lambda x: 0.3 + x.v)]
    assert SafetyFilter(members)(x, [[0.5]]).control == pytest.approx(0.1)
    assert SafetyFilter(members)(-x, [[-0.5]]).control == pytest.approx(-0.1)
    assert CBFLayer(members)(torch.tensor(x), torch.tensor([[0.5]])).item() == pytest.approx(0.1, abs=1e-4)


def test_a_grid_is_a_barrier(grid, rng):
    x = rng.uniform([0.2, 0.3], [0.7, 0.9], (200, 2))
    value, drift, gains = barriers.lie(barriers.compile_barrier(grid), x, 1)
    np.testing.assert_allclose(value, 1 - x[:, 0] - x[:, 1] ** 2, atol=0.01)
    np.testing.assert_allclose(np.c_[drift, gains], -x[:, 1:] * [1, 2], atol=0.08)
    x, wanted = 1.5 * LINE.region.sample(200, rng), rng.uniform(-0.5, 0.5, (200, 1))
    plain = SafetyFilter(pickle.loads(pickle.dumps(grid)), verify=False)(x, wanted).control
    np.testing.assert_allclose(CBFLayer(grid)(torch.tensor(x), torch.tensor(wanted)), plain, atol=1e-8)
    assert 0.9 < under_attack(SafetyFilter(grid), rng)[0] < 1


def wrapped(barrier):
    return safegym.CBFSafetyWrapper(gym.make("safegym/DoubleIntegrator1D-v0"), barrier)


def pushed_at_the_wall(make):
    env = make()
    env.reset(seed=0)
    for _ in range(150):
        *_, info = env.step(np.ones(env.action_space.shape, np.float32))
    return np.max(info["episode_cost"]), np.min(info["episode_interventions"])


def test_both_wrappers_and_a_spawned_worker():
    barrier = Barrier(LINE, INVALID["relative degree 2"])
    envs = gym.make_vec("safegym/DoubleIntegrator1D-v0", 3)
    cost, interventions = pushed_at_the_wall(lambda: safegym.VectorCBFSafetyWrapper(envs, barrier))
    assert cost == 0 < interventions
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        elsewhere = pool.apply(pushed_at_the_wall, [functools.partial(wrapped, barrier)])
    assert elsewhere == pushed_at_the_wall(lambda: wrapped(barrier)) and elsewhere[0] == 0 < elsewhere[1]


def test_the_commands_take_a_barrier_from_a_file(tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text(
        "import safegym\n"
        "class Wide(safegym.Barrier):\n"
        "    system = 'DoubleIntegrator1D'\n"
        "    def h(self, x):\n"
        "        return 1.25 - abs(x.p)\n"
        "wide = Wide()\n"
    )
    assert main(["evaluate", f"{file}:Wide", "--json", "--episodes", "9", "--samples", "500"]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert metrics["barrier"]["outside_constraint"] == pytest.approx(0.2, abs=0.01)
    assert metrics["barrier"]["violations"] > 0 and metrics["closed_loop"]["holds"]
    assert main(["plot", f"{file}:wide", "--out", str(tmp_path / "h.png")]) == 0
    assert (tmp_path / "h.png").stat().st_size > 10_000
    assert main(["rollout", "--env", "DoubleIntegrator1D", "--cbf", f"{file}:Wide", "--agent", "adversary"]) == 0
    assert "violations 0 of 1" in capsys.readouterr().out
    for arguments, cause in [
        ([f"{file}:Wid"], "unknown Barrier 'Wid'"),
        ([str(file)], "name the barrier too"),
        ([f"{file}:wide", "--set", "params.wall=0.5"], "another plant"),
    ]:
        assert main(["evaluate", *arguments]) == 2 and cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Barrier(LINE, lambda x: sqrt(0.5 - x.p)), "not finite at p"),
        (lambda: Barrier(LINE, lambda x: abs(x.p) - 1), "check its sign"),
        (lambda: Barrier(LINE, lambda x: 1 - x.q), "unknown component 'q'"),
        (lambda: Barrier(LINE, lambda x: min(x.p, x.v)), "branches on a state"),
        (lambda: Barrier(LINE, lambda x: [x.p, x.v]), "must be one number"),
        (lambda: Barrier(LINE), "must be given"),
        (lambda: Barrier(Sled, room_to_brake), "System instance"),
        (lambda: Barrier(LINE, room_to_brake, alpha=-1), "alpha"),
        (lambda: Barrier(LINE, room_to_brake, backup=safegym.load_cbf(LINE.name, maximal=True)), "no backup policy"),
        (lambda: Barrier(Sled(), room_to_brake, backup=LINE.name), "trained for DoubleIntegrator1D"),
        (lambda: SafetyFilter(Barrier(LINE, room_to_brake).frozen()), "give the Barrier itself"),
        (lambda: SafetyFilter(Barrier(LINE, room_to_brake), margin=2), "h is at most"),
        (lambda: SafetyFilter(Barrier("Rover", lambda x: 1)), "has a body"),
        (lambda: CBFLayer(Barrier(LINE, room_to_brake), trainable=True), "no weights"),
        (
            lambda: CBFLayer(Barrier(LINE, INVALID["NaN beyond the wall"]))(torch.tensor([1.2, 0]), torch.zeros(1)),
            "no finite slope at p",
        ),
    ],
)
def test_bad_input_is_refused_with_its_cause(make, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        make()
