"""Pad: a window of one tap where it fills in a constant, and a resampling where it repeats the input."""

import math

from cvdnn_layers.cpu.interpolation import Filter, SampledAxis
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.resample import resampled
from cvdnn_layers.cpu.tensors import Tensor, Way
from cvdnn_layers.cpu.window import sliding_window
from cvdnn_layers.geometry import Axis
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.padding import Pad
from cvdnn_layers.ops.resize import Line


@lowers(Pad)
def pad(work: Work[Pad]) -> Way:
    layer = work.layer
    x = work.input()
    widths = layer.widths(x.spec, work.input(1).spec, *work.specs[2:])
    axes = [Axis(size, out, 1, 1, 1, *width) for size, out, width in zip(x.shape, work.output.shape, widths)]
    if layer.mode != "constant":
        return resampled(work, [_repeated(layer, axis) if axis.begin or axis.end else None for axis in axes])
    if any([axis.begin or axis.end for axis in axes[:-3]]):
        raise Declined("it changes more than the last three axes")
    on_maps = work._replace(inputs=[_as_maps(x)], outputs=[_as_maps(work.output)])
    return sliding_window(on_maps, "pad", axes[-3:], fill=float(layer.fill(x.spec, *work.specs[1:])))


def _as_maps(tensor: Tensor) -> Tensor:
    return tensor.reshaped((1, math.prod(tensor.shape[:-3]), *tensor.shape[-3:]))


def _repeated(layer: Pad, axis: Axis) -> tuple[SampledAxis, Filter]:
    """Negative pads crop, before any padding."""
    first = max(-axis.begin, 0)
    stop = axis.size + min(axis.end, 0)
    return SampledAxis(axis.size, axis.out, first, stop, Line(shift=-max(axis.begin, 0))), Filter(layer.mode)
