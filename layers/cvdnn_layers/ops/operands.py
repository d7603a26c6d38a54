"""Checks that many layers make of their parameters and operands."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from cvdnn_layers.base import Array, TensorSpec, error

OptionalSpec = TensorSpec | None  # an operand that may be omitted
INT64 = np.dtype(np.int64)
POSITIVE = range(1, 2**31)
Positive = Annotated[int, POSITIVE]
Flag = Annotated[int, (0, 1)]


def axis_index(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise error(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def axis_indices(axes: Sequence[int], rank: int) -> list[int]:
    indices = [axis_index(axis, rank) for axis in axes]
    if len(set(indices)) < len(indices):
        raise error(f"axes is {list(axes)}, but may not name an axis twice")
    return indices


def integers(name: str, array: Array) -> list[int]:
    """An operand that lists sizes or axes. Exporters write a list of one as a scalar too."""
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iuO"):  # objects are Symbols
        raise error(f"{name} is {array.dtype} of shape {array.shape}, but must be a list of integers")
    return array.tolist() if array.ndim else [array.item()]


def scalar(name: str, array: Array) -> Any:
    if array.size != 1:
        raise error(f"{name} has shape {array.shape}, but must be a single value")
    return array.item()


def values(specs: Sequence[TensorSpec | None]) -> list[Any]:
    return [spec and spec.value for spec in specs]


def or_none(optional: Sequence[Any], count: int) -> list[Any]:
    """The first `count` of the optional operands, with None for those that the node leaves off at its end."""
    return [optional[index] if index < len(optional) else None for index in range(count)]


def specs_of(*arrays: Array | None) -> list[Any]:
    return [None if array is None else TensorSpec.of(array) for array in arrays]


def check_same_type(first: TensorSpec, *others: TensorSpec | None) -> None:
    for spec in others:
        if spec and spec.dtype != first.dtype:
            raise error(f"the operands are {first.dtype} and {spec.dtype}, but must share one type")


def check_floating(*specs: TensorSpec | None) -> None:
    for spec in specs:
        if spec and spec.dtype.kind not in "fV":  # bfloat16 is of kind V
            raise error(f"an operand is {spec.dtype}, but must be of a floating-point type")


def check_rank(name: str, spec: TensorSpec, least: int) -> None:
    if len(spec.shape) < least:
        raise error(f"{name} has shape {spec.shape}, but needs a rank of at least {least}")


def widened(x: Array) -> Array:
    """Half-precision numbers as float32, to compute in. Other types stay as they are."""
    return x.astype(np.float32) if x.dtype.itemsize < 4 and x.dtype.kind in "fV" else x


def finite_range(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    highest = float(np.nextafter(np.array(np.inf, dtype), np.array(0, dtype)))  # finfo does not know bfloat16
    return -highest, highest


def along(vector: Array, axis: int, rank: int) -> Array:
    """`vector`, shaped to broadcast along one axis of a tensor."""
    return vector.reshape((len(vector),) + (1,) * (rank - axis - 1))
