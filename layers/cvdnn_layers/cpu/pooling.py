"""MaxPool and AveragePool, on the sliding window of window.py."""

from __future__ import annotations

from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.window import sliding_window
from cvdnn_layers.lowering import Declined, Lowering
from cvdnn_layers.ops.pooling import AveragePool, MaxPool, Pooling


@lowers(MaxPool, AveragePool)
def pooling(work: Work[Pooling]) -> Lowering | Declined:
    layer = work.layer
    axes = layer.axes(work.input().shape)
    if max([axis.kernel for axis in axes]) > 4 * max([axis.size for axis in axes]):
        return Declined("its window is mostly padding")
    if isinstance(layer, AveragePool):
        return sliding_window(work, "average", axes, pads_count=layer.count_include_pad)
    return Declined("its kernel gives no indices") if len(work.outputs) > 1 else sliding_window(work, "max", axes)
