"""Tiles and streams against a whole pass: python benchmarks/tiles.py FOLDER [memory] [time] [streams] [speech].

FOLDER holds unet2d, hifigan, piper_decoder and piper, each as NAME.onnx with its inputs in NAME.npz. Linux only.
"""

import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import cvdnn_onnx as dnn

FRAME, TENFOLD, TILE = (2160, 3840), (6480, 12800), 1024
STREAM, PIECE = 512, 64  # frames
SENTENCE, RATE = 6, 22050  # seconds, and samples in each


def _mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(field + ":")[2].split()[0]) / 1024


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


def _peak(path: Path, size: tuple[int, int], tiled: bool) -> tuple[float, float]:
    """MiB beyond the imports, and how many of them are the input and the output."""
    before, net, x = _mib("VmRSS"), dnn.readNetFromONNX(path), _noise(1, 3, *size)
    y = net.forwardTiled(x, TILE) if tiled else net.forward(x)
    return _mib("VmHWM") - before, (x.nbytes + y.nbytes) / 2**20


def _ratio(name: str, work: Callable[[], object], whole: Callable[[], object], rounds: int = 7) -> None:
    """The best of several rounds, in turns. The first one plans."""
    seconds = np.empty((rounds + 1, 2))
    for turn, side in np.ndindex(seconds.shape):
        dnn.setRNGSeed(0)
        start = time.perf_counter()
        (work, whole)[side]()
        seconds[turn, side] = time.perf_counter() - start
    ours, theirs = seconds[1:].min(0) * 1000
    print(f"{name}: {ours:.0f} ms, {ours / theirs:.2f} of a whole pass's {theirs:.0f} ms")


def memory(folder: Path) -> None:
    jobs = [(FRAME, True), (FRAME, False), (FRAME, True), (TENFOLD, True)]  # the first fills the JIT cache
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        _, (whole, _), *tiled = [pool.submit(_peak, folder / "unet2d.onnx", *job).result() for job in jobs]
    print(f"unet2d at {FRAME}: {tiled[0][0]:.0f} MiB, {tiled[0][0] / whole:.2f} of a whole pass's {whole:.0f} MiB")
    for size, (peak, ends) in zip((FRAME, TENFOLD), tiled):
        print(f"unet2d at {size}: {peak - ends:.0f} MiB beyond the input and the output")


def tiles(folder: Path) -> None:
    net, x = dnn.readNetFromONNX(folder / "unet2d.onnx"), _noise(1, 3, *FRAME)
    _ratio(f"unet2d at {FRAME} in tiles of {TILE}", lambda: net.forwardTiled(x, TILE), lambda: net.forward(x), 3)


def streams(folder: Path) -> None:
    def race(name: str) -> None:
        [example] = np.load(folder / f"{name}.npz").values()
        net, x = dnn.readNetFromONNX(folder / f"{name}.onnx"), _noise(*example.shape[:-1], STREAM)

        def stream() -> None:
            running = net.createStream()
            for piece in np.split(x, STREAM // PIECE, -1):
                running.push(piece)
            running.finish()

        _ratio(f"{name} in pieces of {PIECE} frames", stream, lambda: net.forward(x))

    race("hifigan")
    race("piper_decoder")


def speech(folder: Path) -> None:
    net, feeds = dnn.readNetFromONNX(folder / "piper.onnx"), dict(np.load(folder / "piper.npz"))
    dnn.setRNGSeed(0)
    count = round(feeds["input"].size * SENTENCE * RATE / net.forward(feeds).size)
    feeds |= {"input": np.resize(feeds["input"], (1, count)), "input_lengths": np.array([count])}
    print(f"piper says {net.forward(feeds).size / RATE:.1f} s")
    _ratio("its first piece", lambda: next(net.forwardStream(feeds)), lambda: net.forward(feeds))
    _ratio("all its pieces", lambda: list(net.forwardStream(feeds)), lambda: net.forward(feeds))


if __name__ == "__main__":
    parts = {"memory": memory, "time": tiles, "streams": streams, "speech": speech}
    if len(sys.argv) < 2 or not parts.keys() >= set(sys.argv[2:]):
        sys.exit(__doc__)
    for part in sys.argv[2:] or parts:
        parts[part](Path(sys.argv[1]).expanduser())
