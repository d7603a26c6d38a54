"""Word of each compilation, for progress displays. It is apart from the kernels, so that listening imports no Numba."""

from collections.abc import Callable

# Each is called with a kernel's name just before that kernel is compiled; a cached kernel is not announced.
observers: list[Callable[[str], None]] = []
