"""Timing helpers for the benchmarks."""

import platform
import time

import numpy as np


def seconds(call, budget=0.3):
    """The median time of a call, over five batches that together take about `budget` seconds."""
    call()
    started = time.perf_counter()
    call()
    repeats = max(1, int(budget / 5 / (time.perf_counter() - started)))
    batches = []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        batches.append((time.perf_counter() - started) / repeats)
    return float(np.median(batches))


def latencies(call, arguments):
    """The time of each call in turn."""
    call(*arguments[0])
    times = np.empty(len(arguments))
    for index, each in enumerate(arguments):
        started = time.perf_counter()
        call(*each)
        times[index] = time.perf_counter() - started
    return times


def table(*headings):
    """Start a Markdown table, and return the function that prints a row of it."""

    def row(*cells):
        print(
            "| "
            + " | ".join(
                f"{cell:,.{0 if cell >= 100 else 1 if cell >= 1 else 2}f}" if isinstance(cell, float) else str(cell)
                for cell in cells
            )
            + " |",
            flush=True,
        )

    print()
    row(*headings)
    print("|---" * len(headings) + "|")
    return row


def machine():
    import os

    return f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
