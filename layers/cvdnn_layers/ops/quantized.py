"""Convolutions and matrix products of 8-bit integers. The sums are exact, and run through BLAS as floats."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, Layer, Shape, TensorSpec, error, register
from cvdnn_layers.expression import Term, Values
from cvdnn_layers.ops.convolution import Convolution
from cvdnn_layers.ops.matrix import MatMul
from cvdnn_layers.ops.operands import OptionalSpec, along, check_floating, check_same_type

INT32, UINT8 = np.dtype(np.int32), np.dtype(np.uint8)
MAX_EXACT_TERMS = 2**24 // 255**2  # float32 holds every sum of so many products; float64 holds 138 billion
MAX_INT32_TERMS = 2**31 // 255**2
MAX_INTEGER_TAPS = 64  # the native code that widens a kernel's bytes grows with its taps


def _check_bytes(name: str, x: TensorSpec) -> None:
    if x.dtype not in (np.int8, UINT8):
        raise error(f"{name} is {x.dtype}, but must be int8 or uint8")


def saturated(steps: Array, zero: Array) -> Array:
    """Steps from the zero point, rounded to its type. `steps` is overwritten."""
    np.rint(steps, out=steps)
    steps += zero.reshape(())
    return steps.clip(np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max, out=steps).astype(zero.dtype)


class IntegerProduct(Layer):
    """Operands: the two factors, and optionally their zero points. `product` is the same layer on floats."""

    product_type: ClassVar[type[Layer]]
    takes_epilogue = True

    def __init__(self, params: Mapping[str, object]) -> None:
        self.params = dict(params)
        self.product = self.product_type(params)

    def terms(self, b: Shape) -> int:
        """How many products make one sum."""
        raise NotImplementedError

    def layouts(self, side: int, x: Shape) -> dict[Shape, Shape]:
        """The shapes that a factor's scale or zero point may have, each with the one in which it broadcasts."""
        raise NotImplementedError

    def viewed(self, side: int, x: Shape, given: Shape) -> Shape:
        layouts = {given: ()} if math.prod(given) == 1 else self.layouts(side, x)
        if given not in layouts:
            options = "".join(f" or of shape {shape}" for shape in layouts)
            raise error(f"a scale or zero point has shape {given}, but for {x} it must be a single value{options}")
        return layouts[given]

    def infer(self, a: TensorSpec, b: TensorSpec, *zeros: OptionalSpec) -> list[TensorSpec]:
        [y] = self.product.infer(TensorSpec(a.shape, FLOAT32), TensorSpec(b.shape, FLOAT32))
        for side, (x, zero) in enumerate(zip((a, b), (*zeros, None, None))):
            _check_bytes("an operand", x)
            check_same_type(x, zero)
            self.viewed(side, x.shape, zero.shape if zero else ())
        return [TensorSpec(y.shape, INT32)]

    def reference(self, a: Array, b: Array, *zeros: Array | None) -> Array:
        exact = "float32" if self.terms(b.shape) <= MAX_EXACT_TERMS else "float64"
        factors = a.astype(exact), b.astype(exact)
        for side, (x, zero) in enumerate(zip(factors, zeros)):
            if zero is not None:
                x -= zero.reshape(self.viewed(side, x.shape, zero.shape))
        sums = self.product.reference(*factors)
        return (sums if self.terms(b.shape) <= MAX_INT32_TERMS else sums.astype(np.int64)).astype(INT32)  # it wraps

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        return self.product.flops(inputs, outputs)


@register("MatMulInteger")
class MatMulInteger(IntegerProduct):
    """A zero point may be per row of the first factor, and per column of the second."""

    product_type = MatMul

    def terms(self, b: Shape) -> int:
        return b[-2:][0]

    def layouts(self, side: int, x: Shape) -> dict[Shape, Shape]:
        if len(x) < 2:
            return {}
        matrix = (1, x[-1]) if side else (x[-2], 1)
        return {(x[side - 2],): matrix, matrix: matrix, x[:-2] + matrix: x[:-2] + matrix}


