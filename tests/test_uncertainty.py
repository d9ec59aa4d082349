"""Declaring errors, and the game against them: the worst errors, the Lie derivatives, rollouts and the true set."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from robots import TINY, Sled

import safegym
from safegym import Control, State, System, Uncertainty
from safegym.cbf import barriers, identity, rollouts
from safegym.cbf.tuning import NEVER, Tuning
from safegym.codegen import executors
from safegym.codegen.integrator import Stepping
from safegym.commands.main import main
from safegym.evaluation.ground_truth import closed_form
from safegym.math import cos, sin
from safegym.systems import game
from safegym.training.grid import GridSolution

BAD = [
    ({"nois": {"p": 0.1}}, "nois.*did you mean.*noise"),
    ({"noise": {"q": 0.1}}, r"uncertainty\.noise.*'q'"),
    ({"noise": {"p": -0.1}}, r"noise\.p"),
    ({"noise": {"p": 1.5}}, "says nothing"),
    ({"noise": 0.1}, "noise"),
    ({"disturbance": {"v": float("nan")}}, r"disturbance\.v"),
    ({"actuators": 10}, "0.1 for 10%"),
    ({"actuators": {"thrust": 0.1}}, r"uncertainty\.actuators.*'thrust'"),
    ({"actuators": -0.1}, "actuators"),
    ({"delay": 0.5}, "delay"),
    ({"delay": -1}, "delay"),
    ({"delay": 51}, "delay.*50"),
    ({"lag": float("inf")}, "lag"),
    ({"lag": 1e4}, "lag.*1000 periods"),
    ({"parameters": {"weight": (1, 2)}}, "float parameter 'weight'"),
]


@pytest.mark.parametrize(
    ("uncertainty", "message"),
    [*BAD, ({"parameters": {"mass": (2, 1)}}, r"parameters\.mass"), ({"parameters": {"mass": (0, 1)}}, "not finite")],
)
def test_a_bad_uncertainty_is_refused_by_name(uncertainty, message):
    with pytest.raises(ValueError, match=message):
        Sled(uncertainty=uncertainty)


@pytest.mark.parametrize(
    ("text", "message"),
    [("{nois: {p: 0.1}}", "nois"), ("{noise: {q: 0.1}}", "'q'"), ("{delay: 0.5}", "delay"), ("[0.1]", "uncertainty")],
)
def test_a_bad_uncertainty_in_a_recipe_is_refused_before_anything_is_written(text, message, tmp_path, capsys):
    (recipe := tmp_path / "recipe.yaml").write_text(f"env: DoubleIntegrator1D\nparams:\n  uncertainty: {text}\n")
    assert main(["fit", "--config", str(recipe), "--out", str(tmp_path / "run")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line.partition("recipe.yaml")[2]
    assert not (tmp_path / "run").exists()


def test_one_uncertainty_is_one_plant_however_it_is_spelled():
    spelled = Sled(uncertainty=Uncertainty(actuators={"force": 0.1}, noise={"p": 0.0}, lag=0))
    identity.require_same(Sled(uncertainty={"actuators": 0.1}), spelled)
    identity.require_same(Sled(), Sled(uncertainty={"noise": {"p": 0.0}, "delay": 0}))
    with pytest.raises(ValueError, match=r"uncertainty\.actuators"):
        identity.require_same(Sled(uncertainty={"actuators": 0.2}), spelled)


@given(mass=st.floats(0.6, 1.6), share=st.floats(0, 0.2), delay=st.integers(0, 2))
def test_a_model_covers_the_plants_within_its_bounds(mass, share, delay):
    model = Sled(uncertainty={"parameters": {"mass": (0.8, 1.3)}, "actuators": 0.1, "delay": 1})
    plant = Sled(mass=mass, uncertainty={"actuators": share, "delay": delay})
    assert identity.covers(model, plant) == (0.8 <= mass <= 1.3 and share <= 0.1 and delay == 1)


class Boat(System):
    """The wind's direction is at its worst inside its range, and the thrust's gain is uncertain."""

    wind: float = 0.0
    mass: float = 1.0

    states = (State("vx", -1, 1), State("vy", -1, 1))
    controls = (Control("thrust", -1, 2), Control("side", -1, 1))
    dt = 0.05

    def dynamics(self, x, u):
        return u.thrust / self.mass + cos(self.wind) - x.vy, u.side + sin(self.wind)

    def constraint(self, x):
        return 0.8 - x.vx**2 - x.vy**2


BOAT = Boat(
    uncertainty={
        "parameters": {"wind": (-2, 2), "mass": (0.8, 1.5)},
        "actuators": {"thrust": 0.1},
        "disturbance": {"vy": 0.2},
    }
)
GRID = np.array(
    list(itertools.product(np.linspace(-2, 2, 201), np.linspace(0.8, 1.5, 4), (-0.15, 0.15), (-0.2, 0.2)))
).T
SHORTFALL = 0.02
"""Of a costate of unit length, against a wind of unit strength."""


def boat_rate(x, u, w, costate):
    wind, mass, offset, push = w
    return costate[0] * ((u[0] + offset) / mass + np.cos(wind) - x[1]) + costate[1] * (u[1] + np.sin(wind) + push)


def played(move, *arguments):
    return move(executors.load(game.source(BOAT.equations), "numpy"), BOAT.errors.low, BOAT.errors.high, *arguments)


STATES, CONTROLS = st.tuples(st.floats(-1, 1), st.floats(-1, 1)), st.tuples(st.floats(-1, 2), st.floats(-1, 1))
COSTATES = st.floats(-np.pi, np.pi).map(lambda angle: (np.cos(angle), np.sin(angle)))


@given(STATES, CONTROLS, COSTATES)
def test_the_worst_errors_are_as_bad_as_any_on_a_fine_grid(x, u, costate):
    w = np.array(played(game.worst, x, u, costate), float)
    assert (GRID.min(1) - 1e-12 <= w).all() and (w <= GRID.max(1) + 1e-12).all()
    assert boat_rate(x, u, w, costate) <= boat_rate(x, u, GRID, costate).min() + SHORTFALL


def test_the_worst_gain_allows_for_an_offset_that_reverses_a_small_control():
    x, u, costate = (0.0, 0.0), (0.05, 0.0), (1.0, 0.0)
    w = played(game.worst, x, u, costate)
    assert boat_rate(x, u, w, costate) == pytest.approx(boat_rate(x, u, GRID, costate).min())


def test_a_head_wind_is_found_inside_the_range():
    assert played(game.worst, (0.0, 0.0), (1.0, 0.0), (-1.0, 0.0))[:2] == pytest.approx([0.0, 0.8])


@given(STATES, CONTROLS, COSTATES)
def test_the_lie_derivatives_bound_the_worst_rate_and_meet_it_at_the_best_control(x, u, costate):
    drift, *gains = played(game.lie, x, costate)
    assert drift + np.dot(gains, u) <= boat_rate(x, u, GRID, costate).min() + SHORTFALL
    best = max(boat_rate(x, vertex, GRID, costate).min() for vertex in BOAT.vertices)
    assert (drift + BOAT.vertices @ gains).max() == pytest.approx(best, abs=SHORTFALL)


ERRORS = {"parameters": {"pole_mass": (0.4, 0.6)}, "actuators": 0.1, "disturbance": {"omega": 0.05}}


def untrained(system):
    tuning = Tuning(dt=0.02, horizon=1.0, reserve=0.0, alpha=1.0, margin=0.0, clearance=0.0, certain=NEVER)
    cbf = safegym.CBF(system, [16], 0.5, tuning)
    cbf.initialise(torch.Generator().manual_seed(0), 3.0)
    return cbf.double()


@pytest.mark.parametrize(
    "system", [BOAT, safegym.make_system("CartPole", {"uncertainty": ERRORS | {"lag": 0.07}})], ids=["Boat", "CartPole"]
)
def test_compiled_and_torch_lie_derivatives_agree(system, rng):
    cbf, x = untrained(system), system.extended.region.sample(300, rng)
    states, barrier = torch.tensor(x, requires_grad=True), barriers.compile_barrier(cbf)
    (gradient,) = torch.autograd.grad(cbf(states).sum(), states)
    np.testing.assert_allclose(barriers.costate(barrier, x, len(system.controls)), gradient, atol=2e-4, rtol=1e-4)
    for ours, theirs in zip(barriers.lie(barrier, x, len(system.controls)), cbf.lie(states), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=5e-4, rtol=1e-3)


def test_additive_errors_lower_the_drift_by_their_support(rng):
    cbf = untrained(Sled(mass=2.0, uncertainty={"actuators": 0.2, "disturbance": {"p": 0.03}}))
    x = torch.tensor(cbf.system.region.sample(200, rng), requires_grad=True)
    by_p, by_v = torch.autograd.grad(cbf(x).sum(), x)[0].T
    _, drift, gains = cbf.lie(x)
    torch.testing.assert_close(drift, by_p * x[:, 1] - 0.03 * by_p.abs() - 0.2 * 0.5 / 2.0 * by_v.abs())
    torch.testing.assert_close(gains[:, 0], by_v / 2.0)


def test_compiled_and_torch_rollouts_agree_against_errors(rng):
    more = {"lag": 0.07, "delay": 1, "noise": {"x": 0.005, "theta": 0.002}}
    cbf = untrained(safegym.make_system("CartPole", {"uncertainty": ERRORS | more}))
    x = torch.tensor(cbf.system.extended.region.sample(300, rng))
    ours, theirs = (
        roll(cbf, x, Stepping(0.02), 8, 0.05, -0.5, (0, 7)) for roll in (rollouts.roll_out, rollouts.roll_out_in_torch)
    )
    is_clear = theirs.clearances[:, -1] > -0.5
    assert is_clear.sum() > 100
    # Where a slope is zero to float32's precision, either move is right.
    for mine, reference in zip(ours, theirs, strict=True):
        assert ((mine - reference)[is_clear].flatten(1).abs().amax(1) < 1e-5).float().mean() > 0.98


PUSHED = safegym.make_system("DoubleIntegrator1D", {"uncertainty": {"disturbance": {"v": 0.2}}})


def room(x, braking=0.5 - 0.2):
    """Between the wall and the point at which the mass stops."""
    p, v = x.T
    return 1 - np.maximum(abs(p), abs(p + v * abs(v) / (2 * braking)))


def test_the_grid_solution_is_the_closed_form_with_the_braking_that_a_disturbance_leaves(rng):
    x = PUSHED.region.sample(5000, rng)
    np.testing.assert_array_equal(closed_form(PUSHED)(x), room(x) >= 0)
    x = x[abs(room(x)) > 0.02]
    np.testing.assert_array_equal(GridSolution(PUSHED, 5.0, side=151)(x), room(x) > 0)


@pytest.mark.parametrize("uncertainty", [{"noise": {"p": 0.01}}, {"delay": 1}])
def test_the_grid_refuses_a_game_in_which_the_state_is_not_known(uncertainty):
    with pytest.raises(ValueError, match="no noise or delay"):
        GridSolution(Sled(uncertainty=uncertainty), 1.0)


def test_a_short_maximal_fit_learns_the_set_that_the_disturbance_leaves(rng):
    longer = {"train": {"steps": 250}, "refine": {"rounds": 4, "steps": 80, "rollouts": 500}}
    cbf = safegym.VertexCBFTrainer(PUSHED, progress=False, **TINY | longer).fit()
    x = PUSHED.region.sample(10_000, rng)
    inside = (cbf(torch.tensor(x)) > 0).numpy()
    assert inside[room(x) > 0].mean() > 0.85
    assert inside[(room(x) < 0) & (room(x, braking=0.5) > 0)].mean() < 0.2
