"""Several barriers at once: a list of CBFs, and one CBF among several states."""

import numpy as np
import pytest
from robots import QUICK, DiffDrive, Sled

import safegym
from safegym import FilterStatus, SafetyFilter
from safegym.agents.hostile import RandomAgent, random_controls
from safegym.systems.constraints import Circle, Interval


class Left(Sled):
    def constraint(self, x):
        return x.p + 1


class Right(Sled):
    def constraint(self, x):
        return 1 - x.p


@pytest.fixture(scope="module")
def walls(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("walls") / "cbf.safetensors" for _ in range(2)]
    for system, path in zip((Left(), Right()), paths, strict=True):
        safegym.VertexCBFTrainer(system, progress=False, **QUICK).fit().save(path)
    return paths


@pytest.mark.parametrize("system", [Left(), Right(), Sled()], ids=lambda system: system.name)
def test_files_for_two_constraints_on_one_plant_keep_both(walls, system, rng):
    safety, agent = SafetyFilter(walls, system=system), RandomAgent(system, rng, 60, vertices=True)
    x = system.region.sample(200, rng)
    x, reached = x[safety.admits(x)], []
    for _ in range(200):
        control, status, _ = safety(x, agent(x))
        assert (status != FilterStatus.UNSAFE).all()
        x = safety.predict(x, control)
        reached += [x[:, 0].min(), x[:, 0].max()]
    assert -1 < min(reached) < -0.7 < 0.7 < max(reached) < 1


def test_files_that_differ_by_parameters_load_under_one_system(sled_cbf, tmp_path):
    narrow = Sled(constraints=[Interval("p", -0.5, 2)])
    safegym.CBF(narrow, [8], 1.0, sled_cbf.tuning).save(tmp_path / "narrow")
    sled_cbf.save(tmp_path / "wide")
    cbfs = SafetyFilter([tmp_path / "wide", tmp_path / "narrow"], system=Sled()).cbfs
    assert [cbf.system.c([-0.75, 0.0]) for cbf in cbfs] == [0.25, -0.25]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"constraints": [Circle((-1.5, 1.5), 1.0)]}, "do not cover"),
        ({"constraints": [Circle((0, 0), 1.0), Circle((2.71, -3.14), 0.002)]}, "do not cover.*px=2.7"),
        ({"enclosed": True}, "do not cover"),
    ],
)
def test_cbfs_that_leave_part_of_the_envs_constraint_open_are_refused(params, message):
    env = safegym.SystemEnv("DoubleIntegrator2D", params=params)
    with pytest.raises(ValueError, match=message):
        safegym.CBFSafetyWrapper(env, cbf=["DoubleIntegrator2D"] * 2)


def test_cbfs_for_a_larger_obstacle_cover_a_smaller_one():
    system = safegym.make_system("DoubleIntegrator2D", {"constraints": [Circle((0.2, 0.0), 0.8)]})
    assert not SafetyFilter(["DoubleIntegrator2D"] * 2, system=system).admits([-0.9, 0.0, 0.0, 0.0])


def test_cbfs_for_another_plant_or_saturation_cannot_be_combined():
    with pytest.raises(ValueError, match="need one plant"):
        SafetyFilter(["DoubleIntegrator1D", "VerticalDrone2D"])
    with pytest.raises(ValueError, match="saturation"):
        SafetyFilter(["CartPole"] * 2, system=safegym.make_system("CartPole", {"saturate": False}))


@pytest.mark.parametrize("name", ["CartPole", "LandingRocket"])
def test_a_cbf_listed_twice_is_the_same_as_once(name, rng):
    once, twice = SafetyFilter(name), SafetyFilter([name, name])
    x, u = once.system.region.sample(1000, rng), random_controls(once.system, 1000, rng)
    np.testing.assert_array_equal(twice.admits(x), once.admits(x))
    np.testing.assert_equal(tuple(twice(x, u)), tuple(once(x, u)))


def test_two_cbfs_keep_a_robot_off_both_obstacles(diff_drive_cbf):
    other = DiffDrive(constraints=[Circle((1.2, 0.0), 0.3)])
    safety = SafetyFilter([diff_drive_cbf, safegym.VertexCBFTrainer(other, progress=False, **QUICK).fit()])
    for x, obstacle, radius in (([0.7, -1.0, 2.2], (0, 0), 0.5), ([1.2, -1.0, np.pi / 2], (1.2, 0), 0.3)):
        statuses, gaps = [], []
        for _ in range(100):
            control, status, _ = safety(x, [1.0, 0.0])
            x = safety.predict(x, control)
            statuses.append(status)
            gaps.append(np.linalg.norm(x[:2] - obstacle) - radius)
        assert 0 < min(gaps) < 0.3
        assert FilterStatus.CORRECTED in statuses


def test_among_takes_any_number_of_states():
    safety, behind, ahead = SafetyFilter("RelativeUnicycle", alpha=4.0), [-3.5, 0, np.pi, 1, 1], [2.2, 0.2, 0, 1.4, 0]
    for nobody in ([], np.empty((0, 5))):
        assert safety.among(nobody, [1.0, 0.0]).status == FilterStatus.PASSED
        assert safety.among(nobody, [3.0, 0.0]).control.tolist() == [1.0, 0.0]
    alone = safety(ahead, [1.0, 0.0])
    for crowd in ([behind, ahead], [behind] * 700 + [ahead]):
        together = safety.among(crowd, [1.0, 0.0])
        assert together.status == alone.status == FilterStatus.CORRECTED
        np.testing.assert_allclose(together.control, alone.control, atol=1e-6)


def test_among_is_unsafe_where_each_obstacle_alone_can_be_avoided_but_not_both():
    safety = SafetyFilter("DoubleIntegrator1D")
    must_brake, must_speed_up = [0.2, 0.8], [-0.2, -0.8]
    assert safety.admits([must_brake, must_speed_up]).all()
    wary, x = SafetyFilter("DoubleIntegrator1D", alpha=5 / safety.tunings[0].horizon), [must_brake, must_speed_up]
    assert wary.among(x, [0.0]).status == FilterStatus.UNSAFE
    # With the usual gain the conflict shows later, but before either wall is reached.
    while (result := safety.among(x, [0.0])).status != FilterStatus.UNSAFE:
        x = safety.predict(x, [result.control] * 2)
        assert safety.system.c(x).min() > 0


def test_among_acts_as_for_one_state_and_earlier_with_a_lower_alpha():
    head_on, behind, onwards = [3.9, 0.9, np.pi, 1.0, 1.0], [-3.9, 0.0, np.pi, 1.0, 1.0], [1.0, 0.0]
    safety = SafetyFilter("RelativeUnicycle")
    wary = SafetyFilter("RelativeUnicycle", alpha=5 / safety.tunings[0].horizon)
    usual = safety(head_on, onwards).control
    for states in ([head_on], [head_on, behind]):
        assert safety.among(states, onwards).control == pytest.approx(usual, abs=1e-6)
        early = wary.among(states, onwards).control
        assert safety.values(safety.predict(head_on, early)) > safety.values(safety.predict(head_on, usual))
