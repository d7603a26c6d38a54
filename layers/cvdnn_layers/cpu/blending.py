"""Blends of the pixels around points that are data: what GridSample, RoiAlign and DeformConv share.

A vector of points works out its corners once, for all channels. A gather takes many cycles for each lane, so where
channels are many the input is transposed first, and a corner's channels are then plain loads.
"""

import math
from collections.abc import Sequence
from itertools import product

from cvdnn_layers.cpu.copy import transposing
from cvdnn_layers.cpu.launch import Scratch
from cvdnn_layers.cpu.tensors import NamedStep, Tensor, temporary
from cvdnn_layers.jit import ir, vectors
from cvdnn_layers.jit.ir import Int, Pointer, Value, dot, loop, max_, min_, select, stack
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import first_lanes, gather, load, span, splat, store

Taps = Sequence[tuple[Value, Value]]  # for a vector of points: pixels, and their weights


def zero_padded(taps: Taps, pixels: int) -> Taps:
    """Along one axis. A tap that lies outside is moved to the border, and loses its weight."""
    last = splat(pixels - 1)
    return [(min_(max_(at, 0), last), select(at.within(splat(pixels)), weight, 0)) for at, weight in taps]


def corners_of(axes: Sequence[Taps], sizes: Sequence[int]) -> Taps:
    """From each axis's taps."""
    corners = []
    for (index, weight), *others in product(*axes):
        for size, (at, factor) in zip(sizes[1:], others):
            index = index * splat(size) + at
            weight = weight * factor
        corners.append((index, weight))
    return corners


def _blend(values: Taps) -> Value:
    """Not even an Inf at the border may show through zero padding."""
    return dot([select(weight != 0, value, 0) for value, weight in values], [weight for _, weight in values])


class Blends:
    """In scratch: a row of channels for each of a vector of points."""

    def __init__(self, scratch: Scratch, channels: int) -> None:
        self._sums = scratch.floats
        self._channels = channels
        self._pitch = (channels + LANES - 1) & -LANES

    @staticmethod
    def scratch_floats(channels: int) -> int:
        return LANES * (channels + LANES)

    def clear(self) -> None:
        for i in loop(0, self._pitch * LANES, LANES):
            store(self._sums + i, splat(0.0))

    def write(self, image: Pointer, corners: Taps, adding: bool = False) -> None:
        """From an image that has its channels last."""
        indices = stack(len(corners) * LANES, ir.INT32)
        weights = stack(len(corners) * LANES, ir.FLOAT)
        for i, (index, weight) in enumerate(corners):
            store(indices + i * LANES, index)
            store(weights + i * LANES, weight)
        for point in loop(LANES):
            places = [i * LANES + point for i in range(len(corners))]
            taps = [(image + indices[i].cast("sext", ir.INT) * self._channels, splat(weights[i])) for i in places]
            for channel, mask in span(self._channels):
                sums = self._sums + (point * self._pitch + channel)
                blend = _blend([(load(pixel + channel, mask), weight) for pixel, weight in taps])
                store(sums, load(sums) + blend if adding else blend)

    def store(self, target: Pointer, pitch: Int, points: Int) -> None:
        for channel in loop(0, self._channels, LANES):
            square = vectors.load_columns(self._sums + channel, self._pitch, LANES, LANES)
            vectors.store_rows(target + channel * pitch, pitch, square, self._channels - channel, points)


class SampledImage:
    """One image in a kernel, in planes or with its channels last."""

    def __init__(self, start: Pointer, channels: int, plane: int, is_turned: bool) -> None:
        self._start = start
        self._channels = channels
        self._plane = plane
        self._is_turned = is_turned

    def sample(self, corners: Taps, scratch: Scratch, target: Pointer, pitch: Int, points: Int) -> None:
        """Write each channel's blends at up to a vector of points, with `pitch` between the channels."""
        if self._is_turned:
            blends = Blends(scratch, self._channels)
            blends.write(self._start, corners)
            blends.store(target, pitch, points)
            return
        for channel in loop(self._channels):
            values = [(gather(self._start + channel * self._plane, index), weight) for index, weight in corners]
            store(target + channel * pitch, _blend(values), first_lanes(points))


def is_worth_turning(channels: int, plane: int, points: int) -> bool:
    return bool(channels >= LANES // 2 and 8 * points >= plane)


def sampling_cycles(channels: int, rank: int, is_turned: bool) -> int:
    """For a vector of points."""
    return 60 + channels * 2**rank * (3 if is_turned else LANES)


def turned(x: Tensor) -> tuple[Tensor, list[NamedStep]]:
    """A batch of maps with its channels last, and the step that makes it."""
    batch, channels, *sizes = x.shape
    y = temporary((batch, *sizes, channels))
    return y, [transposing(x.reshaped((batch, channels, math.prod(sizes))), y)]
