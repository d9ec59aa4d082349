"""Find where a plant can rest, and design linear controllers that hold it there."""

import itertools
from collections.abc import Iterator

import numpy as np
import scipy.linalg

from safegym.arrays import Flags, Floats
from safegym.cbf.rest import Rest, offsets, tangents
from safegym.codegen.programs import Program
from safegym.systems.system import System

_STARTS, _NEWTON_STEPS, _NUDGE, _STILL = 128, 30, 1e-6, 1e-9
_MOST_ACTION = 0.9
"""An equilibrium must leave some control to spare."""
_EFFORTS = 0.03, 0.3, 3.0, 30.0, 300.0
"""The LQR's weights on the normalised controls, against 1 on each offset in units of its spread where c > 0."""


def _rates(system: System, x: Floats, actions: Floats) -> Floats:
    return system.f(x) + (system.g(x) @ system.control_set.to_control(actions)[..., None])[..., 0]


def _slopes(system: System, x: Floats, actions: Floats) -> tuple[Floats, Floats]:
    """The rates' Jacobians in the state (N, nx, nx) and in the action (N, nx, nu)."""
    nudges = np.diag(_NUDGE * (system.region.high - system.region.low))
    ahead, behind = (_rates(system, x[:, None] + way, actions[:, None]) for way in (nudges, -nudges))
    return (ahead - behind).transpose(0, 2, 1) / (2 * nudges.diagonal()), system.g(x) * system.control_set.half_range


def _speed(system: System, x: Floats, actions: Floats) -> Floats:
    """The fastest relevant rate, in ranges for each of the plant's time scales."""
    region, relevant = system.region, system.equations.relevant
    return abs(_rates(system, x, actions) / (region.high - region.low))[..., relevant].max(-1) * system.time_scale


@np.errstate(all="ignore")
def _settle(system: System, starts: Floats) -> tuple[Floats, Floats]:
    """Those of the equilibria next to the starts that Newton's method finds, and their actions."""
    region, controls, relevant = system.region, system.control_set, system.equations.relevant
    half, center = (region.high - region.low)[relevant] / 2, controls.to_action(controls.vertices.mean(0))
    x, actions = starts.copy(), np.tile(center, (len(starts), 1))
    for _ in range(_NEWTON_STEPS):
        in_state, in_action = _slopes(system, x, actions)
        slopes = np.concatenate([in_state[..., relevant] * half, in_action], 2)[:, relevant] / half[:, None]
        errors = _rates(system, x, actions)[:, relevant, None] / half[:, None]
        step = -(np.linalg.pinv(np.nan_to_num(slopes, posinf=0, neginf=0), 1e-9) @ errors)[..., 0]
        step /= np.maximum(2 * abs(step).max(1, keepdims=True), 1)
        x[:, relevant] += step[:, : len(relevant)] * half
        x = region.settled(x).clip(region.low, region.high)
        actions = controls.to_action(controls.drawn_in(actions + step[:, len(relevant) :], 1 - _MOST_ACTION))
    found = _speed(system, x, actions) < _STILL
    return x[found], actions[found]


def equilibria(system: System, safe: Floats, rng: np.random.Generator) -> list[tuple[Floats, Floats]]:
    """A few (state, action) that differ: the plainest, the one with most to spare, and others far from these."""
    region = system.region
    plain = np.array([region.rest, np.where(region.can_leave, (region.low + region.high) / 2, region.rest)])
    first = _settle(system, plain)
    x, actions = _settle(system, rng.choice(safe, _STARTS))
    spare = system.c(x) * (1 - abs(actions).max(1))
    order = spare.argsort()[::-1][: max(1, (spare > 0).sum() // 2)]
    x, actions = (np.vstack([head, rest[order]]) for head, rest in zip(first, (x, actions), strict=True))
    chosen = list(range(min(len(x), len(first[0]) + 1)))
    for _ in range(2 if len(x) else 0):
        chosen.append(np.linalg.norm((x[:, None] - x[chosen]) / (region.high - region.low), axis=2).min(1).argmax())
    distinct = {tuple(x[index].round(9)): index for index in chosen}
    return [(x[index], actions[index]) for index in distinct.values()]


def _free(system: System, state: Floats, action: Floats, moves: Floats) -> Flags:
    """The offsets along which the plant stays at rest. `moves` has a change of the state for each."""
    shares = np.array([-0.61, -0.23, 0.17, 0.53])[:, None, None]
    return _speed(system, system.region.normalised(state + shares * moves), action).max(0) < 1e3 * _STILL


def _regulator(a: Floats, b: Floats, effort: float) -> tuple[Floats, Floats]:
    """The LQR's gain, and the triangular root of a norm that every period shrinks at nearly its slowest mode's rate."""
    if not len(a):
        return b.T, a
    cost = effort * np.eye(b.shape[1])
    value = scipy.linalg.solve_discrete_are(a, b, np.eye(len(a)), cost)
    gain = np.linalg.solve(cost + b.T @ value @ b, b.T @ value @ a)
    slowest = float(abs(np.linalg.eigvals(closed := a - b @ gain)).max())
    if not slowest < 1 - 1e-6:
        raise np.linalg.LinAlgError
    norm = scipy.linalg.solve_discrete_lyapunov(closed.T / max(slowest, 0.1) ** 0.6, np.eye(len(a)))
    # Along its longest axis, the unit ball reaches as far as the safe states do.
    return gain, scipy.linalg.cholesky(norm / np.linalg.eigvalsh(norm)[0])


def candidates(system: System, chart: Program, safe: Floats, period: float, rng: np.random.Generator) -> Iterator[Rest]:
    """Controllers about the equilibria, gentle and firm, that stop wherever they can or at the very point."""
    seen = set()
    for state, action in equilibria(system, safe, rng):
        spread = np.sqrt(3) * offsets(chart, state, safe).std(0)
        slopes = tangents(system, chart, state, state[None])[0] / spread[:, None]
        moves, size = np.linalg.pinv(slopes, 1e-9), len(spread)
        in_state, in_action = (part[0] for part in _slopes(system, state[None], action[None]))
        rates = np.c_[slopes @ in_state @ moves, slopes @ in_action]
        held = scipy.linalg.expm(np.vstack([rates, np.zeros((len(action), rates.shape[1]))]) * period)[:size]
        free = _free(system, state, action, moves.T)
        # A body must be able to stop wherever it is.
        if (abs(slopes[~free][:, system.region.position]) > _STILL).any():
            continue
        for kept, effort in itertools.product((~free, np.ones(size, bool))[: 1 if system.body else 2], _EFFORTS):
            key = (effort * kept.any(), *kept, *offsets(chart, system.region.rest, state)[kept].round(6))
            if key in seen or (kept.all() and not system.c(state) > 0):
                continue
            seen.add(key)
            gain, shape = np.zeros((len(action), size)), np.zeros((size, size))
            try:
                gain[:, kept], shape[np.ix_(kept, kept)] = _regulator(
                    held[kept, :size][:, kept], held[kept, size:], effort
                )
            except np.linalg.LinAlgError, ValueError:
                continue
            parts = {"state": state, "action": action, "gain": gain / spread, "shape": shape / spread}
            yield Rest(chart=chart, drift=0.0, period=period, **{name: part.tolist() for name, part in parts.items()})
