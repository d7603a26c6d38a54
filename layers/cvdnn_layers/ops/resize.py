"""Resize. Every mode is separable, so each axis comes down to a table of input indices and their weights."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from cvdnn_layers.base import Array, Layer, TensorSpec, error, register
from cvdnn_layers.ops.operands import Flag, OptionalSpec, along, axis_indices, integers, or_none, specs_of
from cvdnn_layers.ops.summation import accumulator
from cvdnn_layers.symbolic import min_of, opaque


class Stretch(NamedTuple):
    """One axis, resolved. `start` and `stop` bound the region of interest, as fractions of the input."""

    size: int
    out: int
    scale: float
    start: float = 0.0
    stop: float = 1.0


class Line(NamedTuple):
    """Output pixel i lies at `(i + shift) * times / over + start - back`. The order settles how a tie rounds."""

    shift: float = 0.0
    times: float = 1.0
    over: float = 1.0
    start: float = 0.0
    back: float = 0.0


def _crop(a: Stretch) -> Line:
    first = a.start * (a.size - 1)
    extent = (a.stop - a.start) * (a.size - 1)
    return Line(times=extent, over=a.out - 1, start=first) if a.out > 1 else Line(shift=extent / 2, start=first)


_COORDINATES: dict[str, Callable[[Stretch], Line]] = {
    "half_pixel": lambda a: Line(shift=0.5, over=a.scale, back=0.5),
    "half_pixel_symmetric": lambda a: Line(shift=0.5, over=a.scale, start=(a.size - a.out / a.scale) / 2, back=0.5),
    "pytorch_half_pixel": lambda a: Line(shift=0.5, over=a.scale, back=0.5) if a.out > 1 else Line(),
    "align_corners": lambda a: Line(times=a.size - 1, over=max(a.out - 1, 1)),
    "asymmetric": lambda a: Line(over=a.scale),
    "tf_half_pixel_for_nn": lambda a: Line(shift=0.5, over=a.scale),
    "tf_crop_and_resize": _crop,
}
HALF = 0.5 + 1e-6  # a tie that rounding has nudged is still a tie
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - HALF),
    "round_prefer_ceil": lambda x: np.floor(x + HALF),
    "floor": np.floor,
    "ceil": np.ceil,
}
_POLICIES: dict[str, Callable[[list[float]], float] | None] = {"stretch": None, "not_larger": min, "not_smaller": max}


def _cubic(distance: Array, a: float) -> Array:
    """The weight of a pixel this far away, in Keys' cubic convolution."""
    d = np.minimum(distance, 2)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2)


# How far each filter reaches, and its weight at a distance.
FILTERS: dict[str, tuple[int, Callable[[Array, float], Array]]] = {
    "linear": (1, lambda distance, a: np.maximum(1 - distance, 0)),
    "cubic": (2, _cubic),
}


@opaque
def _whole(size: float) -> int:
    """A scaled size, rounded to the scale's own precision: 10 pixels at 0.7 are 7, although float32(0.7) < 0.7."""
    return int(size if size % 1 == 0 else np.float32(size))


def saturated(y: Array, dtype: np.dtype) -> Array:
    """An interpolated result in the input's type: integers are rounded, and stop at their limits."""
    if dtype.kind in "iu" and y.dtype != dtype:
        y = np.rint(y).clip(np.iinfo(dtype).min, np.nextafter(np.iinfo(dtype).max + 1.0, 0, dtype=y.dtype))
    return y.astype(dtype, copy=False)


