"""The check on `reset`'s options."""

from collections.abc import Mapping, Sequence
from typing import Any

from safegym.errors import unknown

_SET_AT_CONSTRUCTION = (
    "params",
    "dt",
    "task",
    "normalize_actions",
    "terminate_on_violation",
    "render_mode",
    "pedestrians",
    "density",
    "radii",
    "beams",
    "lidar_range",
    "heading",
)
_FOR_WRAPPERS = ("minari_autoseed",)
"""Options that another library's wrapper reads and then passes on."""


def refuse_unknown_options(options: Mapping[str, Any] | None, known: Sequence[str]) -> None:
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"reset's options must be a mapping or None, got {options!r}")
    for name in options or ():
        if name in _SET_AT_CONSTRUCTION:
            raise ValueError(f"reset cannot change {name!r}: make another env, with gym.make(id, {name}=...)")
        if name not in known and name not in _FOR_WRAPPERS:
            raise ValueError(unknown("reset option", name, known))
