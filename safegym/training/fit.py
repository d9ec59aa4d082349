"""``python -m safegym.training.fit``: train a CBF, validate it, and write the run's folder."""

import contextlib
import json
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safegym.files import write_whole
from safegym.training import runs

if TYPE_CHECKING:
    from safegym.systems.system import System
    from safegym.training.trainer import VertexCBFTrainer

Settings = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """A fit whose input has been checked, and which has written nothing yet."""

    trainer: VertexCBFTrainer
    folder: Path
    resumes: bool
    """Whether the folder holds this very fit already."""
    may_move: bool
    """Whether the next numbered folder will do, if this one is taken."""

    @contextlib.contextmanager
    def claimed(self) -> Iterator[Path]:
        """Yield the run's folder, in which no other fit can write meanwhile."""
        if self.resumes and runs.finished(self.folder):
            yield self.folder
            return
        with contextlib.ExitStack() as stack:
            for folder in runs.numbered(self.folder):
                with contextlib.suppress(runs.TakenError) if self.may_move else contextlib.nullcontext():
                    stack.enter_context(self._holding(folder))
                    break
            yield folder

    @contextlib.contextmanager
    def _holding(self, folder: Path) -> Iterator[None]:
        if not self.resumes:
            _require_empty(folder)
        with runs.locked(folder):
            # Another fit may have come and gone since the last look.
            if not self.resumes:
                _require_empty(folder)
            yield


def _require_empty(folder: Path) -> None:
    if runs.is_taken(folder):
        resumable = (folder / runs.CONFIG).exists()
        raise runs.TakenError(f"{folder} is not empty; choose another --out" + ", or go on with --resume" * resumable)


def _require_same_plant(folder: Path, trainer: VertexCBFTrainer) -> None:
    from safegym.cbf import storage
    from safegym.training.checkpoint import Checkpoint

    if (folder / runs.CBF).exists():
        try:
            storage.read(folder / runs.CBF, system=trainer.system)
        except ValueError as error:
            raise ValueError(f"{folder} cannot be resumed, so choose another --out: {error}") from None
    Checkpoint(folder / runs.CHECKPOINT, trainer.recipe, trainer.system).load("cpu")


def _require_same_settings(folder: Path, earlier: Settings, given: Settings, name: str) -> None:
    from safegym.training import config, sources

    # A file may be named by another path; whether it holds the same plant is checked later.
    if sources.without_file(earlier.get("env") or name) != sources.without_file(name):
        raise ValueError(f"{folder} is a fit of {earlier['env']}, not of {name}")
    now = config.checked(config.merged(earlier, given, {"env": earlier.get("env")}), "settings")
    if now != config.checked(earlier, str(folder / runs.CONFIG)):
        raise ValueError(f"{folder} was started with other settings; resume without changing them")


def _typed(env: str | None, overrides: Sequence[str], flags: Settings) -> Settings:
    """The command line's settings."""
    from safegym.training import config

    typed, options = config.read_overrides(overrides), {k: v for k, v in flags.items() if v is not None}
    for key, value in (options | ({"env": env} if env else {})).items():
        if typed.get(key, value) != value:
            raise ValueError(f"{key} is given twice, as {value} and as {typed[key]}; leave out {key}={typed[key]}")
    return typed | options


def _system(env: str | None, layers: dict[str, Settings]) -> tuple[str, System]:
    """The system's name and the system, after checking the layers of settings, which are keyed by their source."""
    from safegym.training import config, sources

    # The other keys wait for the system, since one of them may be a parameter of it in the wrong place.
    for source, layer in layers.items():
        config.checked({key: layer[key] for key in layer.keys() & {"env", "params"}}, source)
    given, system = config.merged(*layers.values()), None
    if name := env or given.get("env"):
        if env is None and sources.runs_code(name):
            raise ValueError(f"a config file never runs code, so pass --env {name} on the command line")
        try:
            system = sources.resolve(name, given.get("params"))[0]
        except ValueError as error:
            files = [source for source, layer in layers.items() if layer and source != config.COMMAND_LINE]
            raise ValueError(": ".join([*files[-1:], str(error)])) from None
    for source, layer in layers.items():
        config.checked(layer, source, whole=False, system=system)
    if name is None or system is None:
        raise ValueError("say which system to fit, as in --env Quadrotor; safegym list shows them")
    return sources.canonical(name), system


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
) -> Plan:
    """The plan for a command line. All bad input is refused here, before anything is written."""
    from safegym.training import config

    def stored(folder: Path | None) -> Settings:
        exists = resume and folder and (folder / runs.CONFIG).exists()
        return config.read_file(folder / runs.CONFIG) if folder and exists else {}

    layers = {str(config_file): config.parse_file(config_file)} if config_file else {}
    layers[config.COMMAND_LINE] = _typed(env, overrides, flags)
    name, system = _system(env, {str(out): stored(out)} | layers)
    given = config.merged(*layers.values())

    first = Path("runs", system.name + "-maximal" * config.checked(given, "settings", whole=False).maximal)
    folder = out or (runs.latest(first) if resume else first)
    may_move = not (out or resume)
    if earlier := stored(folder):
        _require_same_settings(folder, earlier, given, name)
    elif not may_move:
        _require_empty(folder)

    from safegym.training.trainer import VertexCBFTrainer

    trainer = VertexCBFTrainer(name, device=device, progress=progress, **earlier or given | {"env": name})
    if earlier:
        _require_same_plant(folder, trainer)
    return Plan(trainer, folder, bool(earlier), may_move)


def run(trainer: VertexCBFTrainer, folder: Path) -> dict[str, Any]:
    """Fit into a claimed `folder`, from its checkpoint if it has one, and return the metrics."""
    import numpy as np

    from safegym.evaluation import ground_truth, plots, report
    from safegym.training import config
    from safegym.training.checkpoint import Checkpoint

    if done := runs.finished(folder):
        return done
    started = time.perf_counter()
    write_whole(folder / runs.CONFIG, config.to_yaml(trainer.recipe))
    # The recipe holds settings derived from the plant, so the plant is noted even before the first round.
    if not (folder / runs.CHECKPOINT).exists():
        Checkpoint(folder / runs.CHECKPOINT, trainer.recipe, trainer.system).store({})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the filter did not hold")
        cbf = trainer.fit(folder / runs.CHECKPOINT)
    cbf.save(folder / runs.CBF)

    truth = ground_truth.closed_form(cbf.system)
    metrics = report.measure(cbf, np.random.default_rng([trainer.recipe.seed, 2**32]), truth, trainer.closed_loop)
    plots.save_slice(folder / runs.SLICE, cbf, truth=truth)
    write_whole(folder / runs.HISTORY, json.dumps(trainer.history))
    return runs.record(folder, metrics | {"seconds": round(time.perf_counter() - started, 1)})


if __name__ == "__main__":
    import sys

    from safegym.commands.main import main

    sys.exit(main(["fit", *sys.argv[1:]]))
