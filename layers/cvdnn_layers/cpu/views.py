"""Strided views of tensors, as plain numbers. Strides and offsets count elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, NamedTuple, TypeVar

import numpy as np

from cvdnn_layers.base import FLOAT32, Shape
from cvdnn_layers.lowering import Declined

RANK = 6  # of every view that a kernel is given: three axes pick a plane, and three a place in it
Dims = Annotated[Sequence[int], RANK]
Item = TypeVar("Item")


def element_of(dtype: np.dtype) -> np.dtype:
    """What stands for this type in a kernel that takes its bits as they are."""
    if dtype.hasobject or dtype.itemsize not in (1, 2, 4, 8):
        raise Declined(f"its kernel takes no {dtype}")
    return FLOAT32 if dtype.itemsize == 4 else np.dtype(f"V{dtype.itemsize}")


class View(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int = 0

    @classmethod
    def of(cls, shape: Sequence[int]) -> View:
        return cls(shape, strides_of(shape))

    def transposed(self, order: Sequence[int]) -> View:
        return View([self.shape[axis] for axis in order], [self.strides[axis] for axis in order], self.offset)

    def sliced(self, axis: int, first: int, count: int, step: int = 1) -> View:
        shape = list(self.shape)
        strides = list(self.strides)
        shape[axis] = count
        strides[axis] *= step
        return View(shape, strides, self.offset + first * self.strides[axis])


def strides_of(shape: Sequence[int]) -> Shape:
    """Of a contiguous tensor. An axis of size 1 gets 0, so that it broadcasts."""
    strides = []
    step = 1
    for size in reversed(shape):
        strides.append(0 if size == 1 else step)
        step *= size
    return tuple(strides[::-1])


def merge_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
    """The same views with the fewest axes: none of size 1, and none that every view could run on from the next."""
    sizes: list[int] = []
    columns: list[Shape] = []
    for size, column in zip(shape, zip(*strides) if strides else [()] * len(shape)):
        if size == 1:
            continue
        if sizes and columns[-1] == tuple([stride * size for stride in column]):
            sizes[-1] *= size
            columns[-1] = column
        else:
            sizes.append(size)
            columns.append(column)
    return sizes, [[column[i] for column in columns] for i in range(len(strides))]


def padded(values: Sequence[Item], length: int, fill: Item) -> list[Item]:
    """On the left, as broadcasting does."""
    return [fill] * (length - len(values)) + list(values)
