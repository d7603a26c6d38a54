"""From a node's attributes to its layer's parameters. Tables serve most ops, and the others have a function."""

import warnings
from collections.abc import Callable

import numpy as np

from cvdnn_layers.base import LAYERS, Params, error
from cvdnn_layers.geometry import Geometry, adj_for, per_axis, per_side
from cvdnn_layers.ops.casting import FEW_BITS, TYPE_PARAMS
from cvdnn_onnx.importer.node import OnnxNode
from cvdnn_onnx.importer.protos import numpy_type, pb
from cvdnn_onnx.problems import NodeWarning

Converter = Callable[[OnnxNode], Params]
CONVERTERS: dict[str, Converter] = {}

# Attributes that no layer needs. The schema has already refused them on an op that does not have them.
_IGNORED = {
    *("consumed_inputs", "broadcast", "output_sequence", "spatial"),  # hints in the first opsets, which shapes tell
    *("is_test", "ratio"),  # before opset 12, runtimes take every Dropout for inference
    *("saturate", "round_mode"),  # for float8 alone: the converters take the first, and the second's type is refused
    "stash_type",  # the least precision to compute in
    "type",  # of the element that an empty Optional does not hold
}
# Attributes that later opsets made operands, with those operands' indices.
_BECAME_OPERANDS = {
    "Pad": {"paddings": 1, "pads": 1, "value": 2},
    "Reshape": {"shape": 1},
    "Slice": {"starts": 1, "ends": 2, "axes": 3},
    "Split": {"split": 1},
    "Squeeze": {"axes": 1},
    "TopK": {"k": 1},
    "Unsqueeze": {"axes": 1},
}
# The opset in which an op's defaults changed, and what they were before it.
_OLD_DEFAULTS: dict[str, tuple[int, Params]] = {
    "Concat": (4, {"axis": 1}),
    "DFT": (20, {"axis": 1}),
    "PRelu": (7, {"axis": 1}),  # a vector of slopes meant one per channel
    "RoiAlign": (16, {"coordinate_transformation_mode": "output_half_pixel"}),
    "Selu": (6, {"alpha": 1.6732, "gamma": 1.0507}),
}


def find(op: str) -> Converter | None:
    """The op's converter. An op that has none, but a layer of its own name, goes by the tables alone."""
    return CONVERTERS.get(op) or (by_tables if op in LAYERS else None)


def by_tables(node: OnnxNode) -> Params:
    """Take all the attributes that are left. The layer refuses any that it does not know."""
    changed, defaults = _OLD_DEFAULTS.get(node.type, (0, {}))
    params = dict(defaults) if node.opset < changed else {}
    for name, index in _BECAME_OPERANDS.get(node.type, {}).items():
        if (value := node.take(name)) is not None:
            node.add_input(index, np.array(value, np.float32) if name == "value" else np.array(value, "i8", ndmin=1))
    for name in TYPE_PARAMS:
        if code := node.take(name):  # 0 stands for the default
            params[name] = numpy_type(code).name
    given = {name: node.take(name) for name in list(node.attributes)}
    return params | {name: value for name, value in given.items() if name not in _IGNORED}


def converter(*ops: str) -> Callable[[Converter], Converter]:
    """Register a function for every version of these ops. The tables take the attributes that it leaves."""

    def add(function: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(ops, lambda node: function(node) | by_tables(node)))
        return function

    return add


@converter("Col2Im")
def col2im(node: OnnxNode) -> Params:
    return {name.removesuffix("s"): node.take(name) for name in list(node.attributes)}


@converter("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater")
def binary(node: OnnxNode) -> Params:
    """Before opset 7, `broadcast` switched broadcasting on, and `axis` placed the second operand."""
    broadcast = node.take("broadcast")
    axis = node.take("axis")
    return {"axis": axis} if broadcast and axis is not None else {}


@converter("Cast", "BitCast")
def cast(node: OnnxNode) -> Params:
    if isinstance(to := node.take("to", 0), str):  # before opset 6
        to = pb.TensorProto.DataType.Value(to.upper())
    if not to:
        raise error("to is 0, which is no tensor type")
    dtype = numpy_type(to)
    if node.type == "Cast" and dtype.name in FEW_BITS:
        return _cast_to_few_bits(node, dtype)
    return {"to": dtype.name}


