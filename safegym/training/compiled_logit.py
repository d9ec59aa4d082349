"""V's network in a training step on a CPU: the filter's machine code in place of torch's layers and autograd."""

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
    """`CBF.logit` for batches of one size. Each call's gradient must be taken before the next call."""

    def __init__(self, cbf: CBF, batch: int) -> None:
        self._layers, self._network = list(cbf.layers), _packed(cbf, itertools.repeat(1))
        self._weights = [part.detach().numpy().ravel() for part in cbf.parameters()]
        # Packing only moves and scales the weights, so packing their numbers shows where each one goes.
        self._factors, numbers = self._network.weights.copy(), _packed(cbf, itertools.count()).weights
        self._sources = np.rint(numbers / np.where(self._factors, self._factors, 1)).astype(np.int64)
        self._rows, self._signals = np.arange(batch), sines.new_signals([self._network], batch)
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
        self._signals.features[:, : features.shape[1]] = features.numpy()
        _trace(self._network, self._signals, self._rows, self._traces.numpy())
        logit = torch.from_numpy(self._signals.outputs[:, 0].astype(np.float32)).requires_grad_()
        logit.register_post_accumulate_grad_hook(lambda leaf: self._add_gradients(features, leaf.grad[:, None]))
        return logit

    def _add_gradients(self, features: Tensor, seeds: Tensor) -> None:
        for layer, inputs, slopes in zip(self._layers, [features, *self._sines], [*self._slopes, 1.0], strict=True):
            in_phases = seeds * slopes
            for part, gradient in (layer.weight, in_phases.T.mm(inputs)), (layer.bias, in_phases.sum(0)):
                part.grad = gradient if part.grad is None else part.grad + gradient
