"""Pad: a window of one tap where it fills in a constant, and a resampling where it repeats the input."""

import math
from collections.abc import Sequence

from cvdnn_layers.base import FLOAT32, Array
from cvdnn_layers.cpu.copy import STRIDED_COPY, copying
from cvdnn_layers.cpu.exact_chain import filling
from cvdnn_layers.cpu.interpolation import Filter, SampledAxis
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.resample import MOVED, resampled
from cvdnn_layers.cpu.tensors import Tensor, Way
from cvdnn_layers.cpu.views import View
from cvdnn_layers.cpu.window import sliding_window
from cvdnn_layers.geometry import Axis
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.padding import Pad
from cvdnn_layers.ops.resize import Line


@lowers(Pad, dtypes=None)
def pad(work: Work[Pad]) -> Way:
    layer = work.layer
    x = work.input()
    widths = layer.widths(x.spec, work.input(1).spec, *work.specs[2:])
    axes = [Axis(size, out, 1, 1, 1, *width) for size, out, width in zip(x.shape, work.output.shape, widths)]
    if layer.mode != "constant":
        if x.dtype not in MOVED:
            raise Declined(f"its kernel takes no {x.dtype}")
        return resampled(work, [_repeated(layer, axis) if axis.begin or axis.end else None for axis in axes])
    fill = layer.fill(x.spec, *work.specs[1:])
    while len(axes) > 1 and not (axes[-1].begin or axes[-1].end):
        axes[-2:] = [_widened(axes[-2], axes[-1].size)]
    if x.dtype != FLOAT32 or any([axis.begin or axis.end for axis in axes[:-3]]):
        return _over_a_fill(work, axes, fill)
    x = x.reshaped([axis.size for axis in axes])
    y = work.output.reshaped([axis.out for axis in axes])
    on_maps = work._replace(inputs=[_as_maps(x)], outputs=[_as_maps(y)])
    return sliding_window(on_maps, "pad", axes[-3:], fill=float(fill))


def _widened(axis: Axis, run: int) -> Axis:
    """The axis, together with a later one of this size that is not padded."""
    return Axis(axis.size * run, axis.out * run, 1, 1, 1, axis.begin * run, axis.end * run)


def _over_a_fill(work: Work[Pad], axes: Sequence[Axis], fill: Array) -> Way:
    source = View.of([axis.size for axis in axes])
    target = View.of([axis.out for axis in axes])
    for i, axis in enumerate(axes):
        kept = axis.size + min(axis.begin, 0) + min(axis.end, 0)
        if kept <= 0:
            return Way(STRIDED_COPY, [filling(work.output, fill)])
        source = source.sliced(i, max(-axis.begin, 0), kept)
        target = target.sliced(i, max(axis.begin, 0), kept)
    return Way(STRIDED_COPY, [filling(work.output, fill), copying(work.input(), source, work.output, target)])


def _as_maps(tensor: Tensor) -> Tensor:
    return tensor.reshaped((1, math.prod(tensor.shape[:-3]), *tensor.shape[-3:]))


def _repeated(layer: Pad, axis: Axis) -> tuple[SampledAxis, Filter]:
    """Negative pads crop, before any padding."""
    first = max(-axis.begin, 0)
    stop = axis.size + min(axis.end, 0)
    return SampledAxis(axis.size, axis.out, first, stop, Line(shift=-max(axis.begin, 0))), Filter(layer.mode)
