"""``safegym sweep``."""

import argparse
import sys
from pathlib import Path

from safegym.commands.arguments import FAILED, add_list, count, refuse_unused, whole

SUMMARY = "fit many systems, label sources and seeds, and tabulate them"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_list(parser, "--envs", "ENV", "by default the paper's 15")
    add_list(parser, "--labels", "SOURCE", "search methods, or nd, fcd and vrcd")
    add_list(parser, "--seeds", "SEED", "by default 0", whole)
    add("--out", type=Path, default=Path("runs/sweep"), help="run again with the same folder to resume")
    add("--config", type=Path, help="a recipe, or a folder with one NAME.yaml for each system")
    add("--maximal", action="store_true", default=None)
    add("--workers", type=count, help="local processes; by default one for each core")
    add("--scheduler", help="a Dask scheduler's address; its workers must see --out and your files at the same paths")
    add_list(parser, "--set", "key=value", "recipe settings")


def run(args: argparse.Namespace) -> int:
    from safegym.training import sweep

    if args.scheduler:
        refuse_unused("--scheduler", {"--workers": args.workers})
    envs, labels, seeds = args.envs or ["all"], args.labels or ["default"], args.seeds or [0]
    jobs = sweep.plan(envs, labels, seeds, args.out, args.set, args.config, args.maximal)
    for source, setting in dict.fromkeys(
        (job.labels, item) for job in jobs for item in args.set if item not in job.overrides
    ):
        print(f"safegym: {setting} does not apply to --labels {source}, which sets that itself", file=sys.stderr)
    results = sweep.run_all(jobs, args.workers, args.scheduler)
    print(sweep.write_table(args.out, results))
    return FAILED if any("error" in result for _, result in results) else 0
