"""The default domain: ops that ONNX has retired, and those whose own definition falls short."""

import math
from collections.abc import Sequence

import numpy as np

from cvdnn_layers.base import check_choice, error
from cvdnn_onnx.importer.expansions.writer import END, Writer, expansion
from cvdnn_onnx.importer.protos import numpy_type, pb

DOUBLE = pb.TensorProto.DOUBLE


@expansion()
def Affine(op: Writer, x: str, *, alpha: float = 1.0, beta: float = 0.0) -> str:
    return op.Add(op.Mul(x, float(alpha)), float(beta))


@expansion()
def Scale(op: Writer, x: str, *, scale: float = 1.0) -> str:
    return op.Mul(x, float(scale))


@expansion()
def ImageScaler(op: Writer, x: str, *, scale: float = 1.0, bias: Sequence[float] = ()) -> str:
    return op.Add(Scale(op, x, scale=scale), op.CastLike(np.reshape(bias or 0.0, (1, -1, 1, 1)), x))


@expansion("", "ScaledTanh", "ParametricSoftplus")
def scaled(op: Writer, x: str, *, alpha: float = 1.0, beta: float = 1.0) -> str:
    function = op.Tanh if op.node.type == "ScaledTanh" else op.Softplus
    return op.Mul(function(op.Mul(x, float(beta))), float(alpha))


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
    own = x and (op.Cast(x, to=pb.TensorProto.INT64) if input_as_shape else op.Shape(x))
    sizes = op.Concat(own or np.array(shape, np.int64), np.array(extra_shape, np.int64), axis=0)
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
    return op.Div(centred, op.Add(deviation, float(epsilon))) if normalize_variance else centred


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
    whole = (dtype := op.node.dtype(0)) is not None and dtype.kind in "iu"
    y = op.Cast(x, to=DOUBLE) if whole else x
    below = op.Where(op.Less(y, -float(lambd)), op.Add(y, float(bias)), op.CastLike(0, y))
    y = op.Where(op.Greater(y, float(lambd)), op.Sub(y, float(bias)), below)
    return op.CastLike(y, x) if whole else y


@expansion("", "HannWindow", "HammingWindow", "BlackmanWindow")
def cosine_window(op: Writer, size: str, *, periodic: int = 1, output_datatype: int = 1, **given: float) -> str:
    """ONNX's definitions hold their factors in float32, whatever the result's type."""
    hamming = {"alpha": 0.54, "beta": 0.46} if op.node.opset >= 29 else {"alpha": 25 / 46, "beta": 21 / 46}
    fixed = {"HannWindow": [0.5, 0.5], "BlackmanWindow": [0.42, 0.5, 0.08]}
    factors = fixed.get(op.node.type) or [given.get(name, default) for name, default in hamming.items()]
    count = op.Cast(size, to=DOUBLE)
    turns = op.Div(op.Range(0.0, count, 1.0), count if periodic else op.Sub(count, 1.0))
    terms = [op.Mul(op.Cos(op.Mul(turns, k * math.tau)), (-1.0) ** k * factor) for k, factor in enumerate(factors)]
    return op.Cast(op.Sum(*terms), to=output_datatype)
