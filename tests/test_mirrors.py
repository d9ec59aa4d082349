"""Mirror symmetries: which are accepted, and what they do to a network's inputs."""

import pickle

import numpy as np
import pytest
import torch

import safegym
from safegym import Control, Mirror, State, System
from safegym.math import cos, sin
from safegym.systems.constraints import Interval


class Boat(System):
    """Two propellers in a canal along x. The mirror across it swaps them."""

    current: float = 0.0
    states = (State("py", -2, 2), State.angle("psi"), State("v", -1, 1))
    controls = (Control("left", -1, 2), Control("right", -1, 2))
    mirrors = (Mirror("py psi"), Mirror("psi", turned="psi"))

    def dynamics(self, x, u):
        return x.v * sin(x.psi) + self.current, u.right - u.left, u.left + u.right - x.v * cos(2 * x.psi)

    def constraint(self, x):
        return 1 - x.py**2


def boat(**members):
    return type("Boat", (Boat,), members)()


def features(system, x):
    return safegym.CBF(system, [4], 1.0, tuning=None).features(torch.tensor(x)).numpy()


def test_images_share_their_inputs_and_other_states_do_not(rng):
    system = Boat()
    x = system.region.sample(200, rng)
    py, psi, v = x.T
    for image in ((-py, -psi, v), (py, np.pi - psi, v), (-py, np.pi + psi, v)):
        assert features(system, np.transpose(image)) == pytest.approx(features(system, x))
    for other in ((-py, psi, v), (py, -psi, v), (py, psi, -v)):
        assert (np.abs(features(system, np.transpose(other)) - features(system, x)).max(1) > 1e-4).all()


def test_a_repeated_or_implied_mirror_changes_nothing(rng):
    x, implied = Boat().region.sample(50, rng), Mirror("py", turned="psi")
    assert features(boat(mirrors=(*Boat.mirrors, implied, Boat.mirrors[0])), x) == pytest.approx(features(Boat(), x))


@pytest.mark.parametrize("maximal", [False, True])
def test_the_auvs_v_is_the_same_at_images_and_nearly_continuous_where_they_meet(maximal, rng):
    cbf = safegym.load_cbf("AUV6DoF", maximal)
    region = cbf.system.region

    def value(states):
        return cbf(torch.tensor(states)).detach().numpy()

    x = region.sample(4000, rng)
    assert len(cbf.system.mirrors) == 4
    for mirror in cbf.system.mirrors:
        assert value(mirror.image(region, x)) == pytest.approx(value(x), abs=1e-4)
        name = mirror.negated.split()[0]
        below, above = x.copy(), x.copy()
        seam = np.pi / 2 if mirror.turned else 0.0
        below[:, region.index(name)], above[:, region.index(name)] = seam - 1e-6, seam + 1e-6
        assert np.median(np.abs(value(above) - value(below))[value(above) > 0]) < 0.05 * cbf.scale


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Boat(current=0.1), "'py psi'.* not a symmetry of the dynamics"),
        (lambda: boat(mirrors=(Mirror("py"),)), "not a symmetry of the dynamics"),
        (lambda: boat(controls=(Control("left", -1, 1), Control("right", -1, 2))), "control limits"),
        (lambda: boat(constraint=lambda self, x: 1 - x.py), "not a symmetry of the constraint"),
        (lambda: boat(states=(State("py", -2, 3), *Boat.states[1:])), "not a symmetry of the domain"),
        (lambda: boat(mirrors=(Mirror("py", turned="v"),)), "only an angle"),
        (lambda: boat(mirrors=(Mirror("py psy"),)), "unknown state .psy."),
        (lambda: boat(mirrors=Mirror("py psi")), "must be a tuple"),
        (lambda: Mirror(["py", "psi"]), "one string"),
    ],
)
def test_a_false_mirror_is_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize(
    "change", [{"domain": {"py": (-2, 3)}}, {"constraints": [Interval("py", -1, 0.5)]}], ids=["domain", "constraints"]
)
def test_an_override_drops_only_the_mirrors_that_it_breaks(change):
    assert pickle.loads(pickle.dumps(Boat(**change))).mirrors == Boat.mirrors[1:]


def test_mirrors_can_depend_on_parameters():
    drifting = type("Drifting", (Boat,), {"mirrors": property(lambda self: Boat.mirrors[bool(self.current) :])})
    assert (drifting().mirrors, drifting(current=0.1).mirrors) == (Boat.mirrors, Boat.mirrors[1:])
