"""The CasADi functions, against torch's autograd, NumPy and the env."""

import functools
import importlib
import math
import sys

import casadi
import numpy as np
import pytest
import torch
from graph_cases import ERRORS, Arm, untrained
from hypothesis import example, given
from hypothesis import strategies as st

import safegym
from safegym.codegen import executors
from safegym.export.casadi import from_cbf, from_system
from safegym.systems.constraints import Interval

close = functools.partial(np.testing.assert_allclose, rtol=1e-8, atol=1e-8)
numbers = st.floats(-800, 800, allow_subnormal=False)


@pytest.fixture(scope="module", params=["DubinsCar", "Quadrotor", "uncertain"])
def cbf(request):
    is_shipped = request.param != "uncertain"
    return (safegym.load_cbf(request.param) if is_shipped else untrained(Arm(uncertainty=ERRORS))).double()


def test_v_its_lie_derivatives_and_their_slopes_are_torchs(cbf, rng):
    barrier, x = cbf.to_casadi(), casadi.MX.sym("x", len(cbf.system.extended.states))
    outputs = casadi.horzcat(barrier.value(x), *barrier.lie(x)).T
    ours = casadi.Function("ours", [x], [outputs, casadi.jacobian(outputs, x)])
    for state in cbf.system.extended.region.sample(4, rng):
        point = torch.tensor(state, requires_grad=True)
        expected = torch.hstack([cbf(point), *cbf.lie(point)])
        values, slopes = ours(state)
        close(values.full().ravel(), expected.detach(), atol=1e-6)
        close(slopes, [torch.autograd.grad(part, point, retain_graph=True)[0] for part in expected], atol=1e-6)


@pytest.mark.parametrize("kind", [casadi.SX, casadi.MX])
def test_both_kinds_of_symbol_give_second_derivatives_through_a_step(kind):
    cbf = untrained(Arm())
    model, barrier, u = from_system(cbf.system), cbf.to_casadi(), kind.sym("u", 2)
    hessian, gradient = casadi.hessian(barrier.value(model.step([0.3, -0.5], u)), u)
    both, at = casadi.Function("both", [u], [gradient, hessian]), np.array([0.4, -0.2])
    differences = [(both(at + nudge)[0] - both(at - nudge)[0]).full().ravel() / 2e-5 for nudge in 1e-5 * np.eye(2)]
    assert np.abs(differences).max() > 1e-5
    close(both(at)[1], differences)


@pytest.mark.parametrize(("name", "dt"), [("DubinsCar", None), ("DubinsCar", 0.3), ("Quadrotor", None)])
def test_a_system_has_its_own_equations_and_the_envs_step(name, dt, rng):
    env = safegym.SystemEnv(name, dt=dt, normalize_actions=False)
    system, model = env.system, from_system(env.system, dt)
    assert (model.dt, model.states) == (env.dt, tuple(system.region.names))
    for seed in range(10):
        env.reset(seed=seed)
        x, u = env.state.copy(), rng.uniform(system.control_set.low, system.control_set.high)
        env.step(u)
        close(model.step(x, u).full().ravel(), env.state, atol=1e-6)
        close(model.f(x).full().ravel(), system.f(x))
        close(model.g(x), system.g(x))
        close(model.rate(x, u).full().ravel(), system.f(x) + system.g(x) @ u)
        close(float(model.constraint(x)), system.c(x))


def test_a_step_lags_saturates_and_wraps_as_the_env_does():
    system = Arm(uncertainty={"lag": {"torque": 0.2}}, constraints=[Interval("speed", high=3)])
    env, model = safegym.SystemEnv(system, normalize_actions=False), from_system(system)
    assert model.states == ("ϕ", "speed", "torque_actuator")
    env.reset(seed=0, options={"state": [2.5, 1.0]})
    x = system.extend(np.array([2.5, 1.0]))
    for _ in range(20):
        env.step([3.0, 1.0])
        x = model.step(x, [3.0, 1.0]).full().ravel()
        close(x[:2], env.state[:2], atol=1e-6)
    assert x[0] < 0 and x[1] == 2


@given(numbers, numbers)
@example(math.pi, math.pi)
@example(-math.pi, 0.0)
@example(800.0, -800.0)
def test_the_piecewise_functions_are_numpys(a, b):
    source = "def f(a, b): return minimum(a, b), maximum(a, b), logaddexp(a, b), select(a, b, 2.0), wrap_angle(a)"
    x = casadi.SX.sym("x", 2)
    ours = casadi.Function("f", [x], executors.load(source, "casadi").f(x[0], x[1]))([a, b])
    close([float(part) for part in ours], executors.load(source, "numpy").f(a, b))


def test_bad_input_and_a_missing_extra_are_named(monkeypatch):
    with pytest.raises(TypeError, match="system must be a System"):
        from_system("DubinsCar")
    with pytest.raises(ValueError, match="dt must be a positive"):
        from_system(Arm(), -1)
    assert from_cbf("DubinsCar").states == ("px", "py", "theta")
    monkeypatch.setitem(sys.modules, "casadi", None)
    monkeypatch.delitem(sys.modules, "safegym.export.casadi")
    with pytest.raises(ImportError, match="casadi extra"):
        importlib.import_module("safegym.export.casadi")
