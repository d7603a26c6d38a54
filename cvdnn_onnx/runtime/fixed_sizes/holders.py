"""The ways in which a layer can hold the exported size and still run on another.

Each rule gives the reason, or "" if the layer follows its input. A layer that refuses the other size needs no rule.
"""

from fractions import Fraction
from functools import singledispatch

import numpy as np

from cvdnn_layers.base import Layer
from cvdnn_layers.ops.convolution import Deconvolution
from cvdnn_layers.ops.elementwise import Broadcasting
from cvdnn_layers.ops.indexing import GatherElements, Indexed
from cvdnn_layers.ops.matrix import Einsum, MatMul
from cvdnn_layers.ops.movement import Expand, Slice
from cvdnn_layers.ops.pooling import MaxPool, MaxUnpool, Pooling
from cvdnn_layers.ops.recurrent import RNN
from cvdnn_layers.ops.reduction import TopK
from cvdnn_layers.ops.resize import Resize
from cvdnn_layers.ops.sampling import GridSample
from cvdnn_layers.ops.selection import ReverseSequence
from cvdnn_layers.ops.signal import DFT
from cvdnn_onnx.graph import Node
from cvdnn_onnx.runtime.fixed_sizes.side_by_side import SideBySide, SizePair

MAX_BINS = 7  # along an axis of an adaptive pooling, as in PSPNet and VGG
MAX_SLIDING_KERNEL = 4  # of an average that only shrinks a map
MAX_DIVISORS = 4  # elements of a constant that may hold sizes, as (width, height, width, height) does
MIN_PICTURE_SIDE = 32  # a smaller number equals a side by chance, as ReLU6's does
BYTE_BOUNDS = 127, 255


@singledispatch
def holding(layer: Layer, node: Node, sizes: SideBySide) -> str:
    return ""


@holding.register
def _resize(layer: Resize, node: Node, sizes: SideBySide) -> str:
    x = sizes.extents(node.inputs[0])
    y = sizes.extents(node.outputs[0])
    scales = sizes.stored_operand(node, 2)
    for index, axis in enumerate(layer.axes or range(len(x))):
        if not x[axis].varies:
            continue
        if scales is not None and scales.size:
            if _is_ratio_of_sizes(float(scales.flat[index]), x[axis].exported, y[axis].exported):
                return f"its stored scale is that from {x[axis].exported} to {y[axis].exported}"
        elif len(node.inputs) > 3 and sizes.is_stored(node.inputs[3], index):
            return f"its target size {y[axis].exported} is stored"
    return ""


def _is_ratio_of_sizes(scale: float, size: int, out: int) -> bool:
    """As 7.8923 is, from 65 to 513. Nobody would have chosen it, as they do 0.3 or 4/3."""
    is_round = abs(scale - round(scale, 2)) < 1e-6 or Fraction(out, size).denominator <= 8 or size % max(out, 1) == 0
    return not is_round and abs(scale * size - out) < 1e-2


@holding.register
def _upsampling(layer: Deconvolution | MaxUnpool, node: Node, sizes: SideBySide) -> str:
    has_stored_operand = isinstance(layer, MaxUnpool) and sizes.stored_operand(node, 2) is not None
    if not has_stored_operand and "output_shape" not in layer.params:
        return ""
    for x, y in zip(sizes.extents(node.inputs[0]), sizes.extents(node.outputs[0])):
        if x.varies and not y.varies:
            return f"its output size {y.exported} is stored"
    return ""


@holding.register
def _sampling(layer: GridSample, node: Node, sizes: SideBySide) -> str:
    if node.inputs[1] in sizes.graph.inputs and not sizes.is_stored(node.inputs[1]):  # the caller chooses its size
        return ""
    picture = sizes.extents(node.inputs[0])[2:]
    grid = sizes.extents(node.inputs[1])[1:-1]
    for x, points in zip(picture, grid):
        if x.varies and not points.varies and (points.exported == x.exported or sizes.is_stored(node.inputs[1])):
            return f"its grid keeps the size {points.exported}"
    return ""


