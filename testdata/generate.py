"""Write the regression models: `python testdata/generate.py [FOLDER]`.

Each shows a mistake that some importer has made with ConvTranspose. NAME.npz holds the input `x` and, unless
the model must be refused, `expected`. That comes from `scatter` and the window written beside each case, and so
owes nothing to the code under test.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Case(NamedTuple):
    x: tuple  # channels first
    weights: tuple
    attributes: dict
    window: tuple = ()  # per axis, the part of the uncut result that is kept: (start, size). Empty if it is refused.
    bias: int | None = None  # its length, if not the number of output channels
    opset: int = 13
    wrapping: str = ""  # "keras": between Transposes. "block": before BatchNormalization and LeakyRelu.


def keras(stride, size):
    attributes = {"auto_pad": "SAME_LOWER", "dilations": [1, 1], "group": 1, "strides": [stride, stride]}
    return attributes | {"output_shape": [-1, 1, size, size]}


TWO = {"strides": [2, 2]}
PADDED = TWO | {"pads": [1, 1, 1, 1]}
CASES = {
    "plain": Case((1, 3, 4, 5), (3, 2, 4, 4), PADDED, ((1, 8), (1, 10))),
    "keras_83": Case((1, 1, 28, 28), (1, 1, 4, 4), keras(3, 83), ((1, 83), (1, 83)), opset=1, wrapping="keras"),
    "full_rank_output_shape": Case(
        (1, 1, 6, 6), (1, 1, 5, 5), keras(2, 12), ((1, 12), (1, 12)), opset=1, wrapping="keras"
    ),
    "output_shape_odd_total": Case((2, 2, 5, 6), (2, 3, 3, 3), TWO | {"output_shape": [10, 12]}, ((1, 10), (1, 12))),
    "same_upper": Case((1, 2, 4, 3), (2, 2, 3, 3), TWO | {"auto_pad": "SAME_UPPER"}, ((0, 8), (0, 6))),
    "same_lower": Case((1, 2, 4, 3), (2, 2, 3, 3), TWO | {"auto_pad": "SAME_LOWER"}, ((1, 8), (1, 6))),
    "same_with_output_padding": Case(
        (1, 3, 4, 2), (3, 2, 3, 3), TWO | {"auto_pad": "SAME_UPPER", "output_padding": [1, 1]}, ((1, 8), (1, 4))
    ),
    "valid": Case((1, 2, 3, 4), (2, 1, 3, 3), TWO | {"auto_pad": "VALID"}, ((0, 7), (0, 9))),
    "uneven_pads": Case((1, 2, 4, 7), (2, 3, 5, 3), TWO | {"pads": [1, 0, 2, 1]}, ((1, 8), (0, 14))),
    "output_padding": Case((1, 2, 7, 7), (2, 4, 3, 3), PADDED | {"output_padding": [1, 1]}, ((1, 14), (1, 14))),
    "dilated": Case((1, 2, 4, 4), (2, 2, 3, 3), PADDED | {"dilations": [2, 2]}, ((1, 9), (1, 9))),
    "output_padding_below_dilation": Case(
        (1, 2, 6, 5),
        (2, 2, 2, 2),
        {"strides": [1, 1], "dilations": [3, 3], "pads": [2, 2, 2, 2], "output_padding": [2, 1]},
        ((2, 7), (2, 5)),
    ),
    "depthwise": Case((1, 5, 4, 4), (5, 1, 4, 4), PADDED | {"group": 5}, ((1, 8), (1, 8)), bias=0, opset=9),
    "grouped_with_bias": Case((2, 6, 3, 4), (6, 2, 3, 2), TWO | {"group": 2}, ((0, 7), (0, 8))),
    "one_dimensional": Case((1, 3, 7), (3, 2, 8), {"strides": [4], "pads": [2, 2]}, ((2, 28),)),
    "three_dimensional_block": Case(
        (1, 3, 2, 4, 3), (3, 2, 2, 2, 2), {"strides": [2, 2, 2]}, ((0, 4), (0, 8), (0, 6)), opset=15, wrapping="block"
    ),
    "no_kernel_shape": Case((1, 2, 4, 4), (2, 3, 3, 4), PADDED | {"kernel_shape": None}, ((1, 7), (1, 8)), opset=21),
    "group_does_not_divide": Case((1, 6, 3, 3), (6, 1, 2, 2), {"group": 4}, bias=0),
    "bias_of_wrong_length": Case((1, 5, 3, 3), (5, 3, 2, 2), TWO, bias=5),
    "pads_with_auto_pad": Case((1, 2, 3, 3), (2, 2, 3, 3), PADDED | {"auto_pad": "SAME_LOWER"}),
}


def scatter(x, weights, case):
    """ConvTranspose by its definition: each input pixel adds its multiple of the kernel to the output."""
    rank, group = x.ndim - 2, case.attributes.get("group", 1)
    strides, dilations = (case.attributes.get(key, [1] * rank) for key in ("strides", "dilations"))
    outputs = weights.shape[1]
    y = np.zeros((len(x), outputs * group, *[size for _, size in case.window]))
    for channel, *pixel in np.ndindex(x.shape[1:]):
        first = channel // (x.shape[1] // group) * outputs
        for tap in np.ndindex(weights.shape[2:]):
            at = [i * s + j * d - start for i, j, s, d, (start, _) in zip(pixel, tap, strides, dilations, case.window)]
            if all(0 <= index < size for index, size in zip(at, y.shape[2:])):
                y[:, first : first + outputs, *at] += np.outer(x[:, channel, *pixel], weights[channel, :, *tap])
    return y


def build(name, case):
    """The model, and the arrays of its .npz."""
    rng = np.random.default_rng(list(name.encode()))
    channels = case.weights[1] * case.attributes.get("group", 1)

    def draw(*shape):  # in 64ths, which every float type holds exactly
        return rng.integers(-64, 65, shape) / 64

    def per_channel(key):
        return stored[key].reshape(-1, *[1] * len(case.window))

    x, stored = draw(*case.x), {"w": draw(*case.weights)}
    if case.bias != 0:
        stored["b"] = draw(case.bias or channels)
    y = scatter(x, stored["w"], case) + (per_channel("b") if "b" in stored else 0) if case.window else None
    source, target = {"keras": ("nchw", "up"), "block": ("x", "up"), "": ("x", "y")}[case.wrapping]
    attributes = {"kernel_shape": case.weights[2:]} | case.attributes
    nodes = [helper.make_node("ConvTranspose", [source, *stored], [target], "deconv", **attributes)]
    if case.wrapping == "keras":
        nodes.insert(0, helper.make_node("Transpose", ["x"], ["nchw"], "to_nchw", perm=[0, 3, 1, 2]))
        nodes.append(helper.make_node("Transpose", ["up"], ["y"], "to_nhwc", perm=[0, 2, 3, 1]))
        x, y = x.transpose(0, 2, 3, 1), y.transpose(0, 2, 3, 1)
    if case.wrapping == "block":
        statistics = {"scale": draw(channels), "shift": draw(channels), "mean": draw(channels)}
        statistics["variance"] = draw(channels) + 2
        stored |= statistics
        nodes.append(helper.make_node("BatchNormalization", ["up", *statistics], ["normal"], "norm"))
        nodes.append(helper.make_node("LeakyRelu", ["normal"], ["y"], "leaky", alpha=0.25))
        y = (y - per_channel("mean")) / np.sqrt(per_channel("variance") + 1e-5)
        y = y * per_channel("scale") + per_channel("shift")
        y = np.where(y < 0, y / 4, y)

    graph = helper.make_graph(
        nodes,
        name,
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * x.ndim if y is None else y.shape)],
        [numpy_helper.from_array(array.astype(np.float32), key) for key, array in stored.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", case.opset)], ir_version=8)
    return model, {"x": x.astype(np.float32, order="C")} | ({} if y is None else {"expected": y})


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "deconvolution"
    folder.mkdir(exist_ok=True)
    for name, case in CASES.items():
        model, arrays = build(name, case)
        onnx.save(model, folder / f"{name}.onnx")
        np.savez_compressed(folder / f"{name}.npz", **arrays)
