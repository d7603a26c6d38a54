"""Time a call of each Model class beside its parts: `python benchmarks/models.py FOLDER [--threads N]`.

FOLDER is the `decoders` folder that build.py makes. The parts are our bare forward pass and OpenCV's own picture work.
The latter is `blobFromImage`, plus OpenCV's class on a Net that only hands over our pass's output, less that Net's pass
and its own `blobFromImage`. All take turns, and each figure is a median.
"""

import argparse
import statistics
import time
from pathlib import Path

import cv2
import numpy as np
from onnx import TensorProto, helper, numpy_helper

import cvdnn_onnx as dnn

SCALE, MEAN = 1 / 127.5, (127.5, 127.5, 127.5)
# By network: the class, its call, and the input's width and height if the model leaves them open.
CASES = {
    "unet2d": ("SegmentationModel", "segment", (256, 256)),
    "segformer_b0": ("SegmentationModel", "segment", (256, 256)),
    "pose_resnet18": ("KeypointsModel", "estimate", (192, 256)),
    "ppocrv6_det": ("TextDetectionModel_DB", "detect", (640, 640)),
    "ppocrv6_rec": ("TextRecognitionModel", "recognize", (320, 48)),
    "fsrcnn": ("Model", "predict", (256, 256)),
}


def page(channels):
    image = np.full((960, 1280, channels), 255, np.uint8)
    for top in range(60, 960, 45):
        cv2.putText(image, f"Line {top} of a page of plain text", (40, top), cv2.FONT_HERSHEY_SIMPLEX, 1, (0, 0, 0), 2)
    return image


def handing_over(y):
    """An OpenCV Net that gives `y` for any picture of one pixel."""
    nodes = [helper.make_node("ReduceMax", ["x"], ["top"], keepdims=0), helper.make_node("Max", ["y0", "top"], ["y"])]
    declared = [helper.make_tensor_value_info(*x) for x in [("x", 1, (1, 1, 1, 1)), ("y", TensorProto.FLOAT, y.shape)]]
    graph = helper.make_graph(nodes, "given", declared[:1], declared[1:], [numpy_helper.from_array(y, "y0")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8))


def calls(path, kind, method, size):
    net = dnn.readNetFromONNX(path)
    channels, *declared = net.getInputs()[0].shape[1:]
    size = tuple(n if isinstance(n, int) else other for n, other in zip(declared[::-1], size))
    frame, lowest = page(channels), np.full((1, 1), -1e30, np.float32)
    y = net.forward(blob := cv2.dnn.blobFromImage(frame, SCALE, size, MEAN))
    # OpenCV's classes take a bare map, and the steps first.
    stand_in = handing_over({"detect": y[0, 0], "recognize": y.swapaxes(0, 1)}.get(method, y))
    ours, theirs = getattr(dnn, kind)(net), getattr(cv2.dnn, kind)(stand_in)
    ours.setInputParams(SCALE, size, MEAN)
    theirs.setInputParams(1, (1, 1))
    for model in (ours, theirs) if method == "recognize" else ():
        model.setDecodeType("CTC-greedy").setVocabulary(["a"] * (y.shape[2] - 1))
    # Their detector scales its boxes by the frame's size, so it gets a frame as large.
    dummy = np.tile(lowest, frame.shape[:2])
    return {
        "call": lambda: getattr(ours, method)(frame),
        "pass": lambda: net.forward(blob),
        "blob": lambda: cv2.dnn.blobFromImage(frame, SCALE, size, MEAN),
        "their call": lambda: getattr(theirs, method)(dummy),
        "their pass": lambda: theirs.predict(dummy),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=dnn.getNumThreads())
    parser.add_argument("--repeats", type=int, default=25)
    options = parser.parse_args()
    cv2.setNumThreads(options.threads)
    dnn.setNumThreads(options.threads)
    print(f"OpenCV {cv2.__version__}, {options.threads} threads, median of {options.repeats}\n")
    print("| Model | Class | Call (ms) | Pass (ms) | Picture work (ms) | Call / both |\n|---|---|--:|--:|--:|--:|")
    for name, case in CASES.items():
        if not (path := options.folder / f"{name}.onnx").exists():
            continue
        parts = calls(path, *case)
        seconds = {part: [] for part in parts}
        for _ in range(options.repeats + 1):
            for part, call in parts.items():
                start = time.perf_counter()
                call()
                seconds[part].append(time.perf_counter() - start)
        ms = {part: statistics.median(values[1:]) * 1e3 for part, values in seconds.items()}
        work = ms["blob"] + max(ms["their call"] - ms["their pass"], 0)
        cells = ms["call"], ms["pass"], work, ms["call"] / (ms["pass"] + work)
        print(f"| {name} | {case[0]} |", *[f"{cell:.2f} |" for cell in cells], flush=True)


if __name__ == "__main__":
    main()