@holding.register
def _pooling(layer: Pooling, node: Node, sizes: SideBySide) -> str:
    """Exporters write a global or an adaptive pooling as one whose kernel is the map, or a share of it."""
    x = node.inputs[0]
    for axis, extent in zip(layer.axes(sizes.exported[x].shape), sizes.extents(x)[2:]):
        halves = isinstance(layer, MaxPool) and axis.kernel == axis.stride == 2
        if not extent.varies or axis.begin or axis.end or axis.kernel == 1 or halves:
            continue
        if axis.span >= axis.size:
            return f"its kernel of {axis.kernel} is the whole map"
        abuts = axis.stride * axis.out == axis.size == axis.kernel * axis.out
        if abuts and axis.out <= MAX_BINS and axis.kernel > max(axis.out, MAX_SLIDING_KERNEL):
            return f"its kernel of {axis.kernel} cuts the map into {axis.out} bins"
    return ""


@holding.register
def _slice(layer: Slice, node: Node, sizes: SideBySide) -> str:
    x = sizes.extents(node.inputs[0])
    y = sizes.extents(node.outputs[0])
    starts, ends = node.inputs[1:3]
    has_axes = len(node.inputs) > 3 and node.inputs[3]
    axes = sizes.exported[node.inputs[3]].value.ravel() if has_axes else range(sizes.exported[starts].size)
    for index, axis in enumerate(axes):
        if not x[axis].varies or x[axis] == y[axis]:
            continue
        for bounds in (starts, ends):
            bound = int(sizes.exported[bounds].value.flat[index])
            is_in_head = 0 <= bound <= sizes.heads.get(x[axis], 0)
            if sizes.is_stored(bounds, index) and not is_in_head and _stands_for_the_size(bound, x[axis].exported):
                return f"its bound {bound} on an axis of {x[axis].exported} is stored"
    return ""


def _stands_for_the_size(bound: int, size: int) -> bool:
    """Of 64, the bounds 2 and -2 are margins, and 2**63 is the end. But 32, 62 and 64 were worked out from the 64."""
    return bound != -1 and size / 2 <= abs(bound) <= size


@holding.register
def _lookup(layer: Indexed, node: Node, sizes: SideBySide) -> str:
    data, indices = node.inputs[:2]
    x = sizes.extents(data)
    axes = layer.indexed_axes(sizes.exported[data].shape, sizes.exported[indices].shape)
    if sizes.is_stored(data) and sizes.ranges.get(indices, set()) & {x[axis].exported for axis in axes}:
        return "it looks positions up in a stored table"
    if not sizes.is_stored(indices) or not sizes.exported[indices].size:
        return ""
    places = sizes.exported[indices].value  # None if they are too many to have been computed
    for column, axis in enumerate(axes):
        size = x[axis].exported
        head = sizes.heads.get(x[axis], 0)
        if x[axis].varies and (places is None or _reach_far(places.reshape(-1, len(axes))[:, column], size, head)):
            return f"its indices into an axis of {size} are stored"
    if isinstance(layer, GatherElements):
        for extent, covered in zip(x, sizes.extents(indices)):
            if extent.varies and covered.exported == extent.exported:
                return f"its stored indices cover an axis of {extent.exported}"
    return ""


