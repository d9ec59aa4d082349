"""The built-in plants against physics that their equations were not written from."""

import numpy as np
import pytest
import sympy
import torch
from scipy.integrate import solve_ivp
from scipy.spatial.transform import Rotation

import safegym
from safegym.codegen import integrator
from safegym.codegen.integrator import Stepping
from safegym.systems import registry
from safegym.systems.plant import compile_plant


def rate(system, x, u):
    return system.f(x) + np.einsum("...ij,...j->...i", system.g(x), u)


def random_control(system, rng, *shape):
    limits = system.control_set
    return rng.uniform(limits.low, limits.high, (*shape, len(limits.low)))


def hold(system, x, u, period, substeps, method="rk4"):
    end = np.array([x])
    compile_plant(system.equations, Stepping(period, substeps, method)).hold(end, np.array([u]))
    return end[0]


@pytest.mark.parametrize("name", registry.NAMES)
def test_numpy_torch_and_machine_code_agree(name, rng):
    system = safegym.make_system(name)
    x, u = system.region.sample(6, rng).reshape(2, 3, -1), random_control(system, rng, 2, 3)
    tensor = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    for function in (system.f, system.g, system.c):
        assert function(tensor).dtype == torch.float32
        np.testing.assert_allclose(function(tensor).detach(), function(x), rtol=1e-4, atol=1e-4)
    assert system.g(x).shape == (2, 3, len(system.states), len(system.controls))
    assert torch.autograd.gradcheck(lambda x: system.c(x) + system.f(x).sum(-1), torch.tensor(x, requires_grad=True))
    in_numpy, _ = integrator.hold(system.functions("numpy"), Stepping(0.05, 2, "rk4"), x[0, 0], u[0, 0])
    np.testing.assert_allclose(hold(system, x[0, 0], u[0, 0], 0.05, 2), in_numpy, atol=1e-12)


@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("rk4", 4)])
def test_integrator_converges_at_its_order(method, order):
    system, x, u = safegym.make_system("CartPole"), np.array([0.0, 0.05, -0.2, -0.3]), np.array([1.0])
    exact = solve_ivp(lambda _, y: rate(system, y, u), (0, 0.2), x, rtol=1e-13, atol=1e-13, method="DOP853").y[:, -1]
    coarse, fine = (np.linalg.norm(hold(system, x, u, 0.2, n, method) - exact) for n in (16, 32))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.2)


def lagrange_accelerations(points, inertias, q, forces, x):
    """Solve Lagrange's equations for point masses [(mass, (x, y, z))] at the state x = (q, q̇)."""
    q, dq = sympy.Matrix(q), sympy.Matrix(sympy.symbols(f"d:{len(q)}"))
    mass = sum(
        (m * sympy.Matrix(p).jacobian(q).T * sympy.Matrix(p).jacobian(q) for m, p in points), sympy.diag(*inertias)
    )
    lagrangian = (dq.T * mass * dq)[0] / 2 - sum(9.81 * m * p[2] for m, p in points)
    bias = (mass * dq).jacobian(q) * dq - sympy.Matrix([lagrangian]).jacobian(q).T
    matrix, vector = sympy.lambdify([*q, *dq], [mass, bias])(*x)
    return np.linalg.solve(matrix, forces - vector[:, 0])


def test_arm_obeys_lagranges_equations(rng):
    system = safegym.make_system("Manipulator3DOF", {"link_masses": (1.5, 2.5), "mass_centers": (0.2, 0.3)})
    q = yaw, shoulder, elbow = sympy.symbols("q:3")

    def along(pitch):
        return sympy.Matrix([sympy.cos(pitch) * sympy.cos(yaw), sympy.cos(pitch) * sympy.sin(yaw), sympy.sin(pitch)])

    points = [(1.5, 0.2 * along(shoulder)), (2.5, 0.5 * along(shoulder) + 0.3 * along(shoulder + elbow))]
    x, u = system.region.sample(1, rng)[0], random_control(system, rng)
    np.testing.assert_allclose(rate(system, x, u)[3:], lagrange_accelerations(points, [0.0417] * 3, q, u, x))


