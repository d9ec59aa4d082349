"""An explanation agrees with the real call, and its paths with plain NumPy."""

import dataclasses
import pickle

import numpy as np
import pytest
from robots import Sled

import safegym
from safegym import Barrier, ControlLoop, FilterStatus, Reason, SafetyFilter, Scene
from safegym.math import minimum, softmin
from safegym.rendering import palette, panel
from safegym.systems.constraints import Circle, Intersection, Interval, StateLimits
from safegym.systems.parts import least_part

LINE = safegym.make_system("DoubleIntegrator1D")
STATUSES = {
    FilterStatus.PASSED: {Reason.PASSED},
    FilterStatus.CORRECTED: {Reason.CLIPPED, Reason.INEQUALITY, Reason.REVISED},
    FilterStatus.BACKUP: {Reason.REFUSED, Reason.RESCUE},
    FilterStatus.UNSAFE: {Reason.NO_CONTROL, Reason.BREACH, Reason.INFEASIBLE, Reason.OUTSIDE},
}


def assert_agree(explanation, result):
    np.testing.assert_array_equal(explanation.control, result.control)
    assert (explanation.status, explanation.value) == (result.status, result.value)
    assert explanation.reason in STATUSES[result.status]
    assert str(explanation).startswith(result.status.name) and "nan" not in str(explanation)


