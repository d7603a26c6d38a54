"""Changing a tensor's type: casts, and linear quantization."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, Layer, Shape, TensorSpec, error, register
from cvdnn_layers.expression import TRACER, Primitives, Values, as_type
from cvdnn_layers.ops.elementwise import Elementwise
from cvdnn_layers.ops.operands import along, axis_index

TYPE_PARAMS = ("to", "dtype", "output_dtype", "output_datatype", "precision")  # the parameters that name a type
# The integers that are quantized to, with their ranges. The narrow ones come from ml_dtypes, which onnx brings.
_RANGES = {f"uint{bits}": (0, 2**bits - 1) for bits in (2, 4, 8, 16)}
_RANGES |= {f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (2, 4, 8, 16)}


def named_type(name: str) -> np.dtype:
    """NumPy knows bfloat16 and the narrower types only once ml_dtypes is imported, which is too slow to do always."""
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


class Retyping(Layer):
    """A layer whose result need not have an operand's type. Its parameters give types by their NumPy names."""

    def __init__(self, params: Mapping[str, object]) -> None:
        super().__init__(params)
        for key in TYPE_PARAMS:
            if isinstance(name := params.get(key), str):
                named_type(name)

    def result_type(self, *dtypes: np.dtype | None) -> np.dtype | None:
        """The result's type, from those of the operands. A type that is not known is None, on either side."""
        named = [name for key in TYPE_PARAMS if (name := getattr(self, key, None))]
        return check_castable(np.dtype(named[0])) if named else dtypes[0]

    def output(self, shape: Shape, *inputs: TensorSpec | Array | None) -> list[TensorSpec]:
        return [TensorSpec(shape, np.dtype(self.result_type(*[x if x is None else x.dtype for x in inputs])))]


def check_castable(dtype: np.dtype) -> np.dtype:
    if not (issubclass(dtype.type, np.bool | np.number) and dtype.kind in "biuf") and dtype.name != "bfloat16":
        name = "string" if dtype.kind == "O" else dtype.name
        raise error(f"the type {name} is not supported: only bool, integers of 8 to 64 bits and floats of 16 to 64")
    return dtype


@register("BitCast")
class BitCast(Retyping):
    to: str

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if check_castable(x.dtype).itemsize != np.dtype(self.to).itemsize:
            raise error(f"the input is {x.dtype} and to is {self.to}, but both must have the same number of bits")
        return self.output(x.shape)

    def reference(self, x: Array) -> Array:
        return x.view(np.uint8) != 0 if self.to == "bool" else x.view(self.to)  # a bool must be 0 or 1


