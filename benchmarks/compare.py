"""cvdnn-onnx beside OpenCV, onnxruntime, OpenVINO, ncnn, MNN and torch. Prints Markdown tables and draws a chart."""

import argparse
import json
import math
import statistics
import tempfile
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import engines
import footprint
import numpy as np
import onnx
from onnx import helper
from rich.console import Console
from rich.progress import track

HERE = Path(__file__).parent
ROUNDS, SECONDS_EACH = 4, 0.15
# Files on which onnxruntime differs from itself, with and without its optimiser.
ROUNDED = {"kokoro*": 0.45, "*_int8": 0.2, "*_fp16": 0.015, "*_uint8": 0.015}
IN_16_BITS = 0.25  # only rules out nonsense: the tables give the error
PEERS = {32: ["opencv", "openvino", "ncnn", "mnn", "torch"], 16: ["openvino", "openvino16", "torch"]}


class Result(NamedTuple):
    name: str
    seconds: dict[str, float]  # of the engines that were right
    errors: dict[str, float]

    @property
    def ours(self) -> float:
        return self.seconds.get("ours", self.seconds.get("ours16", math.inf))

    @property
    def ratio(self) -> float:
        return min(t for engine, t in self.seconds.items() if not engine.startswith("ours")) / self.ours

    def cell(self, engine: str) -> str:
        if engine not in self.seconds:
            return "fails"
        return f"{self.seconds[engine] * 1e3:.3g}" + f" ({self.errors[engine]:.2%})" * engine.endswith("16")


def write_layer(folder: Path, name: str, x: list[int], w: list[int], **attributes: Any) -> Path:
    random = np.random.default_rng(0)
    stored = {"w": random.normal(0, w[0] ** -0.5, w), "b": random.normal(0, 1, w[1] * attributes.get("group", 1))}
    graph = helper.make_graph(
        [helper.make_node("ConvTranspose", ["x", *stored], ["y"], kernel_shape=w[2:], **attributes)],
        name,
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * len(x))],
        [onnx.numpy_helper.from_array(array.astype(np.float32), key) for key, array in stored.items()],
    )
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), folder / f"{name}.onnx"
    )
    np.savez(folder / f"{name}.npz", x=random.standard_normal(x, np.float32))
    return folder / f"{name}.onnx"


def progress(items: Sequence[Any], label: str) -> Iterable[Any]:
    return track(items, label, console=Console(stderr=True), transient=True, auto_refresh=False)


