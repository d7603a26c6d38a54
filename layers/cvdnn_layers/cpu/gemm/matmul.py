"""MatMul and Gemm: A is the GEMM's weights, and B its image."""

import math

from cvdnn_layers.base import Layer, Shape
from cvdnn_layers.cpu.epilogue import Ending
from cvdnn_layers.cpu.gemm import packing, rounding
from cvdnn_layers.cpu.gemm.algorithm import SUFFIXES
from cvdnn_layers.cpu.gemm.arguments import GemmShape, launch_matrices
from cvdnn_layers.cpu.gemm.choice import WORTH_ROUNDING, roundings
from cvdnn_layers.cpu.gemm.convolution import cycles_of
from cvdnn_layers.cpu.gemm.microkernel import PANEL
from cvdnn_layers.cpu.gemm.task import Element, InputStrides, WeightStrides
from cvdnn_layers.cpu.launch import Tensors, step
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.views import merge_axes, padded, strides_of
from cvdnn_layers.expression import Term
from cvdnn_layers.lowering import AS_IT_IS, Declined, Lowering, Packer
from cvdnn_layers.ops.matrix import Gemm, MatMul

# With so few rows, fetching a stored B of this size takes longer than multiplying, unless it is packed.
FEW_ROWS, MANY_WEIGHTS = 64, 1 << 17


def matrices(
    work: Work[Layer],
    a: Shape,
    b: Shape,
    a_strides: Shape,
    image: Packer | None = None,
    element: Element = Element.FLOAT32,
    pairs: int = 0,
    in_panels: bool = False,
) -> Lowering:
    """Leading axes become the batch and the groups. In words, A is the first temporary, and B of bytes the second."""
    rank = max(len(a), len(b))
    a, b = tuple(padded(a, rank, 1)), tuple(padded(b, rank, 1))
    leading, (rows, depth), columns = list(map(max, a[:-2], b[:-2])), a[-2:], b[-1]
    views = [[*strides_of(b)[:-2], 0, 1], [*strides_of(a)[:-2], a_strides[0] * (rows > 1), 0]]
    views += [list(strides_of(shape)) for _, shape in work.epilogue.operands]
    sizes, found = merge_axes([*leading, rows], [own[:-1] for own in views])
    if rows == 1 and not (sizes and found[0][-1] == 0):  # the last axis is a batch of B's, and no rows
        sizes, found = [*sizes, 1], [[*own, 0] for own in found]
    if len(sizes) > 3:
        raise Declined("its leading axes broadcast in more than two ways")
    (batch, groups, rows), (of_b, of_a, *others) = padded(sizes, 3, 1), [padded(own, 3, 0) for own in found]
    strides = [[*own, 0, 0, whole[-1]] for own, whole in zip(others, views[2:])]
    shape = GemmShape(
        batch,
        groups,
        channels=depth,
        outputs=rows,
        sizes=(1, 1, columns),
        outs=(1, 1, columns),
        x=InputStrides(n=of_b[0], group=of_b[1], channel=PANEL if in_panels else columns),
        weights=WeightStrides(n=of_a[0], group=of_a[1], row=of_a[2], column=a_strides[1]),
        ending=Ending.of(work, strides),
        strides=strides,
        element=element,
        pairs=pairs,
        in_panels=in_panels,
    )
    in_words = element not in (Element.FLOAT32, Element.SPLIT)
    x, weights = work.temporary(1) if element.is_exact else 1, work.temporary() if in_words else 0
    tensors = Tensors(x, work.result(), weights, epilogue=work.epilogue.indices)
    last = step(launch_matrices(shape, work.options), tensors, 1 if image else None, image or AS_IT_IS)
    return Lowering("gemm" + SUFFIXES[element], [last])


def _is_stored(work: Work[Layer]) -> bool:
    """Whether B is one matrix of trained weights, which may be packed."""
    return work.layer.roundable and work.input(1).rank == 2


def _in_float32(work: Work[Layer], a: Shape, a_strides: Shape, is_transposed: bool) -> Lowering:
    b = work.input(1)
    shape = b.shape[::-1] if is_transposed else b.shape
    if _is_stored(work) and b.size >= MANY_WEIGHTS and shape[1] >= PANEL and math.prod(a[:-1]) <= FEW_ROWS:
        return matrices(work, a, shape, a_strides, packing.panels(shape[0], shape[1], is_transposed), in_panels=True)
    return matrices(work, a, shape, a_strides, packing.transposed(b) if is_transposed else None)


def _in_16_bits(work: Work[Layer], a: Shape, is_transposed: bool, element: Element) -> Lowering:
    columns = work.output.shape[-1]
    if element == Element.SPLIT:  # a task splits both sides as it fetches them
        image = packing.transposed(work.input(1)) if is_transposed else None
        return matrices(work, a, (a[-1], columns), (a[-1], 1), image, element)
    first, rows = rounding.by_rows(Tensors(x=0, y=work.temporary()), math.prod(a[:-1]), a[-1])
    words, image = rows.shape[1], packing.rounded_image(a[-1], columns, is_transposed)
    found = matrices(work, (*a[:-1], words), (words, columns), (words, 1), image, element)
    return Lowering(found.algorithm, [first, *found.steps], [rows])


def _or_rounded(work: Work[Layer], plain: Lowering, a: Shape, is_transposed: bool) -> Lowering:
    """The product in 16 bits, where that is allowed and clearly faster."""
    if not work.options.rounding or not _is_stored(work):
        return plain
    ways = [plain, *[_in_16_bits(work, a, is_transposed, element) for element in roundings(a[-1])]]
    return min(ways, key=lambda way: cycles_of(way) * (1 if way is plain else WORTH_ROUNDING))


@lowers(MatMul)
def matmul(work: Work[MatMul]) -> Lowering:
    a, b = work.input(0).shape, work.input(1).shape
    if len(a) < 2 or len(b) < 2:
        raise Declined("an operand is a vector")
    return _or_rounded(work, _in_float32(work, a, (a[-1], 1), is_transposed=False), a, is_transposed=False)


def _scaled(product: Term, alpha: float, beta: float, *c: Term) -> Term:
    return product * alpha + c[0] * beta if c else product * alpha


@lowers(Gemm)
def gemm(work: Work[Gemm]) -> Lowering:
    if work.output.rank != 2:
        raise Declined("A is not a matrix")
    layer, c, rows = work.layer, work.optional(2), work.output.shape[0]
    addend = [(2, tuple(padded(c.shape, 2, 1)))] if c and layer.beta else []
    work = work._replace(epilogue=work.epilogue.after(_scaled, *addend, constants=(layer.alpha, layer.beta)))
    depth = work.input().size // rows
    plain = _in_float32(work, (rows, depth), (1, rows) if layer.transA else (depth, 1), bool(layer.transB))
    return plain if layer.transA else _or_rounded(work, plain, (rows, depth), bool(layer.transB))
