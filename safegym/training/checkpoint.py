"""The file from which an interrupted fit goes on."""

import dataclasses
import io
import json
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from safegym.cbf import identity
from safegym.files import write_whole
from safegym.systems.system import System
from safegym.training import config, printed_plant
from safegym.training.recipe import Recipe

_CHEAP_STORE = 0.05
"""A checkpoint that takes fewer seconds than this is due after every round."""
_REST = 20
"""A slower one waits this many times its cost, or it would take a good part of a fit with quick rounds."""
_PROBES = 4096
"""More than a CBF file can spare, so that a small edit to the equations shows."""


class Checkpoint:
    def __init__(self, path: Path, recipe: Recipe, system: System) -> None:
        self.path, self._system, self._due = path, system, 0.0
        # The plant itself is compared, however it was named or its parameters were spelled.
        self._settings = recipe.model_dump(mode="json", exclude={"env", "params"})
        self._settings["mirrors"] = [dataclasses.asdict(mirror) for mirror in system.mirrors]
        self._fingerprint = identity.fingerprint(system, system.region.spread(_PROBES))

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def store(self, state: dict[str, Any]) -> None:
        started, buffer = time.monotonic(), io.BytesIO()
        torch.save(state | {"fit": self._fit(self._settings, self._fingerprint)}, buffer)
        write_whole(self.path, buffer.getvalue())
        self._due = time.monotonic() + _REST * (time.monotonic() - started - _CHEAP_STORE)

    def load(self, device: torch.device | str) -> dict[str, Any] | None:
        """The stored state, or None if there is none yet. One for other settings or another plant is refused."""
        if not self.path.exists():
            return None
        try:
            state: dict[str, Any] = torch.load(self.path, map_location=device, weights_only=True)
            knows_limits = "fit" in state
            fit = state.pop("fit") if knows_limits else self._from_text(state.pop("recipe"))
        except Exception as error:
            raise ValueError(f"{self.path} is not a readable checkpoint; delete it to start again") from error
        # A setting that is newer than the checkpoint is no difference.
        if config.merged(self._settings, fit["settings"]) != self._settings:
            raise ValueError(f"{self.path} belongs to a fit with other settings or mirrors, so it cannot be resumed")
        fingerprint = {name: values.cpu().numpy() for name, values in fit["fingerprint"].items()}
        try:
            identity.require_match(fit["plant"], fingerprint, self._system)
        except ValueError as error:
            raise ValueError(f"{self.path} cannot be resumed, so fit afresh elsewhere: {error}") from None
        if not knows_limits:
            warnings.warn(f"{self.path} does not record the limits; if they have changed, fit afresh", stacklevel=1)
        return state or None

    def _from_text(self, text: str) -> dict[str, Any]:
        """Version 0.1 noted a fit as its recipe in JSON, followed by the printed equations but not the limits."""
        settings, end = json.JSONDecoder().raw_decode(text)
        settings = config.checked(settings, str(self.path)).model_dump(mode="json", exclude={"env"}, exclude_unset=True)
        return self._fit(settings, self._fingerprint | printed_plant.evaluate(text[end:], self._fingerprint["states"]))

    def _fit(self, settings: dict[str, Any], fingerprint: dict[str, np.ndarray]) -> dict[str, Any]:
        tensors = {name: torch.tensor(values) for name, values in fingerprint.items()}
        return {"settings": settings, "plant": identity.describe(self._system), "fingerprint": tensors}
