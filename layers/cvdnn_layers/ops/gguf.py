"""DequantizePacked: GGUF's block formats. A block is a few fields of bytes. Every array has a row per block."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Annotated, Literal, NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, Shape, TensorSpec, error, register
from cvdnn_layers.ops.casting import Retyping
from cvdnn_layers.ops.summation import blocks

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], FLOAT32)
_DOUBLED_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], FLOAT32)


def _read(field: Array, dtype: str = "<f2") -> Array:
    return np.ascontiguousarray(field).view(dtype).astype(FLOAT32)


def _bits(field: Array, width: int, run: int) -> Array:
    """Each run of bytes gives its lowest bits first. With width 4 and run 2, the bytes 0x21, 0x43 give 1, 3, 2, 4."""
    shifted = field.reshape(len(field), -1, 1, run) >> np.arange(0, 8, width, dtype=np.int16)[:, None]
    return (shifted & (2**width - 1)).reshape(len(field), -1)


def _five_bits(h: Array, q: Array) -> Array:
    return _bits(q, 4, 16) | _bits(h, 1, 1) << 4


class BlockFormat(NamedTuple):
    elements: int
    fields: Shape  # their sizes in bytes
    decode: Callable[..., Array]  # d is the scale, m the minimum, q the quants, h their high bits


_FORMATS = {
    "gguf:q1_0": BlockFormat(128, (2, 16), lambda d, q: _read(d) * (2 * _bits(q, 1, 1) - 1)),
    "gguf:q2_0": BlockFormat(64, (2, 16), lambda d, q: _read(d) * (_bits(q, 2, 1) - 1)),
    "gguf:q4_0": BlockFormat(32, (2, 16), lambda d, q: _read(d) * (_bits(q, 4, 16) - 8)),
    "gguf:q4_1": BlockFormat(32, (2, 2, 16), lambda d, m, q: _read(d) * _bits(q, 4, 16) + _read(m)),
    "gguf:q5_0": BlockFormat(32, (2, 4, 16), lambda d, h, q: _read(d) * (_five_bits(h, q) - 16)),
    "gguf:q5_1": BlockFormat(32, (2, 2, 4, 16), lambda d, m, h, q: _read(d) * _five_bits(h, q) + _read(m)),
    "gguf:q8_0": BlockFormat(32, (2, 32), lambda d, q: _read(d) * _read(q, "i1")),
    "gguf:q8_1": BlockFormat(32, (2, 2, 32), lambda d, _, q: _read(d) * _read(q, "i1")),
    "gguf:iq4_nl": BlockFormat(32, (2, 16), lambda d, q: _read(d) * _NONLINEAR[_bits(q, 4, 16)]),
    "gguf:mxfp4": BlockFormat(32, (1, 16), lambda e, q: np.ldexp(_DOUBLED_FP4[_bits(q, 4, 16)], e.astype("i") - 128)),
}


@register("DequantizePacked")
class DequantizePacked(Retyping):
    format: Annotated[str, _FORMATS]
    shape: Sequence[int]
    output_dtype: Literal["float16", "bfloat16", "float32", "float64"] = "float32"

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        elements, fields, _ = _FORMATS[self.format]
        if not self.shape or min(self.shape) < 0 or self.shape[-1] % elements:
            raise error(f"shape is {list(self.shape)}, but must be sizes that end in a multiple of {elements}")
        needed = (math.prod(self.shape) // elements * sum(fields),)
        if x.shape != needed or x.dtype != np.uint8:
            raise error(f"the input is {x.dtype} {x.shape}, but shape {list(self.shape)} needs uint8 {needed}")
        return self.output(tuple(self.shape))

    def reference(self, x: Array) -> Array:
        elements, fields, decode = _FORMATS[self.format]
        rows = x.reshape(-1, sum(fields))
        y = np.empty((len(rows), elements), self.output_dtype)
        for some in blocks(len(rows), elements):
            y[some] = decode(*np.split(rows[some], list(accumulate(fields[:-1])), 1))
        return y.reshape(self.shape)
