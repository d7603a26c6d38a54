"""Changing a tensor's type: casts, and linear quantization."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, Layer, Shape, TensorSpec, error, register
from cvdnn_layers.expression import TRACER, Primitives, Values, as_type
from cvdnn_layers.ops.elementwise import Elementwise
from cvdnn_layers.ops.operands import Flag, along, axis_index

TYPE_PARAMS = ("to", "dtype", "output_dtype", "output_datatype", "precision")  # the parameters that name a type
# The integers that are quantized to, with their ranges. The narrow ones come from ml_dtypes, which onnx brings.
_RANGES = {f"uint{bits}": (0, 2**bits - 1) for bits in (2, 4, 8, 16)}
_RANGES |= {f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (2, 4, 8, 16)}
# The floats of 8 bits or fewer, with their largest values. Those of 4 and 6 bits have no NaN or Inf, so they saturate.
_SMALL_FLOATS = {
    "float8_e4m3fn": 448.0,
    "float8_e4m3fnuz": 240.0,
    "float8_e5m2": 57344.0,
    "float8_e5m2fnuz": 57344.0,
    "float6_e2m3fn": 7.5,
    "float6_e3m2fn": 28.0,
    "float4_e2m1fn": 6.0,
}
FEW_BITS = (*_SMALL_FLOATS, "int2", "uint2", "int4", "uint4")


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
    is_numpys = issubclass(dtype.type, np.bool | np.number) and dtype.kind in "biuf"
    if not is_numpys and dtype.name != "bfloat16":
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


def _to_small_float(x: Array, dtype: np.dtype, saturate: int) -> Array:
    """Without `saturate`, what is too large for 8 bits becomes Inf, or NaN in a type that has no Inf."""
    if saturate or not dtype.name.startswith("float8"):
        x = np.clip(x, -_SMALL_FLOATS[dtype.name], _SMALL_FLOATS[dtype.name])
    return np.asarray(x).astype(dtype)


@register("CastToFewBits")
class CastToFewBits(Retyping):
    """A Cast to a type that only stores numbers, such as float8 or int4. No kernel computes in those."""

    to: Annotated[str, FEW_BITS]
    saturate: Flag = 1

    def result_type(self, *dtypes: np.dtype | None) -> np.dtype:
        return named_type(self.to)

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if x.dtype.kind == "O":
            check_castable(x.dtype)
        return self.output(x.shape)

    def reference(self, x: Array) -> Array:
        if self.to in _SMALL_FLOATS:
            return _to_small_float(
                x if x.dtype == np.float64 else x.astype(FLOAT32), named_type(self.to), self.saturate
            )
        return x.astype(np.int64).astype(self.to)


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
        floats = [dtype for dtype in (*dtypes, result) if dtype.kind not in "iu" and dtype != FLOAT32]
        if dtypes[1] != FLOAT32:  # the scale
            return dtypes[1]
        return floats[0] if floats else None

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
    saturate: Flag = 1  # for float8; the other types always do

    def result_type(self, *dtypes: np.dtype | None) -> np.dtype:
        zero = dtypes[2] if len(dtypes) > 2 else None
        dtype = np.dtype(self.output_dtype or "uint8") if zero is None else zero
        if self.output_dtype not in (None, dtype.name):
            raise error(f"output_dtype is {self.output_dtype}, but the zero point is {dtype}")
        if dtype.name not in (targets := [*_RANGES, *_SMALL_FLOATS]):
            raise error(f"quantizing to {dtype} is not supported, only to {', '.join(targets)}")
        return dtype

    def untraceable(self, dtypes: Sequence[np.dtype], result: np.dtype) -> np.dtype | None:
        return super().untraceable([*dtypes, np.dtype(self.precision or FLOAT32)], result)

    def trace(self, result: np.dtype, *operands: Values | None) -> Values:
        x, scale, *zero = [operand for operand in operands if operand is not None]
        low, high = _RANGES[result.name]
        steps = sum(zero, TRACER.rint(x / scale))
        return TRACER.minimum(TRACER.maximum(steps, low), high)

    def reference(self, x: Array, scale: Array, zero: Array | None = None) -> Array:
        dtype = self.result_type(None, None, None if zero is None else zero.dtype)
        precision = np.dtype(self.precision or (np.float64 if scale.dtype.kind == "i" else scale.dtype))
        steps = x.astype(precision, copy=False) / self.spread(scale, x).astype(precision)
        steps = (np.rint(steps) if dtype.name in _RANGES else steps).astype(FLOAT32)
        if zero is not None:
            steps = steps + self.spread(zero, x).astype(FLOAT32)
        if dtype.name in _SMALL_FLOATS:
            return _to_small_float(steps, dtype, self.saturate)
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
