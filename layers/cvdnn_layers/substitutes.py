"""Layers that only the optimizer makes, each in place of several of a model's.

Most have no reference of their own: where a back end declines one, the nodes that it stands for run.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, Layer, Shape, TensorSpec, create, error
from cvdnn_layers.expression import Primitives, Term, Values
from cvdnn_layers.ops.elementwise import Elementwise, broadcast
from cvdnn_layers.ops.matrix import MatMul
from cvdnn_layers.ops.movement import Transpose
from cvdnn_layers.ops.normalization import Softmax
from cvdnn_layers.ops.operands import check_floating, check_same_type
from cvdnn_layers.ops.quantized import INT32, IntegerProduct, saturated, saturating
from cvdnn_layers.ops.ufuncs import Function, Predicate

Member = tuple[Layer, tuple[int | None, ...]]  # a layer within another, and where its operands come from


class SmallComparison(Predicate):
    """Of whole numbers of any size with one below 2**24. Rounding to float32 moves none of them onto it, or past it."""

    type = "SmallComparison"
    op: str

    def untraceable(self, dtypes: Sequence[np.dtype], result: np.dtype) -> None:
        return None

    def trace(self, result: np.dtype, *operands: Values | None) -> Values:
        layer = create(self.op, {})
        assert isinstance(layer, Elementwise)
        return layer.trace(result, *operands)


class Standardize(Layer):
    """(x - mean) / sqrt(variance + epsilon) over some axes: a layer normalization that the file spells out."""

    type = "Standardize"
    axes: Shape
    epsilon: float
    takes_epilogue = True

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec(x.shape, x.dtype)]


class SmallPower(Elementwise):
    """Pow, with a stored exponent that a few multiplications serve."""

    type = "SmallPower"
    exponent: float
    EXPONENTS = 2, 3, 4, -1, -2

    def formula(self, m: Primitives, x: Values) -> Values:
        product = reduce(operator.mul, [x] * int(abs(self.exponent)))
        return product if self.exponent > 0 else 1 / product


class Atan2(Function):
    """The phase of x + iy, from y and x. ONNX has no such op: this stands for the form that PyTorch spells out."""

    type = "Atan2"
    function = np.arctan2


class AttentionForm(NamedTuple):
    transposes: tuple[Transpose | None, ...]  # of Q, K and V, which need not be made
    factors: int  # so many of the chain's first members had scaled Q or K, and must be single numbers
    softmax: Softmax
    zeroes_nan: bool  # a query whose keys are all masked gives zeros, as in PyTorch


class Attention(Layer):
    """Softmax(chain(Q @ K)) @ V.

    The chain is elementwise layers, Reshapes and Expands. Their operands index the inputs, Q @ K, and their results.
    """

    type = "FusedAttention"

    def __init__(self, form: AttentionForm, chain: Sequence[Member]) -> None:
        self.params = {}
        self.form = form
        self.chain = tuple(chain)
        self.value_inputs = [i for layer, operands in chain for j in layer.value_inputs if (i := operands[j])]
        layers = [layer and layer.signature for layer in (*form.transposes, form.softmax)]
        links = [(layer.signature, operands) for layer, operands in chain]
        self.signature = *layers, form.factors, form.zeroes_nan, *links

    def matrices(self, inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
        """Q, K and V, as they are multiplied."""
        return [transpose.infer(x)[0] if transpose else x for transpose, x in zip(self.form.transposes, inputs)]

    def scores(self, inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
        """Q @ K, and what each member makes of it."""
        specs = [*inputs, *MatMul({}).infer(*self.matrices(inputs)[:2])]
        for layer, operands in self.chain:
            specs += layer.infer(*[i if i is None else specs[i] for i in operands])
        return specs[len(inputs) :]

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        factors = [inputs[i] for _, (_, i) in self.chain[: self.form.factors] if i]
        q, k, v = self.matrices(inputs)
        if any([factor.size != 1 for factor in factors]) or (factors and min(q.rank, k.rank) < 2):
            raise error("a factor of Q or K is not one number, or they are not matrices")
        [shares] = self.form.softmax.infer(self.scores(inputs)[-1])
        return MatMul({}).infer(shares, v)


class BiasedProduct(Layer):
    """An int32 bias plus an integer `product`, cast to float32. Operands: the bias, and then the product's."""

    type = "BiasedProduct"
    takes_epilogue = True

    def __init__(self, integer: IntegerProduct) -> None:
        self.params = integer.params
        self.integer = integer
        self.signature = BiasedProduct, integer.signature

    def infer(self, bias: TensorSpec, *factors: TensorSpec) -> list[TensorSpec]:
        [y] = self.integer.infer(*factors)
        if bias.dtype != INT32 or broadcast([y.shape, bias.shape]) != y.shape:
            raise error(f"the bias is {bias.dtype} {bias.shape}, but must be int32 and broadcast to {y.shape}")
        return [TensorSpec(y.shape, FLOAT32)]

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        return self.integer.flops(inputs[1:], outputs)


