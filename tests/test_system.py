"""Defining a system: the constraint library, control sets, overrides and errors."""

import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from robots import DiffDrive, Sled
from scipy.spatial import ConvexHull

import safegym
from safegym import Control, Polytope, State, System
from safegym import math as sm
from safegym.codegen.integrator import Stepping
from safegym.systems import constraints as lib
from safegym.systems.controls import ControlSet
from safegym.systems.plant import compile_plant
from safegym.systems.variables import Named


def sled(**members):
    return type("Robot", (Sled,), members)()


def test_importing_loads_no_compiler_or_torch():
    code = "import safegym, sys; print({'torch', 'numba', 'sympy', 'pygame'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        (lib.Interval("px", -1, 4), 1),
        (lib.Interval("px", low=1), 2),
        (lib.Interval("px", high=1), -2),
        (lib.StateLimits({"px": (0, 10), "py": (0, 4.5)}), 0.5),
        (lib.Circle((0, 0), 2), 3),
        (lib.Rectangle((-1, -1), (2, 2)), 5),
        (lib.Rectangle((3, 3), (8, 3)), -0.5),
        (lib.Ball((0, 0, 0), 3), 10),
        (lib.Cylinder((3, 9, 0), 2, axis="py"), 10),
        (lib.TwoDisks((1, 1.5)), 2.5),
        (lib.Intersection((lib.Circle((0, 0), 2), lib.Interval("px", low=0)), 2), 3 - math.log(2) / 2),
    ],
)
def test_constraints_are_signed_distances(constraint, expected):
    system = safegym.make_system("DoubleIntegrator3D", {"constraints": [constraint]})
    assert system.c([3, 4, 12, 0, 0, 0]) == pytest.approx(expected)


def test_arm_constraints_against_points_along_the_links(rng):
    center = np.array([0.6, 0.1, -0.2])
    whole, tip = (
        safegym.make_system("Manipulator3DOF", {"constraints": [kind(tuple(center), 0.2)]})
        for kind in (lib.ArmSphere, lib.EndEffectorSphere)
    )
    for x in whole.region.sample(20, rng):
        joints = np.array(whole.joints(Named(whole.states, x)))
        points = np.vstack([np.linspace(*joints[:2], 2000), np.linspace(*joints[1:], 2000)])
        assert whole.c(x) == pytest.approx(np.linalg.norm(points - center, axis=1).min() - 0.2, abs=1e-5)
        assert tip.c(x) == pytest.approx(np.linalg.norm(joints[-1] - center) - 0.2)


def test_every_math_function_in_every_executor(rng):
    def formula(p, v):
        smooth = (
            sm.tanh(p) + sm.atan(v) + sm.atan2(p, 2.0) + sm.tan(v) + sm.exp(p) + sm.log(2 + p) + sm.sqrt(2 + p) ** 3
        )
        return (
            smooth
            + sm.where(p >= v, p, 2.0)
            + sm.sign(v)
            + sm.clip(p, -0.5, 0.2)
            + sm.softmin(p, v, sharpness=3)
            + 1 / (2 + p)
        )

    system = sled(dynamics=lambda self, x, u: (formula(*x), u.force))
    x = system.region.sample(40, rng)
    expected = [formula(*row) for row in x.tolist()]
    np.testing.assert_allclose(system.f(x)[:, 0], expected)
    np.testing.assert_allclose(system.f(torch.tensor(x))[:, 0], expected)
    end = x.copy()
    compile_plant(system.equations, Stepping(1.0)).hold(end, np.zeros((40, 1)))
    np.testing.assert_allclose((end - x)[:, 0], expected)


def test_the_domain_joins_a_users_constraint_unless_it_opts_out():
    fast = [0.0, 0.7]
    assert Sled().c(fast) < 0 < Sled(enclosed=False).c(fast)
    assert sled(states=(Sled.states[0], State("v", -0.6, 0.6, enclosed=False))).c(fast) == 1
    assert Sled().c([0.5, 0.0]) == 0.5


