"""The default domain: ops that ONNX has retired, and those whose own definition falls short."""

import math
from collections.abc import Sequence

import numpy as np

from cvdnn_layers.base import check_choice, error
from cvdnn_onnx.importer.expansions.writer import END, Value, Writer, expansion
from cvdnn_onnx.importer.node import OnnxNode
from cvdnn_onnx.importer.protos import numpy_type, pb

DOUBLE = pb.TensorProto.DOUBLE


@expansion()
def Affine(op: Writer, x: str, *, alpha: float = 1.0, beta: float = 0.0) -> str:
    return op.Add(op.Mul(x, alpha), beta)


@expansion()
def Scale(op: Writer, x: str, *, scale: float = 1.0) -> str:
    return op.Mul(x, scale)


@expansion()
def ImageScaler(op: Writer, x: str, *, scale: float = 1.0, bias: Sequence[float] = ()) -> str:
    return op.Add(Scale(op, x, scale=scale), op.CastLike(np.reshape(bias or 0.0, (1, -1, 1, 1)), x))


@expansion("", "ScaledTanh", "ParametricSoftplus")
def scaled(op: Writer, x: str, *, alpha: float = 1.0, beta: float = 1.0) -> str:
    function = op.Tanh if op.node.type == "ScaledTanh" else op.Softplus
    return op.Mul(function(op.Mul(x, beta)), alpha)


@expansion()
def DynamicSlice(op: Writer, x: str, starts: str, ends: str, axes: str = "") -> str:
    return op.Slice(x, starts, ends, axes)


@expansion()
def Crop(op: Writer, x: str, *, border: Sequence[int], scale: Sequence[int] = ()) -> str:
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise error(f"border is {border} and scale is {scale}, but they must be 4 and 2 sizes")
    left, top, right, bottom = border
    ends = [top + scale[0], left + scale[1]] if scale else [-bottom or END, -right or END]
    return op.Slice(x, [top, left], ends, [2, 3])


@expansion("", "ConstantFill", "GivenTensorFill")
def fill(
    op: Writer, x: str = "",
    *, shape: Sequence[int] = (), extra_shape: Sequence[int] = (), input_as_shape: int = 0, dtype: int = 1,
    value: float = 0.0, values: Sequence[float] = (),
) -> str:  # fmt: skip
    from_input = x and (op.Cast(x, to=pb.TensorProto.INT64) if input_as_shape else op.Shape(x))
    sizes = op.Concat(from_input or np.array(shape, np.int64), np.array(extra_shape, np.int64), axis=0)
    numbers = np.array(values or [value]).astype(numpy_type(dtype))
    return op.Reshape(numbers, sizes) if values else op.ConstantOfShape(sizes, value=numbers)


@expansion()
def MeanVarianceNormalization(
    op: Writer, x: str,
    *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9, across_channels: int = 0, normalize_variance: int = 1,
) -> str:  # fmt: skip
    """ONNX's early definitions take the variance as E[x^2] - E[x]^2, which cancels where the mean is large."""
    over = "" if across_channels else axes or ""  # without axes, a reduction takes them all
    centred = op.Sub(x, op.ReduceMean(x, over))
    deviation = op.Sqrt(op.ReduceMean(op.Mul(centred, centred), over))
    return op.Div(centred, op.Add(deviation, epsilon)) if normalize_variance else centred


@expansion()
def LpNormalization(op: Writer, x: str, *, axis: int = -1, p: int = 2) -> str:
    """Dividing by the largest size first keeps the squares from overflowing. Zeros, which have no norm, stay zeros."""
    check_choice("p", p, (1, 2))
    largest = op.ReduceMax(op.Abs(x), [axis])
    scaled = op.Div(x, op.Where(op.Greater(largest, 0.0), largest, op.CastLike(1, x)))
    return op.Div(scaled, op.Max(op.one(f"ReduceL{p}", scaled, [axis]), 1.0))


@expansion()
def Bernoulli(op: Writer, p: str, *, dtype: int = 0, seed: float | None = None) -> str:
    """ONNX's definition draws a 1 with the probability 1 - p."""
    drawn = op.Less(op.RandomUniformLike(p, dtype=DOUBLE, seed=seed), op.Cast(p, to=DOUBLE))
    return op.Cast(drawn, to=dtype) if dtype else op.CastLike(drawn, p)


