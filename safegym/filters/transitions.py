"""Recorded steps of a plant, and how its states changed in them."""

from typing import NamedTuple

import numpy as np

from safegym.arrays import Flags, Floats
from safegym.codegen.integrator import Stepping
from safegym.systems.plant import compile_plant
from safegym.systems.system import System


class Transitions(NamedTuple):
    """A row for each step, oldest first."""

    before: Floats
    controls: Floats
    after: Floats
    is_first: Flags
    """Whether the step began an episode."""
    usable: Flags

    def rows(self, which: slice | Flags) -> Transitions:
        return Transitions._make(column[which] for column in self)


def predicted_change(system: System, stepping: Stepping, before: Floats, controls: Floats) -> Floats:
    """The model's change over one period, for controls (..., N, nu) at the states (N, nx)."""
    after = np.array(np.broadcast_to(before, controls.shape[:-1] + before.shape[-1:]), order="C")
    rows = np.ascontiguousarray(controls).reshape(-1, controls.shape[-1])
    compile_plant(system.equations, stepping).hold(after.reshape(len(rows), -1), rows)
    return system.region.change(before, after)
