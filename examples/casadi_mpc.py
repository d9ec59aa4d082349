"""A CasADi MPC that looks too few steps ahead to brake in time, with V as its terminal constraint.

V is learned and the solver may fail, so SafetyFilter stands behind the MPC and checks each control by a rollout.
"""

import argparse

import casadi
import numpy as np

import safegym
from safegym.export.casadi import from_system

STEPS_AHEAD, START, GOAL, CLEARANCE = 5, np.array([-3.5, 0.3, 1.5, 0.0]), np.array([2.5, 0.0]), 0.05
SLACK_COST = 1e3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
steps = parser.parse_args().steps

cbf = safegym.load_cbf("DoubleIntegrator2D")
model, barrier, safety = from_system(cbf.system), cbf.to_casadi(), safegym.SafetyFilter(cbf)
limits = cbf.system.control_set


def make_mpc(terminal):
    """A function from the state and a guess to the planned controls. Slack keeps the problem feasible."""
    opti = casadi.Opti()
    start, u, slack = opti.parameter(4), opti.variable(2, STEPS_AHEAD), opti.variable()
    x, cost = start, SLACK_COST * slack + 0.01 * casadi.sumsqr(u)
    opti.subject_to(slack >= 0)
    for k in range(STEPS_AHEAD):
        x = model.step(x, u[:, k])
        cost += casadi.sumsqr(x[2:] - 0.7 * (GOAL - x[:2]))
        opti.subject_to(opti.bounded(limits.low, u[:, k], limits.high))
        opti.subject_to(model.constraint(x) + slack >= CLEARANCE)
    if terminal:
        opti.subject_to(barrier.value(x) + slack >= cbf.tuning.margin + CLEARANCE)
    opti.minimize(cost)
    options = {"print_level": 0, "sb": "yes", "tol": 1e-4, "max_iter": 30}
    opti.solver("ipopt", {"print_time": False}, options)
    return opti.to_function("mpc", [start, u], [u])


runs = {"plain": (False, False), "terminal V": (True, False), "terminal V and filter": (True, True)}
for name, (terminal, filtered) in runs.items():
    mpc, state, plan = make_mpc(terminal), START, np.zeros((2, STEPS_AHEAD))
    clearance, changed = np.inf, 0
    for _ in range(steps):
        plan = mpc(state, plan).full()
        control = plan[:, 0].clip(limits.low, limits.high)
        if filtered:
            result = safety(state, control)
            control, changed = result.control, changed + (result.status != safegym.FilterStatus.PASSED)
        state = model.step(state, control).full().ravel()
        clearance = min(clearance, float(model.constraint(state)))
    print(f"{name}: least clearance {clearance:+.3f} m, ends at {state[:2].round(2)}, {changed} controls changed")
