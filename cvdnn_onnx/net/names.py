"""Layers and tensors under the ids, names and types that OpenCV 4 gives them."""

import re
from collections.abc import Iterable, Sequence
from numbers import Integral

from cvdnn_layers.base import Params, error
from cvdnn_layers.ops.casting import Cast, Quantizing
from cvdnn_layers.ops.convolution import Convolution
from cvdnn_layers.ops.matrix import Einsum, Gemm, MatMul
from cvdnn_layers.ops.movement import Transpose
from cvdnn_layers.ops.padding import Pad
from cvdnn_layers.ops.quantized import IntegerProduct, Requantizing
from cvdnn_layers.ops.shape import Reshaping
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.listing import listing

# OpenCV 4.14's type for each of ours that it calls otherwise.
OPENCV_TYPES = {
    ours: theirs
    for theirs, all_ours in {
        "AbsVal": "Abs",
        "Arg": "ArgMax ArgMin",
        "BatchNorm": "BatchNormalization Scale",
        "Dequantize": "DequantizeLinear",
        "ELU": "Elu",
        "NaryEltwise": "Add Sub Mul Div Pow Mod Max Min Mean Sum Where Equal Greater GreaterOrEqual Less LessOrEqual",
        "Padding": "Pad",
        "Permute": "Transpose",
        "Pooling": "AveragePool MaxPool GlobalAveragePool GlobalMaxPool",
        "Power": "Neg",
        "PReLU": "PRelu",
        "Quantize": "QuantizeLinear",
        "QuantizeDynamic": "DynamicQuantizeLinear",
        "Reduce": "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
        "ReduceSum ReduceSumSquare",
        "ReLU": "Relu LeakyRelu",
        "ReLU6": "Clip",
        "Reshape": "Squeeze Unsqueeze",
        "Resize": "Upsample",
        "Scatter": "ScatterElements",
        "Slice": "Split",
        "Softmax": "LogSoftmax",
        "TanH": "Tanh",
    }.items()
    for ours in all_ours.split()
}
# OpenCV's names for attributes, in every op and in one, and the parameters that it adds to tell a type's ops apart.
RENAMED = {"kernel_shape": "kernel_size", "strides": "stride", "dilations": "dilation", "pads": "pad"}
RENAMED_IN = {
    "Clip": {"min": "min_value", "max": "max_value"},
    "LeakyRelu": {"alpha": "negative_slope"},
    "Transpose": {"perm": "order"},
}
IMPLIED: dict[str, Params] = {
    "ArgMax": {"op": "max"},
    "ArgMin": {"op": "min"},
    "AveragePool": {"pool": "AVE"},
    "GlobalAveragePool": {"pool": "AVE", "global_pooling": 1},
    "GlobalMaxPool": {"pool": "MAX", "global_pooling": 1},
    "LeakyRelu": {"negative_slope": 0.01},
    "MaxPool": {"pool": "MAX"},
    "Neg": {"scale": -1},
}
ONNX_OPS = {"Convolution": "Conv", "Deconvolution": "ConvTranspose"}  # our other types are named as in ONNX
CUSTOM = "custom "  # starts the type of a user's layer, lest a rewrite or a fast path take it for ours of that name


def opencv_type(node: Node) -> str:
    return OPENCV_TYPES.get(node.type, node.type.removeprefix(CUSTOM))


def opencv_params(op: str, attributes: Params) -> Params:
    """What OpenCV 4 would tell a registered class of this node, where that is not in ONNX's words."""
    names = RENAMED | RENAMED_IN.get(op, {})
    params = IMPLIED.get(op, {}) | {names[key]: value for key, value in attributes.items() if key in names}
    if op == "Pad" and params.get("pad"):  # each axis's begin and end, side by side
        pads = params.pop("pad")
        params["paddings"] = tuple(size for pair in zip(pads, pads[len(pads) // 2 :]) for size in pair)
    if attributes.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER", "VALID"):
        params["pad_mode"] = attributes["auto_pad"].partition("_")[0]
    kind = OPENCV_TYPES.get(op)
    if kind == "NaryEltwise":
        params["operation"] = op.lower()
    elif kind == "Reduce":
        params["reduce"] = re.sub("(?<=[a-z])(?=[A-Z])", "_", op.removeprefix("Reduce")).upper()
    return {key: value[0] if isinstance(value, tuple) and len(value) == 1 else value for key, value in params.items()}


def main_layer(members: Sequence[Node]) -> Node:
    """The layer that a fused group is called by: its product, or else the first that does more than move data."""

    def rank(node: Node) -> int:
        if isinstance(node.layer, Convolution | MatMul | Gemm | Einsum | IntegerProduct | Requantizing):
            return 0
        return 2 if isinstance(node.layer, Quantizing | Cast | Pad | Transpose | Reshaping) else 1

    return min(members, key=rank)


def printable(text: str) -> str:
    """A model's text, with control characters spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class LayerNames:
    """`layers[id]` is a node. Id 0 stands for the inputs, and the graph's nodes follow."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.outputs = graph.outputs
        self.layers = [Node("_input", "", {}, tuple(graph.inputs), tuple(graph.inputs)), *graph.nodes]
        makers = {name: i for i, node in enumerate(self.layers) for name in node.outputs if name}
        self.tensors = {name: name for name in [*makers, *graph.constants]}
        self.ids = dict(makers)
        for i, node in enumerate(self.layers):
            first = next(filter(None, node.outputs), "")
            for spelling in (node.name, f"onnx_node!{node.name}", f"onnx_node_output_0!{first}"):
                self.ids[spelling] = i
                if first:
                    self.tensors.setdefault(spelling, first)
        # Scripts ask for an output by its layer's name. One that no layer's name leads to gets a layer of its own.
        self.output_ids = []
        for name in graph.outputs:
            i = makers.get(name, 0)
            if not i or self.tensors[self.layers[i].name] != name:
                i = len(self.layers)
                self.layers.append(Node(name, "Identity", {}, (name,), (name,)))
                if self.layers[self.ids.get(name, 0)].name != name:
                    self.ids[name] = i
            self.output_ids.append(i)

    def tensor(self, name: object) -> str:
        """The tensor of that name, or else that layer's first output."""
        if not isinstance(name, str) or name not in self.tensors:
            raise error(
                f"there is no output or layer {name!r}; the outputs are {listing(self.outputs)}, "
                f"and {self._suggest(name, self.tensors)}"
            )
        return self.tensors[name]

    def id(self, layer: object) -> int:
        if isinstance(layer, Integral) and 0 <= int(layer) < len(self.layers):
            return int(layer)
        if isinstance(layer, str) and layer in self.ids:
            return self.ids[layer]
        raise error(
            f"there is no layer {layer!r}; the ids end at {len(self.layers) - 1}, and {self._suggest(layer, self.ids)}"
        )

    def _suggest(self, name: object, known: Iterable[str]) -> str:
        import difflib  # only a refusal needs it

        close = difflib.get_close_matches(str(name), [key for key in known if not key.startswith("onnx_node")], 1)
        layers = listing([node.name for node in self.layers[1:]])
        return f"the layers are {layers}" + (f". Did you mean {close[0]!r}?" if close else "")
