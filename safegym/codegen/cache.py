"""Compiled code on disk: one file for each key, written whole, and rebuilt if it is found damaged."""

import functools
import hashlib
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import caching, compiler, serialize
from numba.core.registry import cpu_target

from safegym.files import write_whole

_DIGEST = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("SAFEGYM_CACHE") or platformdirs.user_cache_dir("safegym"))


@functools.cache
def _build() -> str:
    """All that compiled code depends on beside its key. The processor is part of it, since clusters share homes."""
    home = Path(__file__).parent
    sources = ((path, path.read_bytes()) for path in sorted(home.parent.rglob("*.py")))
    used = (source for path, source in sources if path.parent == home or b"safegym.codegen" in source)
    compiled = hashlib.sha256(b"".join(used)).hexdigest()
    return repr((compiled, cpu_target.target_context.codegen().magic_tuple(), numba.__version__, sys.version))


def name_for(key: str) -> str:
    return hashlib.sha256((key + _build()).encode()).hexdigest()[:32]


def load(name: str) -> Any:
    """What was stored under the name, or None."""
    try:
        content = (folder() / name).read_bytes()
    except OSError:
        return None
    digest, payload = content[:_DIGEST], content[_DIGEST:]
    return pickle.loads(payload) if digest == hashlib.sha256(payload).digest() else None


def store(name: str, value: Any) -> None:
    payload = serialize.dumps(value)
    try:
        write_whole(folder() / name, hashlib.sha256(payload).digest() + payload)
    except OSError as error:
        # Windows cannot replace a file that another process, which compiled the same code, is reading.
        if load(name) is None:
            raise OSError(
                f"cannot keep compiled code in {folder()} ({error.strerror}); set SAFEGYM_CACHE to a writable folder"
            ) from None


class KernelCache(caching.NullCache):
    """In place of numba's own, which misses changes in other files and cannot recover from a damaged one."""

    def __init__(self, function: Any) -> None:
        self._key = f"{function.__module__}.{function.__qualname__}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        stored = load(name_for(self._key))
        return stored and compiler.CompileResult._rebuild(context, *stored)

    def save_overload(self, signature: Any, result: Any) -> None:
        store(name_for(self._key), result._reduce())
