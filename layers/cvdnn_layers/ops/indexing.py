"""Layers that read or write at indices given as data. An index may count from the end; one out of range is refused."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import numpy as np

from cvdnn_layers.base import Array, Layer, Shape, TensorSpec, error, register
from cvdnn_layers.ops.operands import INT64, along, axis_index, check_rank, check_same_type, scalar
from cvdnn_layers.ops.summation import accumulator

Places = tuple[Any, ...]  # a NumPy index
_REDUCTIONS = {"none": None, "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "mean": np.add}


class Indexed(Layer):
    """Operands: the data and the indices. As it stands it gathers; `Scattering` writes to the same places."""

    flops_per_element = 0

    def selected(self, x: Shape, indices: Shape) -> Shape:
        """The shape of what the indices select."""
        raise NotImplementedError

    def places(self, x: Shape, indices: Array) -> Places:
        """The same selection, as a NumPy index."""
        raise NotImplementedError

    def infer(self, x: TensorSpec, indices: TensorSpec, *_: TensorSpec) -> list[TensorSpec]:
        if indices.dtype.kind != "i":
            raise error(f"the indices are {indices.dtype}, but must be int32 or int64")
        return [TensorSpec(self.selected(x.shape, indices.shape), x.dtype)]

    def reference(self, x: Array, indices: Array, *_: Array) -> Array:
        return x[self.places(x.shape, indices)]

    def indexed_axes(self, x: Shape, indices: Shape) -> Sequence[int]:
        """The axis of the data that all indices refer to, or one for each coordinate."""
        return [self.params.get("axis", 0) % len(x)]

    def evaluate(self, *inputs: Array) -> list[Array]:
        try:
            return super().evaluate(*inputs)
        except IndexError:  # NumPy checks as it goes, so only a failure pays for a search
            x, indices = inputs[:2]
            axes = self.indexed_axes(x.shape, indices.shape)
            for axis, column in zip(axes, indices.reshape(-1, len(axes)).T):
                size = x.shape[axis]
                if (outside := column[(column < -size) | (column >= size)]).size:
                    rule = f"it must be from {-size} to {size - 1}" if size else "that axis is empty"
                    raise error(f"index {outside[0]} is out of range for axis {axis} of {x.shape}: {rule}") from None
            raise


@register("Gather")
class Gather(Indexed):
    axis: int = 0
    symbolic = True

    def selected(self, x: Shape, indices: Shape) -> Shape:
        axis = axis_index(self.axis, len(x))
        return x[:axis] + indices + x[axis + 1 :]

    def reference(self, x: Array, indices: Array, *_: Array) -> Array:
        return np.asarray(x.take(indices, self.axis), x.dtype)


@register("GatherElements")
class GatherElements(Indexed):
    axis: int = 0

    def selected(self, x: Shape, indices: Shape) -> Shape:
        axis = axis_index(self.axis, len(x))
        if len(indices) != len(x) or any(n > size for i, (n, size) in enumerate(zip(indices, x)) if i != axis):
            raise error(f"the indices have shape {indices}, but must fit in the data {x} on every axis but {axis}")
        return indices

    def places(self, x: Shape, indices: Array) -> Places:
        places = _positions(indices.shape, len(x))
        places[self.axis] = indices
        return tuple(places)


@register("GatherND")
class GatherND(Indexed):
    batch_dims: Annotated[int, range(64)] = 0
    fewest_coordinates: ClassVar[int] = 1

    def selected(self, x: Shape, indices: Shape) -> Shape:
        batch = self.batch_dims
        fewest = self.fewest_coordinates
        if batch >= len(indices) or indices[:batch] != x[:batch] or not fewest <= indices[-1] <= len(x) - batch:
            raise error(
                f"the indices have shape {indices}, but must share {batch} batch axes with the data {x}, "
                f"and end in an axis of {fewest} to {len(x) - batch} coordinates"
            )
        return indices[:-1] + x[batch + indices[-1] :]

    def places(self, x: Shape, indices: Array) -> Places:
        batches = _positions(indices.shape[: self.batch_dims], indices.ndim - 1)
        return *batches, *[indices[..., i] for i in range(indices.shape[-1])], ...

    def indexed_axes(self, x: Shape, indices: Shape) -> Sequence[int]:
        return range(self.batch_dims, self.batch_dims + indices[-1])


class Scattering(Indexed):
    """Operands: the data, the indices and the updates."""

    reduction: Annotated[str, _REDUCTIONS] = "none"

    def infer(self, x: TensorSpec, indices: TensorSpec, *others: TensorSpec) -> list[TensorSpec]:
        [selected] = super().infer(x, indices)
        [updates] = others
        check_same_type(x, updates)
        if updates.shape != selected.shape:
            raise error(f"the updates have shape {updates.shape}, but the indices select {selected.shape}")
        return [TensorSpec(x.shape, x.dtype)]

    def is_view(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
        return inputs[1].size == inputs[2].size == 0

    def reference(self, x: Array, indices: Array, *others: Array) -> Array:
        places = self.places(x.shape, indices)
        [updates] = others
        if self.reduction == "mean":
            return _mean(x, places, updates)
        y = x.astype(accumulator(x.dtype, indices.size) if self.reduction in ("add", "mul") else x.dtype, "C")
        if combine := _REDUCTIONS[self.reduction]:
            combine.at(y, places, updates.astype(y.dtype, copy=False))
        else:
            y[places] = updates
        return y.astype(x.dtype, copy=False)


def _mean(x: Array, places: Places, updates: Array) -> Array:
    """Each element averaged with its updates. Integers add up as Python's, which cannot overflow, and round down."""
    if x.dtype.kind == "b":
        raise error("the data is bool, but reduction mean needs numbers")
    whole = x.dtype.kind in "iu"
    totals = x.astype(object if whole else np.float64)
    counts = np.ones(x.shape, INT64)
    np.add.at(totals, places, updates.astype(totals.dtype))
    np.add.at(counts, places, 1)
    return np.asarray(totals // counts if whole else totals / counts).astype(x.dtype)


@register("ScatterElements")
class ScatterElements(Scattering, GatherElements):
    pass


@register("ScatterND")
class ScatterND(Scattering, GatherND):
    fewest_coordinates = 0

    def reference(self, x: Array, indices: Array, *others: Array) -> Array:
        if indices.shape[-1]:
            return super().reference(x, indices, *others)
        # Without coordinates, every update is for the whole tensor.
        return super().reference(x[None], np.zeros((*indices.shape[:-1], 1), INT64), *others)[0]


@register("Trilu")
class Trilu(Layer):
    """Keeps each matrix's upper or lower triangle, from the diagonal that the optional second operand gives."""

    upper: int = 1

    def infer(self, x: TensorSpec, diagonal: TensorSpec | None = None) -> list[TensorSpec]:
        check_rank("the input", x, 2)
        return [TensorSpec(x.shape, x.dtype)]

    def reference(self, x: Array, diagonal: Array | None = None) -> Array:
        k = 0 if diagonal is None else min(max(scalar("k", diagonal), -x.shape[-2]), x.shape[-1])
        return (np.triu if self.upper else np.tril)(x, k) if x.size else x


@register("NonZero")
class NonZero(Layer):
    data_dependent = True

    def foresee(self, *inputs: Array) -> list[TensorSpec]:
        return [TensorSpec((x.ndim, int(np.count_nonzero(_as_bool(x)))), INT64) for x in inputs]

    def reference(self, x: Array) -> Array:
        if not x.ndim:
            return np.empty((0, int(bool(x))), INT64)
        rest = np.flatnonzero(_as_bool(x))
        coordinates = np.empty((x.ndim, len(rest)), INT64)
        for axis in range(x.ndim - 1, 0, -1):
            outer = rest // max(x.shape[axis], 1)
            coordinates[axis] = rest - outer * x.shape[axis]
            rest = outer
        coordinates[0] = rest
        return coordinates


def _as_bool(x: Array) -> Array:
    """NumPy skips runs of zeros many at a time, but only in a flat array of bool."""
    return x.astype(bool, copy=False)


def _positions(shape: Shape, rank: int) -> list[Array]:
    """For each leading axis of a tensor of this rank, every index along it."""
    return [along(np.arange(size), axis, rank) for axis, size in enumerate(shape)]