@register("ConvInteger")
class ConvInteger(IntegerProduct):
    """The weights' zero point may be per output channel. Padding stands for the input's zero point."""

    product_type = Convolution

    def terms(self, b: Shape) -> int:
        return math.prod(b[1:])

    def layouts(self, side: int, x: Shape) -> dict[Shape, Shape]:
        return {x[:1]: x[:1] + (1,) * (len(x) - 1)} if side else {}


class Requantizing(Layer):
    """Operands: each factor with its scale and zero point, the output's scale and zero point, and a bias if any."""

    integer_type: ClassVar[type[IntegerProduct]]
    takes_epilogue = True

    def __init__(self, params: Mapping[str, object]) -> None:
        self.params = dict(params)
        self.integer = self.integer_type(params)

    def rescale(self, a: Array, a_scale: Array, b: Array, b_scale: Array) -> Array:
        """The scale of the integer sums, in a shape that broadcasts to them."""
        raise NotImplementedError

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero, *biases = inputs
        [y] = self.integer.infer(a, b, a_zero, b_zero)
        check_floating(a_scale, b_scale, y_scale)
        _check_bytes("the output's zero point", y_zero)
        self.integer.viewed(0, a.shape, a_scale.shape)
        self.integer.viewed(1, b.shape, b_scale.shape)
        if y_scale.size != 1 or y_zero.size != 1:
            raise error(f"the output's scale is {y_scale.shape} and its zero point {y_zero.shape}: need single values")
        for bias in filter(None, biases):
            if bias.dtype != INT32 or bias.shape != y.shape[1:2]:
                raise error(f"the bias is {bias.dtype} {bias.shape}, but must be int32 {y.shape[1:2]}")
        return [TensorSpec(y.shape, y_zero.dtype)]

    def reference(self, *inputs: Array) -> Array:
        a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero, *biases = inputs
        sums = self.integer.reference(a, b, a_zero, b_zero)
        for bias in biases:
            sums += along(bias, 1, sums.ndim)
        steps = sums.astype(FLOAT32)
        scale = self.rescale(a, a_scale.astype(FLOAT32), b, b_scale.astype(FLOAT32))
        steps *= scale / y_scale.astype(FLOAT32).reshape(())
        return saturated(steps, y_zero)

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        return self.integer.flops([inputs[0], inputs[3]], outputs)


@register("QLinearMatMul")
class QLinearMatMul(Requantizing):
    integer_type = MatMulInteger

    def rescale(self, a: Array, a_scale: Array, b: Array, b_scale: Array) -> Array:
        rows = a_scale.reshape(self.integer.viewed(0, a.shape, a_scale.shape))
        scale = rows * b_scale.reshape(self.integer.viewed(1, b.shape, b_scale.shape))
        return scale.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)) if scale.ndim else scale


@register("QLinearConv")
class QLinearConv(Requantizing):
    integer_type = ConvInteger

    def rescale(self, a: Array, a_scale: Array, b: Array, b_scale: Array) -> Array:
        return a_scale.reshape(()) * along(b_scale.ravel(), 1, a.ndim)


def saturating(steps: Term, zero: Values | None, low: float, high: float) -> Term:
    """The formula of `saturated`."""
    return Term("minimum", Term("maximum", Term("add", zero, Term("rint", steps)), low), high)


@register("DynamicQuantizeLinear")
class DynamicQuantizeLinear(Layer):
    """Results: uint8 values that span the input's range and 0, their scale, and their zero point."""

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_floating(x)
        return [TensorSpec(x.shape, UINT8), TensorSpec((), FLOAT32), TensorSpec((), UINT8)]

    def reference(self, x: Array) -> list[Array]:
        low, high = np.float32(x.min(initial=0)), np.float32(x.max(initial=0))
        scale = np.array((high - low) / 255 or 1, FLOAT32)
        zero = np.array(np.rint(-low / scale).clip(0, 255), UINT8)
        return [saturated(np.asarray(x / scale), zero), scale, zero]
