"""Matrix products."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cvdnn_layers.base import Array, Layer, TensorSpec, error, register
from cvdnn_layers.ops.elementwise import broadcast
from cvdnn_layers.ops.operands import check_floating, check_same_type, specs_of, widened
from cvdnn_layers.ops.summation import MAX_BLAS_TERMS, accumulator, matmul, total


@register("MatMul")
class MatMul(Layer):
    """NumPy's matmul: leading axes broadcast, and an operand of rank 1 is a vector."""

    takes_epilogue = True

    def infer(self, a: TensorSpec, b: TensorSpec) -> list[TensorSpec]:
        check_same_type(a, b)
        if not a.shape or not b.shape or a.shape[-1] != b.shape[-2:][0]:
            raise error(
                f"the operands have shapes {a.shape} and {b.shape}, but the first's columns must be the second's rows"
            )
        columns = b.shape[-1:] if b.rank > 1 else ()
        return [TensorSpec(broadcast([a.shape[:-2], b.shape[:-2]]) + a.shape[-2:-1] + columns, a.dtype)]

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(matmul(widened(a), widened(b)), a.dtype)

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        return 2 * outputs[0].size * inputs[0].shape[-1]


@register("Gemm")
class Gemm(Layer):
    """`alpha * A @ B + beta * C`, where A and B may be stored transposed, and C is optional and broadcasts.

    B is a matrix. Since opset 29, A may be a vector or a stack of matrices too.
    """

    alpha: float = 1.0
    beta: float = 1.0
    transA: int = 0
    transB: int = 0
    takes_epilogue = True

    def infer(self, a: TensorSpec, b: TensorSpec, c: TensorSpec | None = None) -> list[TensorSpec]:
        check_same_type(a, b, c)
        left = a.shape[:-2] + a.shape[-2:][::-1] if self.transA else a.shape
        right = b.shape[::-1] if self.transB else b.shape
        if len(right) != 2 or left[-1:] != right[:1]:
            raise error(
                f"A has shape {a.shape} and B {b.shape}, with transA {self.transA} and transB {self.transB}, "
                "but B must be a matrix with a row for each of A's columns"
            )
        shape = left[:-1] + right[1:]
        if c and broadcast([shape, c.shape]) != shape:
            raise error(f"C has shape {c.shape}, but must broadcast to the product's {shape}")
        return [TensorSpec(shape, a.dtype)]

    def reference(self, a: Array, b: Array, c: Array | None = None) -> Array:
        y = matmul(widened(a.mT if self.transA and a.ndim > 1 else a), widened(b.T if self.transB else b))
        if self.alpha != 1:  # a factor of 1.0 would turn integers into floats
            y = y * self.alpha
        if c is not None and self.beta:
            y = y + (c if self.beta == 1 else widened(c) * self.beta)
        return y.astype(a.dtype, copy=False)

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        return 2 * inputs[0].size * outputs[0].shape[-1]


@register("Det")
class Det(Layer):
    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_floating(x)
        if x.rank < 2 or x.shape[-1] != x.shape[-2]:
            raise error(f"the input has shape {x.shape}, but must be square matrices")
        return [TensorSpec(x.shape[:-2], x.dtype)]

    def reference(self, x: Array) -> Array:
        return np.asarray(np.linalg.det(widened(x)), x.dtype)


_TERM = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
_PAIRWISE: Any = "greedy", 2**27  # with room for partial products; without it NumPy falls back on one slow loop


@register("Einsum")
class Einsum(Layer):
    equation: str

    def __init__(self, params: Mapping[str, object]) -> None:
        super().__init__(params)
        text = self.equation.replace(" ", "")
        if not re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", text):
            raise error(f"equation is {self.equation!r}, but must look like '...ij,jk->...ik'")
        given, arrow, result = text.replace("...", ".").partition("->")  # "." stands for the broadcast axes
        once = sorted(label for label in set(given) - set(",.") if given.count(label) == 1)
        self._terms = given.split(",")
        self._result = result if arrow else "." + "".join(once)
        if len(set(result)) < len(result) or set(result) - set(given + "."):
            raise error(f"equation is {self.equation!r}, but the result's labels must be distinct ones of the operands")

    def labels(self, ranks: Sequence[int], result_rank: int) -> list[list[str]]:
        """One for each axis of each operand, and then of the result. Broadcast axes are numbered from the right."""

        def spelled(term: str, rank: int) -> list[str]:
            before, dots, after = term.partition(".")
            broadcast_axes = rank - len(before + after) if dots else 0
            return [*before, *map(str, range(broadcast_axes, 0, -1)), *after]

        return list(map(spelled, [*self._terms, self._result], [*ranks, result_rank]))

    def _sizes(self, inputs: Sequence[TensorSpec]) -> dict[str, int]:
        """Of each label."""
        if len(inputs) != len(self._terms):
            raise error(f"equation is {self.equation!r}, but there are {len(inputs)} operands")
        sizes: dict[str, int] = {}
        for labels, spec in zip(self.labels([x.rank for x in inputs], 0), inputs):
            by_label = dict(zip(labels, spec.shape))
            if tuple(map(by_label.get, labels)) != spec.shape:
                raise error(f"equation is {self.equation!r}, which does not fit an operand of shape {spec.shape}")
            sizes |= {label: broadcast([(sizes.get(label, 1),), (size,)])[0] for label, size in by_label.items()}
        return sizes

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        check_same_type(*inputs)
        sizes = self._sizes(inputs)
        rank = len(self._result.replace(".", "")) + sum(map(str.isdigit, sizes))
        result = self.labels([x.rank for x in inputs], rank)[-1]
        return [TensorSpec(tuple([sizes[label] for label in result]), inputs[0].dtype)]

    def reference(self, *inputs: Array) -> Array:
        # NumPy never sums over the broadcast axes by itself.
        result = self._result if "." in self._result else "." + self._result
        equation = f"{','.join(self._terms)}->{result}".replace(".", "...")
        sizes = self._sizes(specs_of(*inputs))
        terms = math.prod([n for label, n in sizes.items() if ("." if label.isdigit() else label) not in self._result])
        if len(inputs) == 1:  # it converts as it goes
            y = np.einsum(equation, inputs[0], dtype=accumulator(inputs[0].dtype, terms))
        else:
            wide = accumulator(inputs[0].dtype, terms if terms > MAX_BLAS_TERMS else 1)
            y = np.einsum(equation, *[x.astype(wide, copy=False) for x in inputs], optimize=_PAIRWISE)
        if "." not in self._result and (leading := tuple(range(y.ndim - len(self._result)))):
            y = total(y, leading).squeeze(leading)
        return np.asarray(y).astype(inputs[0].dtype, copy=False)

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        return len(inputs) * math.prod(self._sizes(inputs).values())
