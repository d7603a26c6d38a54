"""What onnxruntime's optimiser fuses, taken apart again for our own fusion."""

from collections.abc import Sequence
from typing import Literal

from cvdnn_layers.base import error
from cvdnn_onnx.importer.expansions.forms import Omittable
from cvdnn_onnx.importer.expansions.writer import END, MICROSOFT, Value, Writer, expansion
from cvdnn_onnx.importer.protos import pb

FLOAT = pb.TensorProto.FLOAT
ConvActivation = Literal["", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"]
GemmActivation = Literal[
    "", "Celu", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "ParametricSoftplus", "Relu", "ScaledTanh", "Selu",
    "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu",
]  # fmt: skip


def biased(op: Writer, x: str, bias: str) -> str:
    return op.Add(x, bias) if bias else x


@expansion(MICROSOFT, "DequantizeLinear", "GatherND", "GridSample", "QuantizeLinear", "Range", "Trilu")
def as_standard(op: Writer, *operands: str, **attributes: Value) -> str:
    """onnxruntime had these before ONNX did, or had them for more types."""
    if op.node.type == "Range" and len(operands) == 2:
        operands += (op.CastLike(1, operands[0]),)
    return op.one(op.node.type, *operands, **attributes)


@expansion(MICROSOFT)
def FusedConv(
    op: Writer, x: str, weights: str, bias: str = "", addend: str = "",
    *, activation: ConvActivation = "", activation_params: Sequence[float] = (), **window: Value,
) -> str:  # fmt: skip
    y = biased(op, op.Conv(x, weights, bias, **window), addend)
    if activation == "Clip":
        return op.Clip(y, *activation_params)
    if activation in ("HardSigmoid", "LeakyRelu"):
        return op.one(activation, y, **dict(zip(("alpha", "beta"), activation_params)))
    return op.one(activation, y) if activation else y


@expansion(MICROSOFT)
def FusedGemm(
    op: Writer, a: str, b: str, c: str = "",
    *, activation: GemmActivation = "", activation_alpha: float | None = None, activation_beta: float | None = None,
    activation_gamma: float | None = None, **product: Value,
) -> str:  # fmt: skip
    y = op.Gemm(a, b, c, **product)
    if not activation:
        return y
    return op.one(activation, y, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)


def _transposed(op: Writer, x: str, matrix: int, batch: int) -> str:
    """`batch` moves the first axis to be the rows, and `matrix` then swaps rows and columns."""
    if not (matrix or batch):
        return x
    rank = op.rank(x)
    if rank is None:
        return op.Einsum(x, equation=f"{'i...j' if batch else '...ij'}->...{'ji' if matrix else 'ij'}")
    if rank == 0:
        raise error("an operand is a scalar, but must be a matrix")
    if rank == 1:
        return x
    *others, rows, columns = [*range(1, rank - 1), 0, rank - 1] if batch else range(rank)
    return op.Transpose(x, perm=[*others, columns, rows] if matrix else [*others, rows, columns])


@expansion(MICROSOFT, "FusedMatMul", "TransposeMatMul")
def fused_matmul(
    op: Writer, a: str, b: str,
    *, alpha: float = 1.0, transA: int = 0, transB: int = 0, transBatchA: int = 0, transBatchB: int = 0,
) -> str:  # fmt: skip
    y = op.MatMul(_transposed(op, a, transA, transBatchA), _transposed(op, b, transB, transBatchB))
    return y if alpha == 1 else op.Mul(y, alpha)


@expansion(MICROSOFT)
def Gelu(op: Writer, x: str) -> str:
    return op.Gelu(x)


@expansion(MICROSOFT)
def BiasGelu(op: Writer, x: str, bias: str) -> str:
    return op.Gelu(op.Add(x, bias))


@expansion(MICROSOFT)
def FastGelu(op: Writer, x: str, bias: str = "") -> str:
    return op.Gelu(biased(op, x, bias), approximate="tanh")


@expansion(MICROSOFT)
def GemmFastGelu(op: Writer, x: str, weights: str, bias: str = "") -> str:
    return FastGelu(op, op.MatMul(x, weights), bias)


@expansion(MICROSOFT)
def QuickGelu(op: Writer, x: str, *, alpha: float = 1.702) -> str:
    return op.Mul(x, op.Sigmoid(x if alpha == 1 else op.Mul(x, alpha)))


def _inverse_rms(op: Writer, x: str, axis: int, epsilon: float) -> str:
    """In float32, over `axis` and the axes after it, which are left with a size of 1."""
    x = op.Cast(x, to=FLOAT)
    every_axis = op.Range(0, op.Size(op.Shape(x)), 1)
    mean_square = op.ReduceMean(op.Mul(x, x), op.Slice(every_axis, [axis], [END]))
    return op.Reciprocal(op.Sqrt(op.Add(mean_square, epsilon)))


@expansion()  # onnxruntime writes this one into the default domain
def SimplifiedLayerNormalization(
    op: Writer, x: str, scale: str, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[str]:
    """The result has the scale's type, which may be float16 where the input is float32."""
    y = op.RMSNormalization(x, op.CastLike(scale, x), axis=axis, epsilon=epsilon)
    if op.dtype(x) != op.dtype(scale):
        y = op.CastLike(y, scale)
    return [y, _inverse_rms(op, x, axis, epsilon)]


@expansion(MICROSOFT)
def SkipLayerNormalization(
    op: Writer, x: str, skip: str, gamma: str, beta: str = "", bias: str = "", *, epsilon: float = 1e-12
) -> list[str]:
    total = op.Add(biased(op, x, bias), skip)
    return [*op.several(3, "LayerNormalization", total, gamma, beta, epsilon=epsilon), total]


@expansion(MICROSOFT)
def SkipSimplifiedLayerNormalization(
    op: Writer, x: str, skip: str, gamma: str, bias: str = "", *, epsilon: float = 1e-12
) -> list[str]:
    total = op.Add(biased(op, x, bias), skip)
    inverse = _inverse_rms(op, total, -1, epsilon)
    mean = op.ConstantOfShape(op.Shape(inverse))  # none is subtracted
    return [op.RMSNormalization(total, gamma, epsilon=epsilon), mean, inverse, total]


@expansion(MICROSOFT)
def EmbedLayerNormalization(
    op: Writer, input_ids: str, segment_ids: Omittable, word_embedding: str, position_embedding: str,
    segment_embedding: Omittable, gamma: str, beta: str, mask: str = "", position_ids: str = "",
    *, epsilon: float = 1e-12, mask_index_type: int = 1,
) -> list[str]:  # fmt: skip
    if segment_ids and not segment_embedding:
        raise error("it has segment_ids, but no segment_embedding")
    positions = position_ids or op.Range(0, op.Gather(op.Shape(input_ids), 1), 1)
    total = op.Add(op.Gather(word_embedding, input_ids), op.Gather(position_embedding, positions))
    if segment_ids:
        total = op.Add(total, op.Gather(segment_embedding, segment_ids))
    is_token = op.Equal(mask, op.CastLike(1, mask)) if mask else op.Less(input_ids, input_ids)
    lengths = op.ReduceSum(op.Cast(is_token, to=pb.TensorProto.INT32), [1], keepdims=0)
    return [op.LayerNormalization(total, gamma, beta, epsilon=epsilon), lengths, total]
