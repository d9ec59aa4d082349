"""Rendering as mixins for env classes. pygame is loaded at the first frame."""

import enum
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike, NDArray

from safegym.arrays import Floats
from safegym.rendering.episode import Episode, Explainer, FilterNote, Size, Snapshot, Values

if TYPE_CHECKING:
    from safegym.rendering.renderer import Renderer
    from safegym.rendering.scene import Scene
    from safegym.rendering.window import Window


class Framed:
    """What a single and a vector env share: the render mode, and a renderer that copies leave behind."""

    metadata: dict[str, Any]
    render_mode: str | None
    _values: Values | None = None
    _renderer: Renderer | None = None

    def make_scene(self, size: Size) -> Scene:
        """The picture of this env, in so many pixels. By default, that of its `system`."""
        from safegym.rendering.scenes.catalog import scene_for

        return scene_for(self.system, size)  # type: ignore[attr-defined]

    def set_rendering(self, render_mode: str | None, dt: float) -> None:
        """Call this from ``__init__``."""
        modes = self.metadata["render_modes"]
        if render_mode is not None and render_mode not in modes:
            raise ValueError(f"render_mode must be None or one of {', '.join(map(repr, modes))}; got {render_mode!r}")
        self.render_mode, self.metadata = render_mode, self.metadata | {"render_fps": 1 / dt}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_renderer", "_window")}

    def _can_render(self) -> bool:
        if self.render_mode is None:
            gym.logger.warn('render() draws nothing without a render mode: make the env with render_mode="rgb_array"')
        return self.render_mode is not None

    def _frame(self, snapshot: Snapshot) -> NDArray[np.uint8]:
        if self._renderer is None:
            from safegym.rendering.renderer import Renderer

            self._renderer = Renderer(self.make_scene, self._values)
        return self._renderer.frame(snapshot)


class Drawn(Framed):
    """`render`, `close` and the filter's panel for a single env; list it before ``gym.Env`` among the bases.

    Unless `render_mode` is None, the env ends `reset` with `record_reset` and `step` with `record_step`.
    """

    metadata: dict[str, Any] = {"render_modes": ["human", "rgb_array"]}  # noqa: RUF012
    _window: Window | None = None

    def set_rendering(self, render_mode: str | None, dt: float) -> None:
        super().set_rendering(render_mode, dt)
        self.episode = Episode()

    def snapshot(self) -> Snapshot:
        """What to draw now, usually ``self.episode.snapshot(state, goal, dt)``."""
        raise NotImplementedError

    def show_filter(self, values: Values) -> None:
        """From now on, frames have a panel on the safety filter whose V this is."""
        self._values, self._renderer = values, None

    def note_filter(self, wanted: ArrayLike, applied: ArrayLike, status: enum.IntEnum, value: float) -> None:
        """Tell the panel what the filter decided for the next step, in physical units."""
        controls = np.array(wanted, float, ndmin=1), np.array(applied, float, ndmin=1)
        self.episode.pending = FilterNote(*controls, status, float(value))

    def note_explainer(self, explainer: Explainer) -> None:
        """Tell the panel how to find out why the filter decided so."""
        self.episode.pending_explainer = explainer

    def note_path(self, path: Floats) -> None:
        """Tell the picture the body's positions under the next control and then the backup."""
        self.episode.pending_path = np.array(path, float)[:, :2]

    def record_reset(self, state: Floats) -> None:
        self.episode = Episode(state)
        if self.render_mode == "human":
            self._show(0.0)

    def record_step(self, state: Floats, control: Floats, violated: bool, outside: bool) -> None:
        self.episode.add(state, control, violated, outside)
        if self.render_mode == "human":
            self._show(1 / self.metadata["render_fps"])

    def render(self) -> Any:
        """A new (480, 640, 3) uint8 array, or None in "human" mode."""
        if self.render_mode == "human":
            self._show(0.0)
            return None
        return self._frame(self.snapshot()) if self._can_render() else None

    def _show(self, seconds: float) -> None:
        frame = self._frame(self.snapshot())
        if self._window is None or not self._window.is_open:
            from safegym.rendering.window import Window

            self._window = Window((frame.shape[1], frame.shape[0]))
        self._window.show(frame, seconds)

    def close(self) -> None:
        if self._window is not None:
            self._window.close()
        self._window = self._renderer = None
