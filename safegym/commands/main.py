"""The ``safegym`` command. Each subcommand imports its libraries when it runs, so that --help answers at once."""

import argparse
import sys
from collections.abc import Sequence

from safegym.commands import evaluate, export, fit, listing, plot, rollout, sweep
from safegym.commands.arguments import BAD_INPUT, FAILED, INTERRUPTED

_COMMANDS = {
    "list": listing,
    "fit": fit,
    "evaluate": evaluate,
    "plot": plot,
    "rollout": rollout,
    "sweep": sweep,
    "export": export,
}


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("safegym", description="Learn, inspect and run control barrier functions.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.SUMMARY, description=command.SUMMARY)
        subparser.set_defaults(run=command.run)
        command.configure(subparser)
    # Only a subcommand's own parser can take key=value arguments between its options.
    if arguments and arguments[0] in _COMMANDS:
        return subparsers.choices[arguments[0]].parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        return int(args.run(args))
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        print(f"safegym: {error}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, ValueError | TypeError) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
