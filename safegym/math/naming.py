"""Notes on how a constraint was put together, so that its parts can be named. They never change an expression."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

Notes = dict[Any, list[tuple[str, Any]]]
"""For an expression, the parts whose least decides it, each with its name or an empty one."""
_notes: ContextVar[Notes | None] = ContextVar("notes", default=None)


@contextlib.contextmanager
def taking_notes() -> Iterator[Notes]:
    notes: Notes = {}
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


def noted(whole: Any, parts: Sequence[Any], named: Mapping[str, Any]) -> Any:
    """Return `whole`. A part that is the whole gives it a name, in place of any notes on it so far."""
    if (notes := _notes.get()) is not None and (named or len(parts) > 1):
        notes[whole] = [*(("", part) for part in parts), *named.items()]
    return whole
