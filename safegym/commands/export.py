"""``safegym export``."""

import argparse
from pathlib import Path

from safegym.commands import loading
from safegym.commands.arguments import refuse_unused

SUMMARY = "write a filter as a C library, or V and its QP as ONNX graphs"
_SETTINGS = {
    "dt": "the control period in seconds; by default that of the fit",
    "alpha": "the rate in the QP's inequality",
    "margin": "the level of V in the QP's inequality",
    "clearance": "the least c that the check accepts",
    "gap": "a body's least distance from an obstacle",
}


def configure(parser: argparse.ArgumentParser) -> None:
    loading.configure(parser)
    parser.add_argument("--to", required=True, choices=("c", "onnx"), type=str.lower)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    parser.add_argument_group("for ONNX").add_argument("--float64", action="store_true", help="in place of float32")
    add = parser.add_argument_group("for C").add_argument
    add("--target", help="x86-64, aarch64, cortex-m7 or a triple; by default this machine's architecture and system")
    add("--cpu", help="write code for this processor alone: its name in LLVM, or native")
    add("--prefix", help="starts every name, in place of safegym")
    for name, summary in _SETTINGS.items():
        add(f"--{name}", type=float, help=summary)
    add("--no-verify", action="store_true", help="the plain QP, which promises nothing")
    add("--force", action="store_true", help="take a CBF whose filter failed its closed-loop test")


def _to_c(args: argparse.Namespace) -> list[Path]:
    from safegym.export import c
    from safegym.filters.safety import SafetyFilter

    refuse_unused("--to c", {"--float64": args.float64})
    settings = {name: getattr(args, name) for name in _SETTINGS}
    safety = SafetyFilter(loading.load(args), verify=not args.no_verify, force=args.force, **settings)
    prefix = "safegym" if args.prefix is None else args.prefix
    return c.write(safety, args.out, target=args.target, cpu=args.cpu, prefix=prefix)


def _to_onnx(args: argparse.Namespace) -> list[Path]:
    given = {f"--{name}": getattr(args, name) is not None for name in ("target", "cpu", "prefix", *_SETTINGS)}
    refuse_unused("--to onnx", {**given, "--no-verify": args.no_verify, "--force": args.force})
    try:
        from safegym.export import onnx
    except ModuleNotFoundError as error:
        raise RuntimeError(error) from None
    paths = onnx.write(loading.load(args), args.out, float64=args.float64)
    print(onnx.NO_CHECK)
    return paths


def run(args: argparse.Namespace) -> int:
    for path in _to_c(args) if args.to == "c" else _to_onnx(args):
        print(f"wrote {path}")
    return 0
