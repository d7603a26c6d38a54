"""Time the plugin beside stock OpenCV: `python benchmarks/plugin.py FOLDER [--threads N]`.

FOLDER holds NAME.onnx and, as NAME.npz, its inputs by name. Each run has a process of its own, because stock
OpenCV can crash on a model. A result that differs from onnxruntime's gets no time.
"""

import argparse
import os
import statistics
import timeit
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np
import onnx

import cvdnn_onnx
from cvdnn_onnx import plugin

READERS = {"stock": cv2.dnn.readNetFromONNX, "plugin": plugin.readNetFromONNX}
TOLERANCE = 2e-3  # of the largest expected value


def onnxruntime_result(path):
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(None, dict(np.load(path.with_suffix(".npz"))))[0]


def measure(reader, path, output, threads, repeats):
    """The first output, and the median seconds of a warm `setInput` and `forward`."""
    cv2.setNumThreads(threads)
    cvdnn_onnx.setNumThreads(threads)
    net, feeds = READERS[reader](str(path)), dict(np.load(path.with_suffix(".npz")))

    def run():
        for name, blob in feeds.items():
            net.setInput(blob, name)
        return net.forward(output)

    return run(), statistics.median(timeit.repeat(run, number=1, repeat=repeats))


def apart(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def milliseconds(expected, *arguments):
    """A number, or a word for why there is none."""
    try:
        y, seconds = apart(measure, *arguments)
    except BrokenExecutor:
        return "crashes"
    except cv2.error:
        return "fails"
    right = y.shape == expected.shape and np.abs(y - expected).max() <= TOLERANCE * np.abs(expected).max()
    return seconds * 1e3 if right else "wrong"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=cvdnn_onnx.getNumThreads())
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    os.environ["OPENCV_LOG_LEVEL"] = "OFF"
    print(f"OpenCV {cv2.__version__}, {options.threads} threads, median of {options.repeats}\n")
    print("| Model | Stock (ms) | Plugin (ms) | Stock / plugin |\n|---|--:|--:|--:|")
    for path in sorted(options.folder.glob("*.onnx")):
        graph = onnx.load(path, load_external_data=False).graph
        ops = {node.op_type for node in graph.node}
        if "ConvTranspose" not in ops or any(op.startswith("Random") for op in ops):  # nothing to time, or to check
            continue
        expected, run = apart(onnxruntime_result, path), (path, graph.output[0].name, options.threads, options.repeats)
        cells = [milliseconds(expected, reader, *run) for reader in READERS]
        cells.append("" if any(isinstance(cell, str) for cell in cells) else cells[0] / cells[1])
        print(f"| {path.stem} |", *[f"{c if isinstance(c, str) else format(c, '.2f')} |" for c in cells], flush=True)


if __name__ == "__main__":
    main()
