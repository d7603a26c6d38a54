"""The one window into a Net's insides, for the commands, the tools and the tests. It is not public."""

from collections.abc import Sequence
from typing import NamedTuple

from cvdnn_layers.lowering import Schedule
from cvdnn_onnx.net.net import Net
from cvdnn_onnx.runtime.engine import Settings, Timing, timings
from cvdnn_onnx.runtime.no_data import NO_CALLS, why_without_winograd


class Explanation(NamedTuple):
    settings: Settings
    schedules: Sequence[Schedule]
    calls: Sequence[Timing]
    without_winograd: str  # why the pass did without it, though the settings allow it; or empty


def explain(net: Net) -> Explanation:
    """How this thread's latest forward pass ran."""
    trace = net.latest_trace()
    schedules = [schedule for schedule, _ in trace if schedule is not NO_CALLS]
    return Explanation(net.session.settings, schedules, list(timings(trace)), why_without_winograd(trace))
