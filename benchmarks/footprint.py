"""Start-up time, peak memory, and the cost of a new input size. Each measurement gets a fresh process."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from engines import ENGINES

IMPORTS = {"ours": "numpy, cvdnn_onnx", "onnxruntime": "numpy, onnxruntime"}
_FIRST_RESULT = {
    "ours": "cvdnn_onnx.readNetFromONNX(sys.argv[1]).forward(dict(numpy.load(sys.argv[2])))",
    "onnxruntime": "onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))",
}


def _wall_seconds(code: str, *arguments: Path, **environment: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, env=os.environ | environment)
    return time.perf_counter() - start


def start_up(path: Path, threads: int) -> dict[str, float]:
    """Seconds from a process's start to its first result, with each engine's default threads. The best of some runs."""

    def seconds(engine: str, cache: str) -> float:
        code = f"import sys, {IMPORTS[engine]}; {_FIRST_RESULT[engine]}"
        return _wall_seconds(code, path, path.with_suffix(".npz"), NUMBA_CACHE_DIR=cache)

    cold = []
    rounds = []
    for _ in range(2):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(seconds("ours", cache))
            rounds += [(seconds("onnxruntime", cache), seconds("ours", cache)) for _ in range(2)]
    theirs, warm = np.min(rounds, 0)
    return {"onnxruntime": theirs, "Ours, warm JIT cache": warm, "Ours, empty cache": min(cold)}


def status_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(field + ":")[2].split()[0]) / 1024


def _mib_and_seconds(engine: str, path: Path, threads: int, sizes: tuple[int, ...] = ()) -> tuple[float, float]:
    for module in IMPORTS[engine].split(", "):
        __import__(module)
    feeds = _resized(dict(np.load(path.with_suffix(".npz"))), sizes)
    before = status_mib("VmRSS")
    forward = ENGINES[engine](path, threads, feeds)
    seconds = min(timeit.repeat(lambda: forward(feeds), number=1, repeat=4))
    return status_mib("VmHWM") - before, seconds


def _in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def memory(path: Path, threads: int) -> dict[str, float]:
    """Peak MiB beyond the imports, for a load and four passes, with a warm JIT cache. Linux only."""

    def peak(engine: str) -> float:
        return _in_fresh_process(_mib_and_seconds, engine, path, threads)[0]

    with ThreadPoolExecutor() as pool:
        theirs = pool.submit(peak, "onnxruntime")
        peak("ours")  # fills the JIT cache
        return {"onnxruntime": theirs.result(), "Ours": peak("ours")}


def _tenfold(path: Path, threads: int) -> dict[str, float]:
    shape = _largest_shape(path)
    sizes = [(480, 480), (1440, 1600)] if len(shape) == 4 else [(shape[-1],), (10 * shape[-1],)]
    rounds = [[_in_fresh_process(_mib_and_seconds, "ours", path, threads, size) for size in sizes] for _ in range(3)]
    small, large = np.min(rounds[1:], 0)  # the first may have compiled
    mib, seconds = large / small
    return {"Time for ten times the input": seconds, "Memory for it": mib}


def _largest_shape(path: Path) -> tuple[int, ...]:
    return max(np.load(path.with_suffix(".npz")).values(), key=np.size).shape


def _resized(feeds: dict[str, np.ndarray], sizes: tuple[int, ...]) -> dict[str, np.ndarray]:
    """The largest input with its last axes cut or repeated. An input that holds its length follows it."""
    name = max(feeds, key=lambda name: feeds[name].size)
    x = before = feeds[name]
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        x = x.take(np.arange(size), axis, mode="wrap")
    return {
        key: np.array([x.shape[-1]]) if y.tolist() == [before.shape[-1]] else y
        for key, y in feeds.items()
        if key != name
    } | {name: x}


def _first_and_repeated(path: Path, threads: int, sizes: list[tuple[int, ...]]) -> dict[str, float]:
    feeds = dict(np.load(path.with_suffix(".npz")))
    forward = ENGINES["ours"](path, threads, feeds)
    times = []
    forward(feeds)
    for size in sizes:
        resized = _resized(feeds, size)
        stamps = [time.perf_counter()]
        for _ in range(3):
            forward(resized)
            stamps.append(time.perf_counter())
        times.append(np.diff(stamps)[[0, 2]])
    first, repeated = np.transpose(times) * 1e3
    return {
        "At a new size, ms": np.median(first),
        "Repeated, ms": np.median(repeated),
        "Median ratio": np.median(first / repeated),
        "Ratio of the sums": sum(first) / sum(repeated),
    }


def other_sizes(path: Path, threads: int) -> dict[str, float]:
    """The first and the third call at 24 sizes around the model's, and the growth for ten times the input."""
    shape = _largest_shape(path)
    if len(shape) == 4:  # decoders want multiples of 32
        sizes = [(shape[2] + 32 * i, shape[3] + 32 * j) for i in range(-2, 3) for j in range(-2, 3) if i or j]
    else:
        sizes = [(shape[-1] + 2 * i,) for i in range(-12, 13) if i]
    sizes = [sizes[i] for i in np.random.default_rng(0).permutation(len(sizes))]
    _in_fresh_process(_first_and_repeated, path, threads, sizes)  # fills the JIT cache
    return _in_fresh_process(_first_and_repeated, path, threads, sizes) | _tenfold(path, threads)
