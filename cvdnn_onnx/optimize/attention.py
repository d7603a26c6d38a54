"""Finding attention among a model's nodes, however it scales and masks its scores."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from cvdnn_layers.base import Layer, create
from cvdnn_layers.ops.elementwise import Elementwise
from cvdnn_layers.ops.movement import Transpose
from cvdnn_layers.ops.normalization import Softmax
from cvdnn_layers.substitutes import Attention, AttentionForm, Member
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.optimize.patterns import Match, Miss, Number, RewriteRule, Wildcard, matches, op
from cvdnn_onnx.optimize.rewrite import reduced_axes

MAX_CHAIN = 8  # layers between Q @ K and the softmax

_SCORES = Wildcard()
_SHARES = op.Softmax(_SCORES)
_VALUES = Wildcard()
_NAN_TO_ZERO = op.Where(op.IsNaN(_SHARES), 0, _SHARES)  # as PyTorch's exporter writes it
_ATTENTION = op.MatMul(_SHARES | _NAN_TO_ZERO, _VALUES)

_UNSCALED, _FACTOR = Wildcard(), Wildcard()
_SCALED = _UNSCALED * _FACTOR | _UNSCALED / _FACTOR

# ONNX's Attention op gives zeros for a query whose bias hides every key. V is a stack of matrices there.
_BIAS = Wildcard()
_PEAKS = op.ReduceMax(_BIAS, ...)
_GUARDED_SHARES = op.Where(op.Equal(_PEAKS, Number(-np.inf, rank=1)), Number(0, rank=1), _SHARES)
_GUARDED = op.MatMul(_GUARDED_SHARES, op.Reshape(_VALUES, op.Concat(Wildcard(), Wildcard(), Wildcard(), Wildcard())))


def find_attention(graph: Graph) -> Graph:
    """Only the last MatMul is replaced. The nodes before it are left for `prune`."""
    rule = RewriteRule("attention", _ATTENTION, _attention)
    return replace(graph, nodes=tuple(rule.apply(node, graph) or node for node in graph.nodes))


def guard_after_product(graph: Graph) -> Graph:
    """Zero the rows of `shares @ V` in place of those of the shares, which then need never be held."""
    names = graph.names()

    def moved(match: Match) -> Sequence[Node]:
        if reduced_axes(match, _PEAKS) != (-1,):
            raise Miss("its guard is not for whole rows")
        product = match.node(_GUARDED)
        unguarded = replace(product, inputs=(match.tensor(_SHARES), product.inputs[1]))
        if _zeros_maker(match.tensor(_BIAS), graph):  # it hides no key
            return [unguarded]
        guard = match.node(_GUARDED_SHARES)
        rows = names.fresh(product.outputs[0])
        return [
            replace(unguarded, outputs=(rows,)),
            replace(guard, inputs=(*guard.inputs[:2], rows), outputs=product.outputs),
        ]

    rule = RewriteRule("guarded product", _GUARDED, moved)
    return replace(graph, nodes=tuple(new for node in graph.nodes for new in rule.apply(node, graph) or [node]))


class _Matrix(NamedTuple):
    """Q, K or V, before the nodes that the kernel does without."""

    tensor: str
    transpose: Node | None
    scaling: Node | None = None
    factor: str = ""


def _attention(match: Match) -> Node:
    graph = match.graph
    last = match.node(_ATTENTION)
    scores = _scores(match.tensor(_SCORES), graph)
    if not scores:
        raise Miss(f"its scores do not come from a MatMul through at most {MAX_CHAIN} layers that nothing else reads")
    for node in match.nodes:
        if node is not last and not _is_read_only_by(match.nodes, node.outputs[0], graph):
            raise Miss(f"{node.outputs[0]!r} is needed elsewhere too")
    product, *chain = scores
    matrices = [*(_unscaled(name, graph) for name in product.inputs), _untransposed(match.tensor(_VALUES), graph)]
    parts = [*match.nodes, *scores, *(node for x in matrices for node in (x.transpose, x.scaling) if node)]

    # Each link of the chain is a layer and its operands. None stands for the scores so far.
    links: list[tuple[Layer, Sequence[str | None]]] = []
    links += [(x.scaling.layer, (None, x.factor)) for x in matrices if x.scaling]
    factors = len(links)
    for earlier, node in zip(scores, chain):
        operands: Sequence[str | None] = [None if name == earlier.outputs[0] else name for name in node.inputs]
        zeros = _added_zeros(node, operands, graph)
        if zeros:  # adding them could only change the shape
            links.append((create("Expand", {}), (None, zeros.inputs[0])))
            parts.append(zeros)
        else:
            links.append((node.layer, operands))

    others = [name for _, operands in links for name in operands if name]
    inputs = [*(x.tensor for x in matrices), *others]
    members: list[Member] = []
    for latest, (layer, operands) in enumerate(links, len(inputs)):
        places = {None: latest, "": None} | {name: inputs.index(name, len(matrices)) for name in operands if name}
        members.append((layer, tuple(places[name] for name in operands)))
    transposes = tuple(cast(Transpose, x.transpose.layer) if x.transpose else None for x in matrices)
    form = AttentionForm(transposes, factors, match.layer(_SHARES, Softmax), zeroes_nan=_NAN_TO_ZERO in match.tensors)
    return Node.of(product.name, Attention(form, members), inputs, last.outputs, parts=graph.in_order(parts))


def _is_read_only_by(nodes: Sequence[Node], tensor: str, graph: Graph) -> bool:
    """Others may read its shape, for which it need not be computed."""
    readers = graph.readers(tensor)
    return tensor not in graph.outputs and all(node in nodes or node.layer.shape_only for node in readers)


def _is_read_once(tensor: str, graph: Graph) -> bool:
    return tensor not in graph.outputs and sum(not node.layer.shape_only for node in graph.readers(tensor)) == 1


def _scores(tensor: str, graph: Graph, room: int = MAX_CHAIN) -> list[Node]:
    """The MatMul that they come from, and the layers after it. Empty if there is none."""
    node = graph.makers.get(tensor)
    if not node or not _is_read_once(tensor, graph):
        return []
    if any(matches(op.MatMul(...), tensor, graph)):
        return [node]
    if isinstance(node.layer, Elementwise):
        sources = node.inputs
    elif any(matches(op.Reshape(...), tensor, graph)):
        sources = node.inputs[:1]
    else:
        return []
    for source in sources:
        if room and (earlier := _scores(source, graph, room - 1)):
            return [*earlier, node]
    return []


def _untransposed(tensor: str, graph: Graph) -> _Matrix:
    node = graph.makers.get(tensor)
    if node and isinstance(node.layer, Transpose):
        return _Matrix(node.inputs[0], node)
    return _Matrix(tensor, None)


def _unscaled(tensor: str, graph: Graph) -> _Matrix:
    for match in matches(_SCALED, tensor, graph):
        factor = match.tensor(_FACTOR)
        if _is_read_once(tensor, graph) and _may_be_one_number(factor, graph):
            return _untransposed(match.tensor(_UNSCALED), graph)._replace(scaling=match.node(_SCALED), factor=factor)
    return _untransposed(tensor, graph)


def _may_be_one_number(tensor: str, graph: Graph) -> bool:
    """If it turns out not to be, the parts run."""
    if tensor in graph.constants:
        return graph.constants[tensor].size == 1
    return tensor in graph.makers and graph.makers[tensor].type in ("Sqrt", "Cast", "Div", "Reciprocal")


def _added_zeros(node: Node, operands: Sequence[str | None], graph: Graph) -> Node | None:
    """The ConstantOfShape, if the node only adds its zeros to the scores."""
    if not any(matches(Wildcard() + Wildcard(), node.outputs[0], graph)):
        return None
    [addend] = filter(None, operands)
    return _zeros_maker(addend, graph)


def _zeros_maker(tensor: str, graph: Graph) -> Node | None:
    for match in matches(op.ConstantOfShape(Wildcard()), tensor, graph):
        [node] = match.nodes
        if not np.any(node.params.get("value", 0)):
            return node
    return None
