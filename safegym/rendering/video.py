"""Write frames straight to the encoder, so that a long video needs little memory."""

import contextlib
import math
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from safegym.files import replacing

_MOST_FPS = {".mp4": 30, ".gif": 10}
_LOSSLESS: dict[str, Any] = {"codec": "libx264rgb", "preset": "ultrafast", "ffmpeg_params": ["-qp", "0"]}
_GIF_SCALE = "scale=iw*0.7:-1"
_HELD_SECONDS = 1.0

Record = Callable[[int, bool], None]
Write = Callable[[np.ndarray], None]


def _require_success(status: int, log: bytes) -> None:
    if status:
        ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        said = log.decode(errors="replace").strip().partition("\n")[0].rpartition("] ")[2].strip()
        raise OSError(f"ffmpeg could not write the video ({said or ending}); check that the disk has room")


@contextlib.contextmanager
def _encoder(path: Path, fps: float, **options: Any) -> Iterator[Write]:
    """moviepy's writer, which on its own ignores how ffmpeg ends. The first frame gives the size."""
    from moviepy.video.io.ffmpeg_writer import FFMPEG_VideoWriter

    writer: Any = None

    def write(frame: np.ndarray) -> None:
        nonlocal writer
        writer = writer or FFMPEG_VideoWriter(str(path), frame.shape[1::-1], fps, **options)
        try:
            writer.write_frame(frame)
        except OSError as error:
            _require_success(writer.proc.returncode, str(error).rpartition(f"{path}:")[2].encode())
            raise

    try:
        yield write
    finally:
        log = writer.proc.communicate()[1] if writer and writer.proc.returncode is None else b""
    if writer:
        _require_success(writer.proc.returncode, log)


@contextlib.contextmanager
def _gif_encoder(path: Path, fps: float) -> Iterator[Write]:
    """A gif's palette depends on every frame. ffmpeg would keep them all in memory, so they wait on disk instead."""
    from moviepy.config import FFMPEG_BINARY

    with tempfile.TemporaryDirectory(prefix=".frames-", dir=path.parent.resolve()) as folder:
        frames, palette = Path(folder, "frames.mp4"), Path(folder, "palette.png")
        with _encoder(frames, fps, **_LOSSLESS) as write:
            yield write
        passes: list[list[str | Path]] = [
            ["-vf", f"{_GIF_SCALE},palettegen=64", palette],
            ["-i", palette, "-lavfi", f"[0]{_GIF_SCALE}[small];[small][1]paletteuse=none", path.resolve()],
        ]
        for arguments in passes:
            command = [FFMPEG_BINARY, "-nostdin", "-loglevel", "error", "-i", frames, *arguments]
            done = subprocess.run(command, capture_output=True)
            _require_success(done.returncode, done.stderr)


@contextlib.contextmanager
def recording(video: Path, dt: float, draw: Callable[[], np.ndarray]) -> Iterator[Record]:
    """Yield ``record(step, is_last)``, which draws the steps that the frame rate allows. A last frame is held."""
    suffix = video.suffix.lower()
    if suffix not in _MOST_FPS:
        raise ValueError(f"--video must end in .mp4 or .gif, got {video}")
    stride = math.ceil(1 / (dt * _MOST_FPS[suffix]) - 1e-9)
    fps = 1 / (stride * dt)
    with replacing(video) as scratch, (_gif_encoder if suffix == ".gif" else _encoder)(scratch, fps) as write:

        def record(step: int, is_last: bool) -> None:
            if step % stride == 0 or is_last:
                frame = draw()
                for _ in range(math.ceil(_HELD_SECONDS * min(fps, _MOST_FPS[suffix])) if is_last else 1):
                    write(frame)

        yield record