def _cast_to_few_bits(node: OnnxNode, dtype: np.dtype) -> Params:
    node.type = "CastToFewBits"
    node.inputs = node.inputs[:1]
    return {"to": dtype.name} | saturation(node)


@converter("QuantizeLinear")
def saturation(node: OnnxNode) -> Params:
    return {} if node.take("saturate", 1) else {"saturate": 0}


@converter("CastLike")
def cast_like(node: OnnxNode) -> Params:
    dtype = node.dtype(1)
    if dtype is not None and dtype.name in FEW_BITS:
        return _cast_to_few_bits(node, dtype)
    if dtype is not None:
        node.add_input(1, np.zeros((), dtype))  # so that the cast of a constant folds
    return {}


@converter("ConstantOfShape")
def constant_of_shape(node: OnnxNode) -> Params:
    if (value := node.take("value")) is None:
        return {}
    if value.size != 1 or value.dtype.kind == "O":
        raise error(f"value is a {value.dtype} tensor of shape {value.shape}, but must be a single number")
    return {"value": value.item(), "dtype": value.dtype.name}


@converter("Dropout")
def dropout(node: OnnxNode) -> Params:
    training = node.constant(2)
    if node.operand(2) and (training is None or training.any()):
        return {"trainable": True}
    return {"mask_like_input": True} if node.opset < 10 and len(node.outputs) > 1 else {}


@converter("Reshape")
def reshape(node: OnnxNode) -> Params:
    if not node.operand(1) and "shape" not in node.attributes:
        raise error("it has 1 input, but needs a shape too")
    return {}


@converter("Split")
def split(node: OnnxNode) -> Params:
    if (count := node.take("num_outputs", len(node.outputs))) != len(node.outputs):
        raise error(f"num_outputs is {count}, but the node has {len(node.outputs)} outputs")
    return {"num_outputs": count}


@converter("Scatter")
def scatter(node: OnnxNode) -> Params:
    node.type = "ScatterElements"
    return {}


@converter("Upsample", "Resize")
def resize(node: OnnxNode) -> Params:
    if node.type == "Resize" and node.opset >= 11:
        return {}
    scales = node.take("scales")
    rounding = "floor" if node.type == "Upsample" else "opset_10"
    if "width_scale" in node.attributes:
        scales = 1, 1, node.take("height_scale"), node.take("width_scale")
    node.type = "Resize"
    node.inputs.insert(1, "")  # it has no region of interest
    if scales is not None:
        node.add_input(2, np.array(scales, np.float32))
    mode = node.take("mode", "nearest").lower().replace("bilinear", "linear")
    return {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}


@converter("BatchNormalization")
def batch_normalization(node: OnnxNode) -> Params:
    """Before opset 14, only asking for the statistics tells that a node trains."""
    return {"training_mode": 1} if node.opset < 14 and not node.take("is_test") and any(node.outputs[1:]) else {}


@converter("LayerNormalization")
def layer_normalization(node: OnnxNode) -> Params:
    return {"statistics": True} if any(node.outputs[1:]) else {}


