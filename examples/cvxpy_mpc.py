"""Your own convex MPC, which knows nothing of the obstacle, under SafetyFilter. No env is involved."""

import cvxpy as cp
import numpy as np

import safegym

DT, STEPS_AHEAD, GOAL = 0.05, 30, np.array([2.5, 0.0])
A = np.kron([[1, DT], [0, 1]], np.eye(2))
B = np.kron([[DT**2 / 2], [DT]], np.eye(2))

start, x, u = cp.Parameter(4), cp.Variable((4, STEPS_AHEAD + 1)), cp.Variable((2, STEPS_AHEAD))
cost = cp.sum_squares(x[:2] - GOAL[:, None]) + 0.5 * cp.sum_squares(x[2:]) + 0.1 * cp.sum_squares(u)
mpc = cp.Problem(cp.Minimize(cost), [x[:, 0] == start, x[:, 1:] == A @ x[:, :-1] + B @ u, cp.abs(u) <= 1])

safety = safegym.SafetyFilter("DoubleIntegrator2D", dt=DT)
for filtered in (False, True):
    state, clearance = np.array([-3.0, 0.2, 0.0, 0.0]), np.inf
    for _ in range(200):
        start.value = state
        mpc.solve(cp.CLARABEL)
        control = safety(state, u.value[:, 0]).control if filtered else u.value[:, 0]
        state = A @ state + B @ control
        clearance = min(clearance, safety.system.c(state))
    print(f"filtered={filtered}: least clearance {clearance:+.3f} m, ends at {state[:2].round(2)}")
