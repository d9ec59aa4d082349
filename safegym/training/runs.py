"""A run's folder: its files, and the lock that keeps two fits out of one."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from safegym.files import write_whole

CBF, CHECKPOINT, CONFIG = "cbf.safetensors", "checkpoint.pt", "config.yaml"
HISTORY, METRICS, SLICE = "history.json", "metrics.json", "slice.png"
_LOCK = ".lock"


class TakenError(ValueError):
    """The folder belongs to another fit."""


def is_taken(folder: Path) -> bool:
    return folder.exists() and (not folder.is_dir() or any(not p.name.startswith(".") for p in folder.iterdir()))


def numbered(first: Path) -> Iterator[Path]:
    """NAME, NAME-2, NAME-3, ..."""
    yield first
    yield from (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))


def latest(first: Path) -> Path:
    """The last of the numbered folders that is taken, or else the first."""
    return [first, *itertools.takewhile(is_taken, numbered(first))][-1]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other fits out of the folder. The operating system frees the lock of a fit that is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / _LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise TakenError(f"another fit is running in {folder}; wait for it, or choose another --out") from None
    with held:
        for leftover in folder.glob(".partial-*"):
            leftover.unlink()
        yield
    # While a run can still be resumed, removing the file could let two fits lock two files of one name.
    if finished(folder):
        with contextlib.suppress(OSError):
            (folder / _LOCK).unlink()


def finished(folder: Path) -> dict[str, Any] | None:
    """A finished run's metrics."""
    return dict(json.loads((folder / METRICS).read_bytes())) if (folder / METRICS).exists() else None


def record(folder: Path, metrics: dict[str, Any]) -> dict[str, Any]:
    """Write the metrics, which marks the run as finished."""
    write_whole(folder / METRICS, json.dumps(metrics, indent=2) + "\n")
    # Without a CBF, only the checkpoint says which plant the run was for.
    if (folder / CBF).exists():
        (folder / CHECKPOINT).unlink(missing_ok=True)
    return metrics
