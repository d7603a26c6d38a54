"""A spec as a flat tuple, which is quick to compare and to look up: a frame, the sizes, and then the value."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from cvdnn_layers.base import Array, TensorSpec
from cvdnn_layers.symbolic import Unrecordable, array_of, is_symbolic, opaque, pinned
from cvdnn_onnx.graph import SMALL

MAX_LISTED = 16
_WHOLE = -1


@dataclass(eq=False, slots=True)
class _Frame:
    dtype: np.dtype | None
    rank: int
    listed: int  # how many integers the value is given as: 0 if it is unknown, and _WHOLE if it is one item


@dataclass(eq=False, slots=True)
class _Large:
    value: Array


_frame = cache(_Frame)
_array = opaque(np.ndarray)
_bytes = opaque(np.ndarray.tobytes)
SpecKey = tuple[Any, ...]
OMITTED: SpecKey = (_frame(None, 0, 0),)


def is_listed(spec: TensorSpec) -> bool:
    """Whether its value may be a list of sizes."""
    return spec.dtype == np.int64 and spec.size <= MAX_LISTED


def key_of(spec: TensorSpec) -> SpecKey:
    shape, dtype, value = spec
    if value is None:
        return _frame(dtype, len(shape), 0), *shape
    if is_listed(spec) and spec.size:
        numbers = value.ravel().tolist()
        if value.dtype != dtype and not all([-(2**63) <= n < 2**63 for n in numbers]):  # Symbols do not wrap around
            raise Unrecordable
        return _frame(dtype, len(shape), len(numbers)), *shape, *numbers
    large = spec.size > SMALL or dtype.hasobject
    if large and is_symbolic(spec):
        raise Unrecordable
    return _frame(dtype, len(shape), _WHOLE), *shape, _Large(np.asarray(value, order="C")) if large else _bytes(value)


def spec_of(key: SpecKey) -> Any:
    """A TensorSpec, or None for an omitted operand."""
    frame = key[0]
    shape = key[1 : 1 + frame.rank]
    dtype = frame.dtype
    if not frame.listed:
        return None if dtype is None else TensorSpec(shape, dtype)
    if frame.listed != _WHOLE:
        shape = tuple(map(pinned, shape))
        return TensorSpec(shape, dtype, array_of(key[1 + frame.rank :], dtype).reshape(shape))
    last = key[-1]
    return TensorSpec(shape, dtype, last.value if type(last) is _Large else _array(shape, dtype, last))


def value_bytes(key: SpecKey) -> int:
    """What it keeps alive."""
    last = key[-1]
    if type(last) is _Large:
        return last.value.nbytes
    return len(last) if type(last) is bytes else 0
