"""MatMul and Gemm."""

from __future__ import annotations

from typing import Any

from cvdnn_layers.base import Shape
from cvdnn_layers.cpu.gemm import Product, launch_matrices, transposition
from cvdnn_layers.cpu.launch import Work, indices_of, merge_axes, padded, strides_of
from cvdnn_layers.fused import Epilogue
from cvdnn_layers.lowering import Lowering, Packed, Step


def _matrices(
    work: Work, a: Shape, b: Shape, a_strides: Shape, image: int | Packed, epilogue: Epilogue
) -> Lowering | None:
    """A is the tile's weights and B its image. Leading axes become the batch and the groups."""
    rank = max(len(a), len(b))
    a, b = tuple(padded(a, rank, 1)), tuple(padded(b, rank, 1))
    leading, (rows, depth), columns = list(map(max, a[:-2], b[:-2])), a[-2:], b[-1]
    views = [[*strides_of(b)[:-2], 0, 1], [*strides_of(a)[:-2], a_strides[0] * (rows > 1), 0]]
    views += [list(strides_of(shape)) for _, shape in epilogue.operands]
    sizes, found = merge_axes([*leading, rows], [own[:-1] for own in views])
    if rows == 1 and not (sizes and found[0][-1] == 0):  # the last axis is a batch of B's, and no rows
        sizes, found = [*sizes, 1], [[*own, 0] for own in found]
    if len(sizes) > 3:
        return None
    (batch, groups, rows), found = padded(sizes, 3, 1), [padded(own, 3) for own in found]
    strides = [[*own, 0, 0, whole[-1]] for own, whole in zip(found[2:], views[2:])]
    shape = 1, 1, columns
    p = Product(
        batch,
        groups,
        depth,
        rows,
        shape,
        shape,
        (*found[0][:2], columns),
        (*found[1], a_strides[1]),
        epilogue.expression,
        strides,
    )
    return Lowering("gemm", [Step(launch_matrices(work.chooser, p), (image, 0, work.result, *indices_of(epilogue)))])


def matmul(work: Work) -> Lowering | None:
    a, b = (spec.shape for spec in work.inputs)
    return _matrices(work, a, b, (a[-1], 1), 1, work.epilogue) if len(a) > 1 and len(b) > 1 else None


def _scaled(m: Any, product: Any, *rest: Any) -> Any:
    *c, alpha, beta = rest
    return product * alpha + c[0] * beta if c else product * alpha


def gemm(work: Work) -> Lowering | None:
    if work.output.rank != 2:
        return None
    layer, (a, b, c, *_), (rows, columns) = work.head, work.given, work.output.shape
    addend = [(2, tuple(padded(c.shape, 2, 1)))] if c and layer.beta else []
    epilogue = work.epilogue.after(_scaled, *addend, constants=(layer.alpha, layer.beta))
    depth, image = a.size // rows, transposition(1, b) if layer.transB else 1
    return _matrices(work, (rows, depth), (depth, columns), (1, rows) if layer.transA else (depth, 1), image, epilogue)
