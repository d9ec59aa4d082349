"""Calls that cross between a process and its workers."""

from collections.abc import Callable
from typing import Any

from gymnasium.vector.utils import CloudpickleWrapper


class Portable(CloudpickleWrapper):
    """A function that is pickled by value. Plain pickle cannot send a System that the user's script defines."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.fn(*arguments, **keywords)
