"""The trainer, its losses, validation and ground truth."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import pytorch_optimizer
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from robots import QUICK, TINY, Sled

import safegym
from safegym import Control, State, VertexCBFTrainer
from safegym.cbf.rollouts import roll_out
from safegym.codegen.integrator import Stepping
from safegym.evaluation import ground_truth
from safegym.evaluation.validation import rate_bound, validate
from safegym.training import config, defaults, losses, soap
from safegym.training.compiled_logit import CompiledLogit
from safegym.training.descent import Descent
from safegym.training.failures import EmptySetError, FitError
from safegym.training.grid import GridSolution
from safegym.training.recipe import Search
from safegym.training.search import search


def fit(source, *layers, **settings):
    return VertexCBFTrainer(source, progress=False, **config.merged(*layers, settings)).fit()


def same_weights(a, b):
    return all(torch.equal(*pair) for pair in zip(a.parameters(), b.parameters(), strict=True))


def test_a_short_fit_finds_the_closed_form_set():
    cbf = fit("DoubleIntegrator1D", QUICK, maximal=True)
    assert ground_truth.iou(cbf, ground_truth.closed_form(cbf.system), 20_000) > 0.96


def test_soap_takes_the_librarys_steps():
    def trained(optimiser):
        generator = torch.Generator().manual_seed(0)
        parts = [torch.randn(shape, generator=generator).requires_grad_() for shape in ((5, 3), (4, 4), (1, 4), (4,))]
        descent = optimiser(parts, lr=0.1, precondition_frequency=3)
        for _ in range(10):
            for part in parts:
                part.grad = torch.randn(part.shape, generator=generator)
            descent.step()
        return parts

    torch.testing.assert_close(trained(soap.SOAP), trained(pytorch_optimizer.SOAP))


@given(st.lists(st.integers(1, 70), min_size=1, max_size=4), st.integers(1, 1100))
def test_the_compiled_logit_and_its_gradient_are_autograds(hidden, batch):
    shipped, generator = safegym.load_cbf("CartPole"), torch.Generator().manual_seed(batch)
    cbf = type(shipped)(shipped.system, hidden, 1.0, shipped.tuning)
    compiled = CompiledLogit(cbf, batch)
    cbf.initialise(generator, 2.0)
    features = torch.randn(2, batch, cbf.layers[0].in_features, generator=generator)

    def after_two_batches(network):
        cbf.zero_grad()
        for part in features:
            (logit := network(part)).exp().mean().backward()
        return logit, [weights.grad for weights in cbf.parameters()]

    torch.testing.assert_close(after_two_batches(compiled), after_two_batches(cbf.logit), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("learning_rate", [0.003, 1e30])
def test_a_fit_leaves_the_users_thread_count_alone_even_if_it_fails(learning_rate):
    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with contextlib.suppress(FitError):
            fit("DubinsCar", TINY, train={"learning_rate": learning_rate})
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(usual)


def test_a_seed_fixes_the_weights_and_the_users_random_state_is_untouched():
    state = torch.get_rng_state()
    first, again, other = (fit("DubinsCar", TINY, seed=seed) for seed in (1, 1, 2))
    assert same_weights(first, again)
    assert not same_weights(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_a_resumed_fit_ends_exactly_as_an_unbroken_one(tmp_path, monkeypatch):
    run, calls = Descent.run, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return run(*arguments)

    monkeypatch.setattr(Descent, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        VertexCBFTrainer("DubinsCar", progress=False, **TINY).fit(tmp_path / "checkpoint")
    resumed = VertexCBFTrainer("DubinsCar", progress=False, **TINY).fit(tmp_path / "checkpoint")
    assert len(calls) == 5
    assert same_weights(resumed, fit("DubinsCar", TINY))
    with pytest.raises(ValueError, match="other settings"):
        VertexCBFTrainer("DubinsCar", progress=False, seed=9, **TINY).fit(tmp_path / "checkpoint")


def scaled_sled(length=1.0, time=1.0, width=1.0):
    class Scaled(safegym.System):
        states = (
            State("p", -1.5 * length * width, 1.5 * length * width),
            State("v", -1.5 * length * width / time, 1.5 * length * width / time),
        )
        controls = (Control("a", -0.5 * length / time**2, 0.5 * length / time**2),)

        def dynamics(self, x, u):
            return x.v, u.a

        def constraint(self, x):
            return length - abs(x.p)

    return Scaled(), np.array([length, length / time])


@pytest.mark.parametrize("scales", [{"length": 1000.0}, {"time": 100.0}, {"width": 10.0}], ids=str)
def test_derived_settings_give_a_usable_filter_in_any_units(scales, rng):
    system, units = scaled_sled(**scales)
    safety = safegym.SafetyFilter(fit(system, QUICK))
    p, v = rng.uniform(-1.5, 1.5, (2, 4000))
    safe, admitted = (abs(p) <= 1) & (abs(p + v * abs(v)) <= 1), safety.admits(np.c_[p, v] * units)
    assert not (admitted & ~safe).any()
    assert admitted.sum() > 0.85 * safe.sum()


def test_the_horizon_covers_the_longest_braking():
    assert 2.8 < defaults.derive_horizon(scaled_sled()[0]) < 12


def test_a_plant_that_cannot_be_saved_is_reported():
    falling = type("Falling", (Sled,), {"dynamics": lambda self, x, u: (x.v, u.force - 2)})()
    with pytest.raises(EmptySetError, match="no safe state"):
        fit(falling, QUICK, maximal=True)
    with pytest.raises(ValueError, match="check its sign"):
        fit(type("Nowhere", (Sled,), {"constraint": lambda self, x: -1 - x.p**2})())


def test_divergence_is_reported():
    with pytest.raises(FitError, match="diverged"):
        fit("DubinsCar", TINY, train={"learning_rate": 1e30, "loss": "squared"})


def test_the_pde_error_is_min_of_r_and_the_best_vertexs_rate(rng):
    cbf = safegym.load_cbf("LandingRocket")
    system, x = cbf.system, torch.tensor(cbf.system.region.sample(100, rng), dtype=torch.float32, requires_grad=True)
    vertices = torch.tensor(system.vertices, dtype=torch.float32)
    (gradient,) = torch.autograd.grad(cbf(x).sum(), x)
    rates = (gradient[:, :, None] * (system.f(x)[:, :, None] + system.g(x) @ vertices.T)).sum(1)
    errors = losses.pde_errors(cbf, losses.Collocation.at(cbf, x.detach()), vertices)
    torch.testing.assert_close(errors, torch.minimum(system.c(x) - cbf(x), rates.amax(1)), atol=1e-3, rtol=1e-4)


def test_validation_counts_what_a_wrong_level_does(rng):
    cbf = safegym.load_cbf("DoubleIntegrator1D", maximal=True)
    with torch.no_grad():
        cbf.layers[-1].bias -= 0.3
    x = rng.uniform(-1.5, 1.5, (100_000, 2))
    predicted, true = (cbf(torch.tensor(x)) > 0).numpy(), ground_truth.closed_form(cbf.system)(x)
    metrics = validate(cbf, rng, 4000)
    assert metrics.false_safe_rate == pytest.approx((predicted & ~true).sum() / predicted.sum(), abs=0.015)
    assert 0.03 < metrics.false_safe_rate < metrics.false_safe_bound
    assert metrics.effective_volume == pytest.approx(0.419, abs=0.01)


@pytest.mark.parametrize(("failures", "trials"), [(0, 1000), (7, 500)])
def test_the_bound_is_the_rate_at_which_so_few_failures_are_a_one_percent_event(failures, trials):
    assert scipy.stats.binom.cdf(failures, trials, rate_bound(failures, trials)) == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("name", "volume"), [("DoubleIntegrator1D", 0.419), ("VerticalDrone2D", 0.586), ("InvertedPendulum", 0.224)]
)
def test_the_grid_solution_matches_the_closed_form(name, volume):
    system = safegym.make_system(name)
    x = system.region.spread(30_000)
    exact, solved = ground_truth.closed_form(system)(x), GridSolution(system, 5.0, 151)(x)
    assert exact.mean() == pytest.approx(volume, abs=0.002)
    assert (exact & solved).sum() / (exact | solved).sum() > 0.995


def test_the_grid_solution_matches_the_dubins_cars_turning_circles():
    system = safegym.make_system("DubinsCar")
    px, py, theta = system.region.spread(20_000).T
    position, left = px + 1j * py, 2j * np.exp(1j * theta)
    leaving = (position.conj() * np.exp(1j * theta)).real >= 0
    exact = (abs(position) > 1) & (leaving | (np.maximum(abs(position + left), abs(position - left)) > 3))
    solved = GridSolution(system, 5.0, 41)(np.c_[px, py, theta])
    assert (exact & solved).sum() / (exact | solved).sum() > 0.999


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_fit_on_cuda_gives_the_same_set():
    cbf = VertexCBFTrainer("DoubleIntegrator1D", device="cuda", progress=False, maximal=True, **QUICK).fit()
    assert ground_truth.iou(cbf, ground_truth.closed_form(cbf.system), 20_000) > 0.96
    x = torch.tensor([[0.6, 0.5]], device="cuda")
    assert safegym.CBFLayer(cbf)(x, torch.full((1, 1), 0.5, device="cuda")) < 0.5


def test_inner_loops_never_read_a_value_back_from_the_device():
    """Tensors on the meta device have no values, so reading one back raises, as does a mix of devices."""
    cbf = safegym.load_cbf("Quadrotor").to("meta")
    x, generator = torch.empty(8, 13, device="meta"), torch.Generator()
    for method in ("beam", "stochastic_beam", "branch_and_bound", "mppi", "icem"):
        labels = search(
            cbf.system, x, Search(method=method, steps=2, step=0.1, lookahead=0.3), generator, trajectories=True
        )
        assert labels.states.shape == (8, 3, 13)
    assert roll_out(cbf, x, Stepping(0.05), 1, 0.05, -1.0, (0,)).clearances.device.type == "meta"
    assert safegym.CBFLayer(cbf)(x, x[:, :4]).shape == (8, 4)
    labelled = losses.Labelled.at(cbf, x, x[:, 0])
    loss = losses.robust_loss(cbf, cbf.logit(labelled.features), labelled, 0.5, 0.25)
    (loss + losses.robust_pde_loss(cbf, losses.Collocation.at(cbf, x), x[:, :4], 4.0)).backward()
    assert cbf.layers[0].weight.grad.device.type == "meta"


@pytest.mark.parametrize("method", ["beam", "mppi", "none"])
def test_the_papers_recipe_runs_on_full_batches_and_lowers_its_losses(method):
    recipe = Path(__file__).parents[1] / "configs/paper/InvertedPendulum.yaml"
    settings = {"search": {"method": method, "labels": 100, "width": 20}, "train": {"steps": 300, "pde_states": 400}}
    trainer = VertexCBFTrainer("InvertedPendulum", recipe, progress=False, **settings)
    with contextlib.suppress(EmptySetError):
        trainer.fit()
    first, last = trainer.history
    assert last.keys() == {"step", "pde"} | ({"data"} if method != "none" else set())
    leading = "pde" if method == "none" else "data"
    assert last[leading] < first[leading]