@expansion()
def Shrink(op: Writer, x: str, *, lambd: float = 0.5, bias: float = 0.0) -> str:
    """ONNX's definition makes whole numbers of the attributes, so that -lambd wraps around in an unsigned type."""
    dtype = op.dtype(x)
    whole = dtype is not None and dtype.kind in "iu"
    y = op.Cast(x, to=DOUBLE) if whole else x
    below = op.Where(op.Less(y, -lambd), op.Add(y, bias), op.CastLike(0, y))
    y = op.Where(op.Greater(y, lambd), op.Sub(y, bias), below)
    return op.CastLike(y, x) if whole else y


@expansion("", "HannWindow", "HammingWindow", "BlackmanWindow")
def cosine_window(
    op: Writer, size: str,
    *, periodic: int = 1, output_datatype: int = 1, alpha: float | None = None, beta: float | None = None,
) -> str:  # fmt: skip
    """ONNX's definitions hold their factors in float32, whatever the result's type."""
    defaults = (0.54, 0.46) if op.node.opset >= 29 else (25 / 46, 21 / 46)
    hamming = [default if given is None else given for given, default in zip((alpha, beta), defaults)]
    factors = {"HannWindow": [0.5, 0.5], "HammingWindow": hamming, "BlackmanWindow": [0.42, 0.5, 0.08]}[op.node.type]
    count = op.Cast(size, to=DOUBLE)
    turns = op.Div(op.Range(0.0, count, 1.0), count if periodic else op.Sub(count, 1.0))
    terms = [op.Mul(op.Cos(op.Mul(turns, k * math.tau)), (-1.0) ** k * factor) for k, factor in enumerate(factors)]
    return op.Cast(op.Sum(*terms), to=output_datatype)


def _has_many_axes(node: OnnxNode) -> bool:
    kernel = node.attributes.get("kernel_shape")
    return isinstance(kernel, tuple) and len(kernel) > 3


@expansion("", "MaxPool", "AveragePool", "LpPool", when=_has_many_axes)
def pooling_in_many_axes(
    op: Writer, x: str,
    *, kernel_shape: Sequence[int], strides: Sequence[int] = (), dilations: Sequence[int] = (),
    pads: Sequence[int] = (), **options: Value,
) -> str:  # fmt: skip
    """The layers take three axes. Pooling is separable, so the last three go first, and then the others if need be.

    Keras 3 on JAX pools an NHWC tensor as (1, 1, N, H, W, C), with a kernel such as [1, 2, 2, 1].
    """
    count = len(kernel_shape)
    given = {"strides": strides or [1] * count, "dilations": dilations or [1] * count, "pads": pads or [0, 0] * count}
    for name, values in given.items():
        needed = 2 * count if name == "pads" else count
        if len(values) != needed:
            raise error(f"{name} is {list(values)}, but a node with {count} spatial axes needs {needed} values")
    windows = list(zip(kernel_shape, given["strides"], given["dilations"], given["pads"], given["pads"][count:]))
    untouched = (1, 1, 1, 0, 0)

    def pooled(x: str, windows: Sequence[tuple[int, ...]]) -> str:
        kernel, steps, gaps, begins, ends = zip(*windows)
        return op.one(
            op.node.type, x, kernel_shape=kernel, strides=steps, dilations=gaps, pads=begins + ends, **options
        )

    x = op.Transpose(x, perm=list(range(count + 2)))  # it refuses another rank
    y = pooled(op.Reshape(x, op.Concat([0, -1], op.Shape(x, start=-3), axis=0)), windows[-3:])
    leading = op.Shape(x, end=-3)
    last_three = op.Shape(y, start=-3)
    if any(window != untouched for window in windows[:-3]):
        y = pooled(op.Reshape(y, op.Concat(leading, [-1], axis=0)), [*windows[:-3], untouched])
        leading = op.Shape(y, end=-1)
    return op.Reshape(y, op.Concat(leading, last_three, axis=0))
