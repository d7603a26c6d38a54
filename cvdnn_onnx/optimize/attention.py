"""Finding attention among a model's nodes, however it scales and masks its scores."""

from collections import Counter
from dataclasses import replace

from cvdnn_layers.attention import Attention, AttentionForm
from cvdnn_layers.fused import Member
from cvdnn_layers.ops.elementwise import Elementwise
from cvdnn_layers.ops.movement import Transpose
from cvdnn_layers.ops.normalization import Softmax
from cvdnn_onnx.graph import Graph, Node

MAX_CHAIN = 6  # layers between Q @ K and the softmax


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.constants, self.order = graph.constants, {node: index for index, node in enumerate(graph.nodes)}
        self.makers = {node.outputs[0]: node for node in graph.nodes if node.outputs and not node.parts}
        self.readers = Counter(x for node in graph.nodes if not node.layer.shape_only for x in node.inputs)
        self.readers.update(graph.outputs)

    def maker(self, tensor: str, *types: str, readers: int = 1) -> Node | None:
        """If nothing else reads more than the tensor's shape, which would have it computed all the same."""
        node = self.makers.get(tensor)
        return node if node and (node.type in types or not types) and self.readers[tensor] == readers else None

    def scores(self, tensor: str, room: int = MAX_CHAIN) -> list[Node]:
        """The MatMul that they come from, and the layers after it."""
        if not (node := self.maker(tensor)) or node.type == "MatMul":
            return [node] if node else []
        sources = node.inputs if isinstance(node.layer, Elementwise) else node.inputs[: node.type == "Reshape"]
        found = next(filter(None, [self.scores(name, room - 1) for name in sources if room]), [])
        return found and [*found, node]

    def is_factor(self, tensor: str) -> bool:
        """Whether it may be one number. If it turns out not to be, the parts run."""
        if tensor in self.constants:
            return self.constants[tensor].size == 1
        return tensor in self.makers and self.makers[tensor].type in ("Sqrt", "Cast", "Div", "Reciprocal")

    def attention(self, last: Node) -> Node | None:
        shares, parts = last.inputs[0], [last]
        # PyTorch's exporter writes Where(IsNaN(shares), 0, shares).
        if (where := self.maker(shares, "Where")) and (test := self.maker(where.inputs[0], "IsNaN")):
            zero = self.constants.get(where.inputs[1])
            if zero is not None and zero.shape == () and zero == 0 and test.inputs[0] == where.inputs[2]:
                shares, parts = test.inputs[0], [last, where, test]
        softmax = self.maker(shares, "Softmax", readers=2 if parts[1:] else 1)
        if not softmax or not isinstance(softmax.layer, Softmax) or not (scores := self.scores(softmax.inputs[0])):
            return None
        zeroes_nan, (first, *chain) = len(parts) > 1, scores
        inputs, factors, transposes = [*first.inputs, last.inputs[1]], list[Node](), list[Transpose | None]()
        for i in range(3):
            if i < 2 and (scaling := self.maker(inputs[i], "Mul", "Div")) and self.is_factor(scaling.inputs[1]):
                inputs[i], factors = scaling.inputs[0], [*factors, scaling]
            if (moved := self.makers.get(inputs[i])) and isinstance(moved.layer, Transpose):
                inputs[i], parts = moved.inputs[0], [*parts, moved]
            transposes.append(moved.layer if moved and isinstance(moved.layer, Transpose) else None)
        made = {node.outputs[0] for node in scores}
        inputs += [node.inputs[1] for node in factors]
        inputs += [x for node in chain for x in node.inputs if x and x not in made]
        members: list[Member] = [(node.layer, (len(inputs) + i, 3 + i)) for i, node in enumerate(factors)]
        for node in chain:
            latest = len(inputs) + len(members)
            wires = [latest if x in made else inputs.index(x, 3) if x else None for x in node.inputs]
            members.append((node.layer, tuple(wires)))
        layer = Attention(AttentionForm(tuple(transposes), len(factors), softmax.layer, zeroes_nan), members)
        in_order = sorted({*parts, *factors, *scores, softmax}, key=self.order.__getitem__)
        return Node.of(first.name, layer, inputs, last.outputs, parts=tuple(in_order))


def find_attention(graph: Graph) -> Graph:
    """Only the last MatMul is replaced. The nodes before it are left for `prune`."""
    finder = _Finder(graph)
    return replace(graph, nodes=tuple(node.type == "MatMul" and finder.attention(node) or node for node in graph.nodes))
