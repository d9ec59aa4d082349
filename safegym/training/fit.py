"""``python -m safegym.training.fit``: train a CBF, validate it, and write the run's folder."""

import itertools
import json
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safegym.files import write_whole

if TYPE_CHECKING:
    from safegym.training.trainer import VertexCBFTrainer

CHECKPOINT, CONFIG, METRICS = "checkpoint.pt", "config.yaml", "metrics.json"


def _is_taken(folder: Path) -> bool:
    return folder.exists() and (not folder.is_dir() or any(not p.name.startswith(".") for p in folder.iterdir()))


def _default_folder(stem: str, resume: bool) -> Path:
    """The first free one of runs/NAME, runs/NAME-2, ...; to resume, the last one taken."""
    previous = Path("runs", stem)
    for number in itertools.count(1):
        folder = Path("runs", stem if number == 1 else f"{stem}-{number}")
        if not _is_taken(folder):
            break
        previous = folder
    return previous if resume else folder


def prepare(
    env: str | None,
    overrides: Sequence[str] = (),
    *,
    out: Path | None = None,
    config_file: Path | None = None,
    resume: bool = False,
    device: str = "cpu",
    progress: bool = True,
    **flags: Any,
) -> tuple["VertexCBFTrainer", Path]:
    """The trainer and the folder for a command line. All bad input is refused here, before anything is written."""
    from safegym.training import config, sources
    from safegym.training.trainer import VertexCBFTrainer

    from_file, typed = config.read_file(config_file) if config_file else {}, config.read_overrides(overrides)
    config.checked(typed, "on the command line", whole=False)
    given = config.merged(from_file, typed, {key: value for key, value in flags.items() if value is not None})
    earlier = config.read_file(out / CONFIG) if resume and out and (out / CONFIG).exists() else {}
    name = env or given.get("env") or earlier.get("env")
    if name is None:
        raise ValueError("say which system to fit, as in --env Quadrotor; safegym list shows them")
    if env is None and sources.runs_code(name):
        raise ValueError(f"a config file never runs code, so pass --env {name} on the command line")
    try:
        system = sources.resolve(name, config.merged(earlier, given).get("params"))[0]
    except ValueError as error:
        raise ValueError(f"{config_file}: {error}" if config_file else str(error)) from None

    folder = out or _default_folder(system.name + "-maximal" * bool(given.get("maximal")), resume)
    if resume and (folder / CONFIG).exists():
        earlier = config.read_file(folder / CONFIG)
        if config.checked(config.merged(earlier, given), "settings") != config.checked(earlier, str(folder / CONFIG)):
            raise ValueError(f"{folder} was started with other settings; resume without changing them")
        if earlier["env"] != sources.canonical(name):
            raise ValueError(f"{folder} is a fit of {earlier['env']}, not of {name}")
        given = earlier
    elif _is_taken(folder):
        raise ValueError(
            f"{folder} is not empty; choose another --out" + ("" if resume else ", or go on with --resume")
        )
    label = sources.canonical(name)
    return VertexCBFTrainer(name, device=device, progress=progress, **given | {"env": label}), folder


def finished(folder: Path) -> dict[str, Any] | None:
    """A finished run's metrics."""
    return dict(json.loads((folder / METRICS).read_bytes())) if (folder / METRICS).exists() else None


def record(folder: Path, metrics: dict[str, Any]) -> dict[str, Any]:
    """Write the metrics, which marks the run as finished."""
    write_whole(folder / METRICS, json.dumps(metrics, indent=2) + "\n")
    (folder / CHECKPOINT).unlink(missing_ok=True)
    return metrics


def run(trainer: "VertexCBFTrainer", folder: Path) -> dict[str, Any]:
    """Fit into `folder`, from its checkpoint if it has one, and return the metrics."""
    import numpy as np

    from safegym.evaluation import ground_truth, plots, report
    from safegym.training import config

    if done := finished(folder):
        return done
    started = time.perf_counter()
    write_whole(folder / CONFIG, config.to_yaml(trainer.recipe))
    for leftover in folder.glob(".partial-*"):
        leftover.unlink()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the filter did not hold")
        cbf = trainer.fit(folder / CHECKPOINT)
    cbf.save(folder / "cbf.safetensors")

    truth = ground_truth.closed_form(cbf.system)
    metrics = report.measure(cbf, np.random.default_rng([trainer.recipe.seed, 2**32]), truth, trainer.closed_loop)
    plots.save_slice(folder / "slice.png", cbf, truth=truth)
    write_whole(folder / "history.json", json.dumps(trainer.history))
    return record(folder, metrics | {"seconds": round(time.perf_counter() - started, 1)})


if __name__ == "__main__":
    import sys

    from safegym.commands.main import main

    sys.exit(main(["fit", *sys.argv[1:]]))
