"""What looking for no-data values adds to a pass on ordinary data.

python benchmarks/no_data.py [MODEL.onnx ...]

Without models it times single 3x3 convolutions, where the look weighs most. A dynamic axis gets the size 256.
"""

import sys
import time
from functools import partial

import numpy as np
from onnx import numpy_helper, parser

import cvdnn_onnx as dnn

ROUNDS = 40
LAYERS = (32, 66), (64, 56), (64, 256), (256, 14)  # channels, and the side of the map
RANDOM = np.random.default_rng(0)


def convolution(channels: int, side: int) -> dnn.Net:
    header = f'<opset_import: ["": 18]> g (float[1, {channels}, {side}, {side}] x) => (y)'
    model = parser.parse_model(header + "{ y = Conv <pads = [1, 1, 1, 1]> (x, w) }")
    weights = RANDOM.standard_normal((channels, channels, 3, 3), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    return dnn.readNetFromONNX(model)


def report(name: str, net: dnn.Net) -> None:
    feeds = {}
    for x in net.getInputs():
        shape = [size if isinstance(size, int) else 256 if axis else 1 for axis, size in enumerate(x.shape or ())]
        feeds[x.name] = RANDOM.standard_normal(shape).astype(x.dtype)
    session = net.session
    program = session.program(session.graph.outputs)
    passes = partial(session.run, feeds), lambda: program.run(feeds, session.options(), [])
    seconds = np.zeros((ROUNDS, 2))
    for turn, side in np.ndindex(seconds.shape):
        start = time.perf_counter()
        passes[side]()
        seconds[turn, side] = time.perf_counter() - start
    watched, bare = np.median(seconds, 0)
    print(f"{name:40} {bare * 1e3:9.3f} ms  {watched / bare - 1:+.1%}")


if __name__ == "__main__":
    for path in sys.argv[1:]:
        report(path, dnn.readNetFromONNX(path))
    for layer in () if sys.argv[1:] else LAYERS:
        report("{} channels of {} squared".format(*layer), convolution(*layer))
