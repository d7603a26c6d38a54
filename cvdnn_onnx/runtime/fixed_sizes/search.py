"""Carrying a graph's specs forward at two sizes, into its subgraphs too, until a node holds the exported one."""

import math
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import TensorSpec, error
from cvdnn_layers.ops.control import If, Loop, Scan
from cvdnn_layers.ops.elementwise import Broadcasting
from cvdnn_layers.ops.matrix import Einsum, MatMul
from cvdnn_layers.ops.movement import Concat
from cvdnn_layers.ops.reduction import ArgExtreme, Reduce, TopK
from cvdnn_layers.ops.shape import Reshape, Reshaping
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.runtime.fixed_sizes.cuts import MergedAxes
from cvdnn_onnx.runtime.fixed_sizes.holders import holding
from cvdnn_onnx.runtime.fixed_sizes.side_by_side import SideBySide, SizePair
from cvdnn_onnx.specs import can_infer, infer, stored_specs

# They pass their first operand's values on, in some order.
_MOVING = ("Cast", "Identity", "Transpose", "Slice", "Split", "Gather", "GatherElements", "Expand", "Tile")
_ANY_RANK = ("Identity", "Reshape", "MatMul", "Size")
_SUMS = ("ReduceSum", "ReduceSumSquare", "ReduceL1")


class Holder(NamedTuple):
    label: str
    reason: str = ""  # how it holds the size, if it would run
    refusal: str = ""  # or else its own words


class Findings(NamedTuple):
    holder: Holder | None  # the first
    hides_a_change: bool  # some axis has its exported size, but is made of others that have not
    is_general: bool  # whether any other size would have met the same nodes


class _Held(Exception):
    def __init__(self, holder: Holder) -> None:
        self.holder = holder


class _Operand(NamedTuple):
    """A tensor as it enters or leaves a subgraph."""

    exported: TensorSpec | None
    given: TensorSpec | None
    is_derived: bool = True

    def without_values(self) -> "_Operand":
        exported, given = (spec and spec._replace(value=None) for spec in (self.exported, self.given))
        return _Operand(exported, given)


def search(graph: Graph, exported: Mapping[str, TensorSpec], given: Mapping[str, TensorSpec]) -> Findings:
    walker = _Walker()
    holder = None
    try:
        sizes = walker.walk(graph, [_Operand(exported.get(name), given.get(name)) for name in graph.inputs])
        _check_stored_outputs(sizes)
    except _Held as held:
        holder = held.holder
    return Findings(holder, walker.hides_a_change, walker.is_general)


