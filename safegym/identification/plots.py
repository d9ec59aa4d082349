"""The picture of an identification."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from safegym.files import replacing
from safegym.systems.system import System

if TYPE_CHECKING:
    from safegym.identification.report import Trace


def save(system: System, dt: float, trace: Trace, path: Path) -> None:
    count, horizon, size = trace.measured.shape
    # A gap after each forecast keeps the lines apart.
    measured, forecast, given, needed = (
        np.pad(part, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan).reshape(-1, size) for part in trace
    )
    time = dt * (horizon * np.arange(count)[:, None] + np.arange(1, horizon + 2)).ravel()
    figure = Figure((12, 1.2 + 1.5 * size), layout="constrained")
    grid = figure.subplots(size, 2, sharex=True, squeeze=False, width_ratios=(2, 1))
    for i, (state, (left, right)) in enumerate(zip(system.states, grid, strict=True)):
        left.plot(time, measured[:, i], ".", color="0.3", markersize=3, label="measured")
        left.plot(time, given[:, i], color="#e69f00", linewidth=1, label="as given")
        left.plot(time, forecast[:, i], color="#0072b2", linewidth=1.5, label="identified")
        left.set_ylabel(state.label, parse_math=False)
        bound = system.errors.disturbance[i]
        right.plot(time, needed[:, i], color="#009e73", linewidth=1.5, label="needed")
        right.axhline(bound, color="#d55e00", linestyle="--", label="bound")
        top = max(bound, np.nanmax(needed[:, i])) or 1.0
        right.set_ylim(-0.05 * top, 1.15 * top)
        right.set_ylabel(f"{state.unit or '1'} per s", parse_math=False)
    grid[0, 0].set_title(f"{system.name}: forecasts of {horizon} steps", parse_math=False)
    grid[0, 1].set_title("Disturbance")
    for axes in grid[-1]:
        axes.set_xlabel("held-out time [s]")
    figure.legend(handles=[*grid[0, 0].lines, *grid[0, 1].lines], loc="outside lower center", ncols=5, frameon=False)
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=110, format=path.suffix[1:] or "png")
