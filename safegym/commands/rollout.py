"""``safegym rollout``."""

import argparse
from pathlib import Path

from safegym.commands.arguments import ENV_HELP, count, refuse_unused, whole

SUMMARY = "run an agent, with or without the filter"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--env", required=True, help=ENV_HELP)
    add("--agent", choices=("random", "adversary", "mpc"), default="random")
    add("--no-filter", action="store_true")
    add("--compare", action="store_true", help="run unfiltered and filtered, side by side")
    add("--cbf", help="a CBF file, a run's folder or file.py:Barrier; by default the shipped one")
    add("--video", type=Path, help="an .mp4 or .gif file to write")
    add("--episodes", type=count, default=1)
    add("--seconds", type=float, help="the length of an episode; by default the env's time limit")
    add("--seed", type=whole, default=0)
    add("overrides", nargs="*", metavar="key=value", help="params.NAME=VALUE or dt=SECONDS")


def run(args: argparse.Namespace) -> int:
    from safegym.commands import episodes
    from safegym.training import config

    if args.no_filter:
        # The adversary works against the CBF even when no filter does.
        refuse_unused("--no-filter", {"--compare": args.compare, "--cbf": args.agent != "adversary" and args.cbf})
    config.read_system_overrides(args.overrides, also=("dt",))
    options = {name: getattr(args, name) for name in ("agent", "cbf", "video", "seed", "episodes", "seconds")}
    modes = (False, True) if args.compare else (not args.no_filter,)
    print(*episodes.run(args.env, args.overrides, filtered=modes, **options), sep="\n")
    if args.video:
        print(f"wrote {args.video}")
    return 0
