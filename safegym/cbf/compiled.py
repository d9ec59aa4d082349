"""A CBF's value and Lie derivatives as machine code. A test ties this to the torch module."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from safegym.arrays import Floats, Rows, Singles
from safegym.cbf.frozen import AnyCBF
from safegym.codegen import native
from safegym.codegen.lanes import WIDTH, load, rint, splat, store, total
from safegym.codegen.native import call, inner, kernel
from safegym.codegen.scalar import logaddexp
from safegym.codegen.threads import over_rows

_GROUP = 8
"""States that pass through the network together, so that each block of weights is fetched once for all of them."""
_LINE = 16
"""The float32 values in a cache line. A vector load across two lines costs double."""
_UNROLL = 4
"""Inputs taken at once, into separate sums, so that each multiply-add need not wait for the last."""


class Barrier(NamedTuple):
    """A snapshot of a CBF for the kernels. It holds addresses, so it is valid only in the process that made it."""

    encode: int
    differentiate: int
    weights: Singles
    """Every weight, in the order in which `evaluate` reads them."""
    widths: Rows
    """The padded sizes of the input and of each hidden layer."""
    room: int
    """The work memory of one state."""
    scale: float
    beta: float


class Readings(NamedTuple):
    """V, L_fV, L_gV and c, with a row for each state. With no columns in `gains`, the derivatives are skipped."""

    value: Floats
    drift: Floats
    gains: Floats
    c: Floats
    work: Singles
    """For each state of a group: the features, then each layer's sines followed by its cosines."""


def _padded(array: Any, *multiples: int) -> Any:
    return np.pad(array, [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)])


def _blocks(matrix: Any) -> Any:
    """An (outputs, inputs) matrix as blocks of WIDTH outputs, each block input by input."""
    return matrix.reshape(-1, WIDTH, matrix.shape[1]).transpose(0, 2, 1).ravel()


def compile_cbf(source: AnyCBF) -> Barrier:
    cbf = source.frozen()
    *hidden, (last_weight, last_bias) = [[part.astype(float) for part in layer] for layer in cbf.layers]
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
    weights = _aligned(len(packed))
    weights[:] = packed
    encode, differentiate = (native.address(cbf.system.equations, name) for name in ("encode", "differentiate"))
    room = -(-widths[0] // WIDTH) * WIDTH + 2 * sum(widths[1:])
    return Barrier(encode, differentiate, weights, np.array(widths), room, float(cbf.scale), float(cbf.beta))


def _aligned(count: int) -> Singles:
    memory = np.empty(count + _LINE, np.float32)
    start = -memory.ctypes.data // 4 % _LINE
    return memory[start : start + count]


def new_readings(barrier: Barrier, count: int, controls: int) -> Readings:
    value, drift, c = np.empty(count), np.empty(count), np.empty(count)
    return Readings(value, drift, np.empty((count, controls)), c, _aligned(min(count, _GROUP) * barrier.room))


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
def _forward(weights: Singles, widths: Rows, work: Singles, room: int, members: int, inputs: int) -> tuple[int, int]:
    """Fill in the sines and cosines. Return where the output layer's weights start, and the last sines."""
    at, source, target = 0, 0, inputs
    for layer in range(1, len(widths)):
        count, width = widths[layer - 1], widths[layer]
        bias, at = at, at + width
        for block in range(0, width, WIDTH):
            for member in range(members):
                own = member * room
                turns = load(weights, bias + block) + _product(weights, at, work, own + source, count)
                turns = turns - rint(turns)
                store(work, own + target + block, turns * _polynomial(_SINE, turns * turns))
                store(work, own + target + width + block, _polynomial(_COSINE, turns * turns))
            at += count * WIDTH
        source, target = target, target + 2 * width
    return at, source


@inner
def _backward(weights: Singles, widths: Rows, work: Singles, room: int, members: int, at: int, source: int) -> None:
    """Given ∂z/∂phase in place of the last cosines, replace the others too, and the features with ∂z/∂features."""
    for layer in range(len(widths) - 1, 0, -1):
        count, width = widths[layer], widths[layer - 1] if layer > 1 else source
        target = source - width
        for block in range(target, source, WIDTH):
            for member in range(members):
                own = member * room
                slope = _product(weights, at, work, own + source + count, count)
                store(work, own + block, slope * load(work, own + block) if layer > 1 else slope)
            at += count * WIDTH
        source = target - width


@inner
def evaluate(barrier: Barrier, states: Floats, rows: Rows, out: Readings) -> None:
    """Take the readings at the states in `rows`. A state's readings do not depend on the others in its group."""
    weights, widths, work, room = barrier.weights, barrier.widths, out.work, barrier.room
    inputs, width = -(-widths[0] // WIDTH) * WIDTH, widths[-1]
    for first in range(0, len(rows), _GROUP):
        members = min(_GROUP, len(rows) - first)
        for member in range(members):
            row = rows[first + member]
            # Zero weights would not cancel a NaN that an earlier state left in the padding.
            store(work, member * room + inputs - WIDTH, splat(0.0))
            out.c[row] = call(barrier.encode, (states[row], work[member * room :]))
        at, last = _forward(weights, widths, work, room, members, inputs)
        for member in range(members):
            row, sines, output = rows[first + member], member * room + last, splat(0.0)
            for block in range(0, width, WIDTH):
                weight = load(weights, at + block)
                output = output + weight * load(work, sines + block)
                store(work, sines + width + block, weight * load(work, sines + width + block))
            logit = barrier.beta * (total(output) + weights[at + width])
            soft = logaddexp(logit, 0.0)
            out.value[row] = out.c[row] - barrier.scale * soft / barrier.beta
            # ∂r/∂z waits here for the derivatives.
            out.drift[row] = barrier.scale * math.exp(logit - soft)
        if out.gains.shape[1]:
            _backward(weights, widths, work, room, members, at + width + WIDTH, last)
            for member in range(members):
                row, slopes = rows[first + member], work[member * room :]
                out.drift[row] = call(barrier.differentiate, (states[row], slopes, out.drift[row], out.gains[row]))


@kernel
def _evaluate_rows(barrier: Barrier, states: Floats, rows: Rows, out: Readings) -> None:
    evaluate(barrier, states, rows, out)


def lie(barrier: Barrier, states: Floats, controls: int) -> tuple[Floats, Floats, Floats]:
    """V (N,), L_fV (N,) and L_gV (N, controls) at C-ordered float64 states."""
    out, every = new_readings(barrier, len(states), controls), np.arange(len(states))

    def read(rows: slice) -> None:
        own = out._replace(work=_aligned(len(out.work))) if rows.start else out
        _evaluate_rows(barrier, states, every[rows], own)

    over_rows(read, len(states), 1024)
    return out.value, out.drift, out.gains


def value(barrier: Barrier, states: Floats) -> Floats:
    return lie(barrier, states, 0)[0]