class _Walker:
    def __init__(self) -> None:
        self.hides_a_change = False
        self.is_general = True
        self._merged = MergedAxes()

    def walk(self, graph: Graph, inputs: Sequence[_Operand]) -> SideBySide:
        sizes = SideBySide(graph, stored_specs(graph), stored_specs(graph), set())
        _bind(sizes, list(graph.inputs), inputs)
        for node in graph.nodes:
            if not sizes.derived.isdisjoint(node.inputs):
                sizes.derived.update(filter(None, node.outputs))
            if isinstance(node.layer, If):
                self._branch(node, sizes)
            elif isinstance(node.layer, Loop):
                self._loop(node.layer, node, sizes)
            elif isinstance(node.layer, Scan):
                self._scan(node.layer, node, sizes)
            elif node.layer and node.layer.data_dependent:
                _check_stored_companions(node, sizes)
            elif self._infer(node, sizes):
                self._judge(node, sizes)
            self._pass_ranges_on(node, sizes)
        return sizes

    def _infer(self, node: Node, sizes: SideBySide) -> bool:
        """Whether its outputs are now known at both sizes."""
        try:
            if not can_infer(node, sizes.exported):
                return False
            infer(node, sizes.exported)
        except error:  # the declared size is not one that this node was made for
            self.is_general = False
            return False
        if sizes.derived.isdisjoint(node.inputs):
            sizes.given.update((name, sizes.exported[name]) for name in node.outputs if name in sizes.exported)
            return False
        if not can_infer(node, sizes.given):
            self.is_general = False
            return False
        try:
            infer(node, sizes.given)
        except error as refusal:
            raise _Held(Holder(node.label, refusal=str(refusal))) from None
        return True

    def _judge(self, node: Node, sizes: SideBySide) -> None:
        if any(sizes.exported[name].rank != sizes.given[name].rank for name in node.inputs if name):
            if not isinstance(node.layer, Broadcasting) and node.type not in _ANY_RANK and not _on_last_axis(node):
                raise _Held(Holder(node.label, "its input has lost the axes of size 1, and so has another rank"))
            return
        reason = self._reshape(node, sizes) if isinstance(node.layer, Reshaping) else holding(node.layer, node, sizes)
        if reason:
            raise _Held(Holder(node.label, reason))
        if isinstance(node.layer, Concat):
            self._note_joined(node, node.layer.axis, sizes)

    def _note_joined(self, node: Node, axis: int, sizes: SideBySide) -> None:
        parts = [sizes.extents(name)[axis] for name in node.inputs]
        whole = sizes.extents(node.outputs[0])[axis]
        if whole.varies:
            sizes.heads[whole] = sum(part.exported for part in takewhile(lambda part: not part.varies, parts))
        else:
            self.hides_a_change |= any(part.varies for part in parts)

    def _reshape(self, node: Node, sizes: SideBySide) -> str:
        x = node.inputs[0]
        y = node.outputs[0]
        if sizes.exported[y].rank != sizes.given[y].rank or not sizes.exported[y].size or not sizes.given[y].size:
            return ""
        old = sizes.extents(x)
        new = sizes.extents(y)
        if isinstance(node.layer, Reshape) and old and new:
            keeps_batch_of_one = old[0].exported == 1 and old[0].varies and new[0] == (1, 1) and len(new) <= len(old)
            is_stored = [sizes.is_stored(node.inputs[1], index) for index in range(len(new))]
            if any(is_stored) and self._merged.scrambles(old, new) or is_stored[0] and keeps_batch_of_one:
                return f"it was written to make {sizes.exported[x].shape} into {sizes.exported[y].shape}"
        self._merged.note(old, new)
        self.hides_a_change |= any(map(self._merged.hides_a_change, new))
        return ""

    def _pass_ranges_on(self, node: Node, sizes: SideBySide) -> None:
        layer = node.layer
        x = sizes.extents(node.inputs[0]) if node.inputs else []
        if isinstance(layer, ArgExtreme | TopK):
            if x and sizes.knows(node.outputs) and (isinstance(layer, ArgExtreme) or len(node.outputs) > 1):
                strides = self._merged.strides(x[layer.axis])
                sizes.ranges[node.outputs[-1]] = strides | {stride - 1 for stride in strides}  # the last position
        elif node.type == "NonZero":
            sizes.ranges[node.outputs[0]] = {stride for extent in x for stride in self._merged.strides(extent)}
        elif isinstance(layer, Reduce) and node.type in _SUMS and sizes.knows(node.outputs):
            summed = [x[axis] for axis in layer.reduced_axes(*node.operands(sizes.exported)) if axis < len(x)]
            terms = SizePair(math.prod(size for size, _ in summed), math.prod(size for _, size in summed))
            counts = {terms.exported, terms.exported - 1} if _sums_squares(node, sizes.graph) else {terms.exported}
            sizes.ranges[node.outputs[0]] = counts if terms.varies else set()
        elif isinstance(layer, MatMul | Einsum) and sizes.knows([*node.inputs, *node.outputs]):
            sizes.ranges[node.outputs[0]] = _counts_of_a_product(node, sizes)
        elif sizes.ranges and node.inputs:
            derived = [name for name in node.inputs if name in sizes.derived]
            if node.type in _MOVING or isinstance(layer, Reshaping):
                source = node.inputs[0]
            elif isinstance(layer, Broadcasting) and len(derived) == 1:
                source = derived[0]
            else:
                return
            if source in sizes.ranges:
                sizes.ranges.update(dict.fromkeys(filter(None, node.outputs), sizes.ranges[source]))

    def _branch(self, node: Node, sizes: SideBySide) -> None:
        """If data decides, neither branch may hold the size. What follows is judged on the first one's results."""
        branches = node.branches
        condition = sizes.given.get(node.inputs[0])
        if condition and condition.value is not None:
            branches = (node.branches[0 if condition.value.all() else 1],)
            self.is_general &= sizes.is_stored(node.inputs[0])
        for branch in reversed(branches):
            inner = self.walk(branch, _operands(sizes, node.inputs[1:]))
            results = _operands(inner, branch.outputs)
            _bind(sizes, node.outputs, results if len(branches) == 1 else [y.without_values() for y in results])

    def _loop(self, layer: Loop, node: Node, sizes: SideBySide) -> None:
        """One trip stands for all. It is the last, whose number shows whether a stored count runs over an axis."""
        body = node.branches[0]
        counts = _operands(sizes, node.inputs[:1])[0]
        ranks = [len(declared.shape or ()) for declared in list(body.inputs.values())[:2]]
        trips = [_number(counts.exported), _number(counts.given)]
        last = [_scalar(np.int64, ranks[0], count - 1 if count else None) for count in trips]
        going = _scalar(np.bool_, ranks[1], None)
        rest = _operands(sizes, node.inputs[2:])
        carried = [x.without_values() for x in rest[: layer.carried]]
        counter = _Operand(last[0], last[1], not sizes.is_stored(node.inputs[0]))
        inner = self.walk(body, [counter, _Operand(going, going), *carried, *rest[layer.carried :]])
        results = _operands(inner, body.outputs[1:])
        if node.inputs[1] and not sizes.is_stored(node.inputs[1]):  # it may end sooner
            trips = [None, None]
        stacked = [_stacked(y, trips, 0) for y in results[layer.carried :]]
        _bind(sizes, node.outputs, [*map(_settled, carried, results), *stacked])

    def _scan(self, layer: Scan, node: Node, sizes: SideBySide) -> None:
        end = layer.carried + layer.num_scan_inputs
        scanned = node.inputs[layer.carried : end]
        shapes = [sizes.extents(name) for name in scanned]
        axes = list(layer.scan_input_axes) or [0] * len(scanned)
        if layer.batched or not all(-len(shape) <= axis < len(shape) for shape, axis in zip(shapes, axes)):
            return
        lengths = {shape[axis] for shape, axis in zip(shapes, axes)}
        if len(lengths) > 1 and len({length.exported for length in lengths}) == 1:
            raise _Held(Holder(node.label, f"it scans a table of {lengths.pop().exported} rows"))
        slices = [
            _Operand(_sliced(sizes.exported[name], axis), _sliced(sizes.given[name], axis))
            for name, axis in zip(scanned, axes)
        ]
        carried = [x.without_values() for x in _operands(sizes, node.inputs[: layer.carried])]
        body = node.branches[0]
        inner = self.walk(body, [*carried, *slices, *_operands(sizes, node.inputs[end:])])
        results = _operands(inner, body.outputs)
        rows = results[layer.carried :]
        trips = lengths.pop()
        stacked = [_stacked(y, trips, axis) for y, axis in zip(rows, layer.scan_output_axes or [0] * len(rows))]
        _bind(sizes, node.outputs, [*map(_settled, carried, results), *stacked])


