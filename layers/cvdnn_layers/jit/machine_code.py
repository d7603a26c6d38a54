"""From LLVM IR to an object file in the cache, and from that to an address. LLVM is imported only if it is needed."""

import sys
from importlib.util import find_spec, source_hash
from pathlib import Path

from cvdnn_layers import __version__
from cvdnn_layers import cache as disk
from cvdnn_layers.jit import elf
from cvdnn_layers.jit.cpus import Target


def _sources() -> bytes:
    """All that decides a kernel's code, but for its variant and the target. An op reaches a kernel only as a variant.

    The compiler's version is read without importing it. Where only bytecode is shipped, our version must do.
    """
    root = Path(__file__).parents[1]
    files = sorted(file for file in root.rglob("*.py") if file.parent != root / "ops")
    packages = [Path(spec.origin).parent for spec in map(find_spec, ("numba", "llvmlite")) if spec and spec.origin]
    files += [file for package in packages for file in package.glob("_version.py")]
    return source_hash(b"".join([__version__.encode(), sys.platform.encode(), *map(Path.read_bytes, files)]))


SOURCES = _sources()


def build(name: str, text: str, target: Target, scalar: bool = False) -> bytes:
    from cvdnn_layers.jit import compiler

    code = compiler.object_code(text, target, scalar)
    disk.write(name, code)
    return code


def load(name: str, code: bytes) -> int:
    """The address of this function."""
    if address := elf.load(name, code):
        return address

    from cvdnn_layers.jit import compiler

    return compiler.load(name, code)
