"""Time cvdnn-onnx beside its peers on the models of build.py, and keep the figures as JSON for report.py.

A part is memory, start, sizes, or a suite: any folder in FOLDER that holds NAME.onnx, with the inputs in NAME.npz.
"""

import argparse
import math
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import engines
import footprint
import numpy as np
import results

ROUNDS = 3
SECONDS_EACH = 0.06
NETWORK_PEERS = ["opencv", "onnxruntime", "openvino", "ncnn", "mnn"]
IN_16_BITS = ["openvino16", "ours16"]
INT8_PEERS = [
    "opencv",
    "onnxruntime",
    "openvino",
]  # MNN refuses or misreads all of these files, and ncnn has its own form
LAYER_SUITES = [path.stem for path in Path(__file__).parent.glob("*.json")]
FOOTPRINTS = {
    "memory": (footprint.memory, ["decoders/*", "everyday/*", "int8/*"]),
    "start": (footprint.start_up, ["decoders/ppocrv6_det", "decoders/piper", "everyday/mobilenet_v2"]),
    "sizes": (footprint.other_sizes, ["decoders/ppocrv6_det", "decoders/piper"]),
}


def entrants(suite: str) -> list[str]:
    if suite == "int8":
        return [*INT8_PEERS, "ours"]
    if suite in LAYER_SUITES:
        return [*NETWORK_PEERS, "torch", "ours", *IN_16_BITS]
    return [*NETWORK_PEERS, "ours", *IN_16_BITS]


def error_and_limit(suite: str, engine: str, y: np.ndarray | None, truth: np.ndarray) -> tuple[float, float]:
    """The largest difference over the largest value or, where the arithmetic is narrow, the same by RMS."""
    if y is None or y.shape != truth.shape:
        return math.inf, 0
    difference = y.astype(np.float64) - truth
    if suite == "int8" or engine in IN_16_BITS:
        # Engines round at different places, so this only rules out nonsense. The tables give the error.
        return float(np.linalg.norm(difference) / np.linalg.norm(truth)), 0.2
    return float(np.abs(difference).max() / np.abs(truth).max()), 1e-4 if suite in LAYER_SUITES else 2e-3


def load_and_check(path: Path, workers: dict[str, engines.Worker], threads: int) -> dict[str, float]:
    """The errors of the engines that agree with onnxruntime."""
    with ThreadPoolExecutor(threads) as pool:
        outputs = dict(zip(workers, pool.map(lambda name: workers[name](engines.load, name, path, threads), workers)))
    if outputs["onnxruntime"] is None:
        raise SystemExit(f"onnxruntime, which is the reference, cannot run {path}")
    errors = {}
    for engine, y in outputs.items():
        error, limit = error_and_limit(path.parent.name, engine, y, outputs["onnxruntime"])
        if error <= limit:
            errors[engine] = error
    return errors


def race(path: Path, workers: dict[str, engines.Worker], threads: int) -> dict[str, Any]:
    """The engines take turns, and each keeps its best round. One that is wrong, or crashes, has None."""
    errors = load_and_check(path, workers, threads)
    rounds = [{name: workers[name](engines.median_seconds, SECONDS_EACH) for name in errors} for _ in range(ROUNDS)]
    row: dict[str, Any] = dict.fromkeys(workers)
    for engine, error in errors.items():
        times = [turn[engine] for turn in rounds]
        if None not in times:
            row[engine] = {"ms": 1e3 * min(times), "error": error}
    return row


def models_of(part: str, folder: Path, quick: bool) -> Iterable[Path]:
    patterns = FOOTPRINTS[part][1] if part in FOOTPRINTS else [f"{part}/*"]
    paths = [path for pattern in patterns for path in sorted(folder.glob(f"{pattern}.onnx"))]
    if not paths:
        raise SystemExit(f"{folder} has no models for {part}: run build.py first")
    if quick:
        paths = sorted(paths, key=lambda path: path.stat().st_size)[:1]
    for path in paths:
        print(f"{part}: {path.stem}", flush=True)
        yield path


def measure(part: str, paths: Iterable[Path], threads: int) -> results.Rows:
    if part in FOOTPRINTS:
        return {path.stem: FOOTPRINTS[part][0](path, threads) for path in paths}
    workers = {name: engines.Worker() for name in entrants(part)}
    return {path.stem: race(path, workers, threads) for path in paths}


def check(suite: str, paths: Iterable[Path], threads: int) -> None:
    workers = {name: engines.Worker() for name in entrants(suite)}
    for path in paths:
        errors = load_and_check(path, workers, threads)
        print("   ", *(f"{name} {errors[name]:.0e}" if name in errors else f"{name} FAILS" for name in workers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*results.SUITES, *FOOTPRINTS], help="all, if none is named")
    parser.add_argument("--folder", type=Path, default=results.FOLDER)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--quick", action="store_true", help="one model of each part, with its figures kept apart")
    parser.add_argument("--check", action="store_true", help="time nothing: convert, compile and print the errors")
    options = parser.parse_args()
    for part in options.parts:
        start = time.perf_counter()
        paths = models_of(part, options.folder, options.quick)
        if not options.check:
            file = results.home(options.folder, options.quick) / f"{part}.json"
            results.save(file, options.threads, measure(part, paths, options.threads))
            print(f"Wrote {file} after {time.perf_counter() - start:.0f} s")
        elif part not in FOOTPRINTS:
            check(part, paths, options.threads)


if __name__ == "__main__":
    main()