def _sums_squares(node: Node, graph: Graph) -> bool:
    """As a variance does, which may be divided by one less than their number."""
    maker = graph.makers.get(node.inputs[0])
    if maker and (maker.type == "Pow" or maker.type == "Mul" and len(set(maker.inputs)) == 1):
        return True
    return node.type == "ReduceSumSquare"


def _counts_of_a_product(node: Node, sizes: SideBySide) -> set[int]:
    """A Gram matrix sums over the pixels. It is divided by their number, or by that times the channels."""
    x = sizes.extents(node.inputs[0])
    y = sizes.extents(node.outputs[0])
    summed = x[-1:]
    if isinstance(node.layer, Einsum):
        summed = [extent for extent in x if extent.varies and extent not in y]
    if not any(extent.varies for extent in summed):
        return set()
    terms = math.prod(extent.exported for extent in summed)
    return {terms, *(terms * extent.exported for extent in y if not extent.varies)}


def _on_last_axis(node: Node) -> bool:
    return getattr(node.layer, "axis", None) == -1


def _check_stored_companions(node: Node, sizes: SideBySide) -> None:
    """A layer that only a run can size, as NonMaxSuppression, has a stored row for each of another operand's."""
    varying = {extent.exported for name in node.inputs for extent in sizes.extents(name) if extent.varies}
    for name in filter(sizes.is_stored, node.inputs):
        if rows := varying.intersection(extent.exported for extent in sizes.extents(name)) - {1}:
            raise _Held(Holder(node.label, f"its operand {name!r} is a stored table of {max(rows)} rows"))


