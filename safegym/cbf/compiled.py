"""A CBF's value and Lie derivatives as machine code, one state at a time. A test ties this to the torch module."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from numpy.typing import NDArray

from safegym.cbf.lanes import WIDTH, load, rint, splat, store, total
from safegym.systems import native
from safegym.systems.native import Floats, call, inner, kernel
from safegym.systems.scalar import logaddexp

if TYPE_CHECKING:
    from safegym.cbf.network import CBF

Singles = NDArray[np.float32]
_UNROLL = 4
"""Inputs taken at once, into separate sums, so that each multiply-add need not wait for the last."""


class Barrier(NamedTuple):
    """A snapshot of a CBF for the kernels. It holds addresses, so it is valid only in the process that made it."""

    encode: int
    differentiate: int
    weights: Singles
    """Every weight, in the order in which `evaluate` reads them."""
    widths: NDArray[np.int64]
    """The padded sizes of the input and of each hidden layer."""
    scale: float
    beta: float


def _padded(array: Any, *multiples: int) -> Any:
    return np.pad(array, [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)])


def _blocks(matrix: Any) -> Any:
    """An (outputs, inputs) matrix as blocks of WIDTH outputs, each block input by input."""
    return matrix.reshape(-1, WIDTH, matrix.shape[1]).transpose(0, 2, 1).ravel()


def compile_cbf(cbf: "CBF") -> Barrier:
    layers = [[part.detach().cpu().double().numpy() for part in (layer.weight, layer.bias)] for layer in cbf.layers]
    *hidden, (last_weight, last_bias) = layers
    forward: list[Any] = []
    backward: list[Any] = []
    widths = [len(_padded(hidden[0][0][0], _UNROLL))]
    for weight, bias in hidden:
        # Phases are in turns, which makes their reduction to one period exact.
        turns = _padded(weight, WIDTH, WIDTH) / math.tau
        forward += [_padded(bias, WIDTH) / math.tau, _blocks(turns[:, : widths[-1]])]
        backward.insert(0, _blocks(turns.T * math.tau))
        widths.append(len(turns))
    packed = np.concatenate([*forward, _padded(last_weight[0], WIDTH), _padded(last_bias, WIDTH), *backward])
    weights = aligned(len(packed))
    weights[:] = packed
    addresses = (native.address(cbf.system.equations, name) for name in ("encode", "differentiate"))
    return Barrier(next(addresses), next(addresses), weights, np.array(widths), float(cbf.scale), float(cbf.beta))


@kernel
def aligned(count: int) -> Singles:
    """Zeros that start on a cache line: a vector load across two lines costs double."""
    memory = np.zeros(count + 16, np.float32)
    start = -(memory.ctypes.data // 4) % 16
    return memory[np.int64(start) : np.int64(start) + count]


@kernel
def workspace(barrier: Barrier) -> Singles:
    return aligned(2 * (barrier.widths.sum() + WIDTH))


def _in_squared_turns(function: Any) -> tuple[float, ...]:
    """The coefficients of a polynomial in t² that fits function(t) for |t| ≤ ½ to float32's precision."""
    fit = Chebyshev.interpolate(lambda square: function(np.sqrt(square)), 6, domain=[0, 0.25])
    return tuple(map(float, fit.convert(kind=Polynomial).coef))


_SINE = _in_squared_turns(lambda turns: np.sin(math.tau * turns) / turns)
_COSINE = _in_squared_turns(lambda turns: np.cos(math.tau * turns))


@inner
def _polynomial(k: tuple[float, ...], t: Any) -> Any:
    t2 = t * t
    high = splat(k[4]) + splat(k[5]) * t + splat(k[6]) * t2
    return splat(k[0]) + splat(k[1]) * t + (splat(k[2]) + splat(k[3]) * t + high * t2) * t2


@inner
def _product(weights: Singles, at: int, work: Singles, source: int, count: int) -> Any:
    """One block of weights times work[source : source + count]."""
    a = b = c = d = splat(0.0)
    for i in range(0, count, _UNROLL):
        row, j = at + i * WIDTH, np.uint64(source + i)
        a = a + load(weights, row) * splat(work[j])
        b = b + load(weights, row + WIDTH) * splat(work[j + np.uint64(1)])
        c = c + load(weights, row + 2 * WIDTH) * splat(work[j + np.uint64(2)])
        d = d + load(weights, row + 3 * WIDTH) * splat(work[j + np.uint64(3)])
    return (a + b) + (c + d)


@inner
def evaluate(barrier: Barrier, work: Singles, x: Floats, gains: Floats) -> tuple[float, float, float]:
    """Return V, L_fV and c at x, and write L_gV to `gains`. With no room in `gains`, skip the derivatives.

    `work` holds the features, then each layer's sines followed by its cosines.
    """
    weights, widths = barrier.weights, barrier.widths
    c = call(barrier.encode, (x, work))
    inputs = -(-widths[0] // WIDTH) * WIDTH
    at, source, target = 0, 0, inputs
    for layer in range(1, len(widths)):
        count, width = widths[layer - 1], widths[layer]
        bias, at = at, at + width
        for block in range(0, width, WIDTH):
            turns = load(weights, bias + block) + _product(weights, at, work, source, count)
            turns = turns - rint(turns)
            store(work, target + block, turns * _polynomial(_SINE, turns * turns))
            store(work, target + width + block, _polynomial(_COSINE, turns * turns))
            at += count * WIDTH
        source, target = target, target + 2 * width

    # From here on, each layer's cosines give way to ∂z/∂phase.
    width, output = widths[-1], splat(0.0)
    for block in range(0, width, WIDTH):
        weight = load(weights, at + block)
        output = output + weight * load(work, source + block)
        store(work, source + width + block, weight * load(work, source + width + block))
    logit = barrier.beta * (total(output) + weights[at + width])
    soft = logaddexp(logit, 0.0)
    value = c - barrier.scale * soft / barrier.beta
    if len(gains) == 0:
        return value, 0.0, c

    at += width + WIDTH
    for layer in range(len(widths) - 1, 0, -1):
        count, width = widths[layer], widths[layer - 1] if layer > 1 else inputs
        target = source - width
        for block in range(0, width, WIDTH):
            slope = _product(weights, at, work, source + widths[layer], count)
            store(work, target + block, slope * load(work, target + block) if layer > 1 else slope)
            at += count * WIDTH
        source = target - width
    return value, call(barrier.differentiate, (x, work, barrier.scale * math.exp(logit - soft), gains)), c


@kernel
def _evaluate_rows(barrier: Barrier, states: Floats, values: Floats, drifts: Floats, gains: Floats) -> None:
    work = workspace(barrier)
    for row in range(len(states)):
        values[row], drifts[row], _ = evaluate(barrier, work, states[row], gains[row])


def lie(barrier: Barrier, states: Floats, controls: int) -> tuple[Floats, Floats, Floats]:
    """V (N,), L_fV (N,) and L_gV (N, controls) at C-ordered float64 states."""
    values, drifts, gains = np.empty(len(states)), np.empty(len(states)), np.empty((len(states), controls))
    native.over_rows(
        lambda rows: _evaluate_rows(barrier, states[rows], values[rows], drifts[rows], gains[rows]), len(states), 1024
    )
    return values, drifts, gains


def value(barrier: Barrier, states: Floats) -> Floats:
    return lie(barrier, states, 0)[0]
