"""A CBF and its QP as ONNX files, with no rollout check. This module needs the `onnx` extra."""

import contextlib
import json
import logging
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from safegym.cbf.network import CBF
from safegym.cbf.storage import CBFSource, load_all
from safegym.export import folders
from safegym.filters.layer import CBFLayer
from safegym.systems.variables import Variable

try:
    import onnx
    import onnxscript  # noqa: F401 (torch's exporter needs it, and would say so only much later)
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"export to ONNX needs safegym's onnx extra ({error}): in its clone, pip install '.[onnx]'"
    ) from None

OPSET = 18
"""The oldest that torch's exporter writes without a conversion."""
NO_CHECK = (
    "This graph has no rollout check. V is learned and can be wrong, so neither V > 0 nor the QP's control is sure to "
    "keep the constraint. safegym's SafetyFilter checks each control by a rollout."
)


class _ExactNumbers(torch.overrides.TorchFunctionMode):
    """The exporter rounds a plain number to float32 even in a float64 graph, but leaves a tensor alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "new_full" and args[0].dtype == torch.float64:
            return torch.tensor(args[2], dtype=torch.float64).expand(args[1])
        if func is torch.full_like and args[0].dtype == torch.float64:
            return torch.tensor(args[1], dtype=torch.float64).expand_as(args[0])
        is_arithmetic = re.fullmatch(r"(__r?)?(add|sub|mul|div|truediv)(__)?", func.__name__)
        if is_arithmetic and getattr(args[0], "dtype", None) == torch.float64 and isinstance(args[1], float):
            args = args[0], torch.tensor(args[1], dtype=torch.float64)
        return func(*args, **kwargs or {})


class _Lie(nn.Module):
    def __init__(self, cbf: CBF) -> None:
        super().__init__()
        self.cbf = cbf

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with _ExactNumbers():
            return self.cbf.lie(x)


class _QP(CBFLayer):
    def forward(self, x: Tensor, u: Tensor, under_way: Tensor | None = None, actuators: Tensor | None = None) -> Tensor:
        with _ExactNumbers():
            return super().forward(x, u, under_way, actuators)


def _described(kind: str, variables: Sequence[Variable]) -> dict[str, str]:
    columns = {
        "names": [variable.name for variable in variables],
        "units": [variable.unit for variable in variables],
        "ranges": [[variable.low, variable.high] for variable in variables],
    }
    return {f"{kind}_{key}": json.dumps(column, ensure_ascii=False) for key, column in columns.items()}


def _metadata(cbf: CBF, states: Sequence[Variable]) -> dict[str, str]:
    system, tuning = cbf.system, cbf.tuning
    numbers = {"dt": tuning.dt, "alpha": tuning.alpha, "margin": tuning.margin, "delay": system.errors.delay}
    return (
        {"system": system.name, "warning": NO_CHECK}
        | _described("state", states)
        | _described("control", system.controls)
        | {key: str(number) for key, number in numbers.items()}
    )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, of torchvision, and of each further input with the batch axis."""

    def matters(record: logging.LogRecord) -> bool:
        return "torchvision" not in record.getMessage()

    log = logging.getLogger("torch.onnx._internal.exporter._registration")
    log.addFilter(matters)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(LeafSpec|The axis name)")
            yield
    finally:
        log.removeFilter(matters)


def _graph(
    module: nn.Module,
    dtype: torch.dtype,
    shapes: dict[str, tuple[int, ...]],
    outputs: list[str],
    summary: str,
    metadata: dict[str, str],
) -> bytes:
    """The module as a file's content. `shapes` has the shape of one row of each of its arguments."""
    with _quietly():
        program = torch.onnx.export(
            module.eval(),
            kwargs={name: torch.zeros(2, *shape, dtype=dtype) for name, shape in shapes.items()},
            input_names=list(shapes),
            output_names=outputs,
            dynamic_shapes={name: {0: "batch"} for name in shapes},
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    # These hold stack traces, with the paths of this machine.
    for node in model.graph.node:
        node.ClearField("metadata_props")
    model.doc_string = f"{summary} {NO_CHECK}"
    onnx.helper.set_model_props(model, metadata)
    onnx.checker.check_model(model)
    return bytes(model.SerializeToString())


def _dtype(cbf: CBF) -> torch.dtype:
    return next(cbf.parameters()).dtype


def _value_graph(cbf: CBF) -> bytes:
    states = cbf.system.extended.states
    summary = "The barrier function V, whose safe set is V > 0, and its Lie derivatives at the worst declared errors."
    return _graph(_Lie(cbf), _dtype(cbf), {"x": (len(states),)}, ["V", "LfV", "LgV"], summary, _metadata(cbf, states))


def _qp_graph(cbf: CBF) -> bytes:
    system, count = cbf.system, len(cbf.system.controls)
    shapes: dict[str, tuple[int, ...]] = {"x": (len(system.states),), "u": (count,)}
    if system.errors.delay:
        shapes["under_way"] = (system.errors.delay, count)
    if system.lagging:
        shapes["actuators"] = (count,)
    summary = "The control nearest to u, within its limits, with LfV + LgV·control + alpha·(V − margin) ≥ 0 if any has."
    return _graph(_QP(cbf), _dtype(cbf), shapes, ["control"], summary, _metadata(cbf, system.states))


def write(cbf: CBFSource, folder: str | os.PathLike[str], *, float64: bool = False) -> list[Path]:
    """Write the graphs of a CBF, a built-in system's name or a file, whole or not at all, and return their paths.

    They have no rollout check: they hold the learned V and the plain QP, and give none of `SafetyFilter`'s protection
    where V is wrong. They are in physical units, with a batch axis first, and name the states and the controls in their
    metadata. They take and give float32, unless `float64` is set.

    - ``SYSTEM_cbf.onnx`` is `CBF.lie`: x, followed by any lagging actuators, to V, LfV and LgV.
    - ``SYSTEM_qp.onnx`` is `CBFLayer`: x and u to control. With a delay it also takes under_way, and with a lag
      actuators. For a polytope of controls it is left out, with a warning.
    """
    folder = folders.checked(folder)
    network = CBF.thawed(load_all([cbf], None)[0].frozen()).to(torch.float64 if float64 else torch.float32)
    name = network.system.name
    contents = {folder / f"{name}_cbf.onnx": _value_graph(network)}
    if network.system.control_set.is_box:
        contents[folder / f"{name}_qp.onnx"] = _qp_graph(network)
    else:
        warnings.warn(f"{name}'s controls are not a box, so V is exported without the QP", stacklevel=2)
    return folders.write_all(contents)