@register("CastLike")
class CastLike(Retyping):
    def result_type(self, *dtypes: np.dtype | None) -> np.dtype | None:
        return None if dtypes[1] is None else check_castable(dtypes[1])

    def infer(self, x: TensorSpec, *like: TensorSpec) -> list[TensorSpec]:
        if x.dtype.kind == "O":
            check_castable(x.dtype)
        return self.output(x.shape, x, *like)

    def reference(self, x: Array, like: Array) -> Array:
        return x.astype(like.dtype, copy=False)

    def is_view(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
        return inputs[0].dtype == outputs[0].dtype


@register("Cast")
class Cast(CastLike, Elementwise):
    to: str
    mixes_types = True
    result_type = Retyping.result_type

    def reference(self, x: Array) -> Array:  # type: ignore[override]
        return x.astype(self.to, copy=False)

    def untraceable(self, dtypes: Sequence[np.dtype], result: np.dtype) -> np.dtype | None:
        """Loading a wide integer rounds it to float32, which is right only if that is what is asked for."""
        is_wide = dtypes[0] != FLOAT32 and dtypes[0].itemsize > 2
        return dtypes[0] if is_wide and result != FLOAT32 and result.kind != "b" else None

    def trace(self, result: np.dtype, *operands: Values | None) -> Values:
        assert operands[0] is not None
        return as_type(operands[0], result)


class Quantizing(Retyping, Elementwise):
    """Operands: the input, the scale and optionally the zero point: one of each, one per slice, or one per block."""

    axis: int = 1
    block_size: int = 0
    output_dtype: str | None = None
    mixes_types = True

    def __init__(self, params: Mapping[str, object]) -> None:
        super().__init__(params)
        self.has_formula = not self.block_size

    def aligned(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        x, scale, *zero = shapes
        spread = () if math.prod(scale) == 1 else scale + (1,) * (len(x) - 1 - self.axis % len(x))
        return [x, spread, spread] if zero else [x, spread]

    def untraceable(self, dtypes: Sequence[np.dtype], result: np.dtype) -> np.dtype | None:
        floats = [own for own in (*dtypes, result) if own.kind not in "iu" and own != FLOAT32]
        return dtypes[1] if dtypes[1] != FLOAT32 else floats[0] if floats else None

    def infer(self, x: TensorSpec, scale: TensorSpec, zero: TensorSpec | None = None) -> list[TensorSpec]:
        if zero and zero.shape != scale.shape and not zero.size == scale.size == 1:
            raise error(f"the zero point has shape {zero.shape}, but needs the scale's, {scale.shape}")
        if self.block_size < 0:
            raise error(f"block_size is {self.block_size}, but cannot be negative")
        if scale.size != 1:
            needed = [x.shape[axis_index(self.axis, x.rank)]]
            if self.block_size:
                needed = list(x.shape)
                needed[self.axis] = math.ceil(needed[self.axis] / self.block_size)
            if scale.shape != tuple(needed):
                raise error(f"the scale has shape {scale.shape}, but {x.shape} on axis {self.axis} needs {(*needed,)}")
        return self.output(x.shape, x, scale, zero)

    def spread(self, values: Array, x: Array) -> Array:
        """A scale or zero point, in a shape that broadcasts to x."""
        if values.size == 1:
            return values.reshape(())
        if self.block_size:
            return values.take(np.arange(x.shape[self.axis]) // self.block_size, self.axis)
        return along(values, self.axis % x.ndim, x.ndim)


@register("QuantizeLinear")
class QuantizeLinear(Quantizing):
    precision: str | None = None  # of the division; the scale's by default

    def result_type(self, *dtypes: np.dtype | None) -> np.dtype:
        zero = dtypes[2] if len(dtypes) > 2 else None
        dtype = np.dtype(self.output_dtype or "uint8") if zero is None else zero
        if self.output_dtype not in (None, dtype.name):
            raise error(f"output_dtype is {self.output_dtype}, but the zero point is {dtype}")
        if dtype.name not in _RANGES:
            raise error(f"quantizing to {dtype} is not supported, only to {', '.join(_RANGES)}")
        return dtype

    def untraceable(self, dtypes: Sequence[np.dtype], result: np.dtype) -> np.dtype | None:
        return super().untraceable([*dtypes, np.dtype(self.precision or FLOAT32)], result)

    def trace(self, result: np.dtype, *operands: Values | None) -> Values:
        x, scale, *zero = [own for own in operands if own is not None]
        (low, high), m = _RANGES[result.name], TRACER
        return m.minimum(m.maximum(sum(zero, m.rint(x / scale)), low), high)

    def reference(self, x: Array, scale: Array, zero: Array | None = None) -> Array:
        dtype = self.result_type(None, None, None if zero is None else zero.dtype)
        precision = np.dtype(self.precision or (np.float64 if scale.dtype.kind == "i" else scale.dtype))
        steps = np.rint(x.astype(precision, copy=False) / self.spread(scale, x).astype(precision)).astype(FLOAT32)
        if zero is not None:
            steps = steps + self.spread(zero, x).astype(FLOAT32)
        return np.asarray(np.clip(steps, *_RANGES[dtype.name])).astype(dtype)


@register("DequantizeLinear")
class DequantizeLinear(Quantizing):
    def result_type(self, *dtypes: np.dtype | None) -> np.dtype | None:
        return np.dtype(self.output_dtype) if self.output_dtype else dtypes[1]

    def formula(self, m: Primitives, x: Values, scale: Values, zero: Values | None = None) -> Values:
        return (x if zero is None else x - zero) * scale

    def reference(self, x: Array, scale: Array, zero: Array | None = None) -> Array:
        steps = x.astype(FLOAT32) if zero is None else x.astype(FLOAT32) - self.spread(zero, x).astype(FLOAT32)
        return np.asarray(steps * self.spread(scale, x).astype(FLOAT32), self.output_dtype or scale.dtype)
