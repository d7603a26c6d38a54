"""The convolutions and poolings, as OpenCV's parameter dicts."""

import warnings

from cvdnn_layers.base import Params, error
from cvdnn_layers.geometry import Geometry, adj_for, per_axis, per_side
from cvdnn_onnx.importer.node import OnnxNode


def _spatial_rank(node: OnnxNode, weights: tuple[int | None, ...] | None) -> int | None:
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


def window(node: OnnxNode, weights_at: int) -> Params:
    return _window(node, node.shape(weights_at))[0]


def pooling(node: OnnxNode) -> Params:
    if node.attributes.get("auto_pad", "").startswith("SAME"):
        node.take("pads")  # some exporters add the pads that it came to at their own input size
    params, _ = _window(node, None)
    return params | ({"indices": True} if node.type == "MaxPool" and any(node.outputs[1:]) else {})


def _channels(node: OnnxNode, transposed: bool) -> Params:
    weights, group = node.shape(1), node.take("group", 1)
    params = {"group": group, "bias_term": any(node.inputs[2:])}
    if weights and (outputs := weights[transposed]) is not None:
        params["num_output"] = outputs * group if transposed else outputs
    return params


def convolution(node: OnnxNode) -> Params:
    node.type = "Convolution"
    return window(node, weights_at=1) | _channels(node, transposed=False)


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
            warnings.warn(
                f"node {node.name!r} (Deconvolution): output_shape {list(g.output_shape)} cuts an odd pixel count. "
                f"The odd one is cut from the start, but some exporters of opset {node.opset} meant the end: "
                "if the output is shifted by a pixel, set auto_pad to SAME_UPPER",
                stacklevel=2,
            )
            return
