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


class Container(NamedTuple):
    """The type of a value that is no tensor."""

    name: str  # "sequence" or "optional"
    element: ValueType

    def __str__(self) -> str:
        return f"{self.name} of {self.element or 'tensors'}"


ValueType = np.dtype | Container | None  # None if it is not known


def _sequence(tensors: Iterable[Array]) -> Array:
    return np.fromiter(tensors, object)


def _position(position: Array, length: int, last: int) -> int:
    if not -length <= (index := scalar("the position", position)) <= last:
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
        length, sizes = x.shape[axis], [1] if split is None else integers("split", split)
        listed = split is not None and split.ndim
        if (sum(sizes) != length or min(sizes, default=0) < 0) if listed else sizes[0] < 1:
            raise error(f"split is {sizes if listed else sizes[0]}, which does not cut up an axis of {length}")
        ends = np.cumsum(sizes) if listed else range(sizes[0], length + sizes[0], sizes[0])
        parts = np.split(x, list(ends), axis)[:-1]
        return _sequence((part.squeeze(axis) if split is None and not self.keepdims else part).copy() for part in parts)


@register("SequenceInsert")
class SequenceInsert(ContainerLayer):
    def reference(self, sequence: Array, x: Array, position: Array | None = None) -> Array:
        if (length := len(sequence)) and sequence[0].dtype != x.dtype:
            raise error(f"the tensor is {x.dtype}, but the sequence holds {sequence[0].dtype}")
        index = length if position is None else _position(position, length, last=length)
        return np.concatenate([sequence[:index], _sequence([x.copy()]), sequence[index:]])


@register("SequenceErase")
class SequenceErase(ContainerLayer):
    def reference(self, sequence: Array, position: Array | None = None) -> Array:
        position = np.array(-1) if position is None else position
        return np.delete(sequence, _position(position, len(sequence), last=len(sequence) - 1))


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
