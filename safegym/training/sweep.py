"""Fit many systems, label sources and seeds, on local processes or a Dask cluster, and tabulate the results."""

import contextlib
import itertools
import multiprocessing
import statistics
import typing
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from safegym.codegen.threads import thread_count
from safegym.errors import unknown
from safegym.files import write_whole
from safegym.systems import registry
from safegym.training import fit, runs, sources
from safegym.training.recipe import SearchMethod

SCHEMES = {
    "default": (),
    "nd": ("search.method=none", "train.pde_weight=1", "refine.rounds=0"),
    "fcd": ("search.method=mppi", "refine.rounds=0"),
    "vrcd": ("refine.rounds=0",),
} | {method: (f"search.method={method}",) for method in typing.get_args(SearchMethod)}
"""The paper's three schemes, which have no refinement; and each search by its name."""
_COLUMNS = {
    "false-safe %": ("false_safe_rate", 100, 2),
    "false-unsafe %": ("false_unsafe_rate", 100, 2),
    "volume": ("effective_volume", 1, 3),
    "IoU %": ("iou", 100, 2),
    "seconds": ("seconds", 1, 0),
}
Result = dict[str, Any]


@dataclass(frozen=True)
class Job:
    env: str
    system: str
    labels: str
    seed: int
    folder: Path
    overrides: tuple[str, ...]
    config_file: Path | None
    maximal: bool | None

    def prepare(self) -> fit.Plan:
        options = {"config_file": self.config_file, "seed": self.seed, "maximal": self.maximal}
        return fit.prepare(self.env, self.overrides, out=self.folder, resume=True, progress=False, **options)  # type: ignore[arg-type]


def plan(
    envs: Sequence[str],
    labels: Sequence[str],
    seeds: Sequence[int],
    out: Path,
    overrides: Sequence[str] = (),
    config: Path | None = None,
    maximal: bool | None = None,
) -> list[Job]:
    """Every combination, each checked now so that a mistake does not surface an hour in."""
    jobs = []
    names = registry.BENCHMARK if list(envs) == ["all"] else map(sources.canonical, envs)
    for env, source, seed in dict.fromkeys(itertools.product(names, map(str.lower, labels), seeds)):
        if source not in SCHEMES:
            raise ValueError(unknown("label source", source, SCHEMES))
        system = sources.resolve(env)[0].name
        fixed = {setting.partition("=")[0] for setting in SCHEMES[source]}
        settings = (*SCHEMES[source], *(item for item in overrides if item.partition("=")[0].strip() not in fixed))
        file = (config / f"{system}.yaml" if config.is_dir() else config).resolve() if config else None
        folder = out.resolve() / system / source / f"seed-{seed}"
        jobs.append(Job(sources.from_anywhere(env), system, source, seed, folder, settings, file, maximal))
        jobs[-1].prepare()
    if len({job.folder for job in jobs}) < len(jobs):
        raise ValueError("two of the systems have the same class name; sweep them into different folders")
    return jobs


def run_job(job: Job, threads: int | None) -> Result:
    import torch

    from safegym.training.failures import EmptySetError, FitError

    if threads:
        torch.set_num_threads(threads)
    try:
        fit_plan = job.prepare()
        with fit_plan.claimed() as folder:
            try:
                return fit.run(fit_plan.trainer, folder)
            except EmptySetError:
                # For a baseline this is a result, as in the paper's table.
                return runs.record(folder, {"empty": True, "effective_volume": 0.0})
    except (FitError, OSError, ValueError) as error:
        return {"error": str(error)}


@contextlib.contextmanager
def _executor(workers: int, scheduler: str | None) -> Iterator[Executor]:
    if scheduler is None:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
        return
    try:
        from distributed import Client
    except ImportError:
        raise ValueError('--scheduler needs Dask: in a clone, pip install ".[cluster]"') from None
    with Client(scheduler, set_as_default=False) as client:
        yield client.get_executor(pure=False)


def _verified(job: Job, result: Result) -> Result:
    """The result, unless the worker fitted another plant than ours, as from a module that it imported long ago."""
    try:
        job.prepare()
    except ValueError as error:
        return {"error": str(error)}
    return result


def run_all(jobs: Sequence[Job], workers: int | None = None, scheduler: str | None = None) -> list[tuple[Job, Result]]:
    """Finished jobs are only read, and interrupted ones go on from their last round."""
    results = {job: done for job in jobs if (done := runs.finished(job.folder))}
    waiting, cores = [job for job in jobs if job not in results], thread_count()
    if waiting:
        workers = min(workers or cores, len(waiting))
        with _executor(workers, scheduler) as executor:
            threads = None if scheduler else max(1, cores // workers)
            futures = {executor.submit(run_job, job, threads): job for job in waiting}
            for future in tqdm(as_completed(futures), total=len(futures), desc="fits", leave=False):
                results[futures[future]] = future.result()
    return [(job, _verified(job, results[job]) if job in waiting else results[job]) for job in jobs]


def write_table(out: Path, results: Sequence[tuple[Job, Result]]) -> str:
    """A Markdown table of mean ± deviation over seeds, saved as table.md."""
    lines = [f"| System | Labels | Runs | {' | '.join(_COLUMNS)} |", "|---" * (3 + len(_COLUMNS)) + "|"]
    for (system, labels), group in itertools.groupby(results, lambda pair: (pair[0].system, pair[0].labels)):
        fits, cells = [result for _, result in group], []
        for key, factor, digits in _COLUMNS.values():
            figures = [factor * run[key] for run in fits if key in run]
            spread = f" ± {statistics.stdev(figures):.{digits}f}" if len(figures) > 1 else ""
            cells.append(f"{statistics.fmean(figures):.{digits}f}{spread}" if figures else "–")
        notes = [
            f"{count} {word}"
            for key, word in (("empty", "empty"), ("error", "failed"))
            if (count := sum(key in run for run in fits))
        ]
        lines.append(f"| {system} | {labels} | {', '.join([str(len(fits)), *notes])} | {' | '.join(cells)} |")
    failures = [
        f"\n{job.system}, {job.labels}, seed {job.seed}: {result['error']}"
        for job, result in results
        if "error" in result
    ]
    table = "\n".join(lines + failures)
    write_whole(out / "table.md", table + "\n")
    return table
