"""Write frames straight to the encoder, so that a long video needs little memory."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from safegym.files import replacing

_GIF_FILTER = "scale=iw*0.7:-1,split[a][b];[a]palettegen=64[p];[b][p]paletteuse=none"
_FORMATS: dict[str, tuple[float, dict[str, Any]]] = {
    ".mp4": (30, {"codec": "libx264"}),
    ".gif": (10, {"codec": "gif", "ffmpeg_params": ["-vf", _GIF_FILTER]}),
}
"""The highest frame rate, and the writer's options."""
_HELD_SECONDS = 1.0

Record = Callable[[int, bool], None]


@contextlib.contextmanager
def recording(video: Path, dt: float, draw: Callable[[], np.ndarray]) -> Iterator[Record]:
    """Yield ``record(step, is_last)``, which draws the steps that the frame rate allows. A last frame is held."""
    if video.suffix.lower() not in _FORMATS:
        raise ValueError(f"--video must end in .mp4 or .gif, got {video}")
    from moviepy.video.io.ffmpeg_writer import FFMPEG_VideoWriter

    most_fps, options = _FORMATS[video.suffix.lower()]
    stride = math.ceil(1 / (dt * most_fps) - 1e-9)
    fps = 1 / (stride * dt)
    with replacing(video) as scratch, contextlib.ExitStack() as stack:
        writer = None

        def record(step: int, is_last: bool) -> None:
            nonlocal writer
            if step % stride == 0 or is_last:
                frame = draw()
                writer = writer or stack.enter_context(
                    FFMPEG_VideoWriter(str(scratch), frame.shape[1::-1], fps, **options)
                )
                for _ in range(math.ceil(_HELD_SECONDS * min(fps, most_fps)) if is_last else 1):
                    writer.write_frame(frame)

        yield record
