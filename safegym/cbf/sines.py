"""A sine network and its gradient as machine code. A test ties this to the torch module."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from safegym.arrays import Singles
from safegym.cbf.frozen import Layer
from safegym.codegen.jit import inlined, inner
from safegym.codegen.lanes import WIDTH, load, rint, splat, store, total
from safegym.codegen.structs import Indices, Matrix, SingleMatrix, SingleVector, Struct

GROUP = 8
"""States that pass through the network together, so that each block of weights is fetched once for all of them."""
_LINE = 16
"""The float32 values in a cache line. A vector load across two lines costs double."""
_UNROLL = 4
"""Inputs taken at once, into separate sums, so that each multiply-add need not wait for the last."""


class Network(Struct):
    weights: SingleVector
    """Every weight, in the order in which `run` reads them."""
    widths: Indices
    """The padded sizes of the input and of each hidden layer."""
    outputs: int
    memory: int
    """The work memory of one state."""


class Signals(Struct):
    """What passes through a network, with a row for each state."""

    features: SingleMatrix
    outputs: Matrix
    seeds: Matrix
    slopes: SingleMatrix
    """The gradient of seeds·outputs in the features."""
    work: SingleVector
    """For each state of a group: the features, then each layer's sines followed by its cosines."""


def _padded(array: Any, *multiples: int) -> Any:
    return np.pad(array, [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)])


def _blocks(matrix: Any) -> Any:
    """An (outputs, inputs) matrix as blocks of WIDTH outputs, each block input by input."""
    return matrix.reshape(-1, WIDTH, matrix.shape[1]).transpose(0, 2, 1).ravel()


def compile_network(layers: Sequence[Layer]) -> Network:
    *hidden, (last_weight, last_bias) = [[part.astype(float) for part in layer] for layer in layers]
    forward: list[Any] = []
    backward: list[Any] = []
    widths = [len(_padded(hidden[0][0][0], _UNROLL))]
    for weight, bias in hidden:
        # Phases are in turns, which makes their reduction to one period exact.
        turns = _padded(weight, WIDTH, WIDTH) / math.tau
        forward += [_padded(bias, WIDTH) / math.tau, _blocks(turns[:, : widths[-1]])]
        backward.insert(0, _blocks(turns.T * math.tau))
        widths.append(len(turns))
    packed = np.concatenate([*forward, _padded(last_bias, WIDTH), _padded(last_weight, 1, WIDTH).ravel(), *backward])
    weights = _aligned(len(packed))
    weights[:] = packed
    return Network(weights, np.array(widths, np.int64), len(last_bias), _in_lanes(widths[0]) + 2 * sum(widths[1:]))


def padded_features(features: Sequence[Any]) -> list[Any]:
    """Zero weights would not cancel a NaN that another network's features left in the padding."""
    return [*features, *[0.0] * (-len(features) % _UNROLL)]


