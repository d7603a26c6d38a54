"""Sequences and optionals.

A sequence is a vector of objects, each an array that nothing modifies. An optional is its element, or else EMPTY.
These layers never fold and run between segments, so the planner never meets either.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array, Layer, error, register
from cvdnn_layers.ops.casting import named_type
from cvdnn_layers.ops.operands import INT64, Flag, axis_index, integers, scalar

EMPTY = np.array(None)
_FREE = object()  # marks the room after a sequence's end


class Container(NamedTuple):
    """The type of a value that is no tensor."""

    name: str  # "sequence" or "optional"
    element: ValueType

    def __str__(self) -> str:
        return f"{self.name} of {self.element or 'tensors'}"


ValueType = np.dtype | Container | None  # None if it is not known


def _sequence(tensors: Iterable[Array]) -> Array:
    return np.fromiter(tensors, object)


def _appended(sequence: Array, x: Array) -> Array:
    """A longer sequence, mostly without a copy, so that a loop's time grows in line with its trips.

    [a, b, c] is a view of [a, b, c, _FREE, _FREE, _FREE]. The first to append to it takes the next place. A second
    finds that taken, and makes new room. No view ever changes, and a pass hands out only copies.
    """
    length = len(sequence)
    room = sequence.base
    if not isinstance(room, Array) or room.ndim != 1 or len(room) <= length or room[length] is not _FREE:
        room = np.full(2 * length + 2, _FREE, object)
        room[:length] = sequence
    room[length : length + 1] = _sequence([x])
    return room[: length + 1]


def _position(position: Array, length: int, last: int) -> int:
    index = scalar("the position", position)
    if not -length <= index <= last:
        raise error(f"the position is {index}, but the sequence has {length} tensors")
    return index + length if index < 0 else index


def _is_empty(optional: Array) -> bool:
    return optional.dtype.hasobject and not optional.ndim and optional.item() is None


class ContainerLayer(Layer):
    data_dependent = True

    def result_type(self, *types: ValueType) -> ValueType:
        return types[0]


@register("SequenceEmpty")
class SequenceEmpty(ContainerLayer):
    dtype: str = "float32"

    def result_type(self, *types: ValueType) -> ValueType:
        return Container("sequence", named_type(self.dtype))

    def reference(self) -> Array:
        return _sequence([])


@register("SequenceConstruct")
class SequenceConstruct(ContainerLayer):
    def result_type(self, *types: ValueType) -> ValueType:
        return Container("sequence", types[0])

    def reference(self, *tensors: Array) -> Array:
        return _sequence(x.copy() for x in tensors)


@register("SplitToSequence")
class SplitToSequence(ContainerLayer):
    axis: int = 0
    keepdims: Flag = 1

    def result_type(self, *types: ValueType) -> ValueType:
        return Container("sequence", types[0])

    def reference(self, x: Array, split: Array | None = None) -> Array:
        axis = axis_index(self.axis, x.ndim)
        length = x.shape[axis]
        sizes = [1] if split is None else integers("split", split)
        if split is not None and split.ndim:
            if sum(sizes) != length or min(sizes, default=0) < 0:
                raise error(f"split is {sizes}, which does not cut up an axis of {length}")
            ends = np.cumsum(sizes).tolist()
        else:
            [size] = sizes
            if size < 1:
                raise error(f"split is {size}, which does not cut up an axis of {length}")
            ends = list(range(size, length + size, size))
        parts = np.split(x, ends, axis)[:-1]
        if split is None and not self.keepdims:
            parts = [part.squeeze(axis) for part in parts]
        return _sequence(part.copy() for part in parts)


@register("SequenceInsert")
class SequenceInsert(ContainerLayer):
    def reference(self, sequence: Array, x: Array, position: Array | None = None) -> Array:
        length = len(sequence)
        if length and sequence[0].dtype != x.dtype:
            raise error(f"the tensor is {x.dtype}, but the sequence holds {sequence[0].dtype}")
        index = length if position is None else _position(position, length, last=length)
        if index == length:
            return _appended(sequence, x.copy())
        return np.concatenate([sequence[:index], _sequence([x.copy()]), sequence[index:]])


@register("SequenceErase")
class SequenceErase(ContainerLayer):
    def reference(self, sequence: Array, position: Array | None = None) -> Array:
        last = len(sequence) - 1
        index = _position(np.array(-1) if position is None else position, len(sequence), last)
        if index == last:
            return sequence[:-1]
        return sequence[1:] if index == 0 else np.delete(sequence, index)


@register("SequenceLength")
class SequenceLength(ContainerLayer):
    def result_type(self, *types: ValueType) -> ValueType:
        return INT64

    def reference(self, sequence: Array) -> Array:
        return np.array(len(sequence), INT64)


class Unwrapping(ContainerLayer):
    def result_type(self, *types: ValueType) -> ValueType:
        return types[0].element if isinstance(types[0], Container) else None


@register("SequenceAt")
class SequenceAt(Unwrapping):
    def reference(self, sequence: Array, position: Array) -> Array:
        return sequence[_position(position, len(sequence), last=len(sequence) - 1)]


@register("ConcatFromSequence")
class ConcatFromSequence(Unwrapping):
    axis: int
    new_axis: Flag = 0

    def reference(self, sequence: Array) -> Array:
        if not len(sequence):
            raise error("the sequence is empty, so there is nothing to join")
        axis = axis_index(self.axis, sequence[0].ndim + self.new_axis)
        parts = [np.expand_dims(x, min(axis, x.ndim)) for x in sequence] if self.new_axis else list(sequence)
        if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
            shapes = list(dict.fromkeys(x.shape for x in sequence))[:4]
            raise error(f"the sequence holds the shapes {shapes}, which cannot be joined on axis {self.axis}")
        return np.concatenate(parts, axis)


@register("Optional")
class Wrap(ContainerLayer):
    """It passes any value on, so it is also the Identity of containers."""

    def result_type(self, *types: ValueType) -> ValueType:
        return Container("optional", types[0] if types else None)

    def reference(self, x: Array = EMPTY) -> Array:
        return x


@register("OptionalHasElement")
class OptionalHasElement(ContainerLayer):
    def result_type(self, *types: ValueType) -> ValueType:
        return np.dtype(bool)

    def reference(self, optional: Array = EMPTY) -> Array:
        return np.array(not _is_empty(optional))


@register("OptionalGetElement")
class OptionalGetElement(ContainerLayer):
    def result_type(self, *types: ValueType) -> ValueType:
        return types[0].element if isinstance(types[0], Container) and types[0].name == "optional" else types[0]

    def reference(self, optional: Array) -> Array:
        if _is_empty(optional):
            raise error("the optional is empty, so it has no element to get")
        return optional