def _reach_far(indices: np.ndarray, size: int, head: int) -> bool:
    """Beyond the middle, from the end that they count from. Element 0 or -1 is the same one at any length but 1."""
    return int(indices.max()) >= max(size // 2, head) or int(indices.min()) < -max(size // 2, 1)


@holding.register
def _broadcasting(layer: Broadcasting, node: Node, sizes: SideBySide) -> str:
    return _stretching(node, sizes) or _dividing(node, sizes) or _in_pixels(node, sizes)


@holding.register
def _expand(layer: Expand, node: Node, sizes: SideBySide) -> str:
    return _stretching(node, sizes)


@holding.register
def _product(layer: MatMul, node: Node, sizes: SideBySide) -> str:
    return _stretching(node, sizes, leading=slice(None, -2))


@holding.register
def _einsum(layer: Einsum, node: Node, sizes: SideBySide) -> str:
    labels = layer.labels([sizes.exported[name].rank for name in node.inputs], sizes.exported[node.outputs[0]].rank)
    extents: dict[object, set[SizePair]] = {}
    for name, letters in zip(node.inputs, labels):
        for letter, extent in zip(letters, sizes.extents(name)):
            extents.setdefault(letter, set()).add(extent)
    for alike in extents.values():
        for extent in alike:
            if _has_shrunk_to_one(extent) and SizePair(extent.exported, extent.exported) in alike:
                return f"it would repeat an axis of 1 to the stored size {extent.exported}"
    return ""


def _stretching(node: Node, sizes: SideBySide, leading: slice = slice(None)) -> str:
    """`leading` has the axes that broadcast."""
    if not any(map(sizes.is_stored, node.inputs)):
        return ""
    y = sizes.extents(node.outputs[0])[leading]
    for name in node.inputs:
        x = sizes.extents(name)[leading]
        for extent, result in zip(reversed(x), reversed(y)):
            if _has_shrunk_to_one(extent) and result == (extent.exported, extent.exported):
                return f"it would repeat an axis of 1 to the stored size {result.exported}"
    return ""


def _has_shrunk_to_one(extent: SizePair) -> bool:
    return extent.given == 1 and extent.varies


def _dividing(node: Node, sizes: SideBySide) -> str:
    """A sum that becomes a mean, or a position in a flattened map that becomes a row and a column."""
    if node.type not in ("Div", "Mod", "Mul"):
        return ""
    orders = [(0, 1), (1, 0)] if node.type == "Mul" else [(0, 1)]
    for dividend, divisor in orders:
        stored = sizes.stored_operand(node, divisor)
        if stored is None or stored.size > MAX_DIVISORS:
            continue
        for size in sizes.ranges.get(node.inputs[dividend], set()) - {0, 1}:
            if np.isclose(stored.astype(float), 1 / size if node.type == "Mul" else size, rtol=1e-3, atol=0).any():
                return f"it divides by the stored size {size}"
    return ""


def _in_pixels(node: Node, sizes: SideBySide) -> str:
    """Boxes or points, which have fewer axes than the picture, are clipped to it or scaled by its (width, height)."""
    if node.type not in ("Clip", "Min", "Div", "Mul") or sizes.exported[node.outputs[0]].rank >= 4:
        return ""
    pictures = [extents[1:] for extents in map(sizes.extents, sizes.graph.inputs) if len(extents) >= 4]
    sides = [side for picture in pictures for side in picture if side.exported >= MIN_PICTURE_SIDE]
    changed = {side.exported for side in sides if side.varies}
    for position in (2,) if node.type == "Clip" else (0, 1):
        stored = sizes.stored_operand(node, position)
        if stored is None or stored.size > MAX_DIVISORS:
            continue
        numbers = set(stored.ravel().tolist())
        if node.type in ("Clip", "Min"):
            bounds = numbers.difference(BYTE_BOUNDS)
            if held := {side for side in changed if bounds & {side, side - 1}}:
                return f"it clips to the stored size {max(held)}"
        elif stored.size in (2, 4) and numbers & changed and numbers <= {side.exported for side in sides}:
            return f"it scales by the stored size {int(max(numbers & changed))}"
    return ""


@holding.register
def _sorting(layer: TopK, node: Node, sizes: SideBySide) -> str:
    return _stored_length(node, sizes, 1, layer.axis)


@holding.register
def _recurrent(layer: RNN, node: Node, sizes: SideBySide) -> str:
    return _stored_length(node, sizes, 4, layer.layout)


@holding.register
def _reversing(layer: ReverseSequence, node: Node, sizes: SideBySide) -> str:
    return _stored_length(node, sizes, 1, layer.time_axis)


@holding.register
def _spectrum(layer: DFT, node: Node, sizes: SideBySide) -> str:
    axis, length = layer.extent(*node.operands(sizes.exported))
    is_stored = sizes.stored_operand(node, 1) is not None
    extent = sizes.extents(node.inputs[0])[axis]
    whole = (length, length // 2 + 1) if layer.inverse and layer.onesided else (length,)
    return f"its length {length} is stored" if is_stored and extent.varies and extent.exported in whole else ""


def _stored_length(node: Node, sizes: SideBySide, position: int, axis: int) -> str:
    lengths = sizes.stored_operand(node, position)
    extent = sizes.extents(node.inputs[0])[axis]
    if lengths is not None and extent.varies and (lengths == extent.exported).any():
        return f"its length {extent.exported} is stored"
    return ""
