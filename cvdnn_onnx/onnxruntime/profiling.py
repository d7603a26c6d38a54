"""`enable_profiling`: the runs and their steps, as events in the Chrome trace format that onnxruntime writes."""

import json
import os
import threading
import time
from itertools import count

from cvdnn_onnx.onnxruntime.environment import CPU
from cvdnn_onnx.onnxruntime.errors import Fail
from cvdnn_onnx.runtime.engine import timings
from cvdnn_onnx.runtime.traces import Trace

MAX_EVENTS = 1_000_000  # onnxruntime stops there too


class Recorder:
    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._stem = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}"
        self._events: list[dict[str, object]] = []

    def record(self, trace: Trace, start_ns: int) -> None:
        """A run that has just ended. Only its steps' durations are measured, so they are laid end to end."""
        if len(self._events) >= MAX_EVENTS:
            return
        clock = (start_ns - self.start_ns) / 1000
        events = [_event("Session", "model_run", clock, (time.time_ns() - start_ns) / 1000, {})]
        for step in timings(trace):
            first = step.node.members()[0]
            details = {"op_name": first.type, "provider": CPU, "algorithm": step.algorithm}
            events.append(_event("Node", f"{first.name}_kernel_time", clock, step.seconds * 1e6, details))
            clock += step.seconds * 1e6
        self._events.extend(events)

    def write(self) -> str:
        """The name of a new file. Sessions that began in the same second must not overwrite each other's."""
        for attempt in count():
            path = f"{self._stem}_{attempt}.json" if attempt else f"{self._stem}.json"
            try:
                with open(path, "x", encoding="utf-8") as file:
                    json.dump(self._events, file)
            except FileExistsError:
                continue
            except OSError as fault:
                raise Fail(f"the profile cannot be written to {path!r}: {fault.strerror}") from fault
            break
        return path


def _event(category: str, name: str, start: float, duration: float, details: dict[str, str]) -> dict[str, object]:
    """Times are in whole microseconds."""
    return {
        "cat": category,
        "name": name,
        "ph": "X",  # an event with a duration
        "pid": os.getpid(),
        "tid": threading.get_native_id(),
        "ts": round(start),
        "dur": round(duration),
        "args": details,
    }
