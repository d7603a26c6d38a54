"""The one window into a Net's insides, for the commands, the tools and the tests. It is not public."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cvdnn_layers.base import TensorSpec
from cvdnn_layers.lowering import Schedule
from cvdnn_onnx.net.net import Net
from cvdnn_onnx.runtime.engine import Settings, Timing, timings


class Explanation(NamedTuple):
    settings: Settings
    schedules: Sequence[Schedule]
    calls: Sequence[Timing]


def explain(net: Net) -> Explanation:
    """How this thread's latest forward pass ran."""
    return Explanation(net._engine.settings, [schedule for schedule, _ in net._trace], list(timings(net._trace)))


def load_kernels(net: Net, outputs: tuple[str, ...], inputs: Mapping[str, TensorSpec]) -> bool:
    """Those that a forward pass would need. False if only running it can tell."""
    return net._engine.program(outputs).load_kernels(inputs, net._engine.options())