def error_and_limit(
    model: str, engine: str, y: np.ndarray | None, truth: np.ndarray, limit: float
) -> tuple[float, float]:
    """The largest difference over the largest value or, in 16 bits and for the files in ROUNDED, the same by RMS."""
    if np.shape(y) != truth.shape:
        return math.inf, limit
    y, truth = np.float64(y), np.float64(truth)
    if model.startswith("kokoro"):  # its phases hang on the sign of a zero, so only the loudness of each band counts
        y, truth = (np.abs(np.fft.rfft(x.ravel()[: x.size // 256 * 256].reshape(-1, 256))) for x in (y, truth))
    loose = [rms for pattern, rms in ROUNDED.items() if fnmatch(model, pattern)] + [IN_16_BITS] * engine.endswith("16")
    if loose:
        return np.linalg.norm(y - truth) / np.linalg.norm(truth), max(loose)
    return np.abs(y - truth).max() / (np.abs(truth).max() or 1), limit


def measure(paths: Sequence[Path], names: Sequence[str], threads: int, tolerance: float) -> list[Result]:
    """The engines take turns, and each keeps its best round. One that differs from onnxruntime gets no time."""
    workers, results = {name: engines.Worker() for name in names}, []
    for path in progress(paths, f"{threads} thread(s)"):
        outputs = {name: worker(engines.load, name, path, threads) for name, worker in workers.items()}
        found = {
            name: error_and_limit(path.stem, name, y, outputs["onnxruntime"], tolerance) for name, y in outputs.items()
        }
        right = {name: error for name, (error, limit) in found.items() if error <= limit}
        rounds = [[workers[name](engines.median_seconds, SECONDS_EACH) for name in right] for _ in range(ROUNDS)]
        results.append(Result(path.stem, dict(zip(right, np.min(rounds, 0))), right))
    return results


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    cells = [[f"{x:.3g}" if isinstance(x, float) else str(x) for x in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    print(
        f"\n{title}\n", *("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells), sep="\n", flush=True
    )


def mean_ratio(results: Sequence[Result]) -> float:
    return statistics.geometric_mean(max(result.ratio, 1e-9) for result in results)


def report(title: str, names: Sequence[str], results: Sequence[Result], **columns: Sequence[Any]) -> None:
    rows = [[r.name, *map(r.cell, names), f"{r.ratio:.2f}x", *more] for r, *more in zip(results, *columns.values())]
    table(f"{title}: geometric mean {mean_ratio(results):.2f}x", ["ms", *names, "best peer / ours", *columns], rows)


def chart(panels: dict[str, dict[int, list[Result]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((5.5 * len(panels), 5.5), dpi=100, layout="constrained")
    for axes, (title, runs) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items()):
        for i, (threads, results) in enumerate(runs.items()):
            label = f"{threads} thread{'s' * (threads > 1)}: mean {mean_ratio(results):.1f}x"
            places = np.arange(len(results)) + (i - (len(runs) - 1) / 2) * 0.8 / len(runs)
            bars = axes.barh(places, [r.ratio - 1 for r in results], 0.8 / len(runs), left=1, label=label)
            axes.bar_label(bars, [f"{r.ratio:.1f}" for r in results], padding=2, fontsize=7)
        axes.set(title=title, xlabel="times as fast as the fastest other engine", xscale="log")
        axes.set_yticks(range(len(results)), [result.name for result in results])
        ticks = [tick for tick in (0.5, 1, 2, 4, 8, 16) if tick < 2 * max(r.ratio for r in results)]
        axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
        axes.minorticks_off()
        axes.axvline(1, color="black", linewidth=1)
        axes.invert_yaxis()
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=2, frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=Path, default=HERE / "layers.json", help="deconvolution shapes")
    parser.add_argument("--models", type=Path, help="a folder of NAME.onnx, each with its inputs in NAME.npz")
    parser.add_argument("--zoo", type=Path, help="another such folder, timed only with the most threads")
    parser.add_argument("--resizable", nargs="*", default=["ppocrv6_det", "piper"], help="models to try at other sizes")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--peers", nargs="*", help="beside onnxruntime")
    parser.add_argument("--bits", type=int, choices=PEERS, default=32, help="16 races our 16-bit target")
    parser.add_argument("--chart", type=Path, default=Path("benchmark.png"))
    args = parser.parse_args()

    from peak import LANES, peak_gflops

    peak, panels = peak_gflops(), dict[str, dict[int, list[Result]]]()
    print(f"FMA peak: {peak:.0f} GFLOP/s a core, with {LANES} lanes")
    peers, ours = PEERS[args.bits] if args.peers is None else args.peers, "ours16" if args.bits == 16 else "ours"
    names, specs = [*dict.fromkeys(["onnxruntime", *peers, ours])], json.loads(args.layers.read_text())
    with tempfile.TemporaryDirectory() as folder:
        paths = [write_layer(Path(folder), **spec) for spec in specs]
        for threads in args.threads:
            results = panels.setdefault("Deconvolution layers", {})[threads] = measure(paths, names, threads, 1e-4)
            flops = [2 * math.prod(spec["x"]) * math.prod(spec["w"][1:]) for spec in specs]
            shares = [f"{f / r.ours / (peak * 1e9 * threads):.0%}" for f, r in zip(flops, results)]
            report(f"Layers, {threads} thread(s)", names, results, **{"of peak": shares})
    if args.models:
        paths, names, most = sorted(args.models.glob("*.onnx")), [n for n in names if n != "torch"], max(args.threads)
        for threads in args.threads:
            results = panels.setdefault("Whole networks", {})[threads] = measure(paths, names, threads, 2e-3)
            report(f"Networks, {threads} thread(s)", names, results)
    if args.models and args.bits == 32:
        rows = [[path.stem, *footprint.memory(path, most)] for path in progress(paths, "memory")]
        table("Peak memory beyond the imports", ["MiB", "ours", "onnxruntime"], rows)
        for title, header, figures in [
            ("Process start to first result, s", ["onnxruntime", "warm cache", "empty cache"], footprint.start_up),
            (
                "One call at a size, ms",
                ["new", "repeated", "ratio", "of sums"],
                lambda path: footprint.new_sizes(path, most),
            ),
            ("Growth for ten times the input", ["memory", "time"], lambda path: footprint.tenfold(path, most)),
        ]:
            chosen = [path for path in paths if path.stem in args.resizable]
            table(title, ["", *header], [[path.stem, *figures(path)] for path in progress(chosen, title)])
    if args.zoo:
        paths, names = sorted(args.zoo.glob("*.onnx")), [name for name in names if name != "torch"]
        if args.bits == 16:  # the others are narrow already
            paths = [path for path in paths if not any(fnmatch(path.stem, pattern) for pattern in ROUNDED)]
        results = measure(paths, names, max(args.threads), 2e-3)
        panels["Other people's exports"] = {max(args.threads): results}
        report(f"The zoo, {max(args.threads)} thread(s)", names, results)
    chart(panels, args.chart)


if __name__ == "__main__":
    main()
