"""Running If, Loop and Scan. Each trip returns to Python, so Ctrl-C stops any loop."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, TensorSpec, blaming, error
from cvdnn_layers.lowering import Schedule
from cvdnn_layers.ops.control import Loop, Scan
from cvdnn_layers.ops.operands import axis_index, scalar
from cvdnn_onnx.graph import Graph, Node, check_size
from cvdnn_onnx.limits import LIMITS, beyond_plan_limit
from cvdnn_onnx.runtime.plans import Trace
from cvdnn_onnx.specs import infer_specs

TIDY_EVERY = 64  # trips
Run = Callable[[Graph, Sequence[Array]], list[Array]]  # runs a branch on its inputs, and adds to the trace


def run_control(node: Node, inputs: Sequence[Array | None], run: Run, trace: Trace) -> list[Array]:
    """The node's results, fresh."""
    given = [x for x in inputs if x is not None]
    with blaming(node):
        if isinstance(layer := node.layer, Loop):
            rest = [x for x in inputs[2:] if x is not None]
            return _loop(layer, _Body(node.branches[0], run, trace), inputs[0], inputs[1], rest)
        if isinstance(layer, Scan):
            return (_scan_batch if layer.batched else _scan)(layer, _Body(node.branches[0], run, trace), given)
        branch = node.branches[0 if scalar("the condition", given[0]) else 1]
        names, results = branch.outputs, run(branch, given[1:])
        return [y.copy() if names[i] in names[:i] else y for i, y in enumerate(results)]


class _Body:
    """Runs the trips of one Loop or Scan, and collects what they give to be stacked."""

    def __init__(self, graph: Graph, run: Run, trace: Trace) -> None:
        self.graph, self._run, self._trace, self._start = graph, run, trace, len(trace)
        self._rows: list[list[Array]] = []
        self._trips = 0

    def trip(self, inputs: Sequence[Array], carried: int) -> list[Array]:
        """Give the first `carried` results, and keep the others."""
        results = self._run(self.graph, inputs)
        self._trips += 1
        if row := results[carried:]:
            self._rows.append(row)
        for name, y, first in zip(self.graph.outputs[carried:], row, *self._rows[:1]):
            if y.shape != first.shape:
                raise error(f"{name!r} has the shape {first.shape} and later {y.shape}, so it cannot be stacked")
            if y.nbytes * len(self._rows) > LIMITS.tensor_bytes:
                check_size(TensorSpec((len(self._rows), *y.shape), y.dtype))
        if not self._trips % TIDY_EVERY:
            self._trace[self._start :] = _summed(self._trace[self._start :])
            if (held := sum(map(_held_bytes, results[:carried]))) > LIMITS.plan_bytes:
                raise error(f"its sequences reach {beyond_plan_limit(held)}")
        return results[:carried]

    def stacked(self, inputs: Iterable[TensorSpec], carried: int) -> list[Array]:
        """What the trips so far gave. If there were none, the specs of a first trip's inputs tell the shapes."""
        if rows := self._rows:
            self._rows = []
            return [np.stack(column) for column in zip(*rows)]
        specs, _ = infer_specs(self.graph, dict(zip(self.graph.inputs, inputs)))
        unknown = {name: TensorSpec((), self.graph.dtypes.get(name, FLOAT32)) for name in self.graph.outputs}
        found = [(specs.get(name) or unknown[name]) for name in self.graph.outputs[carried:]]
        return [np.empty((0, *spec.shape), spec.dtype) for spec in found]


def _held_bytes(value: Array) -> int:
    return sum([getattr(x, "nbytes", 0) for x in value.flat]) if value.dtype.hasobject else 0


def _summed(trace: Trace) -> Trace:
    """One entry for each list of calls, so that a trace does not grow with the trips."""
    totals, schedules = dict[tuple[object, ...], Array](), dict[tuple[object, ...], Schedule]()
    for schedule, seconds in trace:
        nodes = tuple([call.node for call in schedule.calls])
        totals[nodes], schedules[nodes] = np.add(totals.get(nodes, 0), seconds()), schedule
    return [(schedules[nodes], total.tolist) for nodes, total in totals.items()]


def _loop(layer: Loop, body: _Body, count: Array | None, condition: Array | None, rest: list[Array]) -> list[Array]:
    wanted = np.inf if count is None else scalar("the count of trips", count)
    going = condition is None or scalar("the condition", condition)
    carried, captured, trips = rest[: layer.carried], rest[layer.carried :], 0
    # A body may declare these two as vectors of one.
    ranks = [len(declared.shape or ()) for declared in list(body.graph.inputs.values())[:2]]

    def inputs() -> list[Array]:
        return [np.array(trips, np.int64, ndmin=ranks[0]), np.array(True, ndmin=ranks[1]), *carried, *captured]

    while going and trips < wanted:
        if trips >= LIMITS.trips:
            raise error(f"it has not ended after {trips:,} trips, which is the limit (see setLimits)")
        condition, *carried = body.trip(inputs(), 1 + layer.carried)
        going, trips = scalar("the body's condition", condition), trips + 1
    return [*(x.copy() for x in carried), *body.stacked(map(TensorSpec.of, inputs()), 1 + layer.carried)]


def _scan(layer: Scan, body: _Body, inputs: Sequence[Array]) -> list[Array]:
    end = layer.carried + layer.num_scan_inputs
    carried, captured = list(inputs[: layer.carried]), inputs[end:]
    ways = zip(inputs[layer.carried : end], _or_zeros(layer.scan_input_axes), _or_zeros(layer.scan_input_directions))
    scanned = [np.moveaxis(x, axis_index(axis, x.ndim), 0)[:: -1 if back else 1] for x, axis, back in ways]
    if len(lengths := {len(x) for x in scanned}) > 1:
        raise error(f"the inputs that it scans have the lengths {sorted(lengths)}, but must share one")
    for trip in range(*lengths):
        rows = [np.asarray(x[trip, ...], order="C") for x in scanned]
        carried = body.trip([*carried, *rows, *captured], layer.carried)
    slices = [TensorSpec(x.shape[1:], x.dtype) for x in scanned]
    stacked = body.stacked([*map(TensorSpec.of, carried), *slices, *map(TensorSpec.of, captured)], layer.carried)
    ways = zip(stacked, _or_zeros(layer.scan_output_axes), _or_zeros(layer.scan_output_directions))
    stacked = [np.moveaxis(y[:: -1 if back else 1], 0, axis_index(axis, y.ndim)) for y, axis, back in ways]
    return [*(x.copy() for x in carried), *map(np.ascontiguousarray, stacked)]


def _scan_batch(layer: Scan, body: _Body, inputs: Sequence[Array]) -> list[Array]:
    own, captured = inputs[: (end := layer.carried + layer.num_scan_inputs)], inputs[end:]
    if len(batches := {x.shape[:1] for x in own}) > 1 or batches & {(), (0,)}:
        raise error(f"its inputs have the shapes {[x.shape for x in own]}, but must share a batch of at least 1")
    items = [_scan(layer, body, [*(x[item, ...] for x in own), *captured]) for item in range(len(own[0]))]
    return [np.stack(column) for column in zip(*items)]


def _or_zeros(values: Sequence[int]) -> Iterable[int]:
    return chain(values, repeat(0))
