"""MatMul and Gemm: A is the GEMM's weights, and B its image."""

import math
from typing import NamedTuple

from cvdnn_layers.base import Layer, Shape
from cvdnn_layers.cpu.epilogue import Ending
from cvdnn_layers.cpu.formats import roundings
from cvdnn_layers.cpu.formats.base import Format
from cvdnn_layers.cpu.formats.float32 import FLOATS
from cvdnn_layers.cpu.formats.int16 import rounded_rows
from cvdnn_layers.cpu.gemm import packing
from cvdnn_layers.cpu.gemm.arguments import GemmShape, launch_matrices
from cvdnn_layers.cpu.gemm.choice import WORTH_ROUNDING
from cvdnn_layers.cpu.gemm.convolution import cycles_of
from cvdnn_layers.cpu.gemm.microkernel import PANEL
from cvdnn_layers.cpu.gemm.task import InputStrides, WeightStrides
from cvdnn_layers.cpu.launch import Tensors
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import Packed, Tensor, Way, step
from cvdnn_layers.cpu.views import merge_axes, padded, strides_of
from cvdnn_layers.expression import Term
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.matrix import Gemm, MatMul

# With so few rows, fetching a stored B of this size takes longer than multiplying, unless it is packed.
FEW_ROWS = 64
MANY_WEIGHTS = 1 << 17


class Factor(NamedTuple):
    """A stack of matrices, as the GEMM multiplies it."""

    tensor: Tensor | Packed
    shape: Shape
    transposed: bool = False  # in memory. Only the left factor may be.

    @classmethod
    def of(cls, tensor: Tensor) -> "Factor":
        return cls(tensor, tensor.shape)


def matrices(
    work: Work[Layer],
    left: Factor,
    right: Factor,
    format: Format = FLOATS,
    corrections: int = 0,
    in_panels: bool = False,
) -> Way:
    """Leading axes become the batch and the groups."""
    rank = max(len(left.shape), len(right.shape))
    a, b = padded(left.shape, rank, 1), padded(right.shape, rank, 1)
    rows, depth = a[-2:]
    columns = b[-1]
    row_stride, column_stride = (1, rows) if left.transposed else (depth, 1)
    # Over the leading axes and the rows: the strides of B, of A, and of the epilogue's operands.
    operands = [strides_of(operand.shape) for operand in work.epilogue.operands]
    views = [[*strides_of(b)[:-2], 0], [*strides_of(a)[:-2], row_stride if rows > 1 else 0]]
    sizes, merged = merge_axes([*map(max, a[:-2], b[:-2]), rows], [*views, *[steps[:-1] for steps in operands]])
    if rows == 1 and not (sizes and merged[0][-1] == 0):  # the last axis is a batch of B's, and no rows
        sizes = [*sizes, 1]
        merged = [[*steps, 0] for steps in merged]
    if len(sizes) > 3:
        raise Declined("its leading axes broadcast in more than two ways")
    batch, groups, rows = padded(sizes, 3, 1)
    of_b, of_a, *others = [padded(steps, 3, 0) for steps in merged]
    strides = [[*outer, 0, 0, steps[-1]] for outer, steps in zip(others, operands)]
    shape = GemmShape(
        batch,
        groups,
        channels=depth,
        outputs=rows,
        sizes=(1, 1, columns),
        outs=(1, 1, columns),
        x=InputStrides(n=of_b[0], group=of_b[1], channel=PANEL if in_panels else columns),
        weights=WeightStrides(n=of_a[0], group=of_a[1], row=of_a[2], column=column_stride),
        ending=Ending.of(work, strides),
        strides=strides,
        format=format,
        corrections=corrections,
        in_panels=in_panels,
    )
    tensors = Tensors(x=right.tensor, y=work.output, weights=left.tensor, epilogue=work.epilogue.operands)
    return Way("gemm" + format.suffix, [step(launch_matrices(shape, work.options), tensors)])


def _is_stored(work: Work[Layer]) -> bool:
    """Whether B is one stored matrix, which may be packed."""
    return 1 in work.layer.facts.stored and work.input(1).rank == 2


def _plain_image(b: Tensor, is_transposed: bool) -> Factor:
    return Factor(Packed(packing.transposed(b.spec), b), b.shape[::-1]) if is_transposed else Factor.of(b)


def _in_float32(work: Work[Layer], left: Factor, is_transposed: bool) -> Way:
    b = work.input(1)
    right = _plain_image(b, is_transposed)
    depth, columns = right.shape[-2:]
    if _is_stored(work) and b.size >= MANY_WEIGHTS and columns >= PANEL and math.prod(left.shape[:-1]) <= FEW_ROWS:
        panels = Packed(packing.panels(depth, columns, is_transposed), b)
        return matrices(work, left, Factor(panels, right.shape), in_panels=True)
    return matrices(work, left, right)


def _in_16_bits(work: Work[Layer], a: Tensor, is_transposed: bool, format: Format) -> Way:
    b = work.input(1)
    if format.packs_in_a_task:  # it converts both sides as it fetches them
        return matrices(work, Factor.of(a), _plain_image(b, is_transposed), format)
    columns = work.output.shape[-1]
    rounding_a, words = rounded_rows(a)
    image = Packed(packing.rounded_image(a.shape[-1], columns, is_transposed), b)
    product = matrices(work, Factor.of(words), Factor(image, (words.shape[-1], columns)), format)
    return Way(product.algorithm, [rounding_a, *product.steps])


def _or_rounded(work: Work[Layer], a: Tensor, is_transposed: bool) -> Way:
    """The product in float32, or in 16 bits where that is allowed and clearly faster."""
    plain = _in_float32(work, Factor.of(a), is_transposed)
    if not (work.options.rounding and work.layer.facts.trained_weights and _is_stored(work)):
        return plain
    ways = [plain, *[_in_16_bits(work, a, is_transposed, format) for format in roundings(a.shape[-1])]]
    return min(ways, key=lambda way: cycles_of(way) * (1 if way is plain else WORTH_ROUNDING))


@lowers(MatMul)
def matmul(work: Work[MatMul]) -> Way:
    a, b = work.given
    if a.rank < 2 or b.rank < 2:
        raise Declined("an operand is a vector")
    return _or_rounded(work, a, is_transposed=False)


def _scaled(product: Term, alpha: float, beta: float, *c: Term) -> Term:
    return product * alpha + c[0] * beta if c else product * alpha


@lowers(Gemm)
def gemm(work: Work[Gemm]) -> Way:
    if work.output.rank != 2:
        raise Declined("A is not a matrix")
    layer = work.layer
    a, c = work.input(0), work.optional(2)
    addends = [c.reshaped(padded(c.shape, 2, 1))] if c and layer.beta else []
    work = work.after(_scaled, *addends, constants=(layer.alpha, layer.beta))
    rows = work.output.shape[0]
    shape = rows, a.size // rows
    if layer.transA:
        return _in_float32(work, Factor(a, shape, transposed=True), bool(layer.transB))
    return _or_rounded(work, a.reshaped(shape), bool(layer.transB))
