"""Among obstacles, a call gives up paths early. That must cost no admitted state its backup."""

from dataclasses import replace

import numpy as np
import pytest

from safegym import FilterStatus, SafetyFilter, Scene
from safegym.agents.hostile import random_controls
from safegym.filters.avoidance import most_periods
from safegym.systems import registry


@pytest.mark.parametrize("speed", [0.0, 0.7])
@pytest.mark.parametrize("name", registry.WITH_BODY)
def test_no_admitted_state_is_unsafe_and_no_call_passes_the_bound(name, speed, rng):
    """`admits` follows every path to its end."""
    safety = SafetyFilter(name)
    safety._course = replace(safety._course, patience=0)
    system, shape = safety.system, (150, 8, len(safety.system.region.position))
    x, u = system.region.sample(150, rng), random_controls(system, 150, rng)
    points = x[:, None, system.region.position] + rng.normal(0, 2, shape)
    scenes = Scene(points, rng.uniform(0, 0.4, shape[:2]), speed * rng.normal(size=shape))
    statuses, spent = np.zeros((2, 150), int)
    for row in range(150):
        statuses[row] = safety(x[row], u[row], scene=scenes[row]).status
        spent[row] = safety._spare[0].search.spent[0]
    is_admitted = safety.admits(x, scene=scenes)
    assert is_admitted.any() and FilterStatus.UNSAFE in statuses
    assert FilterStatus.UNSAFE not in statuses[is_admitted]
    assert 0 < spent.max() <= most_periods(safety._course, len(system.controls))
