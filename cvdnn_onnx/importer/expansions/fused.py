"""What onnxruntime's optimiser fuses, taken apart again for our own fusion."""

from collections.abc import Sequence

from cvdnn_layers.base import error
from cvdnn_onnx.importer.expansions.writer import MICROSOFT, Value, Writer, expansion


def biased(op: Writer, x: str, bias: str) -> str:
    return op.Add(x, bias) if bias else x


@expansion(MICROSOFT)
def FusedConv(
    op: Writer, x: str, weights: str, bias: str = "", addend: str = "",
    *, activation: str = "", activation_params: Sequence[float] = (), **window: Value,
) -> str:  # fmt: skip
    y = biased(op, op.Conv(x, weights, bias, **window), addend)
    if activation == "Clip":
        return op.Clip(y, *activation_params)
    return op.one(activation, y, **dict(zip(("alpha", "beta"), activation_params))) if activation else y


@expansion(MICROSOFT)
def FusedGemm(op: Writer, a: str, b: str, c: str = "", *, activation: str = "", **attributes: Value) -> str:
    own = {key.removeprefix("activation_"): attributes.pop(key) for key in [*attributes] if "activation_" in key}
    y = op.Gemm(a, b, c, **attributes)
    return op.one(activation, y, **own) if activation else y


def _transposed(op: Writer, x: str, matrix: int, batch: int) -> str:
    """`batch` moves the first axis to be the rows, and `matrix` then swaps rows and columns."""
    if not (matrix or batch) or (rank := op.rank(x)) == 1:
        return x
    if rank is None:
        return op.Einsum(x, equation=f"{'i...j' if batch else '...ij'}->...{'ji' if matrix else 'ij'}")
    if not rank:
        raise error("an operand is a scalar, but must be a matrix")
    *others, rows, columns = [*range(1, rank - 1), 0, rank - 1] if batch else range(rank)
    return op.Transpose(x, perm=[*others, columns, rows] if matrix else [*others, rows, columns])


@expansion(MICROSOFT, "FusedMatMul", "TransposeMatMul")
def fused_matmul(
    op: Writer, a: str, b: str,
    *, alpha: float = 1.0, transA: int = 0, transB: int = 0, transBatchA: int = 0, transBatchB: int = 0,
) -> str:  # fmt: skip
    y = op.MatMul(_transposed(op, a, transA, transBatchA), _transposed(op, b, transB, transBatchB))
    return y if alpha == 1 else op.Mul(y, float(alpha))


@expansion(MICROSOFT, "Gelu", "BiasGelu", "FastGelu")
def gelu(op: Writer, x: str, bias: str = "") -> str:
    return op.Gelu(biased(op, x, bias), approximate="tanh" if op.node.type == "FastGelu" else "none")


@expansion(MICROSOFT)
def QuickGelu(op: Writer, x: str, *, alpha: float = 1.702) -> str:
    return op.Mul(x, op.Sigmoid(x if alpha == 1 else op.Mul(x, float(alpha))))


@expansion()  # onnxruntime writes this one into the default domain
def SimplifiedLayerNormalization(op: Writer, x: str, scale: str, **attributes: Value) -> str:
    return op.RMSNormalization(x, scale, **attributes)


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
    return [op.RMSNormalization(total, gamma, epsilon=epsilon), "", "", total]  # the statistics are for training
