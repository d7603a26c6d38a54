"""Einsum of two operands, as a MatMul between transposing copies."""

import math
from collections.abc import Sequence

from cvdnn_layers.cpu.copy import copying
from cvdnn_layers.cpu.products import matmul
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import NamedStep, Tensor, Way, temporary
from cvdnn_layers.cpu.views import View
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.matrix import Einsum, MatMul


@lowers(Einsum)
def einsum(work: Work[Einsum]) -> Way:
    """In "bqc,bchw->bqhw", b is the batch, q the rows, c the depth and hw the columns, and nothing need be copied."""
    *terms, result = work.layer.labels([x.rank for x in work.given], work.output.rank)
    takes_diagonal = any([len(set(term)) < len(term) for term in terms])
    if len(terms) != 2 or takes_diagonal or (set(terms[0]) ^ set(terms[1])) - set(result):
        raise Declined("it is not a product of two operands")
    sizes = dict(zip(terms[0], work.input(0).shape))
    if any([sizes.setdefault(label, size) != size for label, size in zip(terms[1], work.input(1).shape)]):
        raise Declined("its operands broadcast")
    factors = list(zip(work.given, terms))
    if result and result[-1] not in terms[1]:  # the columns come from the right factor
        factors.reverse()
    (left, a), (right, b) = factors
    batch = [label for label in result if label in a and label in b]
    rows = [label for label in result if label not in b]
    columns = [label for label in result if label not in a]
    depth = [label for label in a if label not in result]
    before, after = list[NamedStep](), list[NamedStep]()

    def as_matrices(tensor: Tensor, labels: Sequence[str], *groups: Sequence[str]) -> Tensor:
        """The tensor, or a temporary with its axes in this order. The copy between the two is noted."""
        order = [label for group in groups for label in group]
        shape = tuple([math.prod([sizes[label] for label in group]) for group in groups])
        if order == list(labels):
            return tensor.reshaped(shape)
        matrices = temporary(shape)
        in_order = View.of(tensor.shape).transposed([labels.index(label) for label in order])
        if tensor is work.output:
            after.append(copying(matrices, View.of(in_order.shape), tensor, in_order))
        else:
            before.append(copying(tensor, in_order, matrices))
        return matrices

    inputs = as_matrices(left, a, batch, rows, depth), as_matrices(right, b, batch, depth, columns)
    product = as_matrices(work.output, result, batch, rows, columns)
    return Way("gemm", [*before, *work.nested(matmul, MatMul({}), inputs, product), *after])
