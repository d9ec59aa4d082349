"""The arguments by which ``evaluate`` and ``plot`` name a CBF."""

import argparse
from typing import TYPE_CHECKING

from safegym.commands.arguments import ENV_HELP, add_list
from safegym.errors import SystemNeededError

if TYPE_CHECKING:
    from safegym.cbf.network import CBF


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cbf", nargs="?", help="a built-in system, a CBF file or a run's folder")
    parser.add_argument("--env", help=f"the system, for a CBF of your own: {ENV_HELP}")
    parser.add_argument("--maximal", action="store_true", help="take the shipped maximal CBF")
    add_list(parser, "--set", "params.NAME=VALUE", "the system's parameters, which must be those of the fit")


def load(args: argparse.Namespace) -> "CBF":
    """The CBF, which is refused unless it was trained for the system that --env and --set describe."""
    from safegym.cbf.network import load_cbf
    from safegym.systems import registry
    from safegym.training import config, sources

    source = args.cbf or registry.find(args.env or "")
    if not source:
        raise ValueError("name a CBF file, a run's folder or a built-in system")
    params = config.read_system_overrides(args.set).get("params")
    try:
        system = args.env or (load_cbf(source, args.maximal).system if params else None)
        cbf = load_cbf(source, args.maximal, system and sources.resolve(system, params)[0])
    except SystemNeededError as error:
        raise ValueError(f"{error.cause}: add --env your_file.py:{error.name}") from None
    if args.maximal and not cbf.recipe.get("maximal"):
        raise ValueError(f"--maximal chooses among the shipped CBFs, and {source} is not a maximal one; leave it out")
    return cbf
