"""Writing an export's files together."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from safegym.files import replacing


def checked(given: str | os.PathLike[str]) -> Path:
    folder = Path(given)
    for path in (folder, *folder.parents):
        if path.exists() and not path.is_dir():
            raise ValueError(f"{path} is a file; give a folder for the exported files")
    return folder


def write_all(contents: Mapping[Path, bytes]) -> list[Path]:
    """None takes an older one's place until all are written."""
    for path in filter(Path.is_dir, contents):
        raise ValueError(f"{path} is a folder, where the export would write a file; move it, or export elsewhere")
    with contextlib.ExitStack() as files:
        for path, content in contents.items():
            files.enter_context(replacing(path)).write_bytes(content)
    return list(contents)
