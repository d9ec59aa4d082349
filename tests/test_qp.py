"""The closed-form QP and the torch layer, against cvxpy, cvxpylayers and finite differences."""

import copy
import functools
import pickle

import cvxpy as cp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import safegym
from safegym.filters import solve_qp
from safegym.filters.general_qp import solve_general_qp
from safegym.systems.controls import ControlSet


@functools.cache
def problem(count):
    v, (u, a, lower, upper), b = cp.Variable(count), [cp.Parameter(count) for _ in range(4)], cp.Parameter()
    return (
        cp.Problem(cp.Minimize(cp.sum_squares(v - u)), [a @ v + b >= 0, v >= lower, v <= upper]),
        [u, a, b, lower, upper],
        v,
    )


def random_rows(seed, rows, count):
    generator = torch.Generator().manual_seed(seed)
    u, a, b, lower, upper = torch.randn(5, rows, count, generator=generator, dtype=torch.float64)
    return [u, a, b[:, 0] - 0.5, -0.1 - lower.abs(), 0.1 + upper.abs()]


@given(st.integers(0, 10**6), st.integers(1, 5), st.sampled_from(["plain", "zero", "tie", "on bound", "hopeless"]))
def test_values_match_cvxpy(seed, count, kind):
    u, a, b, lower, upper = arguments = [part[0] for part in random_rows(seed, 1, count)]
    if kind == "zero":
        a[0] = 0
    elif kind == "tie":
        a[:], u[:], lower[:], upper[:] = 1, 0, -1, 1
    elif kind == "on bound":
        u[0] = upper[0]
    elif kind == "hopeless":
        a[0] = 0
        b -= 100
    strongest = torch.where(a > 0, upper, torch.where(a < 0, lower, u.clamp(lower, upper)))
    expected = strongest.numpy()
    if a @ strongest + b > 0:
        program, parameters, v = problem(count)
        for parameter, value in zip(parameters, arguments, strict=True):
            parameter.value = value.numpy()
        program.solve(cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
        expected = v.value
    np.testing.assert_allclose(solve_qp(*(part[None] for part in arguments))[0], expected, atol=1e-5)


@given(st.integers(0, 10**6), st.integers(1, 4))
def test_gradients_match_finite_differences_on_feasible_and_infeasible_rows(seed, count):
    assert torch.autograd.gradcheck(solve_qp, [part.requires_grad_() for part in random_rows(seed, 3, count)])


def test_gradients_match_cvxpylayers():
    u, a, b, lower, upper = arguments = random_rows(0, 60, 3)
    feasible = torch.maximum(a * lower, a * upper).sum(1) + b > 0.05
    arguments = [part[feasible].requires_grad_() for part in arguments]
    program, parameters, v = problem(3)
    layer_class = pytest.importorskip("cvxpylayers.torch").CvxpyLayer
    (theirs,) = layer_class(program, parameters, [v], solver_args={"solver": "active_set"})(*arguments)
    ours, weights = solve_qp(*arguments), u[feasible].flip(0)
    assert (ours != arguments[0].clamp(*arguments[3:])).any(1).sum() > 10
    for mine, reference in zip(
        *(torch.autograd.grad((result * weights).sum(), arguments) for result in (ours, theirs)), strict=True
    ):
        np.testing.assert_allclose(mine, reference, atol=5e-3)


@pytest.mark.parametrize("size", [0.0, 1e-12, 1e-30, 1e20])
@pytest.mark.parametrize("b", [-1.0, 0.0, 1.0])
def test_extreme_rows_give_finite_values_and_gradients(size, b):
    arguments = [torch.tensor(part, requires_grad=True) for part in ([[0.3, -0.2]], [[size, -size]], [b])]
    result = solve_qp(*arguments, -1.0, 1.0)
    assert result.abs().max() <= 1
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(result.sum(), arguments))


