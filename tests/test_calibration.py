"""The levels and margins that a fit chooses for its filter."""

import numpy as np
import pytest
import torch

import safegym
from safegym.agents.hostile import random_controls
from safegym.training import calibration, trust
from safegym.training.sampler import Sampler


@pytest.mark.parametrize("error", [0.0, 0.3])
def test_v_is_trusted_only_above_every_doomed_state(error, rng):
    cbf = safegym.load_cbf("DoubleIntegrator1D")
    with torch.no_grad():
        cbf.layers[-1].bias -= error
    levels = trust.trusted_levels(cbf, Sampler(cbf.system, torch.device("cpu"), rng))
    x = cbf.system.region.sample(200_000, rng)
    p, v = x.T
    doomed = x[abs(p + v * abs(v) / (2 * cbf.system.control_set.high[0])) > 1]
    highest = float(cbf(torch.tensor(doomed)).detach().max())
    assert highest < levels["certain"] < 2 * highest + 0.2 * cbf.scale
    assert (highest > 0.1 * cbf.scale) == bool(error)

    cbf.tuning = cbf.tuning.but(**levels)
    assert not safegym.SafetyFilter(cbf).admits(doomed).any()


@pytest.mark.parametrize(("name", "is_raised"), [("KinematicBicycle", True), ("LandingRocket", False)])
def test_the_margin_rises_above_the_rollouts_only_where_few_more_controls_are_corrected(name, is_raised, rng):
    cbf = safegym.load_cbf(name)
    cbf.tuning = cbf.tuning.but(margin=0.06 * cbf.scale)
    before = safegym.SafetyFilter(cbf)
    calibration._steer_above_rollouts(cbf, rng)
    assert (cbf.tuning.margin > cbf.tuning.certain) == is_raised

    x = cbf.system.region.sample(4000, rng)
    x = x[before.admits(x)]
    u = random_controls(cbf.system, len(x), rng)
    assert np.mean(before(x, u).status != safegym.SafetyFilter(cbf)(x, u).status) < 0.03
