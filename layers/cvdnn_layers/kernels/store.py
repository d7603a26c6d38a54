"""The cache on disk: plain values by name. Whatever goes wrong with it costs only the time to make them again."""

from __future__ import annotations

import marshal
import os
import tempfile
from contextlib import suppress
from functools import cache
from importlib.util import find_spec, source_hash  # 64 bits; hashlib would load 3.6 MiB of OpenSSL
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent


def _sources() -> bytes:
    """All that decides a kernel's code, but for the CPU. The compiler's version is read without importing it."""
    packages = [Path(spec.origin).parent for spec in map(find_spec, ("numba", "llvmlite")) if spec and spec.origin]
    files = [*sorted(_HERE.glob("*.py")), *(file for package in packages for file in package.glob("_version.py"))]
    return source_hash(b"".join(map(Path.read_bytes, files)))


_SOURCES = _sources()
unwritten: dict[str, Any] = {}  # until a model runs, so that only looking at one stores nothing


def entry_name(label: str, *key: Any) -> str:
    return f"{label}_{source_hash(_SOURCES + repr(key).encode()).hex()}"


@cache
def _folders() -> list[Path]:
    """Where to look, up to the first folder that is writable."""
    chosen = os.getenv("NUMBA_CACHE_DIR")
    users = os.getenv("XDG_CACHE_HOME") or os.getenv("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    folders = [Path(chosen, "cvdnn_layers")] if chosen else []
    folders += [_HERE / "__pycache__", Path(users, "numba", "cvdnn_layers")]
    for count, folder in enumerate(folders, 1):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folders[:count]
    return folders


def _checksum(name: str, data: bytes) -> bytes:
    return source_hash(name.encode() + data)


def read(name: str) -> Any:
    """None if the entry is missing or damaged."""
    for folder in _folders():
        with suppress(OSError):
            content = (folder / f"{name}.jit").read_bytes()
            if content[:8] == _checksum(name, data := content[8:]):
                return marshal.loads(data)
    return None


def write(name: str, value: Any) -> None:
    data, draft = marshal.dumps(value), _folders()[-1] / f"{name}.{os.urandom(8).hex()}"
    with suppress(OSError):
        try:
            draft.write_bytes(_checksum(name, data) + data)
            draft.replace(draft.with_suffix(".jit"))  # at once, so that no other process sees half of it
        finally:
            draft.unlink(missing_ok=True)


def flush() -> None:
    with suppress(KeyError):  # it is empty
        while True:
            write(*unwritten.popitem())
