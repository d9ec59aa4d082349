"""Plants with only a few controls, against plants that are solved here in closed form."""

import numpy as np
import pytest
from robots import QUICK, Sled

import safegym
from safegym import Body, Control, ControlLoop, FilterStatus, Polytope, SafetyFilter, Scene, State, System


class Thrusters(Sled):
    """It cannot coast, so it never rests."""

    choices = ((-0.5,), (0.3,))


class Stepper(System):
    """A puck with strong drag, pushed along one axis at a time."""

    states = tuple(State(name, -3, 3, enclosed=False) for name in ("px", "py"))
    controls = (Control("vx", -1, 1), Control("vy", -1, 1))
    choices = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))
    body = Body(("px", "py"), radius=0.2)
    dt = 0.1

    def dynamics(self, x, u):
        return u.vx, u.vy


def fit(system):
    return safegym.VertexCBFTrainer(system, progress=False, **QUICK).fit()


@pytest.fixture(scope="module")
def cbf():
    return fit(Thrusters())


def slide(x, force, dt=Sled.dt):
    return np.c_[x[:, 0] + x[:, 1] * dt + force * dt**2 / 2, x[:, 1] + force * dt]


def test_the_admitted_set_lies_just_inside_the_true_one(cbf, rng):
    x = cbf.system.region.sample(4000, rng)
    stop = x[:, 0] + x[:, 1] * abs(x[:, 1]) / (2 * np.where(x[:, 1] > 0, 0.5, 0.3))
    can_stop, admitted = (abs(x[:, 0]) < 1) & (abs(stop) < 1), SafetyFilter(cbf).admits(x)
    assert can_stop[admitted].all()
    assert admitted[can_stop].mean() > 0.85


@pytest.mark.parametrize("strength", [1.0, 0.99])
def test_only_choices_come_out_and_they_keep_the_plant_safe(cbf, rng, strength):
    safety, x = SafetyFilter(cbf), cbf.system.region.sample(300, rng)
    x = x[safety.admits(x)]
    for step in range(300):
        if step % 60 == 0:
            wanted = rng.choice([-0.5, 0.3], (len(x), 1))
        control, status, _ = safety(x, wanted)
        assert set(control.ravel()) <= {-0.5, 0.3}
        assert np.array_equal(status == FilterStatus.PASSED, (control == wanted).ravel())
        x = slide(x, strength * control[:, 0])
        assert (abs(x) < (1, 0.6)).all()


@pytest.mark.parametrize("verify", [True, False])
def test_a_control_between_the_choices_becomes_the_nearest(cbf, verify):
    control, status, _ = SafetyFilter(cbf, verify=verify)([[0, 0], [0, 0]], [[-0.11], [-0.09]])
    assert control.tolist() == [[-0.5], [0.3]]
    assert (status == FilterStatus.CORRECTED).all()


def test_the_file_keeps_the_filter_and_tells_choices_from_their_box(cbf, sled_cbf, tmp_path, rng):
    cbf.save(tmp_path / "cbf.safetensors")
    x, u = cbf.system.region.sample(500, rng), rng.choice([-0.5, 0.3], (500, 1))
    loaded = SafetyFilter(tmp_path / "cbf.safetensors", system=Thrusters())
    np.testing.assert_array_equal(loaded(x, u).status, SafetyFilter(cbf)(x, u).status)

    class Corners(Sled):
        choices = (-0.5, 0.5)

    with pytest.raises(ValueError, match="its controls are a few choices"):
        SafetyFilter(sled_cbf, system=Corners())


def test_choices_hold_with_a_delay_and_a_disturbance(rng):
    loop = ControlLoop(SafetyFilter(fit(Thrusters(uncertainty={"delay": 1, "disturbance": {"v": 0.03}}))), 100)
    x = rng.uniform(-1, 1, (100, 2)) * (0.5, 0.2)
    wanted, push, under_way = rng.choice([-0.5, 0.3], (100, 1)), rng.choice([-0.03, 0.03], 100), np.zeros(100)
    assert loop.safety.admits(x).all()
    for _ in range(300):
        x, under_way = slide(x, under_way + push), loop(x, wanted).control[:, 0]
        assert set(under_way) <= {-0.5, 0.3}
        assert (abs(x) < (1, 0.6)).all()


def test_a_body_with_choices_stops_before_a_wall():
    safety, x = SafetyFilter(fit(Stepper())), np.zeros(2)
    wall = Scene(np.c_[np.ones(81), np.linspace(-4, 4, 81)], radii=0.05)
    for _ in range(30):
        control = safety(x, (1, 0), scene=wall).control
        assert tuple(control) in Stepper.choices
        x = x + Stepper.dt * control
        assert x[0] < 0.75
    assert x[0] > 0.4


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"choices": ((0.1,), (0.7,))}, r"choices\[1\] has force=0.7, beyond its limits"),
        ({"choices": ((0.1,), (0.1,))}, "all different"),
        ({"choices": ((0.1,),)}, "at least two"),
        ({"choices": ((0, 1), (1, 0))}, "one for each control"),
        ({"choices": ((0.1,), (0.2, 0.3))}, "rows of finite numbers"),
        ({"choices": ("left", "right")}, "rows of finite numbers"),
        ({"choices": (0, 0.1), "control_polytope": Polytope.from_vertices([[0], [1]])}, "leave out control_polytope"),
    ],
)
def test_bad_choices_are_named(members, message):
    with pytest.raises(ValueError, match=f"Bad: .*{message}"):
        type("Bad", (Sled,), members)()
