"""Videos on a full disk, and the memory that a long one takes."""

import subprocess
import sys

import pytest

pytest.importorskip("resource")

RECORD = """
import resource, sys
from pathlib import Path
import numpy as np
from safegym.rendering.video import recording

video, frames, side, room = Path(sys.argv[1]), *map(int, sys.argv[2:])
picture = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8).repeat(side // 64, 0).repeat(side // 64, 1)
if room:
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
with recording(video, 0.1, lambda: picture) as record:
    for step in range(frames):
        record(step, step == frames - 1)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def record(*arguments):
    return subprocess.run([sys.executable, "-B", "-c", RECORD, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize(("name", "frames", "side"), [("a.mp4", 1, 64), ("a.gif", 1, 64), ("a.gif", 500, 256)])
def test_a_full_disk_is_an_error_and_the_old_video_stays(name, frames, side, tmp_path):
    (tmp_path / name).write_bytes(b"the old video")
    done = record(tmp_path / name, frames, side, 1024)
    assert done.stderr.splitlines()[-1].startswith("OSError: ffmpeg could not write the video")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"the old video"]


def test_a_gifs_memory_does_not_grow_with_its_length(tmp_path):
    short, long = (int(record(tmp_path / "a.gif", frames, 384, 0).stdout) for frames in (40, 400))
    assert long < 1.3 * short
