"""Layers that work on an element's bits."""

from typing import Literal

import numpy as np

from cvdnn_layers.base import Array, TensorSpec, error, register
from cvdnn_layers.ops.casting import Retyping, check_castable
from cvdnn_layers.ops.elementwise import Broadcasting


@register("BitShift")
class BitShift(Broadcasting):
    """A count that is negative, or the type's width or more, shifts every bit out."""

    direction: Literal["LEFT", "RIGHT"]

    def reference(self, x: Array, counts: Array) -> Array:
        return x << counts if self.direction == "LEFT" else x >> counts


@register("BitCast")
class BitCast(Retyping):
    to: str

    def result_type(self, *dtypes: np.dtype | None) -> np.dtype:
        return check_castable(np.dtype(self.to))

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if check_castable(x.dtype).itemsize != self.result_type().itemsize:
            raise error(f"the input is {x.dtype} and to is {self.to}, but both must have the same number of bits")
        return self.output(x.shape)

    def reference(self, x: Array) -> Array:
        return x.view(np.uint8) != 0 if self.to == "bool" else x.view(self.to)  # a bool must be 0 or 1