def _check_stored_outputs(sizes: SideBySide) -> None:
    """SSD gives its prior boxes beside its scores, for the caller to put together."""
    outputs = sizes.graph.outputs
    varying = {extent.exported for name in outputs for extent in sizes.extents(name) if extent.varies}
    for name in filter(sizes.is_stored, outputs):
        if rows := varying.intersection(extent.exported for extent in sizes.extents(name)) - {1}:
            maker = sizes.graph.makers.get(name)
            label = maker.label if maker else f"the output {name!r}"
            raise _Held(Holder(label, f"it is a stored table of {max(rows)} rows, which another output must match"))


def _operands(sizes: SideBySide, names: Sequence[str]) -> list[_Operand]:
    return [_Operand(sizes.exported.get(name), sizes.given.get(name), name in sizes.derived) for name in names]


def _bind(sizes: SideBySide, names: Sequence[str], operands: Sequence[_Operand]) -> None:
    for name, operand in zip(names, operands):
        if name and operand.is_derived:
            sizes.derived.add(name)
        if name and operand.exported and operand.given:
            sizes.exported[name] = operand.exported
            sizes.given[name] = operand.given


def _settled(before: _Operand, after: _Operand) -> _Operand:
    """What a loop carries has a known shape if a trip keeps it."""
    return before if before == after.without_values() else _Operand(None, None)


def _stacked(row: _Operand, trips: Sequence[int | None], axis: int) -> _Operand:
    specs = []
    for spec, count in zip((row.exported, row.given), trips):
        if spec is None or count is None:
            return _Operand(None, None)
        place = axis % (spec.rank + 1)
        specs.append(TensorSpec((*spec.shape[:place], count, *spec.shape[place:]), spec.dtype))
    return _Operand(specs[0], specs[1])


def _sliced(spec: TensorSpec, axis: int) -> TensorSpec:
    shape = list(spec.shape)
    del shape[axis]
    return TensorSpec(tuple(shape), spec.dtype)


def _number(count: TensorSpec | None) -> int | None:
    """Of trips. Exporters write a loop that only its condition ends with the largest count that they can."""
    if count is None or count.value is None or count.size != 1:
        return None
    trips = int(count.value.item())
    return trips if 0 <= trips < 2**31 - 1 else None


def _scalar(kind: type[np.generic], rank: int, value: int | None) -> TensorSpec:
    shape = (1,) * rank
    return TensorSpec(shape, np.dtype(kind), None if value is None else np.full(shape, value, kind))