def test_overrides_and_pickling():
    system = Sled(
        mass=2,
        limits={"force": (0, 3)},
        domain={"v": [-5, 5]},
        constraints=[{"kind": "interval", "state": "p", "low": 1}],
    )
    for same in (system, pickle.loads(pickle.dumps(system))):
        assert same.g([0, 0]).tolist() == [[0], [0.5]]
        assert same.vertices.tolist() == [[0], [3]]
        assert same.c([1.05, 1.0]) == pytest.approx(0.05)
    weighted = type("Weighted", (Sled,), {"controls": property(lambda self: (Control("force", 0, self.mass),))})
    assert (weighted(mass=3).vertices.max(), weighted(limits={"force": (0, 5)}).vertices.max()) == (3, 5)
    assert sled(mass=4.0).g([0, 0])[1, 0] == 0.25


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"dynamics": lambda self, x, u: (x.v,)}, "one rate for each of p, v"),
        ({"dynamics": lambda self, x, u: (x.v, u.force**2)}, "'v' is not affine in the control 'force'"),
        ({"dynamics": lambda self, x, u: (x.v, abs(u.force))}, "not affine"),
        ({"dynamics": lambda self, x, u: (x.v, sm.sign(u.force))}, "not affine"),
        ({"dynamics": lambda self, x, u: (x.v, u.force if x.v > 0 else 0)}, r"where\(x.v > 0"),
        ({"dynamics": lambda self, x, u: (max(x.v, 0), u.force)}, "maximum"),
        ({"dynamics": lambda self, x, u: (np.sin(x.v), u.force)}, "safegym.math"),
        ({"dynamics": lambda self, x, u: (math.sin(x.v), u.force)}, "safegym.math"),
        ({"dynamics": lambda self, x, u: (torch.sin(x.v), u.force)}, "safegym.math"),
        ({"dynamics": lambda self, x, u: (x.v % 2, u.force)}, "Mod, which cannot be compiled"),
        ({"dynamics": lambda self, x, u: (x.vv, u.force)}, "did you mean 'v'"),
        ({"dynamics": lambda self, x, u: (sm.sqrt(x.v), u.force)}, "rate of 'p' is not finite at p="),
        ({"constraint": lambda self, x: x.p < 1}, "write a limit as a difference"),
        ({"constraint": System.constraint}, "must be defined"),
        ({"states": (State("p", 0, 1), State("p", 0, 1))}, "repeats a name"),
        ({"controls": ()}, "tuple of Control"),
        ({"g": 9.81}, "would hide System.g"),
        ({"mass": 0.0}, "division by zero"),
        ({"mass": math.nan}, "mass: input should be a finite number"),
    ],
)
def test_a_bad_definition_says_what_to_write(members, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sled(**members)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: State("p", 1, 1), "low < high"),
        (lambda: safegym.make_system("Quadrotr"), "did you mean 'Quadrotor'"),
        (lambda: safegym.make_system("quadrotor", {"mas": 2}), "did you mean 'mass'"),
        (lambda: safegym.make_system("Quadrotor", {"mass": -1}), "mass: input should be greater than 0"),
        (lambda: Sled(domain={"v": (1, -1)}), "domain.v: the range"),
        (lambda: Sled(limits={"forc": (0, 1)}), "did you mean 'force'"),
        (lambda: Sled().f(np.zeros(3)), r"2 components \(p, v\)"),
        (lambda: Polytope.from_vertices([(0, 0), (1, 1), (2, 2)]), "no volume"),
        (lambda: Polytope.from_vertices(np.ones((5000, 2))), "limit of 1024"),
        (lambda: ControlSet(DiffDrive.controls, Polytope.from_inequalities([[1, 0]], [-2])), "no volume"),
        (lambda: ControlSet([Control(f"u{i}", 0, 1) for i in range(30)], None), "limit of 10"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@given(st.integers(0, 10**6), st.integers(2, 4))
def test_a_polytope_keeps_its_hull_and_projects_onto_it(seed, count):
    rng = np.random.default_rng(seed)
    points = rng.uniform(-1, 1, (12, count))
    controls = ControlSet([Control(f"u{i}", -1, 1) for i in range(count)], Polytope.from_vertices(points))
    corners = points[ConvexHull(points).vertices]
    np.testing.assert_allclose(sorted(controls.vertices.tolist()), sorted(corners.tolist()), atol=1e-7)
    wanted = rng.uniform(-1, 1, (5, count))
    for point, nearest in zip(wanted, controls.nearest(wanted), strict=True):
        # A point of the hull is the projection exactly when no corner lies at an acute angle.
        assert (controls.faces @ nearest <= controls.offsets + 1e-8).all()
        assert ((corners - nearest) @ (point - nearest) <= 1e-7).all()


def test_a_diamond_by_inequalities_is_the_same_diamond():
    diamond = Polytope.from_inequalities([[1, 0.25], [1, -0.25], [-1, 0.25], [-1, -0.25]], [1] * 4)
    np.testing.assert_allclose(ControlSet(DiffDrive.controls, diamond).vertices, DiffDrive().vertices, atol=1e-12)


def test_a_greek_name_is_found_in_either_of_its_spellings():
    micro, mu = "\N{MICRO SIGN}", "\N{GREEK SMALL LETTER MU}"
    greek = type(
        "Greek",
        (Sled,),
        {"states": (Sled.states[0], State(micro, -1, 1)), "dynamics": lambda _, x, u: (x[mu], u.force)},
    )
    for name in (micro, mu):
        system = greek(domain={name: (-2, 2)})
        assert system.region.high[system.region.index(name)] == 2
