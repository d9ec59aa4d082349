"""The file from which an interrupted fit goes on."""

import io
import time
from pathlib import Path
from typing import Any

import torch

from safegym.files import write_whole
from safegym.systems.system import System
from safegym.training.recipe import Recipe

_CHEAP_STORE = 0.05
"""A checkpoint that takes fewer seconds than this is due after every round."""
_REST = 20
"""A slower one waits this many times its cost, or it would take a good part of a fit with quick rounds."""


class Checkpoint:
    def __init__(self, path: Path, recipe: Recipe, system: System) -> None:
        self.path, self._due = path, 0.0
        equations = system.equations
        self._fit = recipe.model_dump_json(exclude={"params"}) + equations.plant_source + equations.feature_source

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def store(self, state: dict[str, Any]) -> None:
        started, buffer = time.monotonic(), io.BytesIO()
        torch.save(state | {"recipe": self._fit}, buffer)
        write_whole(self.path, buffer.getvalue())
        self._due = time.monotonic() + _REST * (time.monotonic() - started - _CHEAP_STORE)

    def load(self, device: torch.device) -> dict[str, Any] | None:
        """The stored state, or None if there is none yet."""
        if not self.path.exists():
            return None
        try:
            state: dict[str, Any] = torch.load(self.path, map_location=device, weights_only=True)
        except Exception as error:
            raise ValueError(f"{self.path} is not a readable checkpoint; delete it to start again") from error
        if state["recipe"] != self._fit:
            raise ValueError(f"{self.path} belongs to a fit with other settings or equations, so it cannot be resumed")
        return state
