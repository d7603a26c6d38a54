"""Fourier transforms, and what goes with them.

The transforms compute in float64. In float32 a faint bin can cancel to exactly 0 + 0j, whose phase is then 0 / 0.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cvdnn_layers.base import Array, Layer, TensorSpec, check_choice, error, register
from cvdnn_layers.ops import operands
from cvdnn_layers.ops.casting import Retyping
from cvdnn_layers.ops.operands import Flag, OptionalSpec, axis_index, check_floating, or_none, scalar, specs_of, widened
from cvdnn_layers.ops.summation import blocks


def _numbers(parts: Array) -> Array:
    """Real or complex numbers, from a last axis of 1 or 2 parts."""
    return np.ascontiguousarray(parts, np.float64).view(np.complex128 if parts.shape[-1] == 2 else np.float64)[..., 0]


def _parts(numbers: Array) -> Array:
    return np.ascontiguousarray(numbers)[..., None].view(np.float64)


@register("STFT")
class STFT(Layer):
    """Operands: the signal, frame_step, and optionally a window and frame_length.

    The signal is (N, samples, 1) if real and (N, samples, 2) if complex. PyTorch writes a real one as (N, samples).
    """

    onesided: Flag = 1
    value_inputs = (1, 3)

    def framing(self, signal: TensorSpec, step: TensorSpec, *optional: OptionalSpec) -> tuple[int, int]:
        """The frames' step and length."""
        window, length = or_none(optional, 2)
        if signal.rank < 2 or signal.shape[2:] not in ((), (1,), (2,)):
            raise error(f"the signal has shape {signal.shape}, but must be (N, samples, 1) or (N, samples, 2)")
        if self.onesided and signal.shape[2:] == (2,):
            raise error("onesided is 1, but a complex signal needs both sides of its spectrum")
        samples = signal.shape[1]
        stride = scalar("frame_step", step.value)
        default = window.size if window else samples
        size = scalar("frame_length", length.value) if length else default
        check_choice("frame_step", stride, operands.POSITIVE)
        if not 1 <= size <= samples:
            raise error(f"frame_length is {size}, but must be from 1 to the signal's {samples} samples")
        if window and window.shape != (size,):
            raise error(f"the window has shape {window.shape}, but frame_length is {size}")
        return stride, size

    def infer(self, signal: TensorSpec, frame_step: TensorSpec, *others: OptionalSpec) -> list[TensorSpec]:
        check_floating(signal, *others[:1])
        step, length = self.framing(signal, frame_step, *others)
        frames = (signal.shape[1] - length) // step + 1
        bins = length // 2 + 1 if self.onesided else length
        return [TensorSpec((signal.shape[0], frames, bins, 2), signal.dtype)]

    def reference(self, signal: Array, frame_step: Array, window: Array | None = None, *more: Array) -> Array:
        step, length = self.framing(*specs_of(signal, frame_step, window, *more))
        frames = sliding_window_view(_numbers(np.atleast_3d(signal)), length, 1)[:, ::step]
        y = np.empty((*frames.shape[:2], length // 2 + 1 if self.onesided else length, 2), signal.dtype)
        transform = np.fft.rfft if self.onesided else np.fft.fft
        for some in blocks(y.shape[1], len(y) * length):
            y[:, some] = _parts(transform(frames[:, some] if window is None else frames[:, some] * widened(window)))
        return y

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        return 5 * outputs[0].size // 2 * self.framing(*inputs)[1].bit_length()


@register("DFT")
class DFT(Layer):
    """Operands: the signal, whose last axis holds 1 real or 2 complex parts, and optionally dft_length and the axis.

    With `onesided`, the forward transform takes a real signal and the inverse one gives it.
    """

    axis: int = -2
    inverse: Flag = 0
    onesided: Flag = 0
    value_inputs = (1, 2)

    def extent(self, x: TensorSpec, length: OptionalSpec = None, axis: OptionalSpec = None) -> tuple[int, int]:
        """The axis and the length of the transform."""
        parts = [1, 2]
        if self.onesided:
            parts = [2] if self.inverse else [1]
        if x.rank < 2 or x.shape[-1] not in parts:
            raise error(f"the signal has shape {x.shape}, but needs a last axis of {' or '.join(map(str, parts))}")
        index = axis_index(scalar("axis", axis.value) if axis else self.axis, x.rank)
        if index == x.rank - 1:
            raise error(f"axis is {index}, but that one holds the real and imaginary parts")
        size = 2 * (x.shape[index] - 1) if self.onesided and self.inverse else x.shape[index]
        size = scalar("dft_length", length.value) if length else size
        if size < 1 or not x.shape[index]:
            raise error(f"dft_length is {size} and the signal has shape {x.shape}, but both need at least one sample")
        return index, size

    def infer(self, x: TensorSpec, *others: OptionalSpec) -> list[TensorSpec]:
        check_floating(x)
        axis, length = self.extent(x, *others)
        size = length // 2 + 1 if self.onesided and not self.inverse else length
        parts = 1 if self.onesided and self.inverse else 2
        return [TensorSpec((*x.shape[:axis], size, *x.shape[axis + 1 : -1], parts), x.dtype)]

    def reference(self, x: Array, *others: Array | None) -> Array:
        specs = specs_of(x, *others)
        axis, length = self.extent(*specs)
        [output] = self.infer(*specs)
        real, complex_ = (np.fft.irfft, np.fft.ifft) if self.inverse else (np.fft.rfft, np.fft.fft)
        transform = real if self.onesided else complex_
        y = np.empty(output.shape, x.dtype)
        outer = math.prod(x.shape[:axis])
        inner = math.prod(x.shape[axis + 1 : -1])
        signals, results = (a.reshape(outer, a.shape[axis], inner, a.shape[-1]) for a in (x, y))
        for some in blocks(outer, inner * max(length, x.shape[axis])) if y.size else ():
            results[some] = _parts(transform(_numbers(signals[some]), length, 1))
        return y

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        return 5 * outputs[0].size // 2 * self.extent(*inputs)[1].bit_length()


@register("MelWeightMatrix")
class MelWeightMatrix(Retyping):
    """Triangular filters, a column each. Operands: their count, dft_length, the sample rate, and the edges in hertz."""

    output_datatype: str = "float32"
    value_inputs = (0, 1)

    def infer(self, bands: TensorSpec, length: TensorSpec, *_: TensorSpec) -> list[TensorSpec]:
        count = scalar("num_mel_bins", bands.value)
        size = scalar("dft_length", length.value)
        if count < 0 or size < 1:
            raise error(f"num_mel_bins is {count} and dft_length {size}, but they must be at least 0 and 1")
        return self.output((size // 2 + 1, count))

    def reference(self, *inputs: Array) -> Array:
        names = "num_mel_bins", "dft_length", "sample_rate", "lower_edge_hertz", "upper_edge_hertz"
        count, length, rate, low, high = map(scalar, names, inputs)
        if not (rate > 0 and 0 <= low <= high <= rate / 2):
            raise error(f"the edges are {low} and {high} Hz, but must rise from 0 to at most half the rate of {rate}")
        mels = np.linspace(math.log1p(low / 700), math.log1p(high / 700), count + 2, endpoint=False)  # up to a factor
        corners = (length + 1) * 700 * np.expm1(mels) // rate
        y = np.zeros((length // 2 + 1, count), self.output_datatype)
        for band, (left, peak, right) in enumerate(sliding_window_view(corners, 3) if count else ()):
            y[:, band] = np.interp(np.arange(len(y)), [min(left, peak - 1), peak, max(right, peak + 1)], [0, 1, 0])
        return y
