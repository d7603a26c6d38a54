"""Writing into a tensor that a loop carries, where a Scatter would copy all of it on each trip.

`out[i] = f(x[i])` is exported as `next = ScatterND(out, indices, row)`. The body is changed to hand `out` on, and to
give `indices` and `row` besides. The loop then writes them into its own copy of `out`.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from cvdnn_layers.base import Array, TensorSpec
from cvdnn_layers.ops.control import Control
from cvdnn_layers.ops.indexing import Scattering
from cvdnn_layers.ops.sequences import OptionalGetElement
from cvdnn_onnx.graph import Graph, Node, prune
from cvdnn_onnx.optimize.fold import source_of

WORTH_BYTES = 128 << 10  # a kernel copies less in the time that NumPy takes to write


class Write(NamedTuple):
    node: Node
    result: int  # the position of the tensor among the body's results
    operands: slice  # and those of the indices and the updates

    def apply(self, x: Array, indices: Array, updates: Array) -> None:
        layer = self.node.layer
        assert isinstance(layer, Scattering)
        self.node.infer([TensorSpec(array.shape, array.dtype) for array in (x, indices, updates)])
        if indices.size:
            with suppress(IndexError):
                x[layer.places(x.shape, indices)] = updates
                return
        x[...] = self.node.evaluate([x, indices, updates])[0]  # which words a refusal


def defer_writes(body: Graph, carried: Mapping[int, int]) -> tuple[Graph, Sequence[Write]]:
    """The changed body, and what is left to do after it. `carried` has the input that each carried result becomes."""
    outputs = list(body.outputs)
    writes = []
    for result, position in carried.items():
        tensor = list(body.inputs)[position]
        node = body.makers.get(source_of(outputs[result], body))
        if not node or not isinstance(node.layer, Scattering) or node.layer.reduction != "none":
            continue
        data, *operands = node.inputs
        others = [*outputs[:result], *outputs[result + 1 :], *operands]
        if source_of(data, body) == tensor and _is_unseen(node, tensor, prune(body, others)):
            writes.append(Write(node, result, slice(len(outputs), len(outputs) + len(operands))))
            outputs[result] = tensor
            outputs += operands
    return replace(body, outputs=tuple(outputs)), writes


def _is_unseen(scatter: Node, tensor: str, rest: Graph) -> bool:
    """Whether the rest of the body neither needs the Scatter's result, nor can hand on the tensor as it was."""
    handing = [node for node in rest.nodes if isinstance(node.layer, Control | OptionalGetElement)]
    handed_on = [*rest.outputs, *(name for node in handing for name in node.inputs)]
    return scatter not in rest.nodes and all(source_of(name, rest) != tensor for name in handed_on)
