"""Share the rows of a batch among threads. The kernels release the GIL, and numba's own pool is not safe to fork."""

import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba

_MOST_GRAINS = 16
"""Larger pieces of a batch would not stay in the processor's cache."""


def thread_count() -> int:
    """The cores to use: torch's setting where torch is in use, so that one setting governs both."""
    if "torch" in sys.modules:
        return int(sys.modules["torch"].get_num_threads())
    return int(numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]


@functools.cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """One pool for each process: threads do not survive a fork."""
    return ThreadPoolExecutor(threads)


def idle() -> None:
    pass


def over_rows(work: Callable[[slice], object], count: int, grain: int, meanwhile: Callable[[], object] = idle) -> None:
    """Run ``work(rows)`` over `count` rows on all cores, in pieces of `grain` to `_MOST_GRAINS` times as many rows.

    This thread runs `meanwhile` before it joins the others.
    """
    if count < 2 * grain:
        meanwhile()
        work(slice(0, count))
        return
    threads = thread_count()
    size = min(max(grain, -(-count // (4 * threads))), _MOST_GRAINS * grain)
    pieces = iter([slice(start, start + size) for start in range(0, count, size)])

    def drain() -> None:
        for rows in pieces:
            work(rows)

    helpers = [_pool(os.getpid(), threads).submit(drain) for _ in range(min(threads, count // size) - 1)]
    try:
        meanwhile()
        drain()
    finally:
        for helper in helpers:
            helper.result()