@converter("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: OnnxNode) -> Params:
    old = node.opset < 13
    return {"axis": node.take("axis", 1 if old else -1), "flatten": old}


@converter("GridSample")
def grid_sample(node: OnnxNode) -> Params:
    return {"mode": node.take("mode", "linear").removeprefix("bi")}


# The convolutions and poolings, as OpenCV's parameter dicts.


def _spatial_rank(node: OnnxNode, weights: tuple[int | None, ...] | None) -> int | None:
    """The number of spatial axes, if anything tells it at import. Every attribute must agree."""
    lengths = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 1, "pads": 2}
    given = {name: list(node.attributes[name]) for name in lengths if name in node.attributes}
    shape = weights or node.shape(0)
    if not shape and not given:
        return None
    rank = len(shape) - 2 if shape else next(len(values) // lengths[name] for name, values in given.items())
    for name, values in given.items():
        if len(values) != rank * lengths[name] and 1 <= rank <= 3:
            raise error(f"{name} is {values}, but a node with {rank} spatial axes needs {rank * lengths[name]} values")
    if not 1 <= rank <= 3:
        attributes = ", ".join(f"{name} is {values}" for name, values in given.items())
        witness = f"an operand has shape {shape}" if shape else attributes
        raise error(f"{witness}, which means {rank} spatial axes, but there must be 1, 2 or 3")
    return rank


def _window(node: OnnxNode, weights: tuple[int | None, ...] | None) -> tuple[Params, Geometry | None]:
    """The kernel, strides, dilations and pads. If the rank is known they are checked, and given as tuples too."""
    params: Params = {}
    if rank := _spatial_rank(node, weights):
        stored = [size for size in (weights or ())[2:] if size]
        params |= per_axis("kernel", node.take("kernel_shape", stored if len(stored) == rank else []))
        params |= per_axis("stride", node.take("strides", [1] * rank))
        params |= per_axis("dilation", node.take("dilations", [1] * rank))
        params |= per_side(node.take("pads", []))
    if (auto_pad := node.take("auto_pad", "NOTSET")) != "NOTSET":
        params |= {"pad_mode": auto_pad.partition("_")[0], "auto_pad": auto_pad}
    params |= {name: tuple(value) for name in ("output_shape", "output_padding") if (value := node.take(name))}
    return params, Geometry.from_params(params, rank) if rank else None


@converter("ConvInteger", "DeformConv", "QLinearConv")
def other_convolution(node: OnnxNode) -> Params:
    return _window(node, node.shape(3 if node.type == "QLinearConv" else 1))[0]


@converter("MaxPool", "AveragePool", "LpPool", "MaxUnpool")
def pooling(node: OnnxNode) -> Params:
    if node.attributes.get("auto_pad", "").startswith("SAME"):
        node.take("pads")  # some exporters add the pads that it came to at their own input size
    params, _ = _window(node, None)
    return params | ({"indices": True} if node.type == "MaxPool" and any(node.outputs[1:]) else {})


def _channels(node: OnnxNode, transposed: bool) -> Params:
    weights = node.shape(1)
    group = node.take("group", 1)
    params = {"group": group, "bias_term": any(node.inputs[2:])}
    outputs = weights[1 if transposed else 0] if weights else None
    if outputs is not None:
        params["num_output"] = outputs * group if transposed else outputs
    return params


@converter("Conv")
def convolution(node: OnnxNode) -> Params:
    node.type = "Convolution"
    return _window(node, node.shape(1))[0] | _channels(node, transposed=False)


@converter("ConvTranspose")
def deconvolution(node: OnnxNode) -> Params:
    node.type = "Deconvolution"
    params, g = _window(node, node.shape(1))
    params |= _channels(node, transposed=True)
    if g:
        rank = len(g.strides)
        spans = [(k - 1) * d + 1 for k, d in zip(g.kernel or [1] * rank, g.dilations)]
        per_size = zip(g.output_shape or [None] * rank, spans, g.strides, g.output_padding)
        params |= per_axis("adj", [adj_for(params.get("pad_mode"), *values) for values in per_size])
        if node.opset <= 10 and g.output_shape and not g.full_rank and g.auto_pad != "SAME_UPPER":
            _warn_of_odd_pixel(node, g, spans)
    return params


def _warn_of_odd_pixel(node: OnnxNode, g: Geometry, spans: list[int]) -> None:
    sizes = (node.shape(0) or ())[2:] or [None] * len(spans)
    for size, span, stride, padding, out in zip(sizes, spans, g.strides, g.output_padding, g.output_shape):
        # An unknown size is taken to be the one that SAME padding would map to this output.
        total = stride * ((size or -(-out // stride)) - 1) + span + padding - out
        if total > 0 and total % 2:
            advice = (
                f"output_shape {list(g.output_shape)} cuts an odd pixel count. "
                f"The odd one is cut from the start, but some exporters of opset {node.opset} meant the end: "
                "if the output is shifted by a pixel, set auto_pad to SAME_UPPER"
            )
            warnings.warn(NodeWarning(node.name, node.type, advice), stacklevel=2)
            return
