"""The task of the GEMM on rows: one band of rows, and some panels of output channels.

A *row* is all that one output pixel reads: its taps' channels, end to end. Take a 3x3 convolution with stride 2, from
64 channels to 128, whose output is 28x28. That is 784 rows of 576 floats, and 2 panels of 64 outputs. A task does this:

    gather     copy a band of, say, 48 rows to scratch: gather.py. A 1x1 convolution or a MatMul reads them in place.
    convert    put them into the number format's words, unless they are that already
    multiply   for each panel, tiles of 6 rows by 4 vectors: multiply.py
    finish     apply the epilogue, and store. Where a sum is short, the tile does that on its registers instead.

With Winograd a row is a tile of the map, and there is a matrix of them for each of the transform's points, its
*planes*: winograd.py. The parts are compiled apart, so a new epilogue seldom compiles a new register tile.
"""

from typing import NamedTuple

from cvdnn_layers.cpu.channels_last.finishing import MatrixStrides
from cvdnn_layers.cpu.launch import Scratch
from cvdnn_layers.cpu.tensors import TensorField
from cvdnn_layers.geometry import Axis
from cvdnn_layers.jit.ir import Pointer, Value, either, loop, min_, select, unravel, when
from cvdnn_layers.jit.math import flushing_denormals
from cvdnn_layers.jit.records import Kernel, Rows, call, stored
from cvdnn_layers.jit.target import LANES


class RowTensors(NamedTuple):
    x: TensorField
    y: TensorField
    weights: TensorField  # packed
    zero: TensorField  # the zero point of an input of bytes
    epilogue: Rows[TensorField]


class RowKernels(NamedTuple):
    """0 stands for a part that has nothing to do."""

    gather: Kernel
    convert: Kernel
    multiply: Kernel
    multiply_last: Kernel  # for the last panel, which may be narrower
    combine: Kernel  # Winograd's planes into pixels, which it then finishes
    finish: Kernel


class RowSource(NamedTuple):
    """The input. Its strides and `channels` count what gather.py moves: words, or single bytes."""

    d: Axis
    h: Axis
    w: Axis
    channels: int  # of one group
    item_stride: int
    channel_stride: int
    pixel_stride: int
    element_bytes: int


class RowScratch(NamedTuple):
    """Offsets and pitches, in words."""

    gathered_at: int
    gathered_pitch: int
    converted_at: int
    converted_pitch: int
    plane_rows: int  # from one plane's first row to the next one's
    sums_at: int
    spare_at: int  # for a gather's or a transform's own use


class RowArgs(NamedTuple):
    kernels: RowKernels
    source: RowSource
    scratch: RowScratch
    groups: int
    rows: int  # of one image; with Winograd, of all
    pixels: int  # of one image of the output
    band: int
    bands: int
    panels: int  # of one group, and so are the `outputs`
    panels_each: int  # in a task
    blocks: int  # of so many panels
    panel_width: int
    outputs: int
    planes: int
    terms: int  # in a row
    words: int  # that those take
    lead: int  # the vectors before a plane's words in a panel, for each of its vectors of outputs
    panels_at: int  # in a group's packed weights
    group_stride: int  # of those
    strides: Rows[MatrixStrides]


class Band(NamedTuple):
    group: Value
    first_row: Value  # counted through all images
    rows: Value
    source: Value  # the address of its rows in the input's own type
    source_pitch: Value  # in words, as is the next one
    words: Value  # the address of its rows, ready to multiply
    pitch: Value
    weights: Value  # the address of its group's
    spare: Value


class Strip(NamedTuple):
    """Some rows by one panel."""

    first_row: Value
    rows: Value
    first_output: Value
    outputs: Value
    words: Value
    pitch: Value
    weights: Value
    sums: Value  # whose pitch is the panel's width
    spare: Value


@flushing_denormals()
def multiply_rows(p: RowArgs, tensors: RowTensors, task: Value, scratch: Scratch, variant: None = None) -> None:
    image, group, band_index, block = unravel(task, [p.groups, p.bands, p.blocks])
    band = _band(p, tensors, scratch, image, group, band_index)
    with scratch.unless_it_holds(task // p.blocks):
        for kernel in p.kernels.gather, p.kernels.convert:
            with when(kernel != 0):
                call(kernel, p, band, tensors)
    for panel in loop(block * p.panels_each, min_((block + 1) * p.panels_each, p.panels)):
        _multiply_panel(p, tensors, band, panel, scratch.floats + p.scratch.sums_at)


def _band(p: RowArgs, tensors: RowTensors, scratch: Scratch, image: Value, group: Value, index: Value) -> Band:
    plan = p.scratch
    first_row = image * p.rows + index * p.band
    in_place = tensors.x + (first_row * p.source.pixel_stride + group * p.source.channels) * p.source.element_bytes
    is_gathered = p.kernels.gather != 0
    source = select(is_gathered, (scratch.floats + plan.gathered_at).address, in_place)
    source_pitch = select(is_gathered, plan.gathered_pitch, p.source.pixel_stride)
    is_converted = p.kernels.convert != 0
    return stored(
        Band(
            group,
            first_row,
            rows=min_(p.band, p.rows - index * p.band),
            source=source,
            source_pitch=source_pitch,
            words=select(is_converted, (scratch.floats + plan.converted_at).address, source),
            pitch=select(is_converted, plan.converted_pitch, source_pitch),
            weights=(Pointer(tensors.weights) + group * p.group_stride).address,
            spare=(scratch.floats + plan.spare_at).address,
        )
    )


def _multiply_panel(p: RowArgs, tensors: RowTensors, band: Band, panel: Value, sums: Pointer) -> None:
    first_output = panel * p.panel_width
    outputs = min_(p.panel_width, p.outputs - first_output)
    packed_width = (outputs + LANES - 1) & -LANES
    plane_words = p.lead + p.words
    weights = Pointer(band.weights) + (p.panels_at + first_output * p.planes * plane_words)

    def strip(plane: Value | int) -> Strip:
        first = plane * p.scratch.plane_rows
        return stored(
            Strip(
                band.first_row,
                band.rows,
                first_output=band.group * p.outputs + first_output,
                outputs=outputs,
                words=(Pointer(band.words) + first * band.pitch).address,
                pitch=band.pitch,
                weights=(weights + plane * plane_words * packed_width).address,
                sums=(sums + first * p.panel_width).address,
                spare=band.spare,
            )
        )

    multiply = select(panel + 1 < p.panels, p.kernels.multiply, p.kernels.multiply_last)
    for plane in loop(p.planes):
        call(multiply, p, strip(plane), tensors)
    for has_planes in either(p.kernels.combine != 0):
        kernel = p.kernels.combine if has_planes else p.kernels.finish
        with when(kernel != 0):
            call(kernel, p, strip(0), tensors)
