"""Lowerings that are one or two plain passes over memory: elementwise chains, copies, reductions, normalizations."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from cvdnn_layers.base import FLOAT32, Shape, TensorSpec
from cvdnn_layers.cpu.launch import (
    LONGEST_AXIS,
    Launch,
    Work,
    address,
    ceil_div,
    cut_rows,
    flat,
    float_bits,
    indices_of,
    kinds_of,
    merge_axes,
    padded,
    strides_of,
)
from cvdnn_layers.expression import Expression
from cvdnn_layers.fused import Epilogue
from cvdnn_layers.kernels.formulas import RANK, STRIDED
from cvdnn_layers.kernels.statistics import Extents, statistics
from cvdnn_layers.kernels.strided import elementwise, transpose
from cvdnn_layers.kernels.target import LANES
from cvdnn_layers.lowering import Lowering, Step
from cvdnn_layers.symbolic import opaque

MOST_WOVEN = 4  # rows that are interleaved whole, as in a pixel shuffle or an RGB image
_COPY = (("input", 1),)
_NOWHERE = 1 << 12  # an address, for arrays that are never read
_NO_MEMORY: Any = (ctypes.c_char * (sys.maxsize - _NOWHERE)).from_address(_NOWHERE)


def _described(sizes: Sequence[int], views: Sequence[Sequence[int]]) -> list[int]:
    return padded(sizes, RANK, 1) + flat([padded(own, RANK) for own in views])


def _pass(
    shape: Sequence[int], expression: Expression, strides: Sequence[Sequence[int]], offsets: Sequence[int] = ()
) -> Launch | None:
    """`strides` and `offsets` are those of the expression's operands, and then the output's."""
    sizes, views = merge_axes(shape, strides)
    if not sizes:
        sizes, views = [1], [[1] for _ in strides]
    if len(sizes) > RANK:
        return None
    turned = expression is _COPY and views[0][-1] > 1 and views[1][-1] == 1 and 1 in views[0]
    if turned and (launch := _transposition(sizes, views, offsets)):
        return launch
    if len(sizes) > 1 and sizes[-1] * 4 <= min(sizes[-2], LANES):  # rows so short that a scatter is the lesser evil
        for own in (sizes, *views):
            own[-2:] = own[-1], own[-2]
    if max([abs(own[-1]) for own in views]) * LANES >= LONGEST_AXIS:
        return None
    kinds = kinds_of(views)
    vector_cycles = len(expression) + 2 + 2 * LANES * kinds.count(STRIDED)
    *tasks, count, cycles = cut_rows(math.prod(sizes[:-1]), sizes[-1], vector_cycles)
    arguments = *tasks, *_described(sizes, views), *(offsets or [0] * len(views))
    return Launch.of(elementwise, (expression, kinds), arguments, count, cycles)


def _transposition(sizes: list[int], views: Sequence[list[int]], offsets: Sequence[int]) -> Launch | None:
    """For a copy whose source runs along another axis than its target does."""
    dense = views[0].index(1)
    woven = sizes[-1] <= MOST_WOVEN and views[1][dense] == sizes[-1]
    if sizes[dense] < LANES // 2 or (sizes[-1] < LANES // 2 and not woven):
        return None
    order = [*range(dense), *range(dense + 1, len(sizes) - 1), len(sizes) - 1, dense]
    (*outer, across, along), *strides = ([own[i] for i in order] for own in (sizes, *views))
    *tasks, count, cycles = cut_rows(math.prod(outer) * ceil_div(across, LANES), along, 6 * min(across, LANES))
    arguments = *tasks, *_described([*outer, across, along], strides), *offsets
    return Launch.of(transpose, (across if woven else 0,), arguments, count, cycles)


def _steps(
    algorithm: str, *steps: tuple[Launch | None, Sequence[int]], temporaries: Sequence[TensorSpec] = ()
) -> Lowering | None:
    if not all([launch for launch, _ in steps]):
        return None
    return Lowering(algorithm, [Step(*step) for step in steps], temporaries)


def _apply(work: Work, shape: Shape, epilogue: Epilogue) -> tuple[Launch | None, Sequence[int]]:
    strides = [*[strides_of(own) for _, own in epilogue.operands], strides_of(shape)]
    return _pass(shape, epilogue.expression, strides), (*indices_of(epilogue), work.result)


def chain(work: Work) -> Lowering | None:
    return _steps("elementwise", _apply(work, work.output.shape, work.epilogue))


def copy(spec: TensorSpec) -> Launch | None:
    return _pass((spec.size,), _COPY, [[1], [1]])


def rearrangement(work: Work) -> Lowering | None:
    steps = [
        (_pass(shape, _COPY, [strides, strides_of(shape)], (offset, 0)), (0, result))
        for result, (shape, strides, offset) in enumerate(_views(work.head, *work.inputs), work.result)
    ]
    return _steps("strided copy", *steps)


@opaque
def _views(layer: Any, x: TensorSpec, *others: Any) -> list[tuple[Shape, list[int], int]]:
    """The layer's own NumPy views, taken of an array that is never read, tell each output's strides and offset."""
    ghost = np.ndarray(x.shape, FLOAT32, _NO_MEMORY)
    views = (layer.reference if layer.strided else layer.view)(ghost, *[spec and spec.value for spec in others])
    return [
        (view.shape, [stride // 4 for stride in view.strides], (address(view) - _NOWHERE) // 4)
        for view in (views if isinstance(views, list) else [views])
    ]


def concat(work: Work) -> Lowering | None:
    strides, axis = strides_of(work.output.shape), work.head.axis
    starts = accumulate([spec.shape[axis] * strides[axis] for spec in work.inputs], initial=0)
    steps = [
        (_pass(spec.shape, _COPY, [strides_of(spec.shape), strides], (0, start)), (i, work.result))
        for i, (spec, start) in enumerate(zip(work.inputs, starts))
    ]
    return _steps("strided copy", *steps)


def _statistics(name: str, shape: Shape, first: int, stop: int, mean: bool = True, epsilon: float = 0.0) -> Launch:
    """Over the axes from `first` up to `stop`."""
    outer, length, inner = math.prod(shape[:first]), math.prod(shape[first:stop]), math.prod(shape[stop:])
    vectors = length / LANES + 4 if inner == 1 else length
    *tasks, count, cycles = cut_rows(outer, inner, vectors * {"moments": 3, "softmax": 12}.get(name, 2))
    extents = Extents(length, inner, float_bits(1 / length if mean else 1), float_bits(epsilon))
    return Launch.of(statistics, (name, inner == 1), (*tasks, *extents), count, cycles)


def reduction(work: Work) -> Lowering | None:
    layer, x = work.head, work.inputs[0]
    axes = range(2, x.rank) if layer.type.startswith("Global") else layer.reduced_axes(*work.inputs)
    if not axes or axes[-1] - axes[0] >= len(axes):
        return None
    launch = _statistics(
        "max" if "Max" in layer.type else "sum", x.shape, axes[0], axes[-1] + 1, "Sum" not in layer.type
    )
    return _steps("reduction", (launch, (0, work.result)))


def argmax(work: Work) -> Lowering | None:
    shape = work.inputs[0].shape
    axis = work.head.axis % len(shape)
    if work.head.select_last_index or shape[axis] > 2**24:  # the kernel counts in floats
        return None
    return _steps("reduction", (_statistics("argmax", shape, axis, axis + 1), (0, work.result)))


def _two_passes(
    work: Work, shape: Shape, first: int, stop: int, name: str, formula: Any, *operands: tuple[int, Shape]
) -> Lowering | None:
    """Two statistics over some axes of the input, seen in this shape, and then `formula` and the epilogue."""
    reduced = shape[:first] + (1,) * (stop - first) + shape[stop:]
    results = (work.result + 1, reduced), (work.result + 2, reduced)
    epilogue = work.epilogue.after(formula, (0, shape), *results, *operands)
    launch = _statistics(name, shape, first, stop, epsilon=getattr(work.head, "epsilon", 0.0))
    steps = (launch, (0, work.result + 1, work.result + 2)), _apply(work, shape, epilogue)
    return _steps(f"{name}, then elementwise", *steps, temporaries=[TensorSpec(reduced, FLOAT32)] * 2)


def _normalized(m: Any, _: Any, x: Any, mean: Any, inverse: Any, scale: Any = 1.0, *bias: Any) -> Any:
    return sum(bias, (x - mean) * (inverse * scale))


def _exponentiated(m: Any, _: Any, x: Any, peak: Any, inverse: Any) -> Any:
    return m.exp(x - peak) * inverse


def group_normalization(work: Work) -> Lowering | None:
    shape = work.output.shape
    groups = work.head.groups(shape[1])

    def grouped(own: Shape) -> Shape:
        """The channels as (group, channel within it)."""
        return own[0], *((groups, own[1] // groups) if own[1] > 1 else (1, 1)), *own[2:]

    stored = [(i, grouped((1, work.inputs[i].size, *[1] * (len(shape) - 2)))) for i in (1, 2)]
    work = work._replace(epilogue=work.epilogue.viewed(grouped))
    return _two_passes(work, grouped(shape), 2, len(shape) + 1, "moments", _normalized, *stored)


def layer_normalization(work: Work) -> Lowering | None:
    shape = work.output.shape
    stored = [(i, tuple(padded(spec.shape, len(shape), 1))) for i, spec in enumerate(work.inputs) if i and spec]
    return _two_passes(work, shape, work.head.axis % len(shape), len(shape), "moments", _normalized, *stored)


def standardization(work: Work) -> Lowering | None:
    shape = work.output.shape
    axes = sorted(axis + len(shape) * (axis < 0) for axis in work.head.axes)
    if axes != list(range(len(shape)))[axes[0] : axes[-1] + 1]:
        return None
    return _two_passes(work, shape, axes[0], axes[-1] + 1, "moments", _normalized)


def softmax(work: Work) -> Lowering | None:
    return _two_passes(work, work.head.extents(work.output.shape), 1, 2, "softmax", _exponentiated)
