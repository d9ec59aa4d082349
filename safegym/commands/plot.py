"""``safegym plot``."""

import argparse
import json
from pathlib import Path

from safegym.commands import loading
from safegym.commands.arguments import add_list, refuse_unused

SUMMARY = "draw a slice of a CBF, a run's losses, or every shipped CBF"


def configure(parser: argparse.ArgumentParser) -> None:
    loading.configure(parser)
    add = parser.add_argument
    add("--axes", nargs=2, metavar="STATE")
    add_list(parser, "--at", "STATE=VALUE", "where the other states are held")
    add("--losses", action="store_true")
    add("--gallery", action="store_true")
    add("--out", type=Path)


def run(args: argparse.Namespace) -> int:
    name, draw = ("gallery", _gallery) if args.gallery else ("losses", _losses) if args.losses else ("slice", _slice)
    out = args.out or Path(f"{name}.png")
    if out.exists() and not args.out:
        raise ValueError(f"{out} exists; name the file to write with --out")
    if not out.suffix:
        raise ValueError(f"--out must end in a picture's suffix, such as .png or .pdf, got {out}")
    draw(args, out)
    print(f"wrote {out}")
    return 0


def _slice_options(args: argparse.Namespace) -> dict[str, object]:
    return {"--env": args.env, "--set": args.set, "--axes": args.axes, "--at": args.at}


def _gallery(args: argparse.Namespace, out: Path) -> None:
    from safegym.cbf.network import load_cbf
    from safegym.evaluation import plots
    from safegym.systems import registry

    refuse_unused("--gallery", _slice_options(args) | {"--losses": args.losses, args.cbf: args.cbf})
    plots.save_gallery(out, [load_cbf(name, args.maximal) for name in registry.BENCHMARK])


def _losses(args: argparse.Namespace, out: Path) -> None:
    from safegym.evaluation import plots
    from safegym.training.runs import HISTORY

    refuse_unused("--losses", _slice_options(args) | {"--maximal": args.maximal})
    history = Path(args.cbf or ".") / HISTORY
    if not history.is_file():
        raise ValueError(f"--losses needs a finished run's folder, and {history} does not exist")
    plots.save_losses(out, json.loads(history.read_bytes()))


def _slice(args: argparse.Namespace, out: Path) -> None:
    from safegym.evaluation import plots
    from safegym.training import config, grid

    cbf = loading.load(args)
    plot = config.checked({"plot": {"axes": args.axes, "at": config.read_overrides(args.at)}}, config.COMMAND_LINE).plot
    axes = plots.slice_axes(cbf.system, plot)
    for name in plot.at:
        if cbf.system.region.index(name) in axes:
            raise ValueError(f"--at cannot hold {name!r}, which is an axis of the slice; choose others with --axes")
    plots.save_slice(out, cbf, plot if args.axes or args.at else None, grid.true_set(cbf.system, cbf.tuning.horizon))
