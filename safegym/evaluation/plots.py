"""Figures: a slice of V with the predicted, validated and true sets; loss curves; a gallery."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from safegym.cbf.frozen import FrozenCBF
from safegym.cbf.network import CBF
from safegym.cbf.rollouts import as_states, values
from safegym.evaluation.ground_truth import SafeSet
from safegym.evaluation.settings import Plot
from safegym.evaluation.validation import is_kept_safe
from safegym.files import replacing
from safegym.systems.system import System

_OUTLINES: dict[str, dict[str, Any]] = {
    "constraint, c = 0": {"color": "0.35", "linestyle": ":", "linewidth": 1.4},
    "true set": {"color": "#f0b400", "linestyle": "-", "linewidth": 4.0},
    "predicted set, V > 0": {"color": "black", "linestyle": "-", "linewidth": 1.6},
    "validated by rollout": {"color": "#00a651", "linestyle": "--", "linewidth": 1.4},
}


def slice_axes(system: System, plot: Plot) -> tuple[int, int]:
    """The states asked for; by default those that c depends on, then those that move them."""
    for name in plot.at:
        system.region.index(name)
    if plot.axes is not None:
        if plot.axes[0] == plot.axes[1]:
            raise ValueError(f"a slice needs two different states, got {plot.axes[0]!r} twice")
        return system.region.index(plot.axes[0]), system.region.index(plot.axes[1])
    equations = system.equations
    order = sorted(
        range(len(system.states)), key=lambda i: (not equations.c.has(equations.x[i]), i not in equations.relevant)
    )
    return order[0], order[min(1, len(order) - 1)]


def draw_slice(
    axes: Axes, cbf: CBF | FrozenCBF, plot: Plot | None = None, truth: SafeSet | None = None, side: int = 90
) -> Any:
    """Draw V over two states, and return its image for a colour bar. By default it is the recipe's slice."""
    system, region = cbf.system, cbf.system.region
    plot = plot or Plot(**cbf.recipe.get("plot", {}))
    across, up = slice_axes(system, plot)
    fixed = region.rest.copy()
    fixed[[region.index(name) for name in plot.at]] = list(plot.at.values())
    grid = np.meshgrid(*(np.linspace(region.low[i], region.high[i], side) for i in (across, up)))
    x = np.tile(fixed, (side * side, 1))
    x[:, up], x[:, across] = grid[1].ravel(), grid[0].ravel()
    states = as_states(cbf, region.normalised(x))

    value, validated = values(cbf, states).cpu().numpy(), is_kept_safe(cbf, states).cpu().numpy()
    top = max(value.max(), 0.1 * cbf.scale)
    image = axes.pcolormesh(*grid, value.reshape(side, side), cmap="RdBu", norm=TwoSlopeNorm(0, -1.3 * top, 1.3 * top))
    fields = system.c(x), None if truth is None else truth(x) - 0.5, value, validated - 0.5
    for field, style in zip(fields, _OUTLINES.values(), strict=True):
        if field is not None and field.min() < 0 < field.max():
            looks: dict[str, Any] = {f"{key}s": [look] for key, look in style.items()}
            axes.contour(*grid, field.reshape(side, side), [0], **looks)
    held = [f"{name} = {at:g}" for name, at in plot.at.items() if region.index(name) not in (across, up)]
    # A user's names and units are text, never mathtext.
    axes.set_title(system.name + (f"\nat {', '.join(held)}" if held else ""), fontsize=10, parse_math=False)
    axes.set_xlabel(system.states[across].label, parse_math=False)
    axes.set_ylabel(system.states[up].label, parse_math=False)
    return image


def _add_legend(figure: Figure, with_truth: bool, columns: int) -> None:
    lines = [
        Line2D([], [], label=label, **style) for label, style in _OUTLINES.items() if with_truth or label != "true set"
    ]
    figure.legend(handles=lines, loc="outside lower center", ncols=columns, frameon=False)


def _save(figure: Figure, path: Path, dpi: int = 120) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=dpi)


def save_slice(path: Path, cbf: CBF | FrozenCBF, plot: Plot | None = None, truth: SafeSet | None = None) -> None:
    figure = Figure((6.4, 5.6), layout="constrained")
    figure.colorbar(draw_slice(figure.subplots(), cbf, plot, truth), label="V")
    _add_legend(figure, truth is not None, 2)
    _save(figure, path)


def save_gallery(path: Path, cbfs: Sequence[CBF]) -> None:
    columns = min(5, len(cbfs))
    rows = math.ceil(len(cbfs) / columns)
    figure = Figure((3.2 * columns, 2.9 * rows + 0.3), layout="constrained")
    for index, cbf in enumerate(cbfs):
        draw_slice(figure.add_subplot(rows, columns, index + 1), cbf, side=72)
    _add_legend(figure, False, 3)
    _save(figure, path, dpi=80)


def save_losses(path: Path, history: Sequence[Mapping[str, float]]) -> None:
    figure = Figure((6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    for key, label in (("data", "data loss"), ("pde", "PDE loss")):
        if points := [(entry["step"], entry[key]) for entry in history if entry.get(key)]:
            axes.semilogy(*zip(*points, strict=True), label=label)
    axes.set(xlabel="training step", ylabel="loss")
    axes.legend(frameon=False)
    _save(figure, path)
