"""The convolutions and Col2Im, as OpenCV's parameter dicts."""

from __future__ import annotations

import warnings

from cvdnn_layers.base import Params, error
from cvdnn_layers.geometry import Geometry, adj_for, per_axis, per_side
from cvdnn_onnx.importer.registry import OnnxNode, as_written, converter


def spatial_rank(node: OnnxNode, weights: tuple[int | None, ...] | None = None) -> int | None:
    """The number of spatial axes, if anything tells it at import. Every attribute must agree."""
    lengths = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 1, "pads": 2}
    given = {name: list(node.attributes[name]) for name in lengths if name in node.attributes}
    shape = weights or node.shape(0)
    rank = len(shape) - 2 if shape else next((len(v) // lengths[name] for name, v in given.items()), None)
    if rank is None:
        return None
    for name, values in given.items():
        if len(values) != rank * lengths[name] and 1 <= rank <= 3:
            raise error(f"{name} is {values}, but a node with {rank} spatial axes needs {rank * lengths[name]} values")
    if not 1 <= rank <= 3:
        found = f"an operand has shape {shape}" if shape else ", ".join(f"{k} is {v}" for k, v in given.items())
        raise error(f"{found}, which means {rank} spatial axes, but there must be 1, 2 or 3")
    return rank


def window_params(node: OnnxNode, weights: tuple[int | None, ...] | None = None) -> Params:
    """The kernel, strides, dilations and pads of a convolution or a pooling."""
    params: Params = {}
    if rank := spatial_rank(node, weights):
        stored = [size for size in (weights or ())[2:] if size]
        params |= per_axis("kernel", node.take("kernel_shape", stored if len(stored) == rank else []))
        params |= per_axis("stride", node.take("strides", [1] * rank))
        params |= per_axis("dilation", node.take("dilations", [1] * rank))
        params |= per_side(node.take("pads", []))
    if (auto_pad := node.take("auto_pad", "NOTSET")) != "NOTSET":
        params |= {"pad_mode": auto_pad.partition("_")[0], "auto_pad": auto_pad}
    return params


def _convolution_params(node: OnnxNode, transposed: bool) -> Params:
    weights, group = node.shape(1), node.take("group", 1)
    params = window_params(node, weights) | {"group": group, "bias_term": any(node.inputs[2:])}
    if weights and (outputs := weights[transposed]) is not None:
        params["num_output"] = outputs * group if transposed else outputs
    return params


@converter("Conv")
def conv(node: OnnxNode) -> Params:
    rank = spatial_rank(node, node.shape(1))
    node.type, params = "Convolution", _convolution_params(node, transposed=False)
    if rank:
        Geometry.from_params(params, rank)
    return params


@converter("ConvTranspose")
def conv_transpose(node: OnnxNode) -> Params:
    rank = spatial_rank(node, node.shape(1))
    node.type, params = "Deconvolution", _convolution_params(node, transposed=True)
    params |= {name: tuple(value) for name in ("output_shape", "output_padding") if (value := node.take(name))}
    if rank:
        g = Geometry.from_params(params, rank)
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
            warnings.warn(
                f"node {node.name!r} (Deconvolution): output_shape {list(g.output_shape)} cuts an odd pixel count. "
                f"The odd one is cut from the start, but some exporters of opset {node.opset} meant the end: "
                "if the output is shifted by a pixel, set auto_pad to SAME_UPPER",
                stacklevel=2,
            )
            return


@converter("Col2Im")
def col2im(node: OnnxNode) -> Params:
    return {name.removesuffix("s"): values for name, values in as_written(node).items()}


@converter("ConvInteger", "QLinearConv", "DeformConv")
def other_convolution(node: OnnxNode) -> Params:
    weights = node.shape(3 if node.type == "QLinearConv" else 1)
    return window_params(node, weights) | as_written(node)
