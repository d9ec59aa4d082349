"""A whole `SafetyFilter` as a C library: a header, an object file and an example. Writing it needs no compiler."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from safegym.cbf.storage import CBFSource
from safegym.codegen import objects, recording, routines, targets
from safegym.export import c_text, effort, entries, folders
from safegym.filters.paths import LANES
from safegym.filters.safety import SafetyFilter


def _checked_prefix(prefix: str) -> str:
    if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*_?", prefix):
        raise ValueError(
            f"the prefix must be ASCII letters, digits and single underscores, and start with a letter; got {prefix!r}"
        )
    return prefix.removesuffix("_")


def _object_file(safety: SafetyFilter, prefix: str, target: targets.Target) -> objects.ObjectFile:
    system, functions = safety.system, list(entries.COMMON)
    # One recording serves every filter.
    recorded = recording.record([entry.kernel for entry in (*functions, entries.SET_SCENE, entries.FROM_SCAN)])
    if system.body:
        functions += [entries.SET_SCENE] + [entries.FROM_SCAN] * (len(system.region.position) == 2)
    # A call follows several rollouts only for a body's manoeuvres or for scenarios of errors. Moving them in step takes
    # more code and memory, and gains nothing without vector registers.
    has_several = system.body or any(cbf.policy and cbf.policy.scenarios for cbf in safety.cbfs)
    rollouts, together = (LANES, routines.WIDTH) if has_several and not target.is_microcontroller else (1, 1)
    return objects.build(prefix, target, functions, recorded, entries.structs(safety, rollouts), together)


def write(
    safety: SafetyFilter | CBFSource | Sequence[CBFSource],
    folder: str | os.PathLike[str],
    *,
    target: str | None = None,
    cpu: str | None = None,
    prefix: str = "safegym",
) -> list[Path]:
    """Write PREFIX_filter.h, PREFIX_filter.o and PREFIX_example.c, whole or not at all, and return their paths.

    Args:
        safety: The filter, or what `SafetyFilter` takes: a CBF, a built-in system's name, a file, or a list of them.
        target: "x86-64", "aarch64", "cortex-m7" or a triple. By default, this machine's architecture and system.
        cpu: The one processor to write code for, by its name in LLVM, or "native". By default any of the target's.
        prefix: Starts every name in C, so that several filters can share a program.
    """
    folder, prefix, machine = folders.checked(folder), _checked_prefix(prefix), targets.resolve(target, cpu)
    safety = safety if isinstance(safety, SafetyFilter) else SafetyFilter(safety)
    code = _object_file(safety, prefix, machine)
    header = c_text.header(safety, prefix, machine, code.memory_size, effort.measure(safety))
    return folders.write_all(
        {
            folder / f"{prefix}_filter.h": header.encode("ascii"),
            folder / f"{prefix}_filter.o": code.content,
            folder / f"{prefix}_example.c": c_text.example(safety, prefix, machine).encode("ascii"),
        }
    )
