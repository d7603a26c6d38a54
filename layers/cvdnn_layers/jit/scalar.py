"""Kernels that branch, as plain Python loops. Numba's front end (frontend.py) turns them into LLVM IR.

    @scalar
    def reverse(p: ReverseArgs, tensors: Tensors, task: int, scratch: int, variant: np.dtype) -> None:
        x = view(tensors.x, variant, (p.rows, p.width))
        y = view(tensors.y, variant, (p.rows, p.width))
        for i in range(p.width):
            y[task, i] = x[task, p.width - 1 - i]

Such a kernel is launched, cached and run like any other. Its records hold real numbers, and a tensor, a Table or the
scratch is an address, for `view`. Its variant is a constant: a dtype, a number, an IntEnum, or a NamedTuple of those.

It may call `math` and other scalar functions. It may not allocate or raise, and nothing checks its bounds.
Even `y[:] = x` allocates, in case the two overlap: write the loop.
"""

import ctypes
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

Result = TypeVar("Result")

FUNCTIONS: set[Callable[..., object]] = set()


def scalar(function: Callable[..., Result]) -> Callable[..., Result]:
    """Mark a kernel, or a function that one calls. It stays a Python function, and Numba is not imported."""
    FUNCTIONS.add(function)
    return function


def view(address: Any, dtype: DTypeLike, shape: int | tuple[int, ...]) -> np.ndarray:
    """The C-contiguous array at this address. This body serves a kernel that is called from Python, to debug it."""
    size = shape if isinstance(shape, int) else math.prod(shape)
    memory = (ctypes.c_char * (size * np.dtype(dtype).itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)
