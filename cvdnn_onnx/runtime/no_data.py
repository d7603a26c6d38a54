"""Running a pass without Winograd if an input holds no-data values. cvdnn_layers/no_data.py says why, and which."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from cvdnn_layers.base import Array, Layer, Shape, TensorSpec
from cvdnn_layers.lowering import PlanOptions, Schedule
from cvdnn_layers.no_data import FindNoData
from cvdnn_layers.ops.control import Identity
from cvdnn_layers.ops.convolution import Convolution
from cvdnn_layers.ops.elementwise import Broadcasting
from cvdnn_layers.ops.indexing import Indexed
from cvdnn_layers.ops.movement import Concat, Split, Transpose
from cvdnn_layers.ops.padding import Pad
from cvdnn_layers.ops.shape import Arranging, Size
from cvdnn_layers.recent import Recent
from cvdnn_onnx.graph import Graph, Node, prune
from cvdnn_onnx.runtime.channels import takes_channels_last
from cvdnn_onnx.runtime.engine import Program
from cvdnn_onnx.runtime.plans import MAX_PLANS, PLANNING
from cvdnn_onnx.runtime.traces import Trace

_BOUNDING = ("QuantizeLinear", "OneHot")  # nothing that they give towers over the rest
_UNBOUNDED = ("Log", "Sqrt", "Pow", "Reciprocal", "Exp", "Atanh", "Where")  # from some ordinary operands
_CHEAP = Broadcasting | Arranging | Concat | Split | Pad | Identity | Size
NO_CALLS = Schedule((), (), (), {}, 0, 0, ())


def watched_tensors(graph: Graph, program: Program) -> list[str]:
    """Those of the imported graph that a pass looks at. An input that the program has folded away is not fed."""
    tensors = [*watched_inputs(graph), *_made_no_data(graph)]
    return [name for name in tensors if prune(graph, [name]).inputs.keys() <= program.graph.inputs.keys()]


def watched_inputs(graph: Graph) -> list[str]:
    """Those whose values may reach a convolution. Token ids, of which an embedding makes other values, do not."""
    reaching: set[str] = set()
    for node in reversed(graph.nodes):
        if not node.layer or node.layer.shape_only or node.type in _BOUNDING:
            continue
        convolves = any(isinstance(inner.layer, Convolution) for branch in node.branches for inner in branch.walk())
        if isinstance(node.layer, Convolution):
            reaching.add(node.inputs[0])
        if convolves or not reaching.isdisjoint(node.outputs):
            not_data = {1} if isinstance(node.layer, Indexed) else set(node.layer.value_inputs)
            reaching.update(name for i, name in enumerate(node.inputs) if name and i not in not_data)
    return [name for name, x in graph.inputs.items() if name in reaching and x.dtype.kind not in "bO"]


def _made_no_data(graph: Graph) -> list[str]:
    """The inputs of first convolutions to which the model itself may have given such values, as Log(0) or a fill does.

    Only cheap layers lead to them, since the look computes them a second time.
    """
    cheap = {"", *graph.inputs, *graph.constants}
    doubtful: set[str] = set()
    tensors = []
    for node in graph.nodes:
        if isinstance(node.layer, Convolution) and node.inputs[0] in doubtful:
            tensors.append(node.inputs[0])
        elif isinstance(node.layer, _CHEAP) and cheap.issuperset(node.inputs):
            cheap.update(node.outputs)
            if _may_make_no_data(node, graph) or not doubtful.isdisjoint(node.inputs):
                doubtful.update(filter(None, node.outputs))
    return list(dict.fromkeys(tensors))


def _may_make_no_data(node: Node, graph: Graph) -> bool:
    if node.type == "Div":
        return node.inputs[1] not in graph.constants
    if node.type == "Pad":
        fill = graph.constants.get(node.inputs[2]) if len(node.inputs) > 2 else None
        return fill is not None and bool(fill.any())
    return node.type in _UNBOUNDED


def watching_graph(graph: Graph, tensors: Sequence[str]) -> Graph:
    """It has an int32 output for each of these inputs and made tensors, which is 1 if that holds no-data values."""
    names = graph.names()
    nodes = list(graph.nodes)

    def add(layer: Layer, x: str) -> str:
        y = names.fresh(f"{x}/{layer.type}")
        nodes.append(Node.of(y, layer, [x], [y]))
        return y

    flags = []
    for name in tensors:
        x = name
        rank = len(graph.inputs[name].shape or ()) if name in graph.inputs else 0
        if rank >= 4 and takes_channels_last(graph, name):
            x = add(Transpose({"perm": (0, rank - 1, *range(1, rank - 1))}), x)
        flags.append(add(FindNoData({}), x))
    return prune(replace(graph, nodes=tuple(nodes)), flags)


@dataclass(frozen=True)
class _Finding:
    """It stands in a trace, for no calls."""

    tensor: str  # as a sentence names it

    def __call__(self) -> Sequence[float]:
        return ()


def why_without_winograd(trace: Trace) -> str:
    """Empty unless this pass met no-data values."""
    findings = [seconds for _, seconds in trace if isinstance(seconds, _Finding)]
    return f"{findings[0].tensor} holds no-data values" if findings else ""


class WatchedProgram:
    """It runs like its program. Only where the plan uses Winograd does it look at the inputs first."""

    def __init__(self, program: Program, graph: Graph, tensors: Sequence[str]) -> None:
        self._program = program
        self._watching = watching_graph(graph, tensors)
        self._labels = [f"the {'input' if name in graph.inputs else 'tensor'} {name!r}" for name in tensors]
        self._watching_program: Program | None = None
        self._latest_without: tuple[Shape, ...] = ()  # shapes whose plan has no Winograd, as a tiny layer's
        self._uses_winograd = Recent[bool](max_items=MAX_PLANS)

    def run(self, feeds: Mapping[str, Array], options: PlanOptions, trace: Trace) -> list[Array]:
        shapes: tuple[Shape, ...] = ()
        for name in self._program.graph.inputs:
            shapes += (feeds[name].shape,)
        if shapes != self._latest_without and self._may_use_winograd(shapes, feeds, options):
            for label, flag in zip(self._labels, self._watch().run(feeds, options, [])):
                if flag:
                    trace.append((NO_CALLS, _Finding(label)))
                    return self._program.run(feeds, options._replace(winograd=False), trace)
        return self._program.run(feeds, options, trace)

    def load_kernels(self, inputs: Mapping[str, TensorSpec], options: PlanOptions) -> bool:
        """Those that a run would need, on any data. False if only a run can tell."""
        self._watch().load_kernels(inputs, options)
        self._program.load_kernels(inputs, options._replace(winograd=False))
        return self._program.load_kernels(inputs, options)

    def _may_use_winograd(self, shapes: tuple[Shape, ...], feeds: Mapping[str, Array], options: PlanOptions) -> bool:
        if self._uses_winograd.remember(shapes, lambda: self._program.may_use_winograd(feeds, options)):
            return True
        self._latest_without = shapes
        return False

    def _watch(self) -> Program:
        if self._watching_program is None:
            with PLANNING:
                self._watching_program = self._program.sibling(self._watching)
        return self._watching_program
