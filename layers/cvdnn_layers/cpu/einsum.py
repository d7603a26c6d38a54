"""Einsum of two operands, as a MatMul between transposing copies."""

import math
from collections.abc import Sequence

from cvdnn_layers.base import FLOAT32, TensorSpec
from cvdnn_layers.cpu.copy import Move, copies
from cvdnn_layers.cpu.gemm.matmul import matmul
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.views import View
from cvdnn_layers.lowering import Declined, Lowering
from cvdnn_layers.ops.matrix import Einsum, MatMul


@lowers(Einsum)
def einsum(work: Work[Einsum]) -> Lowering:
    """In "bqc,bchw->bqhw", b is the batch, q the rows, c the depth and hw the columns, and nothing need be copied."""
    *terms, result = work.layer.labels([x.rank for x in work.given], work.output.rank)
    takes_diagonal = any([len(set(own)) < len(own) for own in terms])
    if len(terms) != 2 or takes_diagonal or (set(terms[0]) ^ set(terms[1])) - set(result):
        raise Declined("it is not a product of two operands")
    sizes = dict(zip(terms[0], work.input(0).shape))
    if any([sizes.setdefault(label, size) != size for label, size in zip(terms[1], work.input(1).shape)]):
        raise Declined("its operands broadcast")
    left, right = (1, 0) if result and result[-1] not in terms[1] else (0, 1)
    a, b = terms[left], terms[right]
    batch, depth = [x for x in result if x in a and x in b], [x for x in a if x not in result]
    rows, columns = [x for x in result if x not in b], [x for x in result if x not in a]
    temporaries, moves = list[TensorSpec](), list[Move]()

    def as_matrices(number: int, labels: Sequence[str], *groups: Sequence[str]) -> tuple[int, TensorSpec]:
        """The tensor, or a temporary with its axes in this order. A move between the two is noted."""
        order = [label for group in groups for label in group]
        spec = TensorSpec(tuple([math.prod([sizes[label] for label in group]) for group in groups]), FLOAT32)
        if order == list(labels):
            return number, spec
        own, other = View.of([sizes[label] for label in labels]), work.temporary(len(temporaries))
        source, target = own.transposed([labels.index(label) for label in order]), View.of([sizes[x] for x in order])
        temporaries.append(spec)
        is_result = number == work.result()
        moves.append(Move(other, target, number, source) if is_result else Move(number, source, other, target))
        return other, spec

    first, a_spec = as_matrices(left, a, batch, rows, depth)
    second, b_spec = as_matrices(right, b, batch, depth, columns)
    product, y_spec = as_matrices(work.result(), result, batch, rows, columns)
    steps = list(copies(FLOAT32, moves).steps)
    before = len(steps) - (product != work.result())
    steps[before:before] = work.nested(matmul, MatMul({}), [a_spec, b_spec], y_spec, [first, second, product])
    return Lowering("gemm", steps, temporaries)
