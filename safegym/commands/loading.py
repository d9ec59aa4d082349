"""The arguments by which ``evaluate``, ``plot`` and ``rollout`` name a CBF or a barrier."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safegym.commands.arguments import ENV_HELP, add_list, refuse_unused
from safegym.errors import SystemNeededError, unknown

if TYPE_CHECKING:
    from safegym.cbf.frozen import FrozenCBF
    from safegym.cbf.network import CBF
    from safegym.systems.system import System
    from safegym.training.barrier import Barrier


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cbf", nargs="?", help="a built-in system, a CBF file, a run's folder, or file.py:Barrier")
    parser.add_argument("--env", help=f"the system, for a CBF of your own: {ENV_HELP}")
    parser.add_argument("--maximal", action="store_true", help="take the shipped maximal CBF")
    add_list(parser, "--set", "params.NAME=VALUE", "the system's parameters, which must be those of the fit")


def names_code(source: str) -> bool:
    return source.endswith(".py") or source.rpartition(":")[0].endswith(".py")


def barrier_in_file(source: str, system: System | None, params: dict[str, Any] | None = None) -> Barrier:
    """The Barrier that ``file.py:Name`` names. A subclass is made for `system`, or for its own with `params`."""
    from safegym.cbf import identity
    from safegym.training import sources
    from safegym.training.barrier import Barrier
    from safegym.training.grid import GridSolution

    if source.endswith(".py"):
        raise ValueError(f"name the barrier too, as in {source}:MyBarrier")
    file, _, name = source.rpartition(":")
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise ValueError(f"{file}: no such file")
    found = {
        key: value
        for key, value in vars(sources.module_in(path)).items()
        if issubclass(value if isinstance(value, type) else type(value), Barrier)
        and value not in (Barrier, GridSolution)
    }
    if name not in found:
        raise ValueError(f"{file}: {unknown('Barrier', name, found)}" if found else f"{file} defines no Barrier")
    barrier = found[name]
    if system is None and getattr(barrier, "system", None) is None:
        raise ValueError(f"{name} names no system: add --env, or give the class a system attribute")
    system = sources.resolve(system or barrier.system, params)[0]
    if isinstance(barrier, type):
        return barrier(system)
    try:
        identity.require_same(barrier.system, system)
    except ValueError:
        raise ValueError(
            f"{name} was made for another plant than the {system.name} that is asked for; a subclass of Barrier takes "
            "any plant that has its states"
        ) from None
    return barrier


def load(args: argparse.Namespace) -> CBF | FrozenCBF:
    """The CBF, which is refused unless it was trained for the system that --env and --set describe."""
    from safegym.cbf.network import load_cbf
    from safegym.systems import registry
    from safegym.training import config, sources

    source = args.cbf or registry.find(args.env or "")
    if not source:
        raise ValueError("name a CBF file, a run's folder or a built-in system")
    params = config.read_system_overrides(args.set).get("params")
    if names_code(source):
        refuse_unused("a hand-written barrier", {"--maximal": args.maximal})
        return barrier_in_file(source, sources.resolve(args.env)[0] if args.env else None, params).backed()
    try:
        system = args.env or (load_cbf(source, args.maximal).system if params else None)
        cbf = load_cbf(source, args.maximal, system and sources.resolve(system, params)[0])
    except SystemNeededError as error:
        raise ValueError(f"{error.cause}: add --env your_file.py:{error.name}") from None
    if args.maximal and not cbf.recipe.get("maximal"):
        raise ValueError(f"--maximal chooses among the shipped CBFs, and {source} is not a maximal one; leave it out")
    return cbf
