"""Exported C filters against Python's: agreement, safety in closed loop, speed and size.

python benchmarks/export.py [--target aarch64|cortex-m7] [--cpu NAME] [--states N] [--episodes N] [SYSTEM ...]
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import safegym
from safegym.systems import registry

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import c_programs
from c_programs import STACK, TIME, VALUE, Program

TIMED, REPEATS, ROUNDS = 2000, 2, 3


def python_seconds(safety, x, u, scene):
    seconds = np.full(len(x), np.inf)
    for row, (state, control) in enumerate(zip(x, u, strict=True)):
        own = None if scene is None else scene[row]
        for _ in range(REPEATS):
            start = time.perf_counter()
            safety(state, control, scene=own)
            seconds[row] = min(seconds[row], time.perf_counter() - start)
    return seconds


def paired_seconds(program, x, u, scene):
    """Each call's least time from C and from Python. They take turns, so that both meet the same load."""
    rows = np.c_[x, u, np.full(len(x), REPEATS)]
    rounds = [
        (program.each(TIME, rows, scene=scene)[:, VALUE], python_seconds(program.safety, x, u, scene))
        for _ in range(ROUNDS)
    ]
    return np.min(rounds, 0)


def needs_no_rollout(safety, x, u):
    """Where the control passes, and V vouches for the state that it leads to."""
    if safety.system.body:
        return np.zeros(len(x), bool)
    return (safety(x, u).status == 0) & (safety.values(safety.predict(x, u)) >= safety.tunings[0].certain)


def speed(program, x, u, scene):
    rows = np.arange(min(TIMED, len(x)))
    x, u, scene = x[rows], u[rows], None if scene is None else scene[rows]
    (ours, theirs), is_easy = paired_seconds(program, x, u, scene), needs_no_rollout(program.safety, x, u)
    easy = [1e6 * np.median(seconds[is_easy]) for seconds in (ours, theirs)] if is_easy.any() else None
    return {
        "No rollout: C, Python (µs)": "{:.1f}, {:.1f}".format(*easy) if easy else "",
        "Mean (µs)": f"{1e6 * ours.mean():.1f}, {1e6 * theirs.mean():.1f}",
        "Worst (µs)": f"{1e6 * ours.max():.0f}, {1e6 * theirs.max():.0f}",
        "C is slower": f"{np.mean(ours > theirs):.1%}",
    }


def size(program, folder, x, u, scene):
    header = (folder / "safegym_filter.h").read_text()
    sections = subprocess.run(["size", folder / "safegym_filter.o"], capture_output=True, text=True, check=True)
    stack = program.each(STACK, np.c_[x, u][:200], scene=scene)[:, VALUE].max()
    return {
        "Object (kB)": f"{int(sections.stdout.splitlines()[1].split()[3]) / 1e3:.0f}",
        "Memory (kB)": f"{int(re.search(r'MEMORY_SIZE ([0-9]+)', header)[1]) / 1e3:.0f}",
        "Stack (kB)": f"{stack / 1e3:.1f}",
        "Most periods": re.search(r"MOST_PERIODS (\d+)", header)[1],
    }


def measure(name, args, folder):
    safety, rng = safegym.SafetyFilter(name), np.random.default_rng(0)
    given = c_programs.cases(safety, args.states, rng)
    with Program(safety, c_programs.build(safety, folder, args.target, args.cpu)) as program:
        row = {"System": name, "Agreement": f"{c_programs.agreement(program, *given):.2%}"}
        if args.episodes:
            loop = c_programs.stress(program, args.episodes, rng)
            row["Violations"] = f"{sum(loop.violations.values())} in {loop.episodes}"
        # An emulator's times say nothing.
        return row | ({} if args.target else speed(program, *given)) | size(program, folder, *given)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("systems", nargs="*", default=registry.ALL_NAMES)
    parser.add_argument("--target", choices=("aarch64", "cortex-m7"), help="run under qemu-user")
    parser.add_argument("--cpu")
    parser.add_argument("--states", type=int, default=10_000)
    parser.add_argument("--episodes", type=int, default=30, help="for each hostile agent")
    args = parser.parse_args()
    for index, name in enumerate(args.systems):
        with tempfile.TemporaryDirectory() as folder:
            row = measure(name, args, Path(folder))
        if not index:
            print("|", " | ".join(row), "|\n" + "|---" * len(row) + "|")
        print("|", " | ".join(row.values()), "|", flush=True)


if __name__ == "__main__":
    main()