@register("Resize")
class Resize(Layer):
    """Operands: the input, the region of interest, and either scales or sizes. An empty one counts as omitted."""

    mode: Annotated[str, ("nearest", *FILTERS)] = "nearest"
    coordinate_transformation_mode: Annotated[str, _COORDINATES] = "half_pixel"
    nearest_mode: Annotated[str, (*_ROUNDINGS, "opset_10")] = "round_prefer_floor"
    keep_aspect_ratio_policy: Annotated[str, _POLICIES] = "stretch"
    axes: Sequence[int] | None = None
    antialias: Flag = 0
    cubic_coeff_a: float = -0.75
    exclude_outside: Flag = 0
    extrapolation_value: float = 0.0
    value_inputs = (1, 2, 3)
    takes_epilogue = True

    @property
    def extrapolates(self) -> bool:
        """Whether some outputs may be `extrapolation_value`."""
        return self.coordinate_transformation_mode == "tf_crop_and_resize"

    def stretches(self, x: TensorSpec, *optional: OptionalSpec) -> list[Stretch | None]:
        """One per axis, or None where it is untouched."""
        roi, scales, sizes = or_none([spec.value if spec and spec.size else None for spec in optional], 3)
        which = axis_indices(self.axes, x.rank) if self.axes else range(x.rank)
        before = [x.shape[axis] for axis in which]
        after, factors = self._targets(before, scales, sizes)
        region = [0.0] * len(which) + [1.0] * len(which)
        if self.extrapolates and roi is not None:
            region = roi.ravel().tolist()
            if len(region) != 2 * len(which) or not all(abs(edge) < 2**31 for edge in region):
                raise error(f"roi is {region}, but {len(which)} axes need {2 * len(which)} finite values")
        stretches: list[Stretch | None] = [None] * x.rank
        for axis, *fields in zip(which, before, after, factors, region, region[len(which) :]):
            stretch = Stretch(*fields)
            if stretch.out and not stretch.size:
                raise error(f"axis {axis} of the input {x.shape} is empty, so it cannot be resized to {stretch.out}")
            if stretch != (stretch.size, stretch.size, 1, 0, 1):
                stretches[axis] = stretch
        return stretches

    def _targets(self, before: list[int], scales: Array | None, sizes: Array | None) -> tuple[list[int], list[float]]:
        """The output's sizes and the scales, from whichever is given."""
        if scales is not None and sizes is None:
            factors = scales.ravel().tolist()
            if len(factors) != len(before) or not all(0 < factor < 2**31 for factor in factors):
                raise error(f"scales is {factors}, but {len(before)} axes need one positive, finite value each")
            return [_whole(size * factor) for size, factor in zip(before, factors)], factors
        if sizes is None or scales is not None:
            raise error(f"it needs either scales or sizes, but has {'neither' if sizes is None else 'both'}")
        after = integers("sizes", sizes)
        if len(after) != len(before) or min_of(after) < 0:
            raise error(f"sizes is {after}, but {len(before)} axes need one size of 0 or more each")
        factors = [out / size if size else 1.0 for size, out in zip(before, after)]
        if choose := _POLICIES[self.keep_aspect_ratio_policy]:
            factors = [choose(factors)] * len(factors)
            after = [opaque(int)(size * factors[0] + 0.5) for size in before]
        return after, factors

    def line(self, axis: Stretch) -> Line:
        return _COORDINATES[self.coordinate_transformation_mode](axis)

    def is_coarse(self, axis: Stretch) -> bool:
        """Where the result jumps, float32 coordinates settle a near tie as onnxruntime does."""
        return (self.mode == "nearest" or self.extrapolates) and axis.size < 2**22 and axis.out < 2**22

    def rounding(self, axis: Stretch) -> str:
        if self.nearest_mode == "opset_10":
            return "ceil" if axis.scale < 1 else "floor"
        return self.nearest_mode

    def squeeze(self, axis: Stretch) -> float:
        """Against aliasing, a filter that shrinks is wider."""
        return min(axis.scale, 1) if self.antialias else 1

    def reach(self, axis: Stretch) -> float:
        return FILTERS[self.mode][0] / self.squeeze(axis)

    def _coordinates(self, axis: Stretch) -> Array:
        shift, times, over, start, back = self.line(axis)
        pixels: Array = np.arange(axis.out, dtype=np.float32 if self.is_coarse(axis) else np.float64)
        if self.extrapolates and axis.out > 1:  # onnxruntime multiplies by the two factors in turn
            pixels = pixels * (axis.stop - axis.start)
            times = axis.size - 1
        return ((pixels + shift) * times / over + start - back).astype(np.float64)

    def taps(self, axis: Stretch) -> tuple[Array, Array]:
        """The input indices [out, k] and their float64 weights."""
        if not axis.out:
            return np.zeros((0, 1), np.int64), np.ones((0, 1))
        centres = self._coordinates(axis)[:, None]
        if self.mode == "nearest":
            indices = _ROUNDINGS[self.rounding(axis)](centres)
            weights = np.ones(centres.shape)
        else:
            weight = FILTERS[self.mode][1]
            reach = math.ceil(self.reach(axis))
            indices = np.floor(centres) + np.arange(1 - reach, reach + 1)
            weights = weight(abs(indices - centres) * self.squeeze(axis), self.cubic_coeff_a)
            if self.exclude_outside:
                weights[(indices < 0) | (indices >= axis.size)] = 0
            total = weights.sum(1, keepdims=True)
            weights /= np.where(total, total, 1)
        return indices.clip(0, axis.size - 1).astype(np.int64), weights

    def infer(self, x: TensorSpec, *others: TensorSpec | None) -> list[TensorSpec]:
        if self.mode != "nearest" and x.dtype.kind not in "fViu":
            raise error(f"the input is {x.dtype}, but mode {self.mode} needs numbers")
        shape = [axis.out if axis else size for size, axis in zip(x.shape, self.stretches(x, *others))]
        return [TensorSpec(tuple(shape), x.dtype)]

    def reference(self, x: Array, *others: Array | None) -> Array:
        specs = specs_of(x, *others)
        shape = self.infer(*specs)[0].shape
        if 0 in shape:
            return np.empty(shape, x.dtype)
        work = [(dim, axis) for dim, axis in enumerate(self.stretches(*specs)) if axis]
        y: Any = x if self.mode == "nearest" else x.astype(np.promote_types(x.dtype, np.float32), copy=False)
        for dim, axis in sorted(work, key=lambda item: (item[1].scale, -item[0])):  # shrink first, to stay small
            indices, weights = self.taps(axis)
            if self.mode == "nearest":
                y = y.take(indices[:, 0], dim)
            else:
                terms = (y.take(i, dim) * along(w, dim, x.ndim) for i, w in zip(indices.T, weights.T.astype(y.dtype)))
                y = sum(terms, np.zeros((), accumulator(y.dtype, weights.shape[1]))).astype(y.dtype, copy=False)
        y = saturated(y, x.dtype)
        if not self.extrapolates:
            return y
        for dim, axis in work:
            centres = self._coordinates(axis)
            outside = along((centres < 0) | (centres > axis.size - 1), dim, x.ndim)
            y = np.where(outside, saturated(np.array(self.extrapolation_value), x.dtype), y)
        return y

    def is_view(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
        return inputs[0].shape == outputs[0].shape and not any(self.stretches(*inputs))

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        per_axis = {"nearest": 0, "linear": 4, "cubic": 8}[self.mode]
        return outputs[0].size * per_axis * sum(map(bool, self.stretches(*inputs)))
