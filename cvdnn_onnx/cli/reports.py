"""Each report as lines of text, the summary first."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from cvdnn_layers.base import Params
from cvdnn_onnx.cli.classes import RankedClass
from cvdnn_onnx.cli.tables import Column, Table
from cvdnn_onnx.cli.terminal import Line, width
from cvdnn_onnx.net.names import ONNX_OPS
from cvdnn_onnx.tools.checking import Check
from cvdnn_onnx.tools.describing import HaloRecord, LayerRecord, Summary, TensorRecord
from cvdnn_onnx.tools.fixing import Fix
from cvdnn_onnx.tools.losses import by_own_loss
from cvdnn_onnx.tools.outcomes import Comparison, Loss
from cvdnn_onnx.tools.profiling import LayerTime, Profile
from cvdnn_onnx.tools.subject import InspectedModel, count, spell

Layers = Sequence[LayerRecord]
MAX_ROWS = 40  # of a table, unless all are asked for
MAX_LOSSES = 10  # the same for the layers that lose most to quantizing
MAX_TENSORS = 5  # of the inputs in a summary, and of the outputs
WIDE = 140  # columns of a terminal that has room for the types of fused layers
LAYER = Column("layer", is_name=True)
MAX_VALUES = 16  # of a parameter that is an array
ORIGINS = {
    "here": "this layer computes something else: it also differs when run alone on their inputs",
    "earlier": "the difference comes from earlier, and grows here: run alone on their inputs, it agrees",
    "fusion": "it agrees when run alone, and differs only where the engines may fuse layers",
    "unknown": "not known, since the layer could not be run alone on their inputs",
}


def dump(name: str, inspected: InspectedModel, layers: Layers, shown: Layers, axes: list[HaloRecord]) -> Iterator[Line]:
    graph = inspected.graph
    types = Counter(layer["type"] for layer in layers)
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


def summary(name: str, facts: Summary, layers: Layers) -> Iterator[Line]:
    yield f"{name}: {count(len(layers), 'layer')}", "bold"
    yield from _tensor_lines("input", facts["inputs"])
    yield from _tensor_lines("output", facts["outputs"])
    yield "  types   " + ", ".join(f"{number} {kind}" for kind, number in facts["types"].items())
    weights = ", ".join(f"{number:,} {dtype}" for dtype, number in facts["weights"].items())
    yield f"  weights {_prefixed(facts['weight_bytes'])}B" + (f": {weights}" if weights else "")
    uncounted = f", and {count(facts['uncounted'], 'layer')} of unknown size" if facts["uncounted"] else ""
    yield f"  a pass  {_prefixed(facts['flops'])}FLOPs{uncounted}"
    broken = sum("problem" in layer for layer in layers)
    if broken:
        yield f"  {count(broken, 'layer')} cannot run: `check` says why", "error"


def _tensor_lines(role: str, tensors: Sequence[TensorRecord]) -> Iterator[Line]:
    for tensor in tensors[:MAX_TENSORS]:
        shape, declared = tensor["shape"], tensor["declared"]
        line = f"  {role:6}  {_tensor(tensor['name'], shape)} {tensor['dtype'] or ''}".rstrip()
        if declared is not None and declared != shape:
            line += f", declared as ({', '.join('?' if size is None else str(size) for size in declared)})"
        yield line
    if len(tensors) > MAX_TENSORS:
        yield f"  {role:6}  and {len(tensors) - MAX_TENSORS:,} more (see --json)"


def _prefixed(number: float) -> str:
    """For a unit to follow: 8,740,000,000 is "8.74 G"."""
    for prefix in "", "k", "M", "G":
        if number < 999.5:
            return f"{number:.3g} {prefix}"
        number /= 1000
    return f"{number:,.1f} T"


def layer_lines(layer: LayerRecord) -> Iterator[Line]:
    yield f"{layer['name']} ({layer['type']})", "bold"
    if "problem" in layer:
        yield f"  !! {layer['problem']}", "error"
    for name, shape in zip(layer["inputs"], layer["input_shapes"]):
        if name:
            yield f"  {'blob  ' if name in layer['blobs'] else 'input '}  {_tensor(name, shape)}"
    yield from (f"  output  {_tensor(*pair)}" for pair in zip(layer["outputs"], layer["output_shapes"]) if pair[0])
    if "pads" in layer:
        sums = layer["arithmetic"]
        pads = layer["pads"]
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
    others_misread = any(finding.engines.keys() - {"OpenCV 4"} for finding in report.layers)
    by_opencv4 = [finding for finding in report.layers if "OpenCV 4" in finding.engines]
    for_opencv4 = by_opencv4 and not any(finding.beyond_opencv4 for finding in by_opencv4)
    if report.ok and (for_opencv4 or others_misread):
        flag = " --for opencv4" if for_opencv4 else ""
        yield ""
        yield f"For a model that they read alike: cvdnn-onnx fix {name} -o fixed.onnx{flag}", "command"


def compare(report: Comparison, everything: bool) -> Iterator[Line]:
    layers = report.layers
    first = report.first
    culprit = report.culprit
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
    if everything or not report.ok:
        yield from _outcomes(report, everything)


def _outcomes(report: Comparison, everything: bool) -> Iterator[Line]:
    """A table of the layers around the first that differs."""
    layers = report.layers
    first = report.first.outcome if report.first else None
    if len(layers) > MAX_ROWS and not everything:
        centre = layers.index(first) if first else len(layers)
        start = min(max(centre - MAX_ROWS // 2, 0), len(layers) - MAX_ROWS)
        layers = layers[start : start + MAX_ROWS]
    rows = []
    for layer in layers:
        marks = []
        if layer.differs:
            marks.append("<- first" if layer is first else "differs")
        if layer.their_shape != layer.shape:
            marks.append("refused" if layer.their_shape is None else f"theirs {spell(layer.their_shape)}")
        rows.append((layer.name, layer.type, spell(layer.shape), _figure(layer.error, ".1e"), ", ".join(marks)))
    columns = LAYER, Column("type"), Column("shape"), Column("error", is_number=True), Column("", wraps=True)
    yield from _table(columns, rows, len(report.layers))


def losses(name: str, report: Comparison, everything: bool) -> Iterator[Line]:
    """Of a model against the float one that it was made from."""
    yield f"{name} against {report.engine}", "bold" if report.ok else "error"
    for output in report.outputs:
        if output.error is None:
            yield f"  output  {output.tensor}: its size is {spell(output.shape)}, not {spell(output.their_shape)}"
            continue
        beyond = ", above the tolerance" if output.differs else ""
        yield f"  output  {output.tensor}: signal to noise {output.snr:.1f} dB, error {output.error:.1e}{beyond}"
        if output.same_top is not None:
            items = output.shape[0] if len(output.shape) > 1 else 1
            yield f"          the best class stays for {round(output.same_top * items):,} of {count(items, 'item')}"
    layers = [layer for layer in report.layers if isinstance(layer, Loss)]
    shown = layers if everything else sorted(layers, key=by_own_loss)[:MAX_LOSSES]
    if shown:
        yield ""
        which = "Each layer" if everything else "The layers that lose most"
        yield f"{which}, in dB: alone on exact inputs, and with all before."
    rows = [(layer.name, layer.type, _figure(layer.snr_alone, ".1f"), f"{layer.snr:.1f}") for layer in shown]
    columns = LAYER, Column("type"), Column("alone", is_number=True), Column("so far", is_number=True)
    yield from _table(columns, rows, len(layers))


def run(record: Params) -> Iterator[Line]:
    """One forward pass."""
    before, after = (", ".join(map(spell, record[key].values())) for key in ("input_shapes", "shapes"))
    written = f" -> {record['output']} ({after})" if "output" in record else ""
    yield f"{', '.join(record['inputs'])} ({before}){written}", "bold" if "top" in record else ""
    items = record.get("top", ())
    for number, ranked in enumerate(items):
        if len(items) > 1:
            yield f"item {number}"
        yield _classes(ranked)


def _classes(ranked: Sequence[RankedClass]) -> Table:
    columns = [Column("class", is_number=True), Column("score", is_number=True)]
    cells = [[str(entry["index"]) for entry in ranked], [f"{entry['score']:.4g}" for entry in ranked]]
    if ranked[0]["softmax"] is not None:
        columns.append(Column("softmax", is_number=True))
        cells.append([_figure(entry["softmax"], ".1%") for entry in ranked])
    if ranked[0]["label"] is not None:
        columns.append(Column("label", wraps=True))
        cells.append([str(entry["label"]) for entry in ranked])
    return Table(columns, list(zip(*cells)))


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
    if report.without_winograd:
        yield f"  It ran without Winograd, since {report.without_winograd}.", "note"
    slowest = sorted(report.layers, key=lambda layer: -layer.milliseconds)
    lists_fused = width() >= WIDE
    rows = []
    for layer in slowest if everything else slowest[:MAX_ROWS]:
        kind = layer.type if lists_fused else _briefly(layer)
        cost = f"{layer.milliseconds:.3f}", f"{layer.share:.1%}", _figure(layer.gflops, ".1f")
        row = layer.name, kind, *cost, _algorithm(layer.algorithm, layer.reason)
        rows.append((*row, _tally(layer.fused_types)) if lists_fused else row)
    figures = [Column(header, is_number=True) for header in ("ms", "share", "GFLOP/s")]
    columns = [LAYER, Column("type", tight_width=len("ConvTranspose")), *figures, Column("algorithm", wraps=True)]
    if lists_fused:
        columns.append(Column("fused", wraps=True))
    yield from _table(columns, rows, len(report.layers))


def _briefly(layer: LayerTime) -> str:
    """Its type as ONNX spells it, which is shorter, and how many layers are fused into it."""
    op = ONNX_OPS.get(layer.type, layer.type)
    return f"{op} +{len(layer.fused)}" if layer.fused else op


def _tally(types: Sequence[str]) -> str:
    return ", ".join(kind if number == 1 else f"{number} {kind}" for kind, number in Counter(types).items())


def _figure(number: float | None, form: str) -> str:
    return "-" if number is None else format(number, form)


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_ROWS:,} more (see --json)" if len(names) > MAX_ROWS else ""
    return ", ".join(names[:MAX_ROWS]) + more


def _table(columns: Sequence[Column], rows: Sequence[Sequence[str]], total: int) -> Iterator[Line]:
    """`total` rows exist."""
    if rows:
        yield ""
        yield Table(columns, rows)
    if total > len(rows):
        yield f"and {total - len(rows):,} more: --all shows them", "dim"
