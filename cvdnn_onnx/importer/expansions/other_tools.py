"""What NNCF, tf2onnx and the converters of classifiers leave in a network."""

from collections.abc import Sequence
from typing import Annotated, Literal

from cvdnn_onnx.importer.expansions.writer import Writer, expansion

CLASSICAL = "ai.onnx.ml"


@expansion("org.openvinotoolkit")
def FakeQuantize(
    op: Writer, x: str, input_low: str, input_high: str, output_low: str, output_high: str,
    *, levels: Annotated[int, range(2, 2**63)], auto_broadcast: Literal["numpy", "none"] = "numpy",
) -> str:  # fmt: skip
    """The input's range may be upside down, or a single point."""
    steps = float(levels - 1)
    level = op.Round(op.Mul(op.Div(op.Sub(x, input_low), op.Sub(input_high, input_low)), steps))
    y = op.Add(op.Mul(level, op.Div(op.Sub(output_high, output_low), steps)), output_low)
    y = op.Where(op.Greater(x, op.Max(input_low, input_high)), output_high, y)
    return op.Where(op.LessOrEqual(x, op.Min(input_low, input_high)), output_low, y)


@expansion()
def Erfc(op: Writer, x: str) -> str:
    """TensorFlow's op, which tf2onnx passes on as if ONNX had it. Keras 3 writes its GELU with it."""
    return op.Erfc(x)


@expansion(CLASSICAL)
def ZipMap(
    op: Writer, scores: str, *, classlabels_strings: Sequence[str] = (), classlabels_int64s: Sequence[int] = ()
) -> str:
    """Results are tensors, so this gives the scores in the labels' order, and no dict."""
    return scores


@expansion(CLASSICAL)
def ArrayFeatureExtractor(op: Writer, x: str, indices: str) -> str:
    """It picks along the last axis. A vector, such as a list of labels, gives one row."""
    picked = op.Gather(x, op.Reshape(indices, [-1]), axis=-1)
    return op.Expand(picked, [1, 1])
