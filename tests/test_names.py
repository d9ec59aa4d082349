"""Names that Python rewrites when it reads source code: the micro sign becomes a Greek mu, and ϕ becomes φ."""

import numpy as np
import pytest

import safegym
from safegym import Control, State, System
from safegym.evaluation.plots import slice_axes
from safegym.systems.constraints import Interval
from safegym.systems.variables import position
from safegym.training import config


class Greek(System):
    states = (State("ϕ", -1, 1), State("µ", -2, 2))
    controls = (Control("ϑ", -1, 1),)

    def dynamics(self, x, u):
        return x.µ, u.ϑ - x["ϕ"]

    def constraint(self, x):
        return 0.5 - abs(x.ϕ)


def test_such_names_work_wherever_a_name_is_given():
    x = np.array([0.25, 1.5])
    np.testing.assert_allclose(Greek().f(x), [1.5, -0.25])
    system = Greek(domain={"µ": (-3, 3)}, limits={"ϑ": (-4, 4)}, constraints=[Interval("µ", high=2)], enclosed=False)
    assert (system.region.high[1], system.vertices.max(), system.c(x)) == (3, 4, 0.5)
    env = safegym.SystemEnv(system, safegym.Task(goal={"ϕ": 0.1}, start={"µ": (1.0, 1.0)}))
    assert env.reset(seed=0)[0][1] == 1
    assert slice_axes(system, config.checked(config.read_overrides(["plot.axes=[µ,ϕ]"]), "").plot) == (1, 0)
    assert position("state", "\N{GREEK SMALL LETTER MU}", system.region.names) == 1


def test_two_names_that_python_cannot_tell_apart_are_refused():
    class Twins(Greek):
        states = (State("ϕ", -1, 1), State("φ", -1, 1))

    with pytest.raises(ValueError, match="both 'φ' to Python"):
        Twins()