def test_a_hopeless_row_leaves_the_rest_of_a_batch_alone():
    arguments = random_rows(1, 4096, 4)
    arguments[2][7] = -1e12
    batch = solve_qp(*arguments)
    for row in range(0, 4096, 7):
        torch.testing.assert_close(batch[row], solve_qp(*(part[row] for part in arguments)), rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"b": torch.tensor([np.nan])}, "finite"), ({"b": torch.zeros(1, 1)}, r"b \(N,\)"), ({"lower": 2.0}, "above")],
)
def test_bad_rows_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        solve_qp(
            **{"u": torch.zeros(1, 2), "a": torch.ones(1, 2), "b": torch.zeros(1), "lower": -1, "upper": 1} | change
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_short_floats_are_off_by_one_rounding_and_stay_in_the_box(dtype):
    rows = [part.to(dtype) for part in random_rows(2, 2000, 4)[:3]]
    result, exact = solve_qp(*rows, -0.3, 0.3), solve_qp(*(part.double() for part in rows), -0.3, 0.3)
    assert result.dtype == dtype
    assert result.double().abs().max() <= 0.3
    assert (result - exact).abs().max() < 0.3 * torch.finfo(dtype).eps


def states_and_controls(system, count, rng):
    limits = system.control_set
    return system.region.sample(count, rng), rng.uniform(limits.low, limits.high, (count, len(limits.low)))


@pytest.mark.parametrize("name", ["DubinsCar", "QuadrupedTrunk", "Quadrotor"])
def test_the_layer_is_the_compiled_plain_qp(name, rng):
    cbf = safegym.load_cbf(name)
    x, u = states_and_controls(cbf.system, 3000, rng)
    result = safegym.SafetyFilter(cbf, verify=False)(x, u)
    assert (result.status == safegym.FilterStatus.CORRECTED).sum() > 10
    with torch.no_grad():
        layer = safegym.CBFLayer(cbf.double())(torch.tensor(x), torch.tensor(u))
    np.testing.assert_allclose(*map(cbf.system.control_set.to_action, (layer, result.control)), atol=5e-3)


def test_the_layer_is_differentiable_in_state_control_and_weights(rng):
    layer = safegym.CBFLayer("DoubleIntegrator2D", trainable=True).double()
    x, u = states_and_controls(layer.system, 2000, rng)
    corrected = safegym.SafetyFilter("DoubleIntegrator2D", verify=False)(x, u).status == safegym.FilterStatus.CORRECTED
    x, u = (torch.tensor(part[corrected][:4], requires_grad=True) for part in (x, u))
    name, bias = list(layer.named_parameters())[1]

    def control(x, u, bias):
        return torch.func.functional_call(layer, {name: bias}, (x, u))

    assert torch.autograd.gradcheck(control, (x, u, bias.detach().requires_grad_()), atol=1e-4)
    assert torch.autograd.grad(layer(x, u).sum(), bias)[0].abs().max() > 0


def test_the_cvxpylayers_route_agrees_and_can_be_copied_after_use(rng):
    pytest.importorskip("cvxpylayers")
    exact, library = (safegym.CBFLayer("Quadrotor", solver) for solver in ("exact", "cvxpylayers"))
    x, u = (torch.tensor(part, dtype=torch.float32) for part in states_and_controls(exact.system, 200, rng))
    u.requires_grad_()
    ours, theirs = exact(x, u), library(x, u)
    assert (ours - u).abs().max() > 1
    # Slack at a finite price gives up on a control that barely moves V, where the exact QP uses all of it.
    gains = exact.cbfs[0].lie(x)[2]
    assert (theirs - ours).abs().amax(1).quantile(0.98) < 0.03
    assert ((gains * (theirs - ours)).sum(1).abs() < 0.02 * gains.norm(dim=1) + 1e-6).all()
    differences = torch.sub(*(torch.autograd.grad(result.sum(), u)[0] for result in (ours, theirs)))
    assert differences.abs().amax(1).quantile(0.95) < 1e-3
    for other in (copy.deepcopy(library), pickle.loads(pickle.dumps(library))):
        torch.testing.assert_close(other(x, u), theirs, atol=1e-3, rtol=0)


def test_the_layer_serves_a_polytope_as_the_filter_does(diff_drive_cbf, rng):
    x, u = states_and_controls(diff_drive_cbf.system, 100, rng)
    layer = safegym.CBFLayer(diff_drive_cbf)(torch.tensor(x), torch.tensor(u)).detach()
    np.testing.assert_allclose(layer, safegym.SafetyFilter(diff_drive_cbf, verify=False)(x, u).control, atol=1e-3)


@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize("is_box", [True, False])
def test_the_general_qp_has_the_gradients_of_finite_differences(rows, is_box, rng):
    """Many of these rows conflict, and some cannot be met at all."""
    polytope = None if is_box else safegym.Polytope.from_inequalities([[1, 1, 1], [1, -2, 0]], [2, 3])
    controls = ControlSet([safegym.Control(name, -1, 3) for name in "abc"], polytope)
    problem = rng.uniform(-0.9, 0.9, (25, 3)), rng.normal(size=(25, rows, 3)), rng.normal(size=(25, rows))
    problem = [torch.tensor(part, requires_grad=True) for part in problem]
    solve = functools.partial(solve_general_qp, controls)
    assert (solve(*problem) - problem[0]).abs().amax(1).gt(0.01).sum() > 5
    assert torch.autograd.gradcheck(solve, problem, atol=1e-4)
    assert solve(*(part[:0] for part in problem)).shape == (0, 3)


def test_a_row_that_no_control_moves_leaves_the_general_qp_alone():
    wanted, a = torch.tensor([[0.3]], requires_grad=True), torch.zeros(1, 2, 1, requires_grad=True)
    action = solve_general_qp(ControlSet([safegym.Control("u", -1, 1)], None), wanted, a, torch.tensor([[-1.0, 1.0]]))
    to_wanted, to_a = torch.autograd.grad(action.sum(), (wanted, a))
    assert action.item() == pytest.approx(0.3) and to_wanted.item() == pytest.approx(1) and not to_a.any()


@pytest.mark.parametrize("state", [[0.0, 0.0, 0.0], [0.0, 1.0, 0.0]], ids=["centre", "tangent"])
def test_singular_states_give_finite_controls_and_gradients(state):
    x, u = torch.tensor([state], requires_grad=True), torch.tensor([[0.1]], requires_grad=True)
    control = safegym.CBFLayer("DubinsCar")(x, u)
    assert all(part.isfinite().all() for part in (control, *torch.autograd.grad(control.sum(), (x, u))))
    assert np.isfinite(safegym.SafetyFilter("DubinsCar")(state, [0.1]).control).all()
