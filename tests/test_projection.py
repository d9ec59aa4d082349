"""The compiled QP against another solver, for every kind of control set."""

import daqp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from safegym import Control, Polytope
from safegym.filters import solve_qp
from safegym.systems import projection
from safegym.systems.controls import ControlSet

SEEDS = st.integers(0, 10**6)


def box(count, rng=None, **more):
    lows, widths = (-np.ones(count), np.full(count, 2.0)) if rng is None else rng.uniform(0.1, 50, (2, count))
    return ControlSet(
        [Control(f"u{j}", lows[j], lows[j] + widths[j]) for j in range(count)], **{"polytope": None} | more
    )


def project(controls, wanted, a, b):
    problem, control = projection.new_problem(controls.compiled, len(b)), np.array([wanted], float)
    problem.inequalities[:] = np.c_[a, b]
    is_met = projection.project_rows(controls.compiled, problem, control)
    return control[0], is_met


@settings(max_examples=400)
@given(SEEDS, st.integers(2, 6), st.integers(0, 8), st.booleans())
def test_it_is_daqps_solution_or_both_find_none(seed, count, rows, has_faces):
    rng = np.random.default_rng(seed)
    controls = box(count, rng)
    faces = rng.normal(size=(4 * has_faces, count))
    if has_faces:
        matrix = faces / controls.half_range
        controls = box(
            count,
            np.random.default_rng(seed),
            polytope=Polytope.from_inequalities(matrix, 0.5 + matrix @ controls.middle),
        )
    wanted, a, b = rng.uniform(-1, 1, count), rng.normal(size=(rows, count)), rng.normal(0.3, 1, rows)
    a[rows // 2 :: 3], b[rows // 2 :: 3] = a[:1], b[:1]
    a *= rng.random(count) > 0.15
    upper = np.r_[np.ones(count), np.full(len(faces), 0.5), b]
    lower = np.r_[-np.ones(count), np.full(len(faces) + rows, -1e30)]
    expected, _, flag, _ = daqp.solve(np.eye(count), -wanted, np.vstack([faces, -a]), upper, lower, primal_tol=1e-11)

    gains = a / controls.half_range
    control, is_met = project(controls, controls.to_control(wanted), gains, b - gains @ controls.middle)
    action = controls.to_action(control)
    assert is_met == (flag > 0 and (b[~a.any(1)] >= 0).all())
    assert (abs(action) <= 1 + 1e-12).all()
    assert (faces @ action <= 0.5 + 1e-8).all()
    if is_met:
        np.testing.assert_allclose(action, expected, atol=1e-7)


@given(SEEDS, st.integers(1, 6), st.sampled_from([1.0, 1e-12, 0.0]), st.sampled_from([1.0, 1e12]))
def test_with_one_row_it_is_solve_qp_even_if_nothing_meets_the_row(seed, count, size, reach):
    rng = np.random.default_rng(seed)
    u, a = rng.uniform(-1, 1, count), size * rng.normal(size=count) * (rng.random(count) > 0.2)
    b = reach * size * rng.normal()
    control, is_met = project(box(count), u, [a], [b])
    np.testing.assert_allclose(control, solve_qp(*map(torch.tensor, (u, a, np.array(b))), -1, 1), atol=1e-6)
    assert is_met == (abs(a).sum() + b >= 0)


@pytest.mark.parametrize(
    ("offsets", "expected", "can_be_met"), [([-0.2, 0.6], 0.2, True), ([-0.8, 0.4], 0.6, False), ([-5, 9], 1.0, False)]
)
def test_conflicting_rows_get_slack_and_the_limits_stay_hard(offsets, expected, can_be_met):
    control, is_met = project(box(2), [0.0, 0.7], [[1.0, 0.0], [-1.0, 0.0]], offsets)
    assert (control, is_met) == (pytest.approx([expected, 0.7], abs=1e-3), can_be_met)


@given(SEEDS)
def test_of_a_finite_set_it_is_the_nearest_choice_that_meets_the_rows(seed):
    rng = np.random.default_rng(seed)
    choices, wanted, a, b = (
        rng.uniform(-1, 1, (7, 2)),
        rng.uniform(-1, 1, 2),
        rng.normal(size=(2, 2)),
        rng.normal(size=2),
    )
    control, is_met = project(box(2, choices=choices), wanted, a, b)
    allowed = choices[(choices @ a.T + b >= 0).all(1)]
    assert is_met == bool(len(allowed))
    assert control.tolist() in choices.tolist()
    if is_met:
        assert control.tolist() == allowed[np.linalg.norm(allowed - wanted, axis=1).argmin()].tolist()


@pytest.mark.parametrize("count", range(1, 11))
def test_a_best_effort_reaches_both_limits_of_every_control(count):
    escapes = box(count).spread_vertices(16)
    assert len(np.unique(escapes, axis=0)) == min(16, 2**count)
    assert (escapes.min(0) == -1).all()
    assert (escapes.max(0) == 1).all()
