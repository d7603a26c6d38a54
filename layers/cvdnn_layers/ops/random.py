"""Layers that draw random numbers.

A layer with a `seed` parameter draws the same numbers on every call. The others share one generator.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Literal

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, Layer, Shape, TensorSpec, error, register
from cvdnn_layers.ops.casting import Retyping
from cvdnn_layers.ops.elementwise import define
from cvdnn_layers.ops.operands import Positive, scalar, specs_of, widened

_seed: int | None = None
_shared: np.random.Generator | None = None  # made on first use, since importing numpy.random slows every start


def seed(value: int | None) -> None:
    """Restart the shared generator. None seeds it from the system."""
    global _seed, _shared
    _seed = None if value is None else value % 2**64
    _shared = None


if hasattr(os, "register_at_fork"):  # or unseeded workers would all draw the same numbers
    os.register_at_fork(after_in_child=lambda: seed(_seed))


def _generator(fixed_seed: float | None) -> np.random.Generator:
    global _shared
    if fixed_seed is not None:
        return np.random.default_rng(int(np.float64(fixed_seed).view(np.uint64)))
    if _shared is None:
        _shared = np.random.default_rng(_seed)
    return _shared


class Random(Retyping):
    """The shape, and by default the type, are those of the operand if there is one."""

    seed: float | None = None
    dtype: str | None = None
    shape: Shape = ()
    deterministic = False
    draw: ClassVar[Callable[..., Array]]  # (layer, generator, shape, dtype)

    def result_type(self, *dtypes: np.dtype | None) -> np.dtype | None:
        default = dtypes[0] if dtypes else FLOAT32
        dtype = np.dtype(self.dtype) if self.dtype else default
        if dtype is not None and dtype.name not in ("float16", "bfloat16", "float32", "float64"):
            raise error(f"its result would be {dtype}, but dtype must name a floating-point type")
        return dtype

    def infer(self, *like: TensorSpec) -> list[TensorSpec]:
        return self.output(like[0].shape if like else tuple(self.shape), *like)

    def reference(self, *like: Array) -> Array:
        [(shape, dtype, _)] = self.infer(*specs_of(*like))
        return np.asarray(self.draw(_generator(self.seed), shape, dtype if dtype.itemsize == 8 else FLOAT32), dtype)


_DRAWS: dict[str, tuple[dict[str, float], Callable[..., Array]]] = {
    "Normal": ({"mean": 0.0, "scale": 1.0}, lambda p, rng, *spec: rng.standard_normal(*spec) * p.scale + p.mean),
    "Uniform": ({"low": 0.0, "high": 1.0}, lambda p, rng, *spec: rng.random(*spec) * (p.high - p.low) + p.low),
}
for _name, (_parameters, _draw) in _DRAWS.items():
    for _suffix in "", "Like":
        define(f"Random{_name}{_suffix}", (Random,), _parameters, draw=_draw)


@register("Multinomial")
class Multinomial(Retyping):
    """Draws classes for each row of unnormalized log-probabilities."""

    sample_size: Positive = 1
    seed: float | None = None
    dtype: Literal["int32", "int64"] = "int32"
    deterministic = False

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if x.rank != 2 or not x.shape[1]:
            raise error(f"the input has shape {x.shape}, but must be (N, classes), with at least one class")
        return self.output((x.shape[0], self.sample_size))

    def reference(self, x: Array) -> Array:
        y = np.empty((len(x), self.sample_size), self.dtype)
        generator = _generator(self.seed)
        for row, logits in enumerate(x):
            top = float(logits.max())
            if not np.isfinite(top):
                raise error(f"the highest log-probability of row {row} is {top}, but must be finite")
            odds = np.exp(logits.astype(np.float64) - top)
            y[row] = generator.choice(len(odds), self.sample_size, p=odds / odds.sum())
        return y


@register("Dropout")
class Dropout(Layer):
    """Operands: the input, the ratio and training_mode. Results: the output and its mask.

    It passes its input on, unless both the parameter `trainable` and the operand training_mode are true.
    """

    trainable: bool = False
    seed: int | None = None
    mask_like_input: bool = False  # the mask's type, before opset 10

    def __init__(self, params: Mapping[str, object]) -> None:
        super().__init__(params)
        self.deterministic = not self.trainable

    def infer(self, x: TensorSpec, *_: TensorSpec | None) -> list[TensorSpec]:
        return [TensorSpec(x.shape, x.dtype), TensorSpec(x.shape, x.dtype if self.mask_like_input else np.dtype(bool))]

    def reference(self, x: Array, ratio: Array | None = None, training: Array | None = None) -> tuple[Array, Array]:
        if not self.trainable or training is None or not scalar("training_mode", training):
            return x, np.ones(x.shape, x.dtype if self.mask_like_input else bool)
        share = 0.5 if ratio is None else scalar("ratio", ratio)
        if not 0 <= share < 1:
            raise error(f"ratio is {share}, but must be at least 0 and below 1")
        # ONNX's own definition draws a seeded mask from NumPy's legacy generator.
        generator = _generator(None) if self.seed is None else np.random.RandomState(self.seed % 2**32)
        mask = generator.uniform(size=x.shape) >= share
        return np.asarray(widened(x) * mask / (1 - share), x.dtype), mask

    def is_view(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
        return not self.trainable
