"""The ``safegym`` command. Each subcommand imports what it needs, so that --help answers at once."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from safegym.cbf.network import CBF

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
_ENV_HELP = "a built-in system, a Gymnasium id, or file.py:Class"


def _list(args: argparse.Namespace) -> int:
    from safegym.systems import registry

    for name in registry.NAMES:
        cls = registry.system_class(name)
        summary = (cls.__doc__ or "").split(". ")[0].rstrip(".")
        print(f"{name:19} {len(cls.states):2} states, {len(cls.controls)} controls  {summary}")
    return 0


def _fit(args: argparse.Namespace) -> int:
    from safegym.evaluation import report
    from safegym.training import fit

    options = {name: getattr(args, name) for name in ("out", "resume", "device", "seed", "maximal")}
    trainer, folder = fit.prepare(args.env, args.overrides, config_file=args.config, **options)
    try:
        metrics = fit.run(trainer, folder)
    except KeyboardInterrupt:
        print(f"interrupted; to go on, add --out {folder} --resume", file=sys.stderr)
        return INTERRUPTED
    print(f"{report.summary(metrics)}\nwrote {folder}")
    return 0 if trainer.recipe.maximal or metrics["closed_loop"]["holds"] else FAILED


def _load(args: argparse.Namespace, source: str | None) -> "CBF":
    from safegym.cbf.network import load_cbf
    from safegym.training import config, sources

    if not (source or args.env):
        raise ValueError("name a CBF file, a run's folder or a built-in system")
    params = config.read_overrides(getattr(args, "overrides", ())).get("params")
    system = sources.resolve(args.env, params)[0] if args.env else None
    return load_cbf(source or args.env, bool(args.maximal), system)


def _evaluate(args: argparse.Namespace) -> int:
    import numpy as np

    from safegym.evaluation import closed_loop, report
    from safegym.filters.safety import SafetyFilter
    from safegym.training import grid

    cbf, rng = _load(args, args.cbf), np.random.default_rng(args.seed)
    truth = grid.true_set(cbf.system, cbf.tuning.horizon)
    loop = closed_loop.stress(SafetyFilter(cbf, force=True), args.episodes, rng)
    metrics = report.measure(cbf, rng, truth, loop, args.samples)
    print(json.dumps(metrics, indent=2) if args.json else report.summary(metrics))
    return 0 if loop.holds or cbf.recipe.get("maximal") else FAILED


def _plot(args: argparse.Namespace) -> int:
    from safegym.evaluation import plots
    from safegym.evaluation.settings import Plot
    from safegym.systems import registry
    from safegym.training import config, grid

    out = args.out or Path("gallery.png" if args.gallery else "losses.png" if args.losses else "slice.png")
    if out.exists() and not args.out:
        raise ValueError(f"{out} exists; name the file to write with --out")
    if args.gallery:
        plots.save_gallery(out, [_load(args, name) for name in registry.BENCHMARK])
    elif args.losses:
        history = Path(args.cbf or ".") / "history.json"
        if not history.is_file():
            raise ValueError(f"--losses needs a finished run's folder, and {history} does not exist")
        plots.save_losses(out, json.loads(history.read_bytes()))
    else:
        cbf = _load(args, args.cbf)
        asked = {"axes": args.axes, "at": config.read_overrides(args.at)}
        plot = config.checked({"plot": asked}, "on the command line").plot if args.axes or args.at else None
        plots.slice_axes(cbf.system, plot or Plot())
        plots.save_slice(out, cbf, plot, grid.true_set(cbf.system, cbf.tuning.horizon))
    print(f"wrote {out}")
    return 0


def _sweep(args: argparse.Namespace) -> int:
    from safegym.training import sweep

    jobs = sweep.plan(args.envs, args.labels, args.seeds, args.out, args.overrides, args.config, args.maximal)
    results = sweep.run_all(jobs, args.workers, args.scheduler)
    print(sweep.write_table(args.out, results))
    return FAILED if any("error" in result for _, result in results) else 0


def _rollout(args: argparse.Namespace) -> int:
    from safegym.commands import episodes

    options = {name: getattr(args, name) for name in ("agent", "cbf", "video", "seed", "episodes", "seconds")}
    modes = (False, True) if args.compare else (not args.no_filter,)
    print(*episodes.run(args.env, args.overrides, filtered=modes, **options), sep="\n")
    if args.video:
        print(f"wrote {args.video}")
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _seed(text: str) -> int:
    return 0 if text == "0" else _count(text)


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser("safegym", description="Learn, inspect and run control barrier functions.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(run: Any, summary: str) -> Any:
        sub = commands.add_parser(run.__name__.strip("_"), help=summary, description=summary)
        sub.set_defaults(run=run)
        return sub.add_argument

    def cbf_arguments(add: Any) -> None:
        add("cbf", nargs="?", help="a built-in system, a CBF file or a run's folder")
        add("--env", help=f"the system, for a CBF of your own: {_ENV_HELP}")
        add("--maximal", action="store_true", help="take the shipped maximal CBF")
        add("--set", dest="overrides", nargs="+", default=[], metavar="params.NAME=VALUE", help="--env's parameters")

    command(_list, "list the built-in systems")

    add = command(_fit, "learn a CBF, validate it and test its filter")
    add("--env", help=_ENV_HELP)
    add("--out", type=Path, help="the run's folder; by default a new one under runs/")
    add("--seed", type=_seed)
    add("--maximal", action="store_true", default=None, help="learn the largest set, not one made for filtering")
    add("--config", type=Path, help="a YAML recipe")
    add("--device", default="cpu", help="cpu, cuda or cuda:N")
    add("--resume", action="store_true", help="go on from the last finished round")
    add("overrides", nargs="*", metavar="key=value", help="recipe settings, such as refine.rounds=10 or params.mass=2")

    add = command(_evaluate, "measure a CBF on fresh samples and in closed loop")
    cbf_arguments(add)
    add("--samples", type=_count, help="rollouts from the predicted set")
    add("--episodes", type=_count, default=150, help="for each hostile agent")
    add("--seed", type=_seed, default=0)
    add("--json", action="store_true")

    add = command(_plot, "draw a slice of a CBF, a run's losses, or every shipped CBF")
    cbf_arguments(add)
    add("--axes", nargs=2, metavar="STATE")
    add("--at", nargs="+", default=[], metavar="STATE=VALUE", help="where the other states are held")
    add("--losses", action="store_true")
    add("--gallery", action="store_true")
    add("--out", type=Path)

    add = command(_rollout, "run an agent, with or without the filter")
    add("--env", required=True, help=_ENV_HELP)
    add("--agent", choices=("random", "adversary", "mpc"), default="random")
    add("--no-filter", action="store_true")
    add("--compare", action="store_true", help="run unfiltered and filtered, side by side")
    add("--cbf", help="a CBF file or a run's folder; by default the shipped one")
    add("--video", type=Path, help="an .mp4 or .gif file to write")
    add("--episodes", type=_count, default=1)
    add("--seconds", type=float, help="the length of an episode; by default the env's time limit")
    add("--seed", type=_seed, default=0)
    add("overrides", nargs="*", metavar="key=value", help="params.NAME=VALUE or dt=SECONDS")

    add = command(_sweep, "fit many systems, label sources and seeds, and tabulate them")
    add("--envs", nargs="+", default=["all"], metavar="ENV", help="by default the paper's 15")
    add("--labels", nargs="+", default=["default"], metavar="SOURCE", help="search methods, or nd, fcd and vrcd")
    add("--seeds", nargs="+", type=_seed, default=[0])
    add("--out", type=Path, default=Path("runs/sweep"), help="run again with the same folder to resume")
    add("--config", type=Path, help="a recipe, or a folder with one NAME.yaml for each system")
    add("--maximal", action="store_true", default=None)
    add("--workers", type=_count, help="local processes; by default one for each core")
    add("--scheduler", help="a Dask scheduler's address; its workers must see --out at the same path")
    add("--set", dest="overrides", nargs="+", default=[], metavar="key=value", help="recipe settings")
    return parser, commands.choices


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser, commands = _parsers()
    # Only a subcommand's own parser can take key=value arguments between its options.
    known = bool(arguments) and arguments[0] in commands
    args = commands[arguments[0]].parse_intermixed_args(arguments[1:]) if known else parser.parse_args(arguments)
    try:
        return int(args.run(args))
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        print(f"safegym: {error}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, ValueError | TypeError) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
