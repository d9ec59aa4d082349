"""`SafetyFilter` on its own: statuses, closed loops and refusals."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import safegym
from safegym import FilterStatus, SafetyFilter
from safegym.agents.hostile import Adversary, random_controls
from safegym.evaluation.closed_loop import Mismatch, run_episodes, stress
from safegym.math import sin
from safegym.systems import registry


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
    assert (statuses[admitted] != FilterStatus.UNSAFE).all()
    checked = statuses != FilterStatus.UNSAFE
    assert safety.admits(safety.predict(x, controls))[statuses < FilterStatus.BACKUP].all()
    assert safety.system.c(safety.predict(x, controls))[checked].min() > 0
    assert 0.2 < checked.mean() < 0.4
    np.testing.assert_array_equal((statuses == FilterStatus.PASSED)[admitted], (controls == u).all(1)[admitted])
    assert ((limits.low <= controls) & (controls <= limits.high)).all()
    np.testing.assert_allclose(values, safegym.CBF.thawed(safety.cbf)(torch.tensor(x)).detach(), atol=1e-4)
    for row in range(0, 1500, 15):
        np.testing.assert_equal(tuple(safety(x[row], u[row])), (controls[row], statuses[row], values[row]))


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


def test_predict_moves_a_control_beyond_the_limits_as_the_env_does(diff_drive_cbf):
    for safety in (SafetyFilter("DubinsCar"), SafetyFilter(diff_drive_cbf)):
        env, wild = safegym.SystemEnv(safety.system, normalize_actions=False), [100.0] * len(safety.system.controls)
        env.reset(options={"state": [1.5, 1.0, 0.3]})
        env.step(wild)
        np.testing.assert_allclose(safety.predict([1.5, 1.0, 0.3], wild), env.state, atol=1e-12)


def test_the_backup_brakes_where_the_qp_would_let_the_mass_hit_the_wall():
    lax = {"alpha": 1000.0, "margin": 0.0}
    x, plain, checked = (
        np.array([0.0, 0.0]),
        *(SafetyFilter("DoubleIntegrator1D", verify=v, **lax) for v in (False, True)),
    )
    statuses = []
    for _ in range(200):
        control, status, _ = checked(x, [0.5])
        if status == FilterStatus.BACKUP:
            assert control[0] < plain(x, [0.5]).control[0]
            p, v = checked.predict(x, plain(x, [0.5]).control)
            assert p + v**2 / (2 * 0.94 * 0.5) > 0.98
        statuses.append(status)
        x = checked.predict(x, control)
        assert abs(x[0] + x[1] * abs(x[1])) < 1
    assert statuses.count(FilterStatus.BACKUP) >= 3
    assert FilterStatus.UNSAFE not in statuses


@pytest.mark.parametrize("setting", ["clearance", "margin"])
def test_a_margin_above_every_c_is_refused(setting):
    with pytest.raises(ValueError, match=f"{setting}=3 leaves no state.*at most 1"):
        SafetyFilter("DoubleIntegrator1D", **{setting: 3.0})


class Pendulum(safegym.System):
    states = (safegym.State.angle("theta"), safegym.State("omega", -3, 3))
    controls = (safegym.Control("torque", -2, 2),)

    def dynamics(self, x, u):
        return x.omega, 15 * sin(x.theta) - 0.1 * x.theta + 3 * u.torque

    def constraint(self, x):
        return 0.3 - abs(x.theta)


@pytest.mark.parametrize("turns", [1, -3])
def test_whole_turns_change_no_answer(turns, rng):
    system = Pendulum()
    cbf = safegym.CBF(system, [16], 0.05, safegym.load_cbf("InvertedPendulum").tuning.untested())
    cbf.initialise(torch.Generator().manual_seed(0), 1.0)
    safety, env, layer = SafetyFilter(cbf), safegym.SystemEnv(system), safegym.CBFLayer(cbf.double())
    x, u = rng.uniform(-0.5, 0.5, (200, 2)), rng.uniform(-2, 2, (200, 1))
    answers = [
        system.c,
        system.f,
        safety.values,
        lambda x: safety.predict(x, u),
        lambda x: SafetyFilter(cbf, verify=False)(x, u).control,
        lambda x: safety.among(x[:3], u[0]).value,
        lambda x: layer(torch.tensor(x), torch.tensor(u)).detach(),
        lambda x: env.reset(options={"state": x[0]})[0],
    ]
    turned = x + np.array([2 * np.pi * turns, 0])
    for answer in answers:
        np.testing.assert_allclose(answer(turned), answer(x), atol=1e-4)
    assert not safety.admits(turned)[abs(x[:, 0]) > 0.3].any()


def test_nothing_compiles_after_construction(diff_drive_cbf, tmp_path):
    diff_drive_cbf.save(tmp_path / "cbf")
    program = f"""if True:
        import numpy as np, safegym, robots
        from safegym.codegen import cache
        walkers = safegym.SafetyFilter("RelativeUnicycle")
        polytope = safegym.SafetyFilter({str(tmp_path / "cbf")!r}, system=robots.DiffDrive())
        cache.name_for = None
        for safety in (walkers, polytope):
            x = safety.system.region.spread(300)
            x.flags.writeable = False
            u = np.ones((300, 2), np.float32)
            safety(x[0], u[0]), safety.predict(x, u), safety.values(x), safety.admits(x), safety.among(x, u[0])
            print(safety(x, u).status.max())"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=Path(__file__).parent)
    assert result.stdout.split() == ["3", "3"], result.stderr


@pytest.mark.parametrize("h", [None, lambda x: x.px**2 + x.py**2 - 1], ids=["learned", "hand-written"])
def test_a_pedestrian_who_arrives_after_the_horizon_is_still_avoided(h, rng):
    safety = SafetyFilter(safegym.Barrier("RelativeUnicycle", h) if h else "RelativeUnicycle")
    # Close ahead, and so slow that a stopped robot is reached only after many seconds.
    x = rng.uniform([1.05, -0.1, 2.9, 0, 0.002], [1.5, 0.1, 3.38, 0.2, 0.03], (400, 5))
    x = x[safety.admits(x)]
    assert len(x) > 50
    for _ in range(400):
        result = safety(x, np.tile([1.0, 0.0], (len(x), 1)))
        x = safety.predict(x, result.control)
        assert (result.status != FilterStatus.UNSAFE).all()
        assert (safety.system.c(x) > 0).all()
