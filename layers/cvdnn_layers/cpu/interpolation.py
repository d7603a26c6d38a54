"""Where an axis is read and with what weights, for Resize, Pad and GridSample."""

from typing import NamedTuple

from cvdnn_layers.jit.ir import Value, max_, min_, select
from cvdnn_layers.ops.resize import Line


class SampledAxis(NamedTuple):
    """One axis. Its outputs lie on the `line`, and read from `first` up to `stop`."""

    size: int
    out: int
    first: int
    stop: int
    line: Line = Line()
    squeeze: float = 1.0  # of the filter, against aliasing


class Filter(NamedTuple):
    """How one axis turns a coordinate into taps."""

    mode: str = "same"  # a filter or a rounding of Resize, or a mode of Pad
    taps: int = 1
    coarse: bool = False  # coordinates are float32
    cubic_a: float = 0.0
    exclude_outside: bool = False


def tap_weight(filter: Filter, distance: Value) -> Value:
    if filter.mode == "linear":
        return max_(1 - distance, 0)
    a = filter.cubic_a
    d = min_(distance, 2)
    return select(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * ((d - 2) * (d - 2)))
