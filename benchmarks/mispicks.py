"""The layers for which the cost model picks a way that is over 10% slower than the best one on offer.

Maps are planar, and both GEMMs' ways are timed, each as the model would cut it into tasks. Some picks are slow on
purpose: the choice gives up a little speed for memory, and for float32's precision.
"""

import argparse
import json
import time
from contextlib import AbstractContextManager, ExitStack
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

import cvdnn_onnx as dnn
from cvdnn_layers.cpu import products
from cvdnn_layers.cpu.channels_last import cost as row_cost
from cvdnn_layers.cpu.channels_last import product
from cvdnn_layers.cpu.channels_last.packing import Panels
from cvdnn_layers.cpu.formats import roundings
from cvdnn_layers.cpu.formats.float32 import FLOATS
from cvdnn_layers.cpu.gemm import arguments, choice, cost
from cvdnn_layers.cpu.gemm.algorithm import Algorithm
from cvdnn_layers.cpu.tensors import Way
from cvdnn_onnx.net.explaining import explain
from cvdnn_onnx.runtime import session

TOLERANCE = 1.1
RIVALS = 12  # the cheapest by estimate are timed
ROUNDS = 5
SECONDS_EACH = 0.02  # in a round


class Case(NamedTuple):
    name: str
    op: str
    x: list[int]
    w: list[int]
    attributes: dict[str, object]

    def model(self) -> ModelProto:
        weights = np.random.default_rng(0).standard_normal(self.w, np.float32)
        graph = helper.make_graph(
            [helper.make_node(self.op, ["x", "w"], ["y"], **self.attributes)],
            self.name,
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, self.x)],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
            [numpy_helper.from_array(weights, "w")],
        )
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def cases() -> list[Case]:
    """The deconvolutions of layers.json, and convolutions such as a ResNet's."""
    listed = []
    for layer in json.loads(Path(__file__).with_name("layers.json").read_text()):
        listed.append(Case(layer.pop("name"), "ConvTranspose", layer.pop("x"), layer.pop("w"), layer))
    for channels, size in (16, 112), (64, 56), (128, 28), (256, 14), (512, 7):
        for kernel, stride, outputs in (1, 1, 4 * channels), (3, 1, channels), (3, 2, 2 * channels):
            name = f"conv{kernel}x{kernel}-stride{stride}-{channels}x{size}"
            attributes: dict[str, object] = {"strides": [stride] * 2, "pads": [kernel // 2] * 4}
            listed.append(
                Case(name, "Conv", [1, channels, size, size], [outputs, channels, kernel, kernel], attributes)
            )
    return listed


def on_offer(request: choice.Request, sizes: tuple[int, ...]) -> list[Algorithm]:
    """The cheapest first."""
    formats = [FLOATS, *roundings(request.channels)] if request.format.is_rounded else [request.format]
    offered = [
        algorithm
        for format in formats
        for prepacked in ([True, False] if format.packs_in_a_task else [True])
        for algorithm in choice.algorithms(request._replace(format=format), prepacked)
    ]
    return sorted(offered, key=lambda algorithm: cost.best_box(algorithm, sizes).cycles)


def planned(case: Case, x: np.ndarray, target: int, *patches: AbstractContextManager[object]) -> dnn.Net:
    """A Net that has run once: with the cost model's pick, unless a patch forces another way."""
    net = dnn.readNetFromONNX(case.model())
    net.setPreferableTarget(target)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(session, "estimate", return_value=None))  # so the maps stay planar
        for patch in patches:
            stack.enter_context(patch)
        net.forward(x)
    return net


def preferring(on_rows: bool, overlap_add: bool) -> AbstractContextManager[object]:
    def cycles_of(way: Way) -> int:
        return (("on rows" in way.algorithm) != on_rows) + (("overlap-add" in way.algorithm) != overlap_add)

    return mock.patch.object(products, "cycles_of", cycles_of)


def with_algorithm(algorithm: Algorithm) -> AbstractContextManager[object]:
    def choose(request: choice.Request, sizes: tuple[int, ...]) -> tuple[Algorithm, tuple[int, ...], float]:
        if request.outputs != algorithm.outputs:  # an overlap-add's GEMM has one for each tap
            return choice.choose(request, sizes)
        best = cost.best_box(algorithm, sizes)
        return algorithm, best.box, best.pixel_cycles

    return mock.patch.object(arguments, "choose", choose)


def with_panels(panels: Panels) -> AbstractContextManager[object]:
    def best_way(request: row_cost.RowProduct, outs: tuple[int, ...]) -> row_cost.RowWay:
        return row_cost.estimated(request, panels, row_cost.rows_of(panels.transforms, outs))

    return mock.patch.object(product, "best_way", best_way)


def rivals(case: Case, x: np.ndarray, target: int) -> dict[str, dnn.Net]:
    """The pick, and each other way by its name."""
    with (
        mock.patch.object(arguments, "choose", wraps=choice.choose) as choosing,
        mock.patch.object(product, "best_way", wraps=row_cost.best_way) as choosing_on_rows,
    ):
        nets = {"picked": planned(case, x, target)}
    if choosing.called and choosing.call_args_list[0].args[0].packable:
        for algorithm in on_offer(*choosing.call_args_list[0].args)[:RIVALS]:
            tile = algorithm.tile
            details = f"{algorithm.planes} planes, {algorithm.packing.name.lower()}, {tile.rows}x{tile.pixels}"
            forcing = preferring(on_rows=False, overlap_add=False), with_algorithm(algorithm)
            nets[f"{algorithm.name} ({details})"] = planned(case, x, target, *forcing)
    if choosing.call_count > 1:
        nets["overlap-add"] = planned(case, x, target, preferring(on_rows=False, overlap_add=True))
    for panels in row_cost.candidates(choosing_on_rows.call_args.args[0]) if choosing_on_rows.called else ():
        forcing = preferring(on_rows=True, overlap_add=case.op == "ConvTranspose"), with_panels(panels)
        net = planned(case, x, target, *forcing)
        nets[explain(net).calls[-1].algorithm] = net
    return nets


def fastest_pass(net: dnn.Net, x: np.ndarray) -> float:
    times: list[float] = []
    while sum(times) < SECONDS_EACH:
        start = time.perf_counter()
        net.forward(x)
        times.append(time.perf_counter() - start)
    return min(times)


def mispick(case: Case, target: int) -> str | None:
    x = np.random.default_rng(1).standard_normal(case.x, np.float32)
    nets = rivals(case, x, target)
    rounds = [[fastest_pass(net, x) for net in nets.values()] for _ in range(ROUNDS)]
    seconds = dict(zip(nets, np.min(rounds, axis=0)))
    best = min(seconds, key=seconds.__getitem__)
    ratio = seconds["picked"] / seconds[best]
    if ratio <= TOLERANCE:
        return None
    picked = explain(nets["picked"]).calls[-1].algorithm
    return f"{case.name}: {picked} takes {seconds['picked'] * 1e3:.3g} ms, {ratio:.2f} times as long as {best}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="*", help="of the layers' names")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--bits", type=int, choices=(32, 16), default=32)
    options = parser.parse_args()
    dnn.setNumThreads(options.threads)
    chosen = [case for case in cases() if fnmatch(case.name, options.pattern)]
    count = 0
    for case in chosen:
        if line := mispick(case, dnn.DNN_TARGET_CPU_16BIT if options.bits == 16 else dnn.DNN_TARGET_CPU):
            print(line, flush=True)
            count += 1
    print(f"{count} of {len(chosen)} layers get a way that is over {TOLERANCE - 1:.0%} slower than the best")
