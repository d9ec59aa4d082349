"""``safegym fit``."""

import argparse
import sys
from pathlib import Path

from safegym.commands.arguments import ENV_HELP, FAILED, INTERRUPTED, whole

SUMMARY = "learn a CBF, validate it and test its filter"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--env", help=ENV_HELP)
    add("--out", type=Path, help="the run's folder; by default a new one under runs/")
    add("--seed", type=whole)
    add("--maximal", action="store_true", default=None, help="learn the largest set, not one made for filtering")
    add("--config", type=Path, help="a YAML recipe")
    add("--device", default="cpu", help="cpu, cuda or cuda:N")
    add("--resume", action="store_true", help="go on from the last finished round")
    add("overrides", nargs="*", metavar="key=value", help="recipe settings, such as refine.rounds=10 or params.mass=2")


def run(args: argparse.Namespace) -> int:
    from safegym.evaluation import report
    from safegym.training import fit

    options = {name: getattr(args, name) for name in ("out", "resume", "device", "seed", "maximal")}
    plan = fit.prepare(args.env, args.overrides, config_file=args.config, **options)
    with plan.claimed() as folder:
        try:
            metrics = fit.run(plan.trainer, folder)
        except KeyboardInterrupt:
            print(f"interrupted; to go on, add --out {folder} --resume", file=sys.stderr)
            return INTERRUPTED
    if metrics.get("empty"):
        raise RuntimeError(f"the fit in {folder} found no safe state")
    print(f"{report.summary(metrics)}\nwrote {folder}")
    return 0 if plan.trainer.recipe.maximal or metrics["closed_loop"]["holds"] else FAILED
