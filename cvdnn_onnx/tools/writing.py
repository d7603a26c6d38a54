"""Writing a result: whole or not at all, and never over an input."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from cvdnn_layers.base import error


def write_whole(path: Path, data: bytes) -> None:
    """The file appears complete or not at all."""
    real = Path(os.path.realpath(path))
    partial = real.parent / f".{secrets.token_hex(8)}.partial"
    try:
        if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/null, must not be replaced
            path.write_bytes(data)
        else:
            partial.write_bytes(data)
            partial.replace(real)
    except OSError as fault:
        raise error(f"cannot write {str(path)!r}: {fault.strerror}") from None
    finally:
        if os.path.exists(partial):
            partial.unlink()


def refuse_overwrite(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Files are told apart by what they are, not by their paths: links and letter case give one file many."""
    read = {_identity(path) for path in inputs} - {None}
    for output in outputs:
        if _identity(output) in read:
            raise error(
                f"the output {str(output)!r} is also an input, and inputs are never overwritten: pick another name"
            )


def _identity(path: Path) -> tuple[int, int] | None:
    """Of the file that `write_whole` would reach. `new/../x` leads to `x`, although there is no folder `new` yet."""
    try:
        status = os.stat(os.path.realpath(path))
    except OSError:
        return None
    return status.st_dev, status.st_ino