def test_cart_pole_obeys_lagranges_equations(rng):
    system = safegym.make_system("CartPole", {"pole_mass": 0.8, "length": 0.7})
    q = cart, angle = sympy.symbols("q:2")
    points = [(2.0, (cart, 0, 0)), (0.8, (cart + 0.7 * sympy.sin(angle), 0, 0.7 * sympy.cos(angle)))]
    x = system.region.sample(1, rng)[0]
    np.testing.assert_allclose(
        rate(system, x, [3.0])[2:], lagrange_accelerations(points, [0, 0], q, np.array([3.0, 0]), x)
    )


def test_quadrotor_turns_and_thrusts_as_its_rotation_says(rng):
    system = safegym.make_system("Quadrotor", {"mass": 1.25})
    x = system.region.sample(1, rng)[0]
    attitude, rates = Rotation.from_quat(x[3:7], scalar_first=True), rate(system, x, [10.0, 0, 0, 0])
    np.testing.assert_allclose(rates[7:10], attitude.apply([0, 0, 8]) - [0, 0, 9.81])
    later = (attitude * Rotation.from_rotvec(1e-7 * x[10:])).as_quat(scalar_first=True)
    np.testing.assert_allclose(rates[3:7], (later - x[3:7]) / 1e-7, atol=1e-5)


def test_auv_moves_as_its_rotation_says_and_keeps_its_momentum_without_drag(rng):
    system = safegym.make_system("AUV6DoF", {"linear_drag": [0] * 6, "quadratic_drag": [0] * 6, "buoyancy_height": 0})
    x = 0.3 * system.region.sample(1, rng)[0]

    def world(x):
        return Rotation.from_euler("ZYX", x[5:2:-1]).apply([x[6:9], x[9:] * [0.5, 2, 2]])

    end = hold(system, x, np.zeros(6), 0.5, 200)
    np.testing.assert_allclose(world(end), world(x), atol=1e-8)
    np.testing.assert_allclose(end[:3], x[:3] + 0.5 * world(x)[0], atol=1e-8)


def test_relative_unicycle_is_two_bodies_seen_from_one():
    system = safegym.make_system("RelativeUnicycle")
    end = hold(system, [2.0, 1.0, 2.0, 1.0, 1.2], [0.0, 0.5], 1.0, 100)
    robot = (np.exp(0.5j) - 1) / 0.5j
    seen = (2 + 1j + 1.2 * np.exp(2j) - robot) * np.exp(-0.5j)
    np.testing.assert_allclose(end[:3], [seen.real, seen.imag, 1.5], atol=1e-8)


def test_quadruped_stands_on_its_weight_and_rolls_away_from_the_pushing_side():
    system = safegym.make_system("QuadrupedTrunk")
    level = np.r_[0.3, np.zeros(8)]
    np.testing.assert_allclose(rate(system, level, np.full(4, 12 * 9.81 / 4)), 0, atol=1e-12)
    np.testing.assert_allclose(rate(system, level, [10.0, 0, 0, 0])[6:], [15, -10, 0])


def test_rocket_follows_tsiolkovsky():
    end = hold(safegym.make_system("LandingRocket"), [0, 5, 0, 0, 0, 0, 1.0], [10.0, 0.0], 1.0, 50)
    assert end[3] == pytest.approx(100 * np.log(1 / 0.9) - 9.81)


def test_saturation_clips_the_speed_that_positions_integrate_and_can_be_turned_off():
    x, u = [0.0, 0.0, 1.0, 0.0], [5.0]
    assert hold(safegym.make_system("CartPole"), x, u, 0.1, 10)[[0, 2]] == pytest.approx([0.1, 1.0])
    assert hold(safegym.make_system("CartPole", {"saturate": False}), x, u, 0.1, 10)[2] > 1.2


def test_quaternions_are_sampled_uniformly(rng):
    q = safegym.make_system("Quadrotor").region.sample(50_000, rng)[:, 3:7]
    np.testing.assert_allclose(q.T @ q / len(q), np.eye(4) / 4, atol=0.005)
    np.testing.assert_allclose((q**4).mean(0), 1 / 8, atol=0.005)
