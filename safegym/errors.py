"""Wording shared by the errors that bad input raises."""

import difflib
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pydantic


class SystemNeededError(ValueError):
    """A CBF file for a user's own system was opened without that system."""

    def __init__(self, path: object, name: str) -> None:
        super().__init__(path, name)
        self.name, self.cause = name, f"{path} was trained for your own {name}, whose code it does not hold"

    def __str__(self) -> str:
        return f"{self.cause}: pass system={self.name}()"


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is not a known `kind`, and offer the nearest one."""
    by_lower_case = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5)
    if nearest:
        return f"unknown {kind} {name!r}; did you mean {by_lower_case[nearest[0]]!r}?"
    return f"unknown {kind} {name!r}; choose from {', '.join(by_lower_case.values()) or 'nothing: there is none'}"


def one_line(error: pydantic.ValidationError) -> str:
    """Each fault of a validation as ``key: cause``."""
    faults = []
    for fault in error.errors():
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "value_error":
            cause = str(fault["ctx"]["error"])
        elif fault["type"] in ("literal_error", "union_tag_invalid") and isinstance(
            given := fault["ctx"].get("tag", fault["input"]), str
        ):
            cause = unknown(
                "choice", given, re.findall("'(.*?)'", fault["ctx"].get("expected_tags") or fault["ctx"]["expected"])
            )
        elif fault["type"] == "missing" and isinstance(fault["loc"][-1], int):
            cause = f"too few values in {fault['input']!r:.60}"
        else:
            cause = f"{fault['msg'][0].lower()}{fault['msg'][1:]}, got {fault['input']!r:.60}"
        faults.append(f"{key}: {cause}" if key else cause)
    return "; ".join(faults)
