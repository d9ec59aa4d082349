"""Timing helpers for the benchmarks."""

import os
import platform
import time
import timeit

import numpy as np


def side_by_side(calls, budget=0.2):
    """Each call's median seconds over five batches of about `budget` in all. They take turns, so drift is shared."""
    repeats = [max(1, int(budget / 5 / latencies(call, [()])[0])) for call in calls]
    batches = [[timeit.timeit(call, number=n) / n for call, n in zip(calls, repeats, strict=True)] for _ in range(5)]
    return np.median(batches, 0)


def seconds(call, budget=0.2):
    return side_by_side([call], budget)[0]


def latencies(call, arguments):
    """The time of each call in turn, after one to warm up."""
    call(*arguments[0])
    times = np.empty(len(arguments))
    for index, each in enumerate(arguments):
        started = time.perf_counter()
        call(*each)
        times[index] = time.perf_counter() - started
    return times


def table(*headings):
    """Start a Markdown table, and return the function that prints a row of it."""

    def show(cell):
        return f"{cell:,.{0 if cell >= 100 else 1 if cell >= 1 else 2}f}" if isinstance(cell, float) else str(cell)

    def row(*cells):
        print(f"| {' | '.join(map(show, cells))} |", flush=True)

    print()
    row(*headings)
    print("|---" * len(headings) + "|")
    return row


def machine():
    return f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
