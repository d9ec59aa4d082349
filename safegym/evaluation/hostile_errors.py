"""A plant's errors at their most harmful, within its declared bounds. They owe nothing to the filter's own opponent."""

import numpy as np

from safegym.arrays import Floats, Rows
from safegym.cbf import barriers
from safegym.cbf.frozen import AnyCBF
from safegym.codegen import executors
from safegym.systems import game

_SWITCHING = 0.1


class HostileErrors:
    """Each episode has its own style.

    w is fixed at the ends of its ranges, or switches between them, or lowers V fastest. The noise is fixed at its
    bound, or is uniform, or jumps between its bounds, or raises V most.
    """

    def __init__(self, cbf: AnyCBF, episodes: int, rng: np.random.Generator) -> None:
        self._system, self._barrier, self._rng = cbf.system.extended, barriers.compile_barrier(cbf), rng
        self._errors, self._styles = self._system.errors, rng.integers((3, 4), size=(episodes, 2))
        self._w, self._bias = self._errors.draw_ends(episodes, rng), self._signs(episodes)

    def _signs(self, count: int) -> Floats:
        return self._rng.choice(np.array([-1.0, 1.0]), (count, len(self._errors.noise)))

    def _costate(self, x: Floats) -> Floats:
        return barriers.costate(self._barrier, x, len(self._system.controls))

    def noise(self, x: Floats, rows: Rows) -> Floats:
        """The estimate less the declared part of x, for some episodes."""
        count = len(self._errors.noise)
        uniform, flattering = self._rng.uniform(-1, 1, (len(x), count)), np.sign(self._costate(x)[:, :count])
        shares = np.choose(self._styles[rows, 1:], [self._bias[rows], uniform, self._signs(len(x)), flattering])
        return self._errors.noise * np.nan_to_num(shares)

    def w(self, x: Floats, controls: Floats, rows: Rows) -> Floats:
        errors, style = self._errors, self._styles[rows, 0]
        due = rows[(style == 1) & (self._rng.random(len(rows)) < _SWITCHING)]
        self._w[due] = errors.draw_ends(len(due), self._rng)
        if len(errors.low) and (against := style == 2).any():
            plant, at = executors.load(game.source(self._system.equations), "numpy"), x[against]
            worst = game.worst(plant, errors.low, errors.high, at.T, controls[against].T, self._costate(at).T)
            self._w[rows[against]] = executors.stack(worst, at[:, 0])
        return self._w[rows]
