"""Each report as lines of text, the summary first."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from cvdnn_onnx.cli.terminal import Line, escaped
from cvdnn_onnx.tools.checking import Check
from cvdnn_onnx.tools.comparing import Comparison
from cvdnn_onnx.tools.describing import HaloRecord, LayerRecord
from cvdnn_onnx.tools.dialects import BEYOND_OPENCV4
from cvdnn_onnx.tools.fixing import Fix
from cvdnn_onnx.tools.profiling import Profile
from cvdnn_onnx.tools.subject import InspectedModel, count, spell

Layers = Sequence[LayerRecord]
MAX_ROWS = 40  # of a table, unless all are asked for
MAX_VALUES = 16  # of a parameter that is an array
ORIGINS = {
    "here": "this layer computes something else: it also differs when run alone on their inputs",
    "earlier": "the difference comes from earlier, and grows here: run alone on their inputs, it agrees",
    "fusion": "it agrees layer by layer, and differs only when the engines may fuse layers",
    "unknown": "not known, since the layer could not be run alone on their inputs",
}


def dump(name: str, inspected: InspectedModel, layers: Layers, shown: Layers, axes: list[HaloRecord]) -> Iterator[Line]:
    graph, types = inspected.graph, Counter(layer["type"] for layer in layers)
    weights = sum(array.size for array in graph.constants.values())
    yield f"{name}: {count(len(layers), 'layer')}, {count(weights, 'stored value')}", "bold"
    yield "  types   " + ", ".join(f"{number} {kind}" for kind, number in types.most_common())
    for tensor, declared in graph.inputs.items():
        yield f"  input   {_tensor(tensor, inspected.shape(tensor))} {declared.dtype}"
    for tensor in graph.outputs:
        yield f"  output  {_tensor(tensor, inspected.shape(tensor))}"
    for axis in axes:
        if "halo" in axis:
            halo = "halo {} before and {} after".format(*axis["halo"])
            yield f"  axis {axis['axis']}  scale {axis['scale']:g}, {halo}, period {axis['period']}"
        else:
            yield f"  axis {axis['axis']}  global: {axis['layer']} ({axis['type']}) {axis['reason']}"
    if broken := sum("problem" in layer for layer in layers):
        yield f"  {count(broken, 'layer')} cannot run, marked with !!", "error"
    for layer in shown:
        yield ""
        yield from layer_lines(layer)


def layer_lines(layer: LayerRecord) -> Iterator[Line]:
    yield f"{layer['name']} ({layer['type']})", "bold"
    if "problem" in layer:
        yield f"  !! {layer['problem']}", "error"
    for name, shape in zip(layer["inputs"], layer["input_shapes"]):
        if name:
            yield f"  {'blob  ' if name in layer['blobs'] else 'input '}  {_tensor(name, shape)}"
    yield from (f"  output  {_tensor(*pair)}" for pair in zip(layer["outputs"], layer["output_shapes"]) if pair[0])
    if "pads" in layer:
        sums, pads = layer["arithmetic"], layer["pads"]
        for axis, size, begin, end in zip(("depth", "height", "width")[-len(sums) :], sums, pads, pads[len(sums) :]):
            yield f"  {axis:6}  {size}  (resolved pads {begin}, {end})", "note"
    if "algorithm" in layer:
        yield f"  runs as {_algorithm(layer['algorithm'], layer['reason'])}", "note"
    yield from (f"    {key} : {_value(value)}" for key, value in layer["params"].items())


def _algorithm(name: str, reason: str) -> str:
    return f"{name}: {reason}" if reason else name


def _tensor(name: str, shape: Sequence[int] | None) -> str:
    return name if shape is None else f"{name} [{spell(shape)}]"


def _value(value: object) -> str:
    """As OpenCV prints a DictValue."""
    if isinstance(value, np.ndarray):
        return _value(value.ravel().tolist()) if value.size <= MAX_VALUES else f"{value.dtype} [{spell(value.shape)}]"
    if isinstance(value, list | tuple):
        return ", ".join(map(_value, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return f"{value:.7g}" if isinstance(value, float | bool) else str(value)


def check(name: str, report: Check) -> Iterator[Line]:
    errors = sum(finding.severity == "error" for finding in report.layers)
    tally = f"{count(report.layer_count, 'layer')}, {count(errors, 'error')}"
    tally += f", {count(len(report.layers) - errors, 'warning')}"
    yield (f"{name} can run: {tally}", "good") if report.ok else (f"{name} cannot run: {tally}", "error")
    alike = defaultdict(list)
    for finding in report.layers:
        alike[finding.severity, finding.type, finding.message, tuple(finding.engines.items())].append(finding.name)
    for (severity, kind, message, engines), names in alike.items():
        yield ""
        yield f"{severity}: {_some(names)} ({kind}): {message}", severity
        yield from (f"  {engine} {does}" for engine, does in engines)
    claims = {claim for finding in report.layers for claim in finding.engines.items()}
    old = {does for engine, does in claims if engine == "OpenCV 4"}
    flag = " --for opencv4" if old and old.isdisjoint(BEYOND_OPENCV4) else ""
    if report.ok and (flag or len(claims) > len(old)):
        yield ""
        yield f"For a model that they read alike: cvdnn-onnx fix {name} -o fixed.onnx{flag}"


def compare(report: Comparison, everything: bool) -> Iterator[Line]:
    layers, first, culprit = report.layers, report.first, report.culprit
    if first:
        outcome = first.outcome
        yield f"{report.engine} differs. The first layer that differs is {outcome.name} ({outcome.type})", "error"
        yield f"  cause   {first.cause}: {first.explanation}"
        if first.cause != "refusal":
            alone = "" if first.error_alone is None else f" (error {first.error_alone:.1e})"
            yield f"  origin  {ORIGINS[first.origin]}{alone}"
        yield f"  ours    {spell(outcome.shape)}"
        yield f"  theirs  {'none' if outcome.their_shape is None else spell(outcome.their_shape)}"
    elif report.refusal:
        yield f"{report.engine} refuses the model, although no single layer is to blame", "error"
    else:
        worst = max((layer.error or 0 for layer in layers), default=0)
        yield f"{report.engine} agrees on {count(len(layers), 'tensor')}; the largest error is {worst:.1e}", "good"
    if loser := report.worst:
        yield f"  worst   {loser.name} ({loser.type}) loses most by itself: {loser.error:.1e}"
    if report.refusal:
        yield f"  refusal {report.refusal}"
    if first:
        yield ""
        yield from layer_lines(first.layer)
    if culprit and culprit is not first:
        yield ""
        blamed = culprit.outcome
        yield f"The first layer that computes something else is {blamed.name} ({blamed.type})", "error"
        yield f"  cause   {culprit.cause}: {culprit.explanation}"
        yield ""
        yield from layer_lines(culprit.layer)
    elif first and first.origin == "earlier":
        yield ""
        yield "No later layer was found to differ when run alone.", "note"
    yield from _outcomes(report, everything)


def _outcomes(report: Comparison, everything: bool) -> Iterator[Line]:
    """A table of the layers around the first that differs."""
    layers, first, start = report.layers, report.first, 0
    if len(layers) > MAX_ROWS and not everything:
        centre = layers.index(first.outcome) if first else len(layers)
        start = min(max(centre - MAX_ROWS // 2, 0), len(layers) - MAX_ROWS)
    rows = []
    for layer in layers[start : None if everything else start + MAX_ROWS]:
        theirs = "refused" if layer.their_shape is None else spell(layer.their_shape)
        mark = "<- first" if first and layer is first.outcome else "differs" * layer.differs
        rows.append((layer.name, layer.type, spell(layer.shape), theirs, _figure(layer.error, ".1e"), mark))
    if rows:
        yield from _table(("layer", "type", "ours", "theirs", "error", ""), rows, len(layers))


def fix(output: str, report: Fix) -> Iterator[Line]:
    changed = f"changed {count(len(report.layers), 'node')}" if report.layers else "no node needed a change"
    yield f"Wrote {output}: {changed}; it matches the original (largest error {report.error:.1e})", "good"
    yield from (f"  {change}" for change in report.other_changes)
    alike = defaultdict(list)
    for layer in report.layers:
        alike[tuple(layer.engines.items()), tuple(layer.changes)].append(layer.name)
    for (engines, changes), names in alike.items():
        yield ""
        yield _some(names), "bold"
        yield from (f"  before: {engine} {does}" for engine, does in engines)
        yield from (f"  change: {change}" for change in changes)


def profile(report: Profile, everything: bool) -> Iterator[Line]:
    inside = sum(layer.milliseconds for layer in report.layers)
    steps = f"{inside:.3f} ms in {count(len(report.layers), 'layer')}"
    yield f"{report.milliseconds:.3f} ms per forward pass, {steps} (medians of {count(report.runs, 'run')})", "bold"
    shares: dict[str, float] = defaultdict(float)
    for layer in report.layers:
        shares[layer.type] += layer.share
    yield "  " + ", ".join(f"{kind} {shares[kind]:.0%}" for kind in sorted(shares, key=lambda k: -shares[k])[:8])
    rows = []
    for layer in sorted(report.layers, key=lambda layer: -layer.milliseconds)[: None if everything else MAX_ROWS]:
        cost = f"{layer.milliseconds:.3f}", f"{layer.share:.1%}", _figure(layer.gflops, ".1f")
        how = _algorithm(layer.algorithm, layer.reason), " ".join(layer.fused_types)
        rows.append((layer.name, layer.type, *cost, *how))
    header = "layer", "type", "ms", "share", "GFLOP/s", "algorithm", "fused"
    yield from _table(header, rows, len(report.layers), right=(2, 3, 4))


def _figure(number: float | None, form: str) -> str:
    return "-" if number is None else format(number, form)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:MAX_ROWS]) + f" and {len(names) - MAX_ROWS:,} more (see --json)" * (len(names) > MAX_ROWS)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], total: int, right: Sequence[int] = ()) -> list[Line]:
    """Plain aligned columns, never cut short: a name must survive a copy, and a row a grep. `total` rows exist."""
    cells = [[escaped(cell) for cell in row] for row in (header, *rows)]
    widths = [min(max(map(len, column)), 48) for column in zip(*cells)]
    aligned = [[(c.rjust if i in right else c.ljust)(widths[i]) for i, c in enumerate(row)] for row in cells]
    first, *rest = ["  ".join(row).rstrip() for row in aligned]
    more = [(f"and {total - len(rows):,} more: --all shows them", "dim")] if total > len(rows) else []
    return ["", (first, "bold"), *rest, *more]
