"""The CPU's side of the lowering contract."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from cvdnn_layers.base import FAULTS, Array, Layer, TensorSpec, blame
from cvdnn_layers.lowering import Host, Lowering, Runner, Schedule


class CpuBackend:
    def __init__(self, winograd: bool = True) -> None:
        self.winograd = winograd

    def lower(self, layer: Layer, inputs: Sequence[Any], outputs: Sequence[TensorSpec]) -> Lowering | None:
        return None

    def copy(self, spec: TensorSpec) -> Any:
        return Host(lambda x: [x], 1)

    def to_host(self, array: Any) -> Array:
        return array

    def link(self, schedule: Schedule) -> Runner:
        def run(inputs: Sequence[Any]) -> Any:
            outputs = [np.empty(spec.shape, spec.dtype) for spec in schedule.outputs]
            slots, seconds = [None, np.empty(schedule.arena_bytes, np.uint8), *inputs, *outputs], []
            for call in schedule.calls:
                start = time.perf_counter()
                views = [
                    s and np.ndarray(s.shape, s.dtype, slots[b.slot] if b.slot else b.array, b.offset)
                    for b, s in zip(call.buffers, call.specs)
                ]
                try:
                    results = call.kernel.function(*views[: call.kernel.inputs])
                except FAULTS as fault:
                    raise blame(call.node.label, fault) from fault
                for view, result in zip(views[call.kernel.inputs :], results):
                    assert view.shape == result.shape and view.dtype == result.dtype, (
                        call.node.label,
                        view.shape,
                        result.shape,
                        result.dtype,
                    )
                    view[...] = result
                seconds.append(time.perf_counter() - start)
            return outputs, lambda: seconds

        return run
