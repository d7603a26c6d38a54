"""Graph to Graph: rewrites that hold for any shape and any device."""

from collections.abc import MutableMapping, Sequence

from cvdnn_layers.constant import Constant
from cvdnn_onnx.graph import Graph, prune
from cvdnn_onnx.optimize.attention import find_attention, guard_after_product
from cvdnn_onnx.optimize.casts import transpose_bytes
from cvdnn_onnx.optimize.dequantizing import dequantize_for_each_reader
from cvdnn_onnx.optimize.facts import note_facts
from cvdnn_onnx.optimize.fold import fold_constants, merge_duplicates
from cvdnn_onnx.optimize.fuse import fuse
from cvdnn_onnx.optimize.layout import Estimate, choose_layouts
from cvdnn_onnx.optimize.quantized import keep_integers
from cvdnn_onnx.optimize.rewrite import rewrite
from cvdnn_onnx.optimize.selection import split_suppression
from cvdnn_onnx.optimize.widen import widen
from cvdnn_onnx.problems import refuse_problems


def optimize(
    graph: Graph,
    outputs: Sequence[str],
    fusion: bool,
    folded: MutableMapping[str, Constant],
    estimate: Estimate | None = None,
) -> Graph:
    """A graph that computes just these tensors. `folded` carries folded constants between calls on one model.

    With a back end's `estimate`, maps lie channels last wherever that is faster.
    """
    graph = prune(widen(graph), outputs)
    _held = list(graph.constants.values())  # or each pass would rebuild the weights that an earlier program packed
    refuse_problems(graph.nodes)
    graph = split_suppression(graph)
    if not fusion:
        return note_facts(fold_constants(graph, folded))
    graph = fold_constants(keep_integers(graph, folded), folded)
    graph = prune(guard_after_product(rewrite(transpose_bytes(merge_duplicates(graph)))), outputs)
    graph = note_facts(prune(find_attention(graph), outputs))
    graph = dequantize_for_each_reader(graph)
    return fuse(choose_layouts(graph, estimate) if estimate else graph)