class Dequantized(Layer):
    """`product` of two dequantized factors. Operands: each with its scale and zero point, and a float bias if any.

    The optimizer checks the scales.
    """

    type = "Dequantized"
    takes_epilogue = True

    def __init__(self, product: Layer) -> None:
        self.params = product.params
        self.product = product
        self.signature = Dequantized, product.signature

    def infer(self, *inputs: TensorSpec) -> Sequence[TensorSpec]:
        a, _, a_zero, b, _, b_zero, *biases = inputs
        check_same_type(a, a_zero)
        check_same_type(b, b_zero)
        return self.product.infer(TensorSpec(a.shape, FLOAT32), TensorSpec(b.shape, FLOAT32), *biases)

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        return self.product.flops([inputs[0], inputs[3]], outputs)


class Saturate(Elementwise):
    """QuantizeLinear to bytes, of values that count its steps already. Operands: those, and the zero point."""

    type = "Saturate"
    mixes_types = True

    def output_type(self, inputs: Sequence[TensorSpec]) -> np.dtype:
        check_floating(inputs[0])
        return inputs[1].dtype

    def untraceable(self, dtypes: Sequence[np.dtype], result: np.dtype) -> np.dtype | None:
        return None if dtypes[0] == FLOAT32 else dtypes[0]

    def trace(self, result: np.dtype, *operands: Values | None) -> Values:
        steps, zero = operands
        assert isinstance(steps, Term)
        return saturating(steps, zero, np.iinfo(result).min, np.iinfo(result).max)

    def reference(self, steps: Array, zero: Array) -> Array:
        return saturated(np.array(steps, FLOAT32), zero)


class MeanOfBytes(Layer):
    """A layer that averages, on bytes that it reads as floats."""

    type = "MeanOfBytes"

    def __init__(self, inner: Layer) -> None:
        self.params = inner.params
        self.inner = inner
        self.value_inputs = inner.value_inputs
        self.takes_epilogue = inner.takes_epilogue
        self.signature = MeanOfBytes, inner.signature

    def infer(self, x: TensorSpec, *others: TensorSpec | None) -> Sequence[TensorSpec]:
        return self.inner.infer(TensorSpec(x.shape, FLOAT32), *others)

    def reference(self, x: Array, *others: Array | None) -> list[Array]:
        return self.inner.evaluate(x.astype(FLOAT32), *others)


class Rescale(Elementwise):
    """DequantizeLinear with one scale, of steps that need not be whole. Its operands are the same."""

    type = "Rescale"
    mixes_types = True

    def aligned(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        return [shapes[0], (), ()]

    def output_type(self, inputs: Sequence[TensorSpec]) -> np.dtype:
        return FLOAT32

    def untraceable(self, dtypes: Sequence[np.dtype], result: np.dtype) -> None:
        return None

    def formula(self, m: Primitives, steps: Values, scale: Values, zero: Values) -> Values:
        return (steps - zero) * scale
