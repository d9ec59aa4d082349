"""``safegym list``."""

import argparse

SUMMARY = "list the built-in systems"


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(args: argparse.Namespace) -> int:
    from safegym.systems import registry

    for name in registry.ALL_NAMES:
        cls = registry.system_class(name)
        summary = (cls.__doc__ or name).splitlines()[0].split(". ")[0].rstrip(".")
        print(f"{name:19} {len(cls.states):2} states, {len(cls.controls)} controls  {summary}")
    return 0