def _in_lanes(count: int) -> int:
    return -(-count // WIDTH) * WIDTH


def _aligned(count: int) -> Singles:
    memory = np.zeros(count + _LINE, np.float32)
    start = -memory.ctypes.data // 4 % _LINE
    return memory[start : start + count]


def new_signals(networks: Sequence[Network], rows: int) -> Signals:
    """Memory that serves any of the networks."""
    inputs, outputs = _in_lanes(max(one.widths[0] for one in networks)), max(one.outputs for one in networks)
    features, slopes = _aligned(2 * rows * inputs).reshape(2, rows, inputs)
    work = _aligned(GROUP * max(one.memory for one in networks))
    return Signals(features, np.zeros((rows, outputs)), np.ones((rows, outputs)), slopes, work)


def _in_squared_turns(function: Any) -> tuple[float, ...]:
    """The coefficients of a polynomial in t² that fits function(t) for |t| ≤ ½ to float32's precision."""
    fit = Chebyshev.interpolate(lambda square: function(np.sqrt(square)), 6, domain=[0, 0.25])
    return tuple(map(float, fit.convert(kind=Polynomial).coef))


_SINE = _in_squared_turns(lambda turns: np.sin(math.tau * turns) / turns)
_COSINE = _in_squared_turns(lambda turns: np.cos(math.tau * turns))


@inlined
def _polynomial(k: tuple[float, ...], t: Any) -> Any:
    t2 = t * t
    high = splat(k[4]) + splat(k[5]) * t + splat(k[6]) * t2
    return splat(k[0]) + splat(k[1]) * t + (splat(k[2]) + splat(k[3]) * t + high * t2) * t2


@inlined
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


@inlined
def _partial_sums(weights: Singles, at: int, work: Singles, one: int, other: int, count: int) -> tuple[Any, Any]:
    """One of the sums of `_product`, for two sources."""
    a = b = splat(0.0)
    for i in range(0, count, _UNROLL):
        row = load(weights, at + i * WIDTH)
        a, b = a + row * splat(work[np.uint64(one + i)]), b + row * splat(work[np.uint64(other + i)])
    return a, b


@inlined
def _products(weights: Singles, at: int, work: Singles, one: int, other: int, count: int) -> tuple[Any, Any]:
    """`_product` for two sources, to the last bit. They share each load of the weights, which is what takes time."""
    a, e = _partial_sums(weights, at, work, one, other, count)
    b, f = _partial_sums(weights, at + WIDTH, work, one + 1, other + 1, count)
    c, g = _partial_sums(weights, at + 2 * WIDTH, work, one + 2, other + 2, count)
    d, h = _partial_sums(weights, at + 3 * WIDTH, work, one + 3, other + 3, count)
    return (a + b) + (c + d), (e + f) + (g + h)


@inlined
def _next_product(
    network: Network, at: int, work: Singles, source: int, count: int, left: int, spare: Any
) -> tuple[Any, Any]:
    """A member's product, and the `spare` for the next. The last two of those `left` are a pair, and so on back."""
    if left % 2 == 0:
        return _products(network.weights, at, work, source, source + network.memory, count)
    return spare, spare


@inlined
def _forward(network: Network, work: Singles, members: int, inputs: int) -> tuple[int, int]:
    """Fill in the sines and cosines. Return where the output layer's weights start, and the last sines."""
    weights, widths, at, source, target = network.weights, network.widths, 0, 0, inputs
    for layer in range(1, len(widths)):
        count, width = widths[layer - 1], widths[layer]
        bias, at = at, at + width
        for block in range(0, width, WIDTH):
            spare = _product(weights, at, work, source, count) if members % 2 else splat(0.0)
            for member in range(members):
                own = member * network.memory
                product, spare = _next_product(network, at, work, own + source, count, members - member, spare)
                turns = load(weights, bias + block) + product
                turns = turns - rint(turns)
                store(work, own + target + block, turns * _polynomial(_SINE, turns * turns))
                store(work, own + target + width + block, _polynomial(_COSINE, turns * turns))
            at += count * WIDTH
        source, target = target, target + 2 * width
    return at, source


@inlined
def _backward(network: Network, work: Singles, members: int, at: int, source: int) -> None:
    """Given the gradient in the last phases in place of their cosines, replace the others too, and the features."""
    weights, widths = network.weights, network.widths
    for layer in range(len(widths) - 1, 0, -1):
        count, width = widths[layer], widths[layer - 1] if layer > 1 else source
        target = source - width
        for block in range(target, source, WIDTH):
            spare = _product(weights, at, work, source + count, count) if members % 2 else splat(0.0)
            for member in range(members):
                own = member * network.memory
                slope, spare = _next_product(network, at, work, own + source + count, count, members - member, spare)
                store(work, own + block, slope * load(work, own + block) if layer > 1 else slope)
            at += count * WIDTH
        source = target - width


@inner
def run(network: Network, signals: Signals, rows: Indices, with_slopes: bool) -> None:
    """From the features in `rows`, write the outputs and perhaps the slopes. No row's result depends on another."""
    weights, work, width = network.weights, signals.work, network.widths[len(network.widths) - 1]
    inputs = -(-network.widths[0] // WIDTH) * WIDTH
    for first in range(0, len(rows), GROUP):
        members = min(GROUP, len(rows) - first)
        for member in range(members):
            for block in range(0, inputs, WIDTH):
                store(work, member * network.memory + block, load(signals.features[rows[first + member]], block))
        at, last = _forward(network, work, members, inputs)
        for member in range(members):
            row, sines = rows[first + member], member * network.memory + last
            for output in range(network.outputs):
                terms = splat(0.0)
                for block in range(0, width, WIDTH):
                    terms = terms + load(weights, at + WIDTH + output * width + block) * load(work, sines + block)
                signals.outputs[row, output] = total(terms) + weights[at + output]
            for block in range(0, width if with_slopes else 0, WIDTH):
                terms = splat(0.0)
                for output in range(network.outputs):
                    seed = splat(signals.seeds[row, output])
                    terms = terms + load(weights, at + WIDTH + output * width + block) * seed
                store(work, sines + width + block, terms * load(work, sines + width + block))
        if with_slopes:
            _backward(network, work, members, at + WIDTH + network.outputs * width, last)
            for member in range(members):
                for block in range(0, inputs, WIDTH):
                    store(signals.slopes[rows[first + member]], block, load(work, member * network.memory + block))
