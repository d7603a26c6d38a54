"""What onnxruntime's optimiser writes into Stable Diffusion and its kin, where channels mostly come last."""

from cvdnn_layers.ops.operands import Flag, Positive
from cvdnn_onnx.importer.expansions.fused import biased
from cvdnn_onnx.importer.expansions.writer import MICROSOFT, Value, Writer, expansion


def to_channels_first(op: Writer, x: str, rank: int = 4) -> str:
    return op.Transpose(x, perm=[0, rank - 1, *range(1, rank - 1)])


def to_channels_last(op: Writer, x: str, rank: int = 4) -> str:
    return op.Transpose(x, perm=[0, *range(2, rank), 1])


@expansion(MICROSOFT)
def GroupNorm(
    op: Writer, x: str, gamma: str, beta: str,
    *, groups: Positive, activation: Flag, channels_last: Flag = 1, epsilon: float = 1e-5,
) -> str:  # fmt: skip
    """gamma and beta may be float32 where the input is float16. The activation is SiLU."""
    planes = to_channels_first(op, x) if channels_last else x
    y = op.GroupNormalization(planes, op.CastLike(gamma, x), op.CastLike(beta, x), num_groups=groups, epsilon=epsilon)
    if activation:
        y = op.Mul(y, op.Sigmoid(y))
    return to_channels_last(op, y) if channels_last else y


@expansion(MICROSOFT)
def SkipGroupNorm(
    op: Writer, x: str, gamma: str, beta: str, skip: str, bias: str = "",
    *, groups: Positive, activation: Flag, channels_last: Flag = 1, epsilon: float = 1e-5,
) -> list[str]:  # fmt: skip
    """The skip has the input's shape, or holds one value for each image and channel."""
    # The shapes (N, H, W, C), (N, 1, 1, C) and (N, C) become themselves, themselves and (N, 1, 1, C).
    spatial = op.Shape(skip, start=1, end=-1) if channels_last else op.Shape(skip, start=2)
    spatial = op.Slice(op.Concat(spatial, [1, 1], axis=0), [0], [2])
    sizes = ([0], spatial, [-1]) if channels_last else ([0, 0], spatial)
    total = op.Add(x, op.Reshape(skip, op.Concat(*sizes, axis=0)))
    total = biased(op, total, bias and op.Reshape(bias, [-1] if channels_last else [-1, 1, 1]))
    y = GroupNorm(
        op, total, gamma, beta, groups=groups, activation=activation, channels_last=channels_last, epsilon=epsilon
    )
    return [y, total]


@expansion(MICROSOFT)
def NhwcConv(op: Writer, x: str, weights: str, bias: str = "", **window: Value) -> str:
    """The weights have their channels last too."""
    return to_channels_last(op, op.Conv(to_channels_first(op, x), to_channels_first(op, weights), bias, **window))


@expansion(MICROSOFT)
def BiasAdd(op: Writer, x: str, bias: str, skip: str) -> str:
    return op.Add(op.Add(x, bias), skip)


@expansion(MICROSOFT)
def BiasSplitGelu(op: Writer, x: str, bias: str) -> str:
    left, right = op.several(2, "Split", op.Add(x, bias), axis=-1, num_outputs=2)
    return op.Mul(left, op.Gelu(right))
