"""A Stable-Baselines3 callback that logs cost and interventions."""

from collections import defaultdict, deque
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from safegym.filters.status import FilterStatus

_SUMMED = {"cost": "cost", "interventions": "intervened"}
"""The info key that each figure of an episode adds up."""


class SafetyLogger(BaseCallback):
    """Adds figures under ``safety/`` to the model's log. Those that the env's info has no key for are left out.

    `total_cost`, `total_interventions`, `total_backup_steps` and `total_unsafe_steps` count over all envs since the
    model's step count began. `ep_cost_mean` and `ep_interventions_mean` are means over the last `window` episodes.
    """

    def __init__(self, window: int = 100) -> None:
        if not isinstance(window, int) or window < 1:
            raise ValueError(f"window must be a whole number of episodes, at least 1; got {window!r}")
        super().__init__()
        self.figures: dict[str, float] = defaultdict(float)
        """The latest values, by their names after ``safety/``."""
        self._running: dict[tuple[int, str], float] = defaultdict(float)
        self._episodes: dict[str, deque[float]] = {name: deque(maxlen=window) for name in _SUMMED}

    def _on_training_start(self) -> None:
        if self.num_timesteps == 0:
            self.figures.clear()
            self._running.clear()
            for totals in self._episodes.values():
                totals.clear()

    def _on_step(self) -> bool:
        for row, (info, done) in enumerate(zip(self.locals["infos"], self.locals["dones"], strict=True)):
            self._count(row, info, done)
        # Off-policy algorithms write their log in the middle of a rollout.
        for name, value in self.figures.items():
            self.logger.record(f"safety/{name}", value)
        return True

    def _count(self, row: int, info: dict[str, Any], done: bool) -> None:
        for name, key in _SUMMED.items():
            if key not in info:
                continue
            before = self._running[row, name]
            # The wrapper's own total includes steps that a frame skip hides.
            total = float(info.get(f"episode_{name}", before + info[key]))
            self.figures[f"total_{name}"] += total - before
            self._running[row, name] = 0.0 if done else total
            if done:
                self._episodes[name].append(total)
                self.figures[f"ep_{name}_mean"] = sum(self._episodes[name]) / len(self._episodes[name])
        if "filter_status" in info:
            self.figures["total_backup_steps"] += int(info["filter_status"] == FilterStatus.BACKUP)
            self.figures["total_unsafe_steps"] += int(info["filter_status"] == FilterStatus.UNSAFE)
