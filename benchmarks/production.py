"""How memory, load time and a cluster scale: python benchmarks/production.py [memory] [load] [dask]. Linux only."""

import mmap
import sys
import time
import timeit
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import cvdnn_onnx


def blocks(count: int, channels: int) -> bytes:
    """A chain of blocks of four nodes, each of which halves and restores any image's size."""
    random, nodes, weights = np.random.default_rng(0), [], []
    for i in range(count):
        for name, size in (f"down{i}", 3), (f"up{i}", 4):
            array = random.standard_normal((channels, channels, size, size), np.float32) / (size * channels**0.5)
            weights.append(numpy_helper.from_array(array, name))
        nodes += [
            helper.make_node("Conv", [f"x{i}", f"down{i}"], [f"a{i}"], strides=[2, 2], pads=[1] * 4),
            helper.make_node("Relu", [f"a{i}"], [f"b{i}"]),
            helper.make_node("ConvTranspose", [f"b{i}", f"up{i}"], [f"c{i}"], strides=[2, 2], pads=[1] * 4),
            helper.make_node("Sigmoid", [f"c{i}"], [f"x{i + 1}"]),
        ]
    x, y = (helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, None) for i in (0, count))
    graph = helper.make_graph(nodes, "blocks", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def memory() -> None:
    net = cvdnn_onnx.readNetFromONNX(blocks(8, 32))
    net.forward(np.ones((1, 32, 64, 64), np.float32))
    before = resident_mib()
    for i in range(200):
        net.forward(np.ones((1, 32, 65 + i, 65 + i * 37 % 200), np.float32))
    print(f"200 input sizes grow the resident memory by {resident_mib() - before:.0f} MiB")


def load() -> None:
    x = np.ones((1, 8, 8, 8), np.float32)
    for nodes in 500, 1000, 5000, 20000:
        data = blocks(nodes // 4, 8)
        loading, running = (
            min(timeit.repeat(work, "gc.enable()", number=1, repeat=3)) / nodes * 1e6
            for work in (
                lambda data=data: cvdnn_onnx.readNetFromONNX(data),
                lambda data=data: cvdnn_onnx.readNetFromONNX(data).forward(x),
            )
        )
        print(f"{nodes:6,} nodes: {loading:.0f} µs a node to load, {running:.0f} with the first forward")


def dask() -> None:
    from dask.distributed import Client

    net = cvdnn_onnx.readNetFromONNX(blocks(32, 64))
    blobs = np.random.default_rng(0).random((72, 1, 64, 96, 96), np.float32)
    for workers in 1, 2:
        with Client(n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
            client.run(cvdnn_onnx.setNumThreads, 1)
            shipped = client.scatter(net, broadcast=True)
            for batch in blobs[:8], blobs[8:]:  # the first warms the workers up
                start = time.perf_counter()
                client.gather([client.submit(cvdnn_onnx.Net.forward, shipped, blob) for blob in batch])
            print(f"{workers} Dask worker(s) of one thread: {len(batch) / (time.perf_counter() - start):.1f} blobs/s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, load, dask)}
    for name in sys.argv[1:] or parts:
        parts[name]()
