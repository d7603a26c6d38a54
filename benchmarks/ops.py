"""Every op of docs/ops.md beside onnxruntime, at a small and a large size.

It fails if an op has no case or a result is wrong, and ends with the ops that are more than twice as slow.
"""

import argparse
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as failures
from op_cases import Case, all_cases

import cvdnn_onnx
from cvdnn_onnx.net.explaining import explain

SIZES = {"small": (8, 16), "large": (64, 96)}  # channels, and the side of a map
SETTLING_SECONDS = 0.01  # in which the threads of the engine that ran last fall asleep


class Result(NamedTuple):
    ours: float  # seconds
    theirs: float | None  # None if onnxruntime lacks the op
    agrees: bool
    in_numpy: bool

    @property
    def is_slow(self) -> bool:
        return self.theirs is not None and self.ours > 2 * self.theirs

    def __str__(self) -> str:
        peer = f"{self.theirs * 1e6:10.1f} {self.theirs / self.ours:6.2f}" if self.theirs else f"{'-':>10} {'-':>6}"
        return f"{self.ours * 1e6:10.1f} {peer}"


def documented_ops() -> list[str]:
    table = (Path(__file__).parents[1] / "docs/ops.md").read_text(encoding="utf-8").partition("## The table")[2]
    return [op for op in re.findall(r"^\| (\w+) \|", table, re.MULTILINE) if op != "Op"]


def median_seconds(run: Callable[[], object], duration: float) -> float:
    time.sleep(min(SETTLING_SECONDS, duration))
    stamps = [time.perf_counter()]
    while len(stamps) < 4 or stamps[-1] - stamps[0] < duration:
        run()
        stamps.append(time.perf_counter())
    return statistics.median(np.diff(stamps))


def agree(y: np.ndarray, expected: np.ndarray, case: Case) -> bool:
    if (y.shape, y.dtype) != (expected.shape, expected.dtype):
        return False
    if y.dtype.kind == "f":
        return case.is_random or np.allclose(y, expected, 1e-3, 1e-3 * np.abs(expected).max())
    steps = 1 if y.dtype == np.uint8 else 0  # a quantized result may round the other way
    return case.is_random or np.abs(y.astype(np.int64) - expected).max() <= steps


def race(case: Case, threads: int, duration: float) -> Result:
    model = case.model()
    net = cvdnn_onnx.readNetFromONNX(model)
    y = net.forward(case.fed)
    in_numpy = any(call.reason for call in explain(net).calls)
    ours = median_seconds(lambda: net.forward(case.fed), duration)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    try:  # its threads end with this call, so they never spin against ours
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except (failures.Fail, failures.InvalidGraph, failures.NotImplemented):
        return Result(ours, None, True, in_numpy)
    agrees = agree(y, session.run(None, case.fed)[0], case)
    return Result(ours, median_seconds(lambda: session.run(None, case.fed), duration), agrees, in_numpy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="by default, all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each engine, op and size")
    arguments = parser.parse_args()
    cvdnn_onnx.setNumThreads(arguments.threads)
    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(4)

    cases = {size: all_cases(*SIZES[size]) for size in SIZES}
    ops = arguments.ops or documented_ops()
    if missing := [op for op in ops if op not in cases["small"]]:
        sys.exit(f"op_cases.py has no case for {', '.join(missing)}")
    print("Microseconds, and onnxruntime's time over ours.")
    print(f"{'':24}" + "".join(f"{size:>10} {'theirs':>10} {'ratio':>6}" for size in SIZES))
    results = {}
    for op in ops:
        row = {(op, size): race(cases[size][op], arguments.threads, arguments.seconds) for size in SIZES}
        print(f"{op:24}" + "".join(map(str, row.values())), flush=True)
        results |= row

    def listed(title: str, holds: Callable[[Result], bool], *sizes: str) -> list[str]:
        names = [op for op in ops if any(holds(results[op, size]) for size in sizes)]
        print(f"\n{title}: {', '.join(names) or 'none'}")
        return names

    listed("Not in onnxruntime, so not compared", lambda result: result.theirs is None, *SIZES)
    listed("With a step in NumPy", lambda result: result.in_numpy, *SIZES)
    for size in SIZES:
        listed(f"More than twice as slow when {size}", lambda result: result.is_slow, size)
    sys.exit(bool(listed("Wrong", lambda result: not result.agrees, *SIZES)))


if __name__ == "__main__":
    main()
