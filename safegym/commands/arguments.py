"""What the commands share: exit statuses, argument types, and the refusal of arguments that would do nothing."""

import argparse
import math
from typing import Any

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
ENV_HELP = "a built-in system, a Gymnasium id, or file.py:Class"


def whole(text: str, least: int = 0) -> int:
    """A whole number, which may be written as 1e5."""
    try:
        number = int(text) if text.isdecimal() else float(text)
    except ValueError:
        number = math.nan
    if number % 1 != 0 or number < least:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least {least}, got {text!r}")
    return int(number)


def count(text: str) -> int:
    return whole(text, 1)


def add_list(parser: argparse.ArgumentParser, flag: str, metavar: str, summary: str, kind: Any = str) -> None:
    """An option with several values. Given twice, it keeps them all."""
    parser.add_argument(flag, action="extend", nargs="+", default=[], metavar=metavar, help=summary, type=kind)


def refuse_unused(circumstance: str, given: dict[str, object]) -> None:
    """Refuse those of the arguments, by name, that have a value."""
    if unused := [name for name, value in given.items() if value]:
        raise ValueError(f"{' and '.join(unused)} would have no effect with {circumstance}; leave one of them out")
