"""Maximal CBFs against an opponent, beside a closed form and beside hj_reachability's grid. Needs the bench extra.

python benchmarks/games.py
"""

import time

import hj_reachability as hj
import jax
import numpy as np
from timing import table

import safegym
from safegym import Control, State, System
from safegym.evaluation.ground_truth import closed_form, iou
from safegym.math import cos, norm, sin

SPEED, SEPARATION, SIDES = 5.0, 5.0, (81, 81, 60)


class TwoAircraft(System):
    """The game of Mitchell, Bayen and Tomlin (2005), with the parameters of hj_reachability's Air3d."""

    pursuer_turn: float = 0.0
    enclosed: bool = False

    states = (State("x", -10, 22), State("y", -14, 14), State.angle("bearing"))
    controls = (Control("turn", -1, 1),)
    dt = 0.05

    def dynamics(self, x, u):
        closing = SPEED * (cos(x.bearing) - 1)
        return closing + u.turn * x.y, SPEED * sin(x.bearing) - u.turn * x.x, self.pursuer_turn - u.turn

    def constraint(self, x):
        return norm(x.x, x.y) - SEPARATION


def air3d(system):
    box = hj.sets.Box(system.region.low, system.region.high)
    grid = hj.Grid.from_lattice_parameters_and_boundary_conditions(box, SIDES, periodic_dims=2)
    tube = hj.SolverSettings.with_accuracy("high", hamiltonian_postprocessor=hj.solver.backwards_reachable_tube)
    distances = np.linalg.norm(grid.states[..., :2], axis=-1) - SEPARATION
    values = hj.step(tube, hj.systems.Air3d(), grid, 0.0, distances, -4.0, progress_bar=False)
    return lambda x: np.asarray(jax.vmap(lambda state: grid.interpolate(values, state))(x)) > 0


pushed = safegym.make_system("DoubleIntegrator1D", {"uncertainty": {"disturbance": {"v": 0.2}}})
pursued = TwoAircraft(uncertainty={"parameters": {"pursuer_turn": (-1, 1)}})
row = table("System", "IoU of the safe sets", "seconds to fit")
for system, truth in ((pushed, closed_form), (pursued, air3d)):
    start = time.process_time()
    cbf = safegym.VertexCBFTrainer(system, maximal=True, progress=False).fit()
    seconds = time.process_time() - start
    row(system.name, f"{iou(cbf, truth(system)):.2%}", round(seconds))
