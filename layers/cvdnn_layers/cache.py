"""The cache on disk: plain values by name. Whatever goes wrong with it costs only the time to make them again.

Each user brings its own key, which holds all that its values depend on.
"""

import marshal
import os
from contextlib import suppress
from functools import cache
from importlib.util import source_hash  # 64 bits; hashlib would load 3.6 MiB of OpenSSL
from pathlib import Path
from typing import Any


def entry_name(label: str, *key: object) -> str:
    return f"{label}_{source_hash(repr(key).encode()).hex()}"


def _draft(folder: Path) -> Path:
    """Not tempfile's: on Windows it answers a folder that refuses writes with 2**31 more names."""
    return folder / f"{os.urandom(8).hex()}.draft"


@cache
def _folders() -> list[Path]:
    """Where to look, up to the first folder that is writable."""
    chosen = os.getenv("NUMBA_CACHE_DIR")
    users = os.getenv("XDG_CACHE_HOME") or os.getenv("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    folders = [Path(chosen, "cvdnn_layers")] if chosen else []
    folders += [Path(__file__).parent / "__pycache__", Path(users, "numba", "cvdnn_layers")]
    for count, folder in enumerate(folders, 1):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            probe = _draft(folder)
            probe.touch()
            probe.unlink()
            return folders[:count]
    return folders


def _checksum(name: str, data: bytes) -> bytes:
    return source_hash(name.encode() + data)


def read(name: str) -> Any:
    """None if the entry is missing or damaged."""
    for folder in _folders():
        with suppress(OSError):
            content = (folder / f"{name}.jit").read_bytes()
            data = content[8:]
            if content[:8] == _checksum(name, data):
                return marshal.loads(data)
    return None


def write(name: str, value: Any) -> None:
    data = marshal.dumps(value)
    draft = _draft(_folders()[-1])
    with suppress(OSError):
        try:
            draft.write_bytes(_checksum(name, data) + data)
            draft.replace(draft.with_name(f"{name}.jit"))  # at once, so that no other process sees half of it
        finally:
            draft.unlink(missing_ok=True)
