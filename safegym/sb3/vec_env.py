"""`AsVecEnv`: a Gymnasium vector env in the form that Stable-Baselines3 takes."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from stable_baselines3.common.vec_env import VecEnv

from safegym.filters.stack import layers


def _by_row(info: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """A vector env's info as one for each row."""
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, column in info.items():
        if not (key.startswith("_") and key[1:] in info):
            values = _by_row(column, count) if isinstance(column, dict) else list(column)
            for row in np.flatnonzero(info.get(f"_{key}", np.ones(count))).tolist():
                rows[row][key] = values[row]
    return rows


class AsVecEnv(VecEnv):
    """A Gymnasium vector env as Stable-Baselines3's `VecEnv`, so that all rows are stepped and filtered in one call.

    The rows share their attributes. A method is called once, and must give a result for each row, as `action_masks`
    does.
    """

    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        if not isinstance(envs, VectorEnv):
            raise TypeError(f"AsVecEnv takes a Gymnasium vector env, got {envs!r}")
        if AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)) != AutoresetMode.SAME_STEP:
            raise ValueError(
                'Stable-Baselines3 resets in the step that ends an episode: make the env with autoreset_mode="SameStep"'
            )
        self.envs = envs
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def set_options(self, options: Any = None) -> None:
        if not isinstance(options, dict | None):
            raise TypeError(f"the rows of a Gymnasium vector env share one dict of reset options, got {options!r}")
        super().set_options(options)

    def reset(self) -> Any:
        observations, info = self.envs.reset(seed=self._seeds[0], options=self._options[0] or None)
        self.reset_infos = _by_row(info, self.num_envs)
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: Any) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, info = self.envs.step(self._actions)
        ended, infos = terminated | truncated, _by_row(info, self.num_envs)
        for row in np.flatnonzero(ended).tolist():
            last, observation = infos[row].pop("final_info", {}), infos[row].pop("final_obs")
            # A wrapper may report on the episode beside the reset's keys, as RecordEpisodeStatistics does.
            self.reset_infos[row], infos[row] = infos[row], infos[row] | last | {"terminal_observation": observation}
        for row_info, is_cut_off in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            row_info["TimeLimit.truncated"] = is_cut_off
        return observations, rewards.astype(np.float32), ended, infos

    def close(self) -> None:
        self.envs.close()

    def get_images(self) -> Any:
        return self.envs.render()

    def _owner(self, name: str) -> Any:
        """The outermost layer that has this attribute, or else the bare env."""
        return next((layer for layer in layers(self.envs) if hasattr(layer, name)), self.envs.unwrapped)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self._owner(attr_name), attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        if len(set(self._get_indices(indices))) != self.num_envs:
            raise ValueError(f"the rows of a Gymnasium vector env share {attr_name!r}, so leave out indices")
        setattr(self._owner(attr_name), attr_name, value)

    def env_method(self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any) -> list[Any]:
        results = getattr(self._owner(method_name), method_name)(*method_args, **method_kwargs)
        return [results[row] for row in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        is_wrapped = any(isinstance(layer, wrapper_class) for layer in layers(self.envs))
        return [is_wrapped for _ in self._get_indices(indices)]
