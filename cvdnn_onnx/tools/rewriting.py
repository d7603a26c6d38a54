"""One ConvTranspose, written in the form that every engine reads alike: explicit pads, and a small output_padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cvdnn_layers.base import Array, TensorSpec
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_onnx.graph import UniqueNames, check_size
from cvdnn_onnx.tools.dialects import is_pointwise

TO_THE_END = 2**31 - 1
# The opset from which these attributes are operands.
OPERANDS_SINCE = {"Pad": 11, "Slice": 10, "Squeeze": 13, "Unsqueeze": 13}


class Chain:
    """New nodes, each reading the one before."""

    def __init__(self, start: str, stem: str, opset: int, names: UniqueNames) -> None:
        self.last = start
        self.stem = stem
        self.opset = opset
        self.names = names
        self.nodes: list[onnx.NodeProto] = []

    def constant(self, role: str, array: Array) -> str:
        name = self.names.fresh(f"{self.stem}_{role}")
        self.nodes.append(helper.make_node("Constant", [], [name], name, value=numpy_helper.from_array(array)))
        return name

    def add(self, op: str, operands: Sequence[str] = (), name: str = "", **attributes: Any) -> None:
        if op in OPERANDS_SINCE and self.opset >= OPERANDS_SINCE[op]:
            operands = [self.constant(key, np.array(attributes.pop(key), np.int64)) for key in list(attributes)]
        elif op == "Pad" and self.opset == 1:
            attributes = {"paddings": attributes["pads"]}
        output = self.names.fresh(f"{self.stem}_{op.lower()}")
        self.nodes.append(helper.make_node(op, [self.last, *operands], [output], name or output, **attributes))
        self.last = output


def rewrite(
    node: onnx.NodeProto, chain: Chain, axes: Sequence[Axis], weights: Array | None, opencv4: bool
) -> list[str]:
    """Fill `chain` with nodes that give the same window at any input size, and say what was done.

    OpenCV 4 also needs two spatial axes, no dilation, and even pads (none on a pointwise kernel): a Slice helps.
    """
    said = []
    operands = list(node.input[1:])
    lifted = opencv4 and len(axes) == 1
    dilated = opencv4 and any(axis.span > axis.kernel for axis in axes)
    if lifted or dilated:
        assert weights is not None
        spec = TensorSpec((*weights.shape[:2], *[axis.span for axis in axes]), weights.dtype)
        check_size(spec)
        dense = np.zeros(spec.shape, spec.dtype)
        dense[tuple(slice(None, None, step) for step in (1, 1, *[axis.dilation for axis in axes]))] = weights
        operands[0] = chain.constant("weights", dense[:, :, None] if lifted else dense)
    if dilated:
        said.append("baked the dilation into the kernel")
    if opencv4:
        axes = [axis._replace(kernel=axis.span, dilation=1) for axis in axes]
    if lifted:
        axes = [UNIT_AXIS, *axes]
        chain.add("Unsqueeze", axes=[2])
        said.append("made it 2-D, with a height of 1")

    begins = [0 if opencv4 and is_pointwise(axes) else axis.begin for axis in axes]
    # output_padding must stay below the stride. Each zero pixel after the input gives a stride more to cut from.
    least_ends = begins if opencv4 else [0] * len(axes)
    appended = [max((least - axis.end) // axis.stride, 0) for axis, least in zip(axes, least_ends)]
    surplus = [axis.end + count * axis.stride for axis, count in zip(axes, appended)]
    ends = begins if opencv4 else [max(end, 0) for end in surplus]
    pads = begins + ends
    output_padding = [max(end - cut, 0) for end, cut in zip(ends, surplus)]
    if any(appended):
        chain.add("Pad", pads=[0] * (len(axes) + 4) + appended)
        said.append(f"added a Pad of {appended} zeros after the input")

    attributes = {
        "kernel_shape": [axis.kernel for axis in axes],
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes],
        "pads": pads,
    } | ({"output_padding": output_padding} if any(output_padding) else {})
    group = next((attribute.i for attribute in node.attribute if attribute.name == "group"), 1)
    chain.add("ConvTranspose", operands, node.name, group=group, **attributes)
    dropped = [attribute.name for attribute in node.attribute if attribute.name in ("auto_pad", "output_shape")]
    explicit = f"pads {pads} and output_padding {output_padding}" if any(output_padding) else f"pads {pads}"
    said.insert(0, f"replaced {' and '.join(dropped)} by {explicit}" if dropped else f"set {explicit}")

    heads = [axis.begin - begin for axis, begin in zip(axes, begins)]
    tails = [max(cut - end, 0) for end, cut in zip(ends, surplus)]
    if any(heads + tails):
        chain.add("Slice", starts=heads, ends=[-tail or TO_THE_END for tail in tails], axes=[*range(2, len(axes) + 2)])
        cuts = [f"{counts} from the {side}" for side, counts in (("start", heads), ("end", tails)) if any(counts)]
        said.append(f"added a Slice that cuts {' and '.join(cuts)}")
    if lifted:
        chain.add("Squeeze", axes=[2])
    chain.nodes[-1].output[0] = node.output[0]
    return said
