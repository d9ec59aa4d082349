"""The label sources against exhaustive enumeration."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from robots import DiffDrive

import safegym
from safegym.training.recipe import TREE_METHODS, Search
from safegym.training.search import search

SAMPLING_METHODS = ("mppi", "cem", "icem", "random_shooting")
SYSTEMS = {name: safegym.make_system(name) for name in ("DubinsCar", "DoubleIntegrator2D", "KinematicBicycle")}
SYSTEMS["DiffDrive"] = DiffDrive()


def follow(system, x, controls, step):
    """The states along Euler steps of controls (N, K, nu). These plants have no saturation."""
    path = [x]
    for u in controls.transpose(1, 0, 2):
        path.append(path[-1] + step * (system.f(path[-1]) + np.einsum("nij,nj->ni", system.g(path[-1]), u)))
    return np.stack(path, 1)


def exhaustive(system, starts, steps, step):
    sequences = np.array(list(itertools.product(system.vertices, repeat=steps)))
    return [system.c(follow(system, np.tile(x, (len(sequences), 1)), sequences, step)).min(1).max() for x in starts]


@settings(max_examples=40)
@given(
    st.sampled_from(sorted(SYSTEMS)), st.sampled_from(TREE_METHODS), st.sampled_from([0.0, 0.3]), st.integers(0, 999)
)
def test_a_tree_search_is_exact_at_full_width_and_never_above(name, method, lookahead, seed):
    system = SYSTEMS[name]
    starts = 0.6 * system.region.sample(12, np.random.default_rng(seed))
    truth = np.array(exhaustive(system, starts, 4, 0.4))
    full, narrow = (
        search(
            system, torch.tensor(starts), Search(method=method, width=width, steps=4, step=0.4, lookahead=lookahead)
        ).values
        for width in (len(system.vertices) ** 4, 2)
    )
    np.testing.assert_allclose(full, truth, atol=1e-9)
    assert (narrow.numpy() <= truth + 1e-9).all()


@pytest.mark.parametrize("name", ["DoubleIntegrator2D", "DiffDrive"])
@pytest.mark.parametrize("method", TREE_METHODS + SAMPLING_METHODS)
def test_a_returned_trajectory_is_allowed_and_earns_its_label(name, method, rng):
    system = SYSTEMS[name]
    starts = system.region.sample(40, rng)
    labels = search(system, torch.tensor(starts), Search(method=method, width=10, steps=9, step=0.2), trajectories=True)
    controls, path = labels.controls.numpy(), follow(system, starts, labels.controls.numpy(), 0.2)
    np.testing.assert_allclose(labels.states[..., :2], path[..., :2], atol=1e-9)
    np.testing.assert_allclose(labels.values, system.c(path).min(1), atol=1e-9)
    np.testing.assert_allclose(system.control_set.nearest(controls.reshape(-1, 2)), controls.reshape(-1, 2), atol=1e-8)


@pytest.mark.parametrize("method", SAMPLING_METHODS)
def test_a_sampling_search_brakes_but_cannot_beat_full_braking(method):
    system, start = safegym.make_system("DoubleIntegrator1D"), np.array([[0.0, 0.8]])
    value = search(system, torch.tensor(start), Search(method=method, width=200, steps=6, step=0.2)).values
    coasting, braking = (system.c(follow(system, start, np.full((1, 6, 1), u), 0.2)).min() for u in (0.0, -0.5))
    assert coasting + 0.6 * (braking - coasting) < value <= braking + 1e-9


def test_more_passes_and_looking_ahead_raise_a_narrow_searchs_labels(rng):
    system = safegym.make_system("CartPole")
    starts = torch.tensor(system.region.sample(300, rng))
    published, passes, ahead = (
        search(system, starts, Search(width=4, steps=30, step=0.05, **options)).values
        for options in ({}, {"method": "branch_and_bound", "passes": 3}, {"lookahead": 0.3})
    )
    assert (passes >= published).all()
    assert (passes > published).any()
    assert (ahead > 0).sum() > (published > 0).sum()
