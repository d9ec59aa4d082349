"""V's network in a training step on a CPU: the filter's machine code in place of torch's layers and autograd."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from safegym.cbf import sines
from safegym.cbf.frozen import Layer
from safegym.cbf.network import CBF
from safegym.cbf.sines import GROUP, Network, Signals
from safegym.codegen.jit import copy, kernel
from safegym.codegen.structs import Indices, SingleMatrix
from safegym.codegen.threads import over_rows, thread_count

_GRAIN = 256


@kernel
def _trace(network: Network, signals: Signals, rows: Indices, traces: SingleMatrix) -> None:
    """Keep each row's work memory, which ends up holding its sines and the logit's gradient in its phases."""
    for first in range(0, len(rows), GROUP):
        group = rows[first : first + GROUP]
        sines.run(network, signals, group, True)
        for member in range(len(group)):
            copy(signals.work[member * network.memory : (member + 1) * network.memory], traces[group[member]])


def _packed(cbf: CBF, numbers: Iterator[int]) -> Network:
    parts = (np.fromiter(numbers, np.float32, part.numel()).reshape(part.shape) for part in cbf.parameters())
    return sines.compile_network([Layer(*pair) for pair in itertools.batched(parts, 2, strict=True)])


class CompiledLogit:
    """`CBF.logit` for batches of one size. Each call's gradient must be taken before the next call.

    It keeps to the thread count of its construction, while torch's own small operations are held to one thread.
    """

    def __init__(self, cbf: CBF, batch: int) -> None:
        self._layers, self._network = list(cbf.layers), _packed(cbf, itertools.repeat(1))
        self._weights = [part.detach().numpy().ravel() for part in cbf.parameters()]
        # Packing only moves and scales the weights, so packing their numbers shows where each one goes.
        self._factors, numbers = self._network.weights.copy(), _packed(cbf, itertools.count()).weights
        self._sources = np.rint(numbers / np.where(self._factors, self._factors, 1)).astype(np.int64)
        self._threads, self._rows = thread_count(), np.arange(batch)
        self._signals = functools.cache(lambda first, count: sines.new_signals([self._network], count))
        self._traces = torch.empty(batch, self._network.memory, dtype=torch.float32)
        padded = self._network.widths[1:].repeat(2).tolist()
        parts = self._traces[:, -sum(padded) :].split(padded, 1)
        self._sines, self._slopes = (
            [part[:, :width] for part, width in zip(parts[half::2], cbf.hidden, strict=True)] for half in (0, 1)
        )

    # The trainer reports weights that are not finite.
    @np.errstate(all="ignore")
    def __call__(self, features: Tensor) -> Tensor:
        np.multiply(np.concatenate(self._weights).take(self._sources), self._factors, out=self._network.weights)
        inputs, outputs, traces = features.numpy(), np.empty(len(features), np.float32), self._traces.numpy()

        def trace(rows: slice) -> None:
            signals = self._signals(rows.start, count := len(inputs[rows]))
            signals.features[:, : inputs.shape[1]] = inputs[rows]
            _trace(self._network, signals, self._rows[:count], traces[rows])
            outputs[rows] = signals.outputs[:, 0]

        over_rows(trace, len(inputs), _GRAIN, self._threads)
        logit = torch.from_numpy(outputs).requires_grad_()
        logit.register_post_accumulate_grad_hook(lambda leaf: self._add_gradients(features, leaf.grad[:, None]))
        return logit

    def _add_gradients(self, features: Tensor, seeds: Tensor) -> None:
        for layer, inputs, slopes in zip(self._layers, [features, *self._sines], [*self._slopes, 1.0], strict=True):
            in_phases = seeds * slopes
            for part, gradient in (layer.weight, in_phases.T.mm(inputs)), (layer.bias, in_phases.sum(0)):
                part.grad = gradient if part.grad is None else part.grad + gradient
