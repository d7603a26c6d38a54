"""Each engine behind one interface, in a process of its own, so that no thread pool spins against another."""

import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

Feeds = dict[str, np.ndarray]
Forward = Callable[[Feeds], np.ndarray]


def _ours(path: Path, threads: int, example: Feeds, narrow: bool = False) -> Forward:
    import cvdnn_onnx

    cvdnn_onnx.setNumThreads(threads)
    net = cvdnn_onnx.readNetFromONNX(path)
    if narrow:
        net.setPreferableTarget(cvdnn_onnx.DNN_TARGET_CPU_16BIT)
    return net.forward


def _opencv(path: Path, threads: int, example: Feeds) -> Forward:
    import cv2

    cv2.setNumThreads(threads)
    net = cv2.dnn.readNetFromONNX(str(path))

    def forward(feeds: Feeds) -> np.ndarray:
        for name in feeds:
            net.setInput(feeds[name], name)
        return net.forward()

    return forward


def _onnxruntime(path: Path, threads: int, example: Feeds) -> Forward:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(3)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, settings)
    return lambda feeds: session.run(None, feeds)[0]


def _openvino(path: Path, threads: int, example: Feeds, narrow: bool = False) -> Forward:
    sys.modules["openvino_telemetry"] = None
    import openvino

    model = openvino.Core().read_model(path)
    if min(x.ndim for x in example.values()) > 1:  # it is faster with fixed sizes, where a model allows them
        with suppress(RuntimeError):
            model.reshape({name: x.shape for name, x in example.items()})
    settings = {"INFERENCE_NUM_THREADS": threads} | ({} if narrow else {"INFERENCE_PRECISION_HINT": "f32"})
    request = openvino.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


def _torch(path: Path, threads: int, example: Feeds) -> Forward:
    """Only for a model that is one ConvTranspose with even pads."""
    import onnx
    import torch

    torch.set_num_threads(threads)
    graph = onnx.load(path).graph
    stored = [torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in graph.initializer]
    rank = stored[0].ndim - 2
    given = {a.name: a.ints[:] or a.i for a in graph.node[0].attribute}
    window = given["strides"], given.get("pads", [0])[:rank], given.get("output_padding", 0)
    rest = given.get("group", 1), given.get("dilations", 1)
    function = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)[rank - 1]
    return lambda feeds: function(torch.from_numpy(feeds["x"]), *stored, *window, *rest).numpy()


def _converted(path: Path, peer: str, *command: str) -> Path:
    """A folder in which a peer's converter has been run on model.onnx. It is kept, as converters are slow."""
    import onnx

    folder = path.parent / "converted" / f"{path.stem}-{path.stat().st_mtime_ns}-{peer}-{version(peer)}"
    if not (folder / "log").exists():
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(onnx.load(path), folder / "model.onnx")
        finished = subprocess.run(command, cwd=folder, capture_output=True, timeout=120)
        for copy in folder.glob("*.onnx"):
            copy.unlink()
        (folder / "log").write_bytes(finished.stdout + finished.stderr)
    return folder


def _ncnn(path: Path, threads: int, example: Feeds) -> Forward:
    """Only for one input. It has no batch axis, so a batch runs item by item."""
    import ncnn
    import pnnx

    [(name, x)] = example.items()
    net = ncnn.Net()
    net.opt.num_threads = threads
    net.opt.use_vulkan_compute = False
    for narrow in "bf16_storage", "fp16_packed", "fp16_storage", "fp16_arithmetic":
        setattr(net.opt, f"use_{narrow}", False)
    shape = f"inputshape={list(x.shape)}".replace(" ", "")
    folder = _converted(path, "pnnx", pnnx.EXEC_PATH, "model.onnx", shape, "fp16=0")
    if net.load_param(f"{folder}/model.ncnn.param") or net.load_model(f"{folder}/model.ncnn.bin"):
        raise ValueError("ncnn refuses the converted model")

    def item(image: np.ndarray) -> np.ndarray:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image).clone())
            return np.array(extractor.extract("out0")[1])

    return lambda feeds: item(feeds[name][0])[None] if len(x) == 1 else np.stack([*map(item, feeds[name])])


def _mnn(path: Path, threads: int, example: Feeds) -> Forward:
    import onnx
    from MNN import expr, nn

    # The converter's library: its command would send a usage report.
    arguments = ["", "-f", "ONNX", "--modelFile", "model.onnx", "--MNNModel", "model.mnn"]
    first = onnx.load(path, load_external_data=False).graph.output[0].name
    runtime = nn.create_runtime_manager(({"backend": 0, "numThread": threads, "precision": "high"},))
    folder = _converted(path, "MNN", sys.executable, "-c", f"import _tools; _tools.mnnconvert({arguments})")
    module = nn.load_module_from_file(f"{folder}/model.mnn", list(example), [first], runtime_manager=runtime)

    def blob(x: np.ndarray) -> Any:
        values, kind = (x, expr.float) if x.dtype.kind == "f" else (x.astype(np.int32), expr.int)
        return expr.const(values, list(x.shape), expr.NCHW, kind)

    return lambda feeds: expr.convert(module.forward([*map(blob, feeds.values())])[0], expr.NCHW).read().copy()


ENGINES = {load.__name__[1:]: load for load in (_opencv, _onnxruntime, _openvino, _ncnn, _mnn, _torch, _ours)}
# OpenVINO as it comes, which is bfloat16 on a CPU that has it, and our 16-bit target.
ENGINES |= {f"{name}16": partial(ENGINES[name], narrow=True) for name in ("openvino", "ours")}
_loaded: dict[str, Any] = {}


def load(engine: str, path: Path, threads: int) -> np.ndarray:
    """Load NAME.onnx, and give its first output for the inputs in NAME.npz."""
    feeds = dict(np.load(path.with_suffix(".npz")))
    _loaded.clear()
    _loaded.update(feeds=feeds, forward=ENGINES[engine](path, threads, feeds))
    return np.array(_loaded["forward"](feeds))


def median_seconds(duration: float) -> float:
    """Of the calls that fill `duration`, and of at least three unless they are very slow."""
    forward = partial(_loaded["forward"], _loaded["feeds"])
    times: list[float] = []
    elapsed = 0.0
    while elapsed < duration or (len(times) < 3 and elapsed < 0.3):
        start = time.perf_counter()
        forward()
        times.append(time.perf_counter() - start)
        elapsed += times[-1]
    return statistics.median(times)


class Worker:
    """A process that is started again if an engine takes it down."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function's result, or None if it failed."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        job = self._pool.submit(function, *arguments)
        if isinstance(job.exception(), BrokenExecutor):
            self._pool = None
        time.sleep(0.06)  # until its threads are asleep
        return None if job.exception() else job.result()
