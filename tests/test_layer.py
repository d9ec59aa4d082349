"""`CBFLayer` inside a user's model, against the compiled filter's plain QP."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import safegym
from safegym.agents.hostile import random_controls

NAME = "DoubleIntegrator2D"


class Actor(nn.Module):
    def __init__(self, cbf=NAME, **options):
        super().__init__()
        torch.manual_seed(0)
        self.policy, self.layer = nn.Linear(4, 2), safegym.CBFLayer(cbf, **options)

    def forward(self, x):
        return self.layer(x, self.policy(x))


@pytest.fixture(params=["exact", "cvxpylayers"])
def solver(request):
    if request.param == "cvxpylayers":
        pytest.importorskip("cvxpylayers")
    return request.param


@pytest.fixture(scope="module")
def rows():
    """States and controls that the QP corrects, and its controls. Every float type holds the first two exactly."""
    safety, rng = safegym.SafetyFilter(NAME, verify=False), np.random.default_rng(0)
    x, u = (
        np.round(32 * part) / 32
        for part in (safety.system.region.sample(6000, rng), random_controls(safety.system, 6000, rng))
    )
    result = safety(x, u)
    corrected = result.status == safegym.FilterStatus.CORRECTED
    assert corrected.sum() > 20
    return [torch.tensor(part[corrected], dtype=torch.float32) for part in (x, u, result.control)]


def train(actor, x):
    optimiser = torch.optim.Adam(actor.requires_grad_(True).parameters(), lr=0.05)
    for _ in range(3):
        optimiser.zero_grad()
        actor(x).square().sum().backward()
        optimiser.step()


def reinitialise(module):
    if isinstance(module, nn.Linear):
        nn.init.orthogonal_(module.weight)


def test_nothing_done_to_the_actor_reaches_the_cbf(rows):
    x, u, expected = rows
    cbf = safegym.load_cbf(NAME)
    weights, actor = copy.deepcopy(cbf.state_dict()), Actor(cbf)
    train(actor, x)
    assert not torch.equal(actor.policy.weight, Actor().policy.weight)
    actor.apply(reinitialise).bfloat16().float()
    restored = Actor()
    restored.load_state_dict(actor.state_dict())
    for model in (actor, restored, copy.deepcopy(actor)):
        torch.testing.assert_close(model.layer(x, u), expected, atol=2e-3, rtol=0)
    torch.testing.assert_close(cbf.state_dict(), weights, atol=0, rtol=0)
    assert all(part.requires_grad and part.grad is None for part in cbf.parameters())


def test_a_trainable_layer_trains_a_copy_whose_weights_are_never_dropped_in_silence(rows):
    x, u, expected = rows
    cbf = safegym.load_cbf(NAME)
    actor, restored = Actor(cbf, trainable=True), Actor(trainable=True)
    Actor().load_state_dict(actor.state_dict())
    train(actor, x)
    assert (actor.layer(x, u) - expected).abs().max() > 0.1
    torch.testing.assert_close(cbf.state_dict(), safegym.load_cbf(NAME).state_dict(), atol=0, rtol=0)
    restored.load_state_dict(actor.state_dict())
    assert torch.equal(restored(x), actor(x))
    with pytest.raises(ValueError, match="trainable=True"):
        Actor().load_state_dict(actor.state_dict())
    with pytest.raises(TypeError, match="too few digits"):
        actor.bfloat16()(x.bfloat16())


def test_autocast_and_short_floats_give_the_right_controls(rows, solver):
    x, u, expected = rows
    actor = Actor(solver=solver)
    with torch.autocast("cpu", torch.bfloat16):
        results, loss = [actor.layer(x, u), actor.layer(x, u.bfloat16())], actor(x).sum()
    assert torch.autograd.grad(loss, actor.policy.weight)[0].abs().max() > 0
    for dtype in (torch.float16, torch.bfloat16):
        results.append(actor.to(dtype).layer(x.to(dtype), u.to(dtype)))
        assert results[-1].dtype == dtype
    for result in results:
        torch.testing.assert_close(result.float(), expected, atol=5e-3, rtol=0)


def test_a_first_call_in_inference_mode_leaves_the_layer_differentiable(rows, solver):
    x, u, expected = rows
    actor = Actor(solver=solver)
    with torch.inference_mode():
        torch.testing.assert_close(actor.layer(x, u), expected, atol=2e-3, rtol=0)
    assert torch.autograd.grad(actor(x).sum(), actor.policy.weight)[0].abs().max() > 0


@pytest.mark.parametrize("batch", [(0,), (3, 0)])
def test_no_rows_give_no_controls_and_zero_gradients(batch, solver):
    actor = Actor(solver=solver)
    controls = actor(torch.empty(*batch, 4))
    assert controls.shape == (*batch, 2)
    assert not torch.autograd.grad(controls.sum(), actor.policy.weight)[0].any()


def test_threads_get_the_controls_and_gradients_of_a_single_one(rows, solver):
    layer = safegym.CBFLayer(NAME, solver)

    def solve(shift):
        x, u = rows[0].roll(shift, 0).repeat(8, 1), rows[1].roll(shift, 0).repeat(8, 1).requires_grad_()
        control = layer(x, u)
        return control, torch.autograd.grad(control[:, 0].sum(), u)[0]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(solve, range(24)))
    torch.testing.assert_close(together, list(map(solve, range(24))))


def test_one_cbf_listed_twice_is_the_same_as_once(rng):
    cbf = safegym.load_cbf(NAME)
    x, u = torch.tensor(cbf.system.region.sample(500, rng)), torch.tensor(random_controls(cbf.system, 500, rng))
    for twice in ([NAME, NAME], [cbf, NAME, cbf]):
        assert torch.equal(safegym.CBFLayer(twice)(x, u), safegym.CBFLayer(cbf)(x, u))


def test_without_cvxpylayers_only_its_route_is_refused(rows, monkeypatch):
    monkeypatch.setitem(sys.modules, "cvxpylayers.torch", None)
    with pytest.raises(ImportError, match=r"needs the cvxpylayers extra.*C\+\+ compiler"):
        safegym.CBFLayer(NAME, "cvxpylayers")
    assert safegym.CBFLayer([NAME, safegym.load_cbf(NAME, maximal=True)])(*rows[:2]).isfinite().all()
    torch.testing.assert_close(safegym.CBFLayer(NAME)(*rows[:2]), rows[2], atol=2e-3, rtol=0)
