"""``safegym evaluate``."""

import argparse
import dataclasses
import json

from safegym.commands import loading
from safegym.commands.arguments import FAILED, count, whole

SUMMARY = "measure a CBF or a hand-written barrier on fresh samples and in closed loop"


def configure(parser: argparse.ArgumentParser) -> None:
    loading.configure(parser)
    add = parser.add_argument
    add("--samples", type=count, help="rollouts from the predicted set")
    add("--episodes", type=count, default=150, help="for each hostile agent")
    add("--seed", type=whole, default=0)
    add("--json", action="store_true")


def run(args: argparse.Namespace) -> int:
    import numpy as np

    from safegym.evaluation import audit, closed_loop, report
    from safegym.filters.safety import SafetyFilter
    from safegym.training import config, grid

    config.checked({"validation": {"samples": args.samples or 1, "episodes": args.episodes}}, config.COMMAND_LINE)
    cbf, rng = loading.load(args), np.random.default_rng(args.seed)
    truth = grid.true_set(cbf.system, cbf.tuning.horizon)
    loop = closed_loop.stress(SafetyFilter(cbf, force=True), args.episodes, rng)
    metrics = report.measure(cbf, rng, truth, loop, args.samples)
    if (frozen := cbf.frozen()).formula:
        metrics["barrier"] = dataclasses.asdict(audit.audit(frozen, args.episodes, rng))
    print(json.dumps(metrics, indent=2) if args.json else report.summary(metrics))
    return 0 if loop.holds or cbf.recipe.get("maximal") else FAILED
