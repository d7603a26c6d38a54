"""A window that slides over a map which lies channels last. Depthwise convolution and pooling share this walk.

A *strip* is 8 neighbouring outputs of one line, for one vector of channels. For a 3x3 kernel it loads 10 columns of
each input line, and each load serves three outputs. The last vector overlaps the one before it, so none is masked.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cvdnn_layers.cpu.channels_last.finishing import MatrixEnding, MatrixFinisher, MatrixStrides, OutputMatrices
from cvdnn_layers.cpu.channels_last.task import RowTensors
from cvdnn_layers.cpu.launch import TASK_CYCLES, ceil_div
from cvdnn_layers.cpu.views import padded
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_layers.jit.ir import Value, loop, min_, unravel, when
from cvdnn_layers.jit.records import Rows
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.lowering import Declined
from cvdnn_layers.symbolic import opaque

STRIP = 8 if TARGET.registers > 16 else 6  # outputs
MAX_TAPS = TARGET.registers - STRIP - 7  # along W, whose weights stay in registers together
MAX_BLOCK = 256  # channels: three lines of a strip's inputs then stay in the L1 cache for the next line
SMALL_MAP = 64  # pixels. Threads share its channels, as they did in the product that made it.


class SlidingArgs(NamedTuple):
    h: Axis
    w: Axis
    channels: int
    pixels: int  # of one image of the output
    band: int  # lines
    bands: int
    piece: int  # columns
    pieces: int
    block: int  # channels
    blocks: int
    setting: int  # the one number that an operation adds
    strides: Rows[MatrixStrides]


class Reach(NamedTuple):
    """How a strip reads a line: so many neighbouring taps at once."""

    taps: int
    stride: int

    @classmethod
    def of(cls, w: Axis) -> Reach:
        together = [n for n in range(1, MAX_TAPS + 1) if w.kernel % n == 0] if w.dilation == 1 else [1]
        return cls(together[-1], w.stride)

    def columns(self) -> list[tuple[int, list[tuple[int, int]]]]:
        """The inputs under a strip: each one's offset, and the outputs and taps that it serves."""
        uses: dict[int, list[tuple[int, int]]] = {}
        for output in range(STRIP):
            for tap in range(self.taps):
                uses.setdefault(output * self.stride + tap, []).append((output, tap))
        return sorted(uses.items())


class StripPlace(NamedTuple):
    item: Value
    line: Value
    left: Value  # its first output
    channel: Value  # its first
    vector: Value  # the index of its channels' vector


def slide(
    p: SlidingArgs,
    tensors: RowTensors,
    task: Value,
    ending: MatrixEnding,
    strip_at: Callable[[StripPlace], Sequence[Value]],
) -> None:
    """Compute and finish each of a task's strips."""
    item, band, piece, block = unravel(task, [p.bands, p.pieces, p.blocks])
    image, first_pixel = unravel(item * p.h.out * p.w.out, [p.pixels])
    finisher = MatrixFinisher(ending, tensors.y, tensors.epilogue, p.strides, image)
    for left in loop(piece * p.piece, min_((piece + 1) * p.piece, p.w.out), STRIP):
        for line in loop(band * p.band, min_((band + 1) * p.band, p.h.out)):
            for start in loop(block * p.block, min_((block + 1) * p.block, p.channels), LANES):
                channel = min_(start, p.channels - LANES)
                results = strip_at(StripPlace(item, line, left, channel, start // LANES))
                finish = finisher.column(first_pixel + line * p.w.out + left, channel)
                for output, result in enumerate(results):
                    with when(left + output < p.w.out, likely=True):
                        finish(output, result)


def first_columns(p: SlidingArgs, place: StripPlace, reach: Reach) -> Iterator[Value]:
    """For each group of taps along W, the input under the strip's first output."""
    for tap in loop(0, p.w.kernel, reach.taps):
        yield place.left * reach.stride + tap * p.w.dilation - p.w.begin


def lines_and_columns(axes: Sequence[Axis], channels: int) -> tuple[Axis, Axis]:
    if len(axes) > 2:
        raise Declined("channels last, its window has at most two axes")
    if channels < LANES:
        raise Declined("its channels do not fill a vector")
    h, w = padded(axes, 2, UNIT_AXIS)
    return h, w


@opaque
def cut(
    batch: int, h: Axis, w: Axis, channels: int, matrices: OutputMatrices, strip_cycles: float, setting: int = 0
) -> tuple[SlidingArgs, int, float]:
    """The arguments, the number of tasks and their cycles."""
    if matrices.pixels % (h.out * w.out):
        raise Declined("an operand of its epilogue varies along only some axes of the map")
    vectors = ceil_div(channels, LANES)
    strips = ceil_div(w.out, STRIP)
    cycles = batch * h.out * strips * vectors * strip_cycles
    blocks = ceil_div(channels, MAX_BLOCK)
    if h.out * w.out <= SMALL_MAP:
        blocks = max(blocks, min(ceil_div(int(cycles), batch * TASK_CYCLES // 2), ceil_div(vectors, 4)))
    block = ceil_div(vectors, blocks)
    line_cycles = strips * block * strip_cycles
    pieces = min(max(int(line_cycles // (2 * TASK_CYCLES)), 1), strips)
    piece = ceil_div(strips, pieces) * STRIP
    bands = 1 if h.out * w.out <= SMALL_MAP and blocks > 1 else ceil_div(int(h.out * line_cycles), 2 * TASK_CYCLES)
    band = max(ceil_div(h.out, max(bands + bands % 2 * (bands > 1), 1)), min(4, ceil_div(h.out, 2)))
    arguments = SlidingArgs(
        h,
        w,
        channels,
        pixels=matrices.pixels,
        band=band,
        bands=ceil_div(h.out, band),
        piece=piece,
        pieces=ceil_div(w.out, piece),
        block=block * LANES,
        blocks=ceil_div(vectors, block),
        setting=setting,
        strides=matrices.strides,
    )
    return arguments, batch * arguments.bands * arguments.pieces * arguments.blocks, cycles
