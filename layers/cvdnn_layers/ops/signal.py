"""Fourier transforms.

They compute in float64. In float32 a faint bin can cancel to exactly 0 + 0j, whose phase is then 0 / 0.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cvdnn_layers.base import Array, TensorSpec, error, register
from cvdnn_layers.ops.operands import (
    FLAG,
    POSITIVE,
    Checked,
    OptionalSpec,
    check_choice,
    check_floating,
    scalar,
    specs_of,
    widened,
)
from cvdnn_layers.ops.summation import blocks


def _numbers(parts: Array) -> Array:
    """Real or complex numbers, from a last axis of 1 or 2 parts."""
    return np.ascontiguousarray(parts, np.float64).view(np.complex128 if parts.shape[-1] == 2 else np.float64)[..., 0]


def _parts(numbers: Array) -> Array:
    return np.ascontiguousarray(numbers)[..., None].view(np.float64)


@register("STFT")
class STFT(Checked):
    """Operands: the signal, frame_step, and optionally a window and frame_length.

    The signal is (N, samples, 1) if real and (N, samples, 2) if complex. PyTorch writes a real one as (N, samples).
    """

    onesided: int = 1
    allowed = {"onesided": FLAG}
    value_inputs = (1, 3)

    def framing(self, signal: TensorSpec, step: TensorSpec, *optional: OptionalSpec) -> tuple[int, int]:
        """The frames' step and length."""
        window, length, *_ = *optional, None, None
        if signal.rank < 2 or signal.shape[2:] not in ((), (1,), (2,)):
            raise error(f"the signal has shape {signal.shape}, but must be (N, samples, 1) or (N, samples, 2)")
        if self.onesided and signal.shape[2:] == (2,):
            raise error("onesided is 1, but a complex signal needs both sides of its spectrum")
        samples, stride = signal.shape[1], scalar("frame_step", step.value)
        size = scalar("frame_length", length.value) if length else window.size if window else samples
        check_choice("frame_step", stride, POSITIVE)
        if not 1 <= size <= samples:
            raise error(f"frame_length is {size}, but must be from 1 to the signal's {samples} samples")
        if window and window.shape != (size,):
            raise error(f"the window has shape {window.shape}, but frame_length is {size}")
        return stride, size

    def infer(self, signal: TensorSpec, frame_step: TensorSpec, *others: OptionalSpec) -> list[TensorSpec]:
        check_floating(signal, *others[:1])
        step, length = self.framing(signal, frame_step, *others)
        frames, bins = (signal.shape[1] - length) // step + 1, length // 2 + 1 if self.onesided else length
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
