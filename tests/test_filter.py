"""`SafetyFilter` on its own: statuses, closed loops and refusals."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from robots import QUICK, DiffDrive

import safegym
from safegym import FilterStatus, SafetyFilter
from safegym.agents.hostile import Adversary, random_controls
from safegym.evaluation.closed_loop import Mismatch, run_episodes, stress
from safegym.filters import decision, general, solve_qp
from safegym.systems import registry
from safegym.systems.constraints import Circle


def admitted_states(safety, count, rng):
    x = safety.system.region.sample(count, rng)
    return x[safety.admits(x)]


@pytest.mark.parametrize("name", registry.NAMES)
def test_every_shipped_filter_holds_against_hostile_agents(name):
    result = stress(SafetyFilter(name), 9, np.random.default_rng(12), steps=100)
    assert result.holds
    assert result.passing_share > 0.3


def test_the_same_agents_crash_through_the_plain_qp_with_no_margin(rng):
    safety = SafetyFilter("CartPole", verify=False, margin=0, alpha=25)
    starts = admitted_states(safety, 200, rng)
    assert run_episodes(safety, Adversary(safety.cbf), starts, 200, Mismatch(), rng)[0].mean() > 0.1


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("asked", [0.5, -0.5])
def test_a_doomed_state_gets_full_braking_and_unsafe(verify, asked):
    safety = SafetyFilter("DoubleIntegrator1D", dt=0.05, verify=verify)
    control, status, value = safety([0.95, 1.4], [asked])
    assert (control.tolist(), status) == ([-0.5], FilterStatus.UNSAFE)
    assert value < 0
    assert safety.admits([0.95, 1.4]) is False


def test_only_truly_safe_states_are_admitted_and_nearly_all_of_them(rng):
    p, v = rng.uniform(-1.5, 1.5, (2, 20_000))
    safe = (abs(p) <= 1) & (abs(p + v * abs(v)) <= 1)
    admitted = SafetyFilter("DoubleIntegrator1D").admits(np.c_[p, v])
    assert not (admitted & ~safe).any()
    assert admitted.sum() > 0.93 * safe.sum()


@pytest.mark.parametrize("name", ["InvertedPendulum", "LandingRocket"])
def test_statuses_keep_their_word_and_a_batch_equals_single_calls(name, rng):
    safety = SafetyFilter(name)
    x, u = safety.system.region.sample(1500, rng), random_controls(safety.system, 1500, rng)
    controls, statuses, values = safety(x, u)
    admitted, limits = safety.admits(x), safety.system.control_set
    np.testing.assert_array_equal(statuses == FilterStatus.UNSAFE, ~admitted)
    np.testing.assert_array_equal((statuses == FilterStatus.PASSED)[admitted], (controls == u).all(1)[admitted])
    assert ((limits.low <= controls) & (controls <= limits.high)).all()
    np.testing.assert_allclose(values, safegym.CBF.thawed(safety.cbf)(torch.tensor(x)).detach(), atol=1e-4)
    for row in range(0, 1500, 15):
        np.testing.assert_equal(tuple(safety(x[row], u[row])), (controls[row], statuses[row], values[row]))


@given(st.integers(0, 10**6), st.integers(1, 6), st.sampled_from([1.0, 1e-12, 0.0]))
def test_the_compiled_projection_is_solve_qp(seed, count, size):
    rng = np.random.default_rng(seed)
    u, a, b = rng.uniform(-1, 1, count), size * rng.normal(size=count) * (rng.random(count) > 0.2), size * rng.normal()
    control = u.copy()
    feasible = decision._project.py_func(np.outer([-1.0, 1.0], np.ones(count)), a, b, control)
    np.testing.assert_allclose(
        control, solve_qp(*(torch.tensor(part) for part in (u, a, np.array(b))), -1, 1), atol=1e-9
    )
    assert feasible == (abs(a).sum() + b >= 0)


def test_an_out_of_range_control_is_clipped_and_reported():
    control, status, _ = SafetyFilter("DubinsCar")([3.0, 3.0, 0.0], [9.0])
    assert (control.tolist(), status) == ([0.5], FilterStatus.CORRECTED)


def test_outside_the_domain_only_a_rollout_admits():
    far, hurtling = [6.0, 0.0, 1.0, 0.0], [-9.0, 0.0, 12.0, 0.0]
    assert SafetyFilter("DoubleIntegrator2D").admits([far, hurtling]).tolist() == [True, False]
    assert SafetyFilter("DoubleIntegrator2D", verify=False)(far, [0, 0]).status == FilterStatus.UNSAFE


@pytest.mark.parametrize(
    ("x", "u", "message"),
    [
        ([np.nan, 0], [0], "state is not finite: p=nan"),
        ([0, 0], [np.inf], "control is not finite"),
        ([[0, 0], [0, np.nan]], [[0], [0]], "state is not finite"),
        ([[0, 0], [0, 0]], [[0], [np.nan]], "control is not finite"),
        ([0, 0, 0], [0], "2 components"),
        ([0, 0], [0, 0], r"must have shape \(1,\)"),
        ([[0, 0], [0, 0]], [0], r"must have shape \(2, 1\)"),
    ],
)
def test_bad_input_is_refused(x, u, message):
    with pytest.raises(ValueError, match=message):
        SafetyFilter("DoubleIntegrator1D")(x, u)


def test_a_zero_quaternion_is_refused():
    with pytest.raises(ValueError, match="quaternion"):
        SafetyFilter("Quadrotor")(np.r_[2.0, np.zeros(12)], [10, 0, 0, 0])


@pytest.mark.parametrize(("dt", "message"), [(1.0, "too long"), (1e-6, "too short"), (0, "positive")])
def test_a_period_that_cannot_be_served_is_refused(dt, message):
    with pytest.raises(ValueError, match=message):
        SafetyFilter("InvertedPendulum", dt)


def test_a_cbf_that_failed_its_test_is_refused_unless_forced():
    cbf = safegym.load_cbf("DubinsCar")
    cbf.tuning = cbf.tuning.but(holds=False)
    with pytest.raises(ValueError, match="did not hold"):
        SafetyFilter(cbf)
    assert SafetyFilter(cbf, force=True).admits([3.0, 0.0, 0.0])


def test_copies_decide_alike():
    safety = SafetyFilter("DoubleIntegrator1D", margin=0.2)
    for other in (copy.deepcopy(safety), pickle.loads(pickle.dumps(safety))):
        np.testing.assert_equal(tuple(other([0.5, 0.4], [0.5])), tuple(safety([0.5, 0.4], [0.5])))


def test_a_polytope_is_never_left_and_the_filter_holds(diff_drive_cbf, rng):
    safety = SafetyFilter(diff_drive_cbf)
    x = safety.system.region.sample(500, rng)
    speed, turn = safety(x, rng.uniform(-5, 5, (500, 2))).control.T
    assert (abs(speed) + abs(turn) / 4 <= 1 + 1e-8).all()
    assert stress(safety, 12, rng).holds


def test_conflicting_rows_get_slack_and_the_limits_stay_hard():
    controls, wanted = safegym.make_system("DoubleIntegrator2D").control_set, np.tile([0.0, 0.7], (3, 1))
    rows = np.tile([[1.0, 0.0], [-1.0, 0.0]], (3, 1, 1))
    chosen, feasible = general.solve(controls, wanted, rows, np.array([[-0.2, 0.6], [-0.8, 0.4], [-5.0, 9.0]]))
    assert feasible.tolist() == [True, False, False]
    np.testing.assert_allclose(chosen, [[0.2, 0.7], [0.6, 0.7], [1.0, 0.7]], atol=1e-3)


def test_two_cbfs_keep_a_robot_off_both_obstacles(diff_drive_cbf):
    other = DiffDrive(constraints=[Circle((1.2, 0.0), 0.3)])
    safety = SafetyFilter([diff_drive_cbf, safegym.VertexCBFTrainer(other, progress=False, **QUICK).fit()])
    for start, obstacle, radius in (([0.7, -1.0, 2.2], (0, 0), 0.5), ([1.2, -1.0, np.pi / 2], (1.2, 0), 0.3)):
        env, statuses, gaps = safegym.SystemEnv(DiffDrive(), dt=safety.dt), [], []
        env.reset(options={"state": start})
        for _ in range(100):
            control, status, _ = safety(env.state, [1.0, 0.0])
            env.step(env.to_action(control))
            statuses.append(status)
            gaps.append(np.linalg.norm(env.state[:2] - obstacle) - radius)
        assert 0 < min(gaps) < 0.3
        assert FilterStatus.CORRECTED in statuses


def test_cbfs_for_different_plants_cannot_be_combined():
    with pytest.raises(ValueError, match="need one plant"):
        SafetyFilter(["DoubleIntegrator1D", "VerticalDrone2D"])


def test_among_takes_any_number_of_states():
    safety, behind, ahead = SafetyFilter("RelativeUnicycle", alpha=4.0), [-3.5, 0, np.pi, 1, 1], [2.2, 0.2, 0, 1.4, 0]
    assert safety.among(np.empty((0, 5)), [1.0, 0.0]).status == FilterStatus.PASSED
    alone, together = safety(ahead, [1.0, 0.0]), safety.among([behind, ahead], [1.0, 0.0])
    assert together.status == alone.status == FilterStatus.CORRECTED
    np.testing.assert_allclose(together.control, alone.control, atol=1e-6)


def test_predict_is_one_period_of_the_plant():
    np.testing.assert_allclose(SafetyFilter("DoubleIntegrator1D", 0.1).predict([0.0, 0.4], [0.5]), [0.0425, 0.45])


def test_threads_can_share_one_filter(rng):
    safety = SafetyFilter("LandingRocket")
    x = safety.system.region.sample(2000, rng)
    x = x[safety.admits(x)]
    u = random_controls(safety.system, len(x), rng)
    with ThreadPoolExecutor(4) as pool:
        controls = [result.control for result in pool.map(safety, x, u)]
    np.testing.assert_array_equal(controls, safety(x, u).control)


def test_among_acts_earlier_unless_alpha_is_given():
    head_on, behind, onwards = [3.9, 0.9, np.pi, 1.0, 1.0], [-3.9, 0.0, np.pi, 1.0, 1.0], [1.0, 0.0]
    safety = SafetyFilter("RelativeUnicycle")
    given = SafetyFilter("RelativeUnicycle", alpha=safety.tunings[0].alpha)
    usual = safety(head_on, onwards).control
    for states in ([head_on], [head_on, behind]):
        assert given.among(states, onwards).control == pytest.approx(usual, abs=1e-6)
        early = safety.among(states, onwards).control
        assert safety.values(safety.predict(head_on, early)) > safety.values(safety.predict(head_on, usual))
