"""MatMul and Gemm where B is not one stored matrix: A is the GEMM's weights, and B its image."""

from typing import NamedTuple

from cvdnn_layers.base import Layer, Shape
from cvdnn_layers.cpu.copy import transposing
from cvdnn_layers.cpu.dots import MAX_QUERIES, dot_products
from cvdnn_layers.cpu.epilogue import Ending
from cvdnn_layers.cpu.formats.base import Format
from cvdnn_layers.cpu.formats.float32 import FLOATS
from cvdnn_layers.cpu.gemm.arguments import GemmShape, launch_matrices
from cvdnn_layers.cpu.gemm.task import InputStrides, WeightStrides
from cvdnn_layers.cpu.launch import Tensors
from cvdnn_layers.cpu.registry import Work
from cvdnn_layers.cpu.small_matrices import are_small, multiplying_small
from cvdnn_layers.cpu.tensors import Packed, Tensor, Way, step, temporary
from cvdnn_layers.cpu.views import merge_axes, padded, strides_of
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.lowering import Declined


class Factor(NamedTuple):
    """A stack of matrices, as the GEMM multiplies it."""

    tensor: Tensor | Packed
    shape: Shape
    transposed: bool = False  # in memory. Only the left factor may be.

    @classmethod
    def of(cls, tensor: Tensor) -> "Factor":
        return cls(tensor, tensor.shape)


def matrices(work: Work[Layer], left: Factor, right: Factor, format: Format = FLOATS, corrections: int = 0) -> Way:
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
        x=InputStrides(n=of_b[0], group=of_b[1], channel=columns),
        weights=WeightStrides(n=of_a[0], group=of_a[1], row=of_a[2], column=column_stride),
        ending=Ending.of(work, strides),
        strides=strides,
        format=format,
        corrections=corrections,
    )
    tensors = Tensors(x=right.tensor, y=work.output, weights=left.tensor, epilogue=work.epilogue.operands)
    return Way("gemm" + format.suffix, [step(launch_matrices(shape, work.options), tensors)])


def _with_one_row(shape: Shape) -> Shape:
    return *shape[:-1], 1, shape[-1]


def of_floats(work: Work[Layer], a: Tensor, b: Tensor, transposes_a: bool = False, transposes_b: bool = False) -> Way:
    if b.rank == 1 or b.shape[1:] == (1,) and b.size >= LANES and not (transposes_a or transposes_b):
        return dot_products(work, b, a)
    if a.rank == 1:
        y = work.output.reshaped(_with_one_row(work.output.shape))
        work = work._replace(outputs=[y], epilogue=work.epilogue.viewed(_with_one_row))
        return of_floats(work, a.reshaped((1, a.size)), b, transposes_b=transposes_b)
    if transposes_b and not transposes_a and a.size <= MAX_QUERIES * a.shape[-1]:
        return dot_products(work, a, b)
    if not (transposes_a or transposes_b) and are_small(a, b):
        return multiplying_small(work, a, b)
    if transposes_a and a.rank > 2:
        raise Declined("its transposed A is not a matrix")
    left = Factor(a, a.shape[::-1], transposed=True) if transposes_a else Factor.of(a)
    if not transposes_b:
        return matrices(work, left, Factor.of(b))
    turned = temporary(b.shape[::-1])
    product = matrices(work, left, Factor.of(turned))
    return Way(product.algorithm, [transposing(b, turned), *product.steps])
