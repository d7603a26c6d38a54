"""Compiling a kernel variant, and keeping it on disk. This is the only place that touches Numba's cache."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba import types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from cvdnn_layers import compiling
from cvdnn_layers.kernels import ir, target

# Numba looks only at the file of the function that it caches, so a variant's name carries all of the sources.
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))).digest()
_VARIANTS: dict[str, tuple[Callable[..., None], tuple[Any, ...]]] = {}


@intrinsic(prefer_literal=True)
def _emit(typing_context: Any, name: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kernel, variant = _VARIANTS[name.literal_value]
        builder.call(ir.define(builder.module, name.literal_value, kernel, variant), arguments[1:])

    return types.void(name, a, b, c, d), generate


class _Cache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own method first loads its whole compiler, which would double the start-up time.
        with contextlib.suppress(Exception):  # a damaged entry is a missing one
            return self._load_overload(signature, context)
        with contextlib.suppress(OSError):
            self.flush()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk costs only the next start's time
            super().save_overload(signature, result)


class _Function(CFunc):
    def _compile_uncached(self) -> Any:
        for observer in compiling.observers:
            observer(self.__name__)
        return super()._compile_uncached()


@cache
def compiled(kernel: Callable[..., None], *variant: Any) -> Any:
    """The kernel as a Numba C callback, with an `address` and a `ctypes` form."""
    key = repr((kernel.__module__, variant, target.TRIPLE, target.NAME, target.FEATURES)).encode()
    name = f"{kernel.__name__}_{hashlib.sha256(_SOURCES + key).hexdigest()[:16]}"
    _VARIANTS[name] = kernel, variant

    def entry(a: int, b: int, c: int, d: int) -> None:
        _emit(name, a, b, c, d)

    # With an index file for each variant, processes that compile at once cannot mix their entries up.
    entry.__name__, entry.__qualname__ = kernel.__name__, name
    function = _Function(entry, ((types.int64,) * 4, types.void), locals={}, options={})
    with contextlib.suppress(RuntimeError):  # no folder is writable
        function._cache = _Cache(entry)
    function.compile()
    return function