def calls(safety, rng, count):
    """States of which half are at the edge of the admitted set, each with a control that may pass its limits."""
    x, limits = safety.system.region.sample(40 * count, rng), safety.system.control_set
    inside = x[safety.admits(x)]
    x = np.vstack([x[: count // 2], inside[safety.values(inside).argsort()[: count // 2]]])
    return zip(x, limits.middle + limits.half_range * rng.uniform(-1.2, 1.2, (len(x), len(limits.low))), strict=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: SafetyFilter("CartPole"),
        lambda: SafetyFilter("DubinsCar"),
        lambda: SafetyFilter("QuadrotorRoom"),
        lambda: SafetyFilter("CartPole", verify=False),
        lambda: SafetyFilter(safegym.load_cbf("InvertedPendulum", maximal=True)),
        lambda: SafetyFilter([Barrier(LINE, lambda x: 0.5 - x.v), LINE.name]),
    ],
)
def test_it_agrees_with_the_call_and_its_path_starts_with_that_control(make, rng):
    safety, reasons = make(), set()
    for x, u in calls(safety, rng, 60):
        explanation, result = safety.explain(x, u), safety(x, u)
        assert_agree(explanation, result)
        reasons.add(explanation.reason)
        for outlook in filter(None, (explanation, explanation.refused)):
            c = safety.system.c(outlook.path)
            assert outlook.clearance <= c[outlook is explanation.refused :].min() + 1e-9
            assert outlook.clearance == pytest.approx(c[round(outlook.when / safety.dt)], abs=0.1 * safety.cbf.scale)
            if len(outlook.path) > 1:
                np.testing.assert_allclose(outlook.path[1], safety.predict(x, outlook.control), atol=1e-9)
        if safety.verify:
            assert (explanation.refused is None) == (
                explanation.reason in (Reason.PASSED, Reason.CLIPPED, Reason.INEQUALITY)
            )
            assert explanation.clearance > 0 or result.status == FilterStatus.UNSAFE
    assert len(reasons) >= 2 + safety.verify


def test_each_reason_on_a_double_integrator():
    safety, lenient = SafetyFilter(Barrier(LINE, lambda x: 0.7 - x.v)), SafetyFilter(Barrier(LINE, lambda x: 1))
    assert safety.explain([0, 0], [0.1]).reason == Reason.PASSED
    assert safety.explain([0, 0], [-3]).reason == Reason.CLIPPED
    bent = safety.explain([-0.5, 0.5], [0.5])
    assert bent.reason == Reason.INEQUALITY and bent.control == pytest.approx(0.2) and "by 0.3" in bent.why

    turned = lenient.explain([-0.35, -0.78], [-0.5])
    assert (turned.reason, turned.binding, turned.refused.binding) == (Reason.REFUSED, "p >= -1", "p >= -1")
    braking = turned.control[0]
    assert turned.clearance == pytest.approx(0.65 - 0.78**2 / (2 * braking), abs=0.005)
    assert turned.when == pytest.approx(0.78 / braking, abs=0.1)
    assert turned.refused.control == -0.5 and turned.refused.clearance < 0 and "would violate p >= -1" in turned.why
    assert abs(turned.path[-1, 1]) < 0.3 and "terminal set" in turned.ending

    # Only the whole of the control range stops this one.
    assert lenient.explain([0.0, 0.99], [0.5]).reason == Reason.RESCUE
    lost = lenient.explain([0.5, 1.0], [0.5])
    assert lost.reason == Reason.NO_CONTROL and lost.clearance == pytest.approx(0.5 - 1.0**2 / (2 * 0.5), abs=0.01)

    # These are just beyond the wall, and back within a period. Only what lies ahead counts against them.
    assert lenient.explain([1.001, -1.4], [-0.5]).refused.binding == "p >= -1"
    on_its_way_back = lenient.explain([1.001, -0.9], [0.0])
    assert (on_its_way_back.when, on_its_way_back.reason) == (0, Reason.PASSED)
    assert "terminal set" in on_its_way_back.ending

    plain = SafetyFilter(Barrier(LINE, lambda x: 0.7 - x.v), verify=False)
    assert [plain.explain([0, v], [0.5]).reason for v in (0.8, 1.4)] == [Reason.OUTSIDE, Reason.INFEASIBLE]


def test_a_loop_is_not_moved_on_and_a_breach_is_named(rng):
    system = Sled(uncertainty={"delay": 1, "lag": 0.1, "disturbance": {"v": 0.02}})
    safety = SafetyFilter(Barrier(system, lambda x: 0.3 - x.v - x.force_actuator), verify=False)
    loop, twin, x = ControlLoop(safety), ControlLoop(safety), np.zeros(2)
    for u in ([0.0], [0.0], [0.5]):
        later = pickle.loads(pickle.dumps(loop.explainer(x, u)))
        assert_agree(loop.explain(x, u), result := loop(x, u))
        assert_agree(later(), twin(x, u))
    assert result.status == FilterStatus.CORRECTED
    jumped = loop.explain([0.5, 0.0], [0.0])
    assert jumped.reason == Reason.BREACH and jumped.why.startswith("p has") and not loop.breach
    several = ControlLoop(safety, 2)
    several.reset(actuators=[0.4], rows=[1])
    explanations, results = [several.explain(x, [0.1], row) for row in (0, 1)], several([x, x], [[0.1], [0.1]])
    assert [one.value for one in explanations] == results.value.tolist() and np.ptp(results.value) > 0.1


@pytest.mark.parametrize("name", ["Rover", "QuadrotorForest"])
def test_in_a_scene_it_agrees_with_the_call_and_measures_the_obstacle(name, rng):
    safety, reasons = SafetyFilter(name), set()
    position, radius = safety.system.region.position, safety.system.body.radius
    for index, (x, u) in enumerate(calls(safety, rng, 40)):
        points, velocities = x[position] + rng.uniform(-4, 4, (8, 2)), rng.normal(0, 0.2, (8, 2)) * (index % 2)
        scene = Scene(points, 0.2, velocities)
        explanation = safety.explain(x, u, scene=scene)
        assert_agree(explanation, safety(x, u, scene=scene))
        np.testing.assert_array_equal(explanation.path, safety.path(x, u, scene))
        reasons.add(explanation.reason)
        for outlook in filter(None, (explanation, explanation.refused)):
            if (i := outlook.obstacle) is not None:
                times = safety.dt * np.arange(len(outlook.path))
                place = [np.interp(outlook.when, times, axis) for axis in outlook.path.T]
                gap = np.linalg.norm(points[i] + outlook.when * velocities[i] - place) - 0.2 - radius
                assert outlook.clearance == pytest.approx(gap) and outlook.binding.startswith(f"obstacle {i} at")
    assert len(reasons) >= 3


def test_the_obstacle_ahead_binds_and_without_one_the_floor():
    safety = SafetyFilter("QuadrotorForest")
    region, hover = safety.system.region, safety.system.control_set.middle
    x = region.rest.copy()
    x[[region.index("pz"), region.index("vx")]] = 2.5, 1.5
    assert safety.explain(x, hover, scene=Scene([(-1, 0), (1.2, 0), (0, 3)], 0.2)).obstacle == 1
    x[[region.index("pz"), region.index("vx"), region.index("vz")]] = 0.6, 0.0, -1.0
    assert safety.explain(x, hover, scene=Scene()).binding == "pz >= 0.25"


class Named(Sled):
    def constraint(self, x):
        ends = softmin(left=x.p + 1, right=1 - x.p, sharpness=20) - 0.05
        return 2 * minimum(0.5 - abs(x.v - 0.2), track=ends)


@pytest.mark.parametrize(
    ("system", "x", "name"),
    [
        (Named(), (0.9, 0), "track: right"),
        (Named(), (-0.9, 0), "track: left"),
        (Named(), (0, -0.3), "0.5 - abs(v - 0.2)"),
        (Named(), (0, 0.599), "the bound v <= 0.6"),
        (Sled(), (0.9, 0), "1 - abs(p)"),
        (Sled(constraints=[Interval("p", high=1), Circle((0, 0), 0.1, ("p", "v"))]), (0.99, 0), "p <= 1"),
        (Sled(constraints=[Circle((0, 0.1), 0.1, ("p", "v"))]), (0.1, 0), "Circle(center=(0, 0.1), radius=0.1)"),
        (Sled(constraints=[Intersection([StateLimits({"p": (-1, 1), "v": (-0.3, 1)}, 9)])]), (0, -0.3), "v >= -0.3"),
    ],
)
def test_the_parts_of_a_constraint_have_names(system, x, name):
    assert least_part(system, np.array(x, float)) == name


class Switched(Sled):
    choices = ((-0.5,), (0.0,), (0.5,))


def test_choices_are_called_so_and_the_layer_refuses_them():
    barrier = Barrier(Switched(), lambda x: 0.5 - x.v)
    safety = SafetyFilter(barrier, verify=False)
    assert "none of the choices" in safety.explain([0, -0.3], [0.4]).why
    bent = safety.explain([0, 0.3], [0.5])
    assert bent.control == 0 and "the nearest choice that meets it" in bent.why
    with pytest.raises(ValueError, match="no gradient"):
        safegym.CBFLayer(barrier)


def test_the_panel_shows_the_reason_and_the_paths_and_asks_only_for_a_frame():
    safety, env = SafetyFilter(Barrier(LINE, lambda x: 1)), safegym.SystemEnv(LINE.name, render_mode="rgb_array")
    env.show_filter(safety.values)
    asked, frames, x = [], [], [-0.35, -0.78]
    for is_explained in (False, True):
        env.reset(options={"state": x})
        if is_explained:
            env.note_explainer(lambda: asked.append(x) or safety.explain(x, [-0.5]))
        env.step([1.0])
        assert not asked
        frames.append(env.render()[:, -panel.WIDTH :])
    is_changed = (frames[0] != frames[1]).any(-1)
    assert is_changed[40:80].sum() > 500
    in_slice = frames[1][100:][is_changed[100:]].astype(int)
    assert all((abs(in_slice - color).max(1) < 40).sum() > 5 for color in (palette.BACKUP, palette.DANGER))


def test_it_is_frozen_and_bad_input_is_refused():
    safety = SafetyFilter(LINE.name)
    with pytest.raises(dataclasses.FrozenInstanceError):
        safety.explain([0, 0], [0]).status = FilterStatus.UNSAFE
    for call, cause in [
        (lambda: safety.explain([[0, 0]], [[0]]), "one state and one control"),
        (lambda: safety.explain([np.nan, 0], [0]), "state is not finite"),
        (lambda: safety.explain([0, 0], [np.inf]), "control is not finite"),
        (lambda: safety.explain([0, 0], [0], scene=Scene()), "has no body"),
        (lambda: ControlLoop(safety, 2).explain([0, 0], [0]), "row must be from 0 to 1"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
