"""Running If, Loop and Scan. Each trip returns to Python, so Ctrl-C stops any loop.

No layer modifies a tensor, so one that passes through a subgraph is handed on, and not copied. writes.py spares the
copy of one that a loop fills in.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, repeat

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, TensorSpec, blaming, error
from cvdnn_layers.lowering import PlanOptions, Schedule
from cvdnn_layers.ops.control import Control, Loop, Scan
from cvdnn_layers.ops.operands import axis_index, scalar
from cvdnn_layers.ops.sequences import ContainerLayer
from cvdnn_onnx.graph import Graph, Node, check_size
from cvdnn_onnx.limits import LIMITS, beyond_plan_limit
from cvdnn_onnx.optimize.fold import source_of
from cvdnn_onnx.runtime.traces import Trace, lone_schedule, summed
from cvdnn_onnx.runtime.writes import WORTH_BYTES, Write, defer_writes
from cvdnn_onnx.specs import infer_specs

TIDY_EVERY = 64  # trips
Compute = Callable[[Mapping[str, Array], PlanOptions, Trace], list[Array]]


class Branch:
    """A subgraph, ready to run. Its results need not be fresh: they may be its inputs, its constants or each other."""

    def __init__(self, graph: Graph, computing: Callable[[Sequence[str]], Compute]) -> None:
        """`computing` gives what computes some of the graph's tensors."""
        sources = [source_of(name, graph) for name in graph.outputs]
        computed = [name for name in dict.fromkeys(sources) if name in graph.makers]
        stored = [name for name in sources if name in graph.constants]
        self.graph = graph
        self._compute = computing(computed)
        self._stored = [graph.constants[name] for name in stored]
        self._places = [[*graph.inputs, *computed, *stored].index(name) for name in sources]
        self._deferring: tuple[Graph, Sequence[Write]] | None = None

    def deferring(self, carried: Mapping[int, int]) -> tuple[Graph, Sequence[Write]]:
        """`defer_writes` of a loop's body, worked out once."""
        self._deferring = self._deferring or defer_writes(self.graph, carried)
        return self._deferring

    def run(self, inputs: Sequence[Array], options: PlanOptions, trace: Trace) -> list[Array]:
        computed = self._compute(dict(zip(self.graph.inputs, inputs)), options, trace)
        tensors = [*inputs, *computed, *self._stored]
        return [tensors[place] for place in self._places]


def may_hand_on(node: Node) -> bool:
    """Whether a result may be a tensor that something else holds too. An If that computes each of its own does not."""
    if isinstance(node.layer, Loop | Scan | ContainerLayer):
        return True
    return isinstance(node.layer, Control) and not all(map(_computes_each_output, node.branches))


def _computes_each_output(graph: Graph) -> bool:
    computed = {source_of(name, graph) for name in graph.outputs}.intersection(graph.makers)
    return len(computed) == len(graph.outputs) and not any(map(may_hand_on, graph.nodes))


def run_control(
    node: Node, inputs: Sequence[Array | None], branch: Callable[[Graph], Branch], options: PlanOptions, trace: Trace
) -> list[Array]:
    """The node's results, which need not be fresh."""
    layer = node.layer
    given = [x for x in inputs if x is not None]
    with blaming(node):
        if not isinstance(layer, Loop | Scan):
            taken = node.branches[0 if scalar("the condition", given[0]) else 1]
            return branch(taken).run(given[1:], options, trace)
        body = _Body(branch(node.branches[0]), options, trace)
        if isinstance(layer, Loop):
            rest = [x for x in inputs[2:] if x is not None]
            if _is_any_large(rest[: layer.carried]):  # the condition precedes the results, and the count the inputs too
                body.write_in_place({1 + i: 2 + i for i in range(layer.carried)}, branch)
            return _loop(layer, body, inputs[0], inputs[1], rest)
        if _is_any_large(given[: layer.carried]):
            body.write_in_place({i: i for i in range(layer.carried)}, branch)
        return _scan_batch(layer, body, given) if layer.batched else _scan(layer, body, given)


def _is_any_large(tensors: Sequence[Array]) -> bool:
    return any([x.nbytes >= WORTH_BYTES for x in tensors])


class _Body:
    """Runs the trips of one Loop or Scan, and collects what they give to be stacked."""

    def __init__(self, branch: Branch, options: PlanOptions, trace: Trace) -> None:
        self.graph = branch.graph
        self._branch = branch
        self._options = options
        self._trace = trace
        self._trace_start = len(trace)
        self._rows: list[list[Array]] = []
        self._trips = 0
        self._next_weighing = 0  # the trip after which to add up the sequences again
        self._writes: list[tuple[Write, Schedule]] = []
        self._copies: dict[int, Array] = {}  # of the results that are written into, by position

    def write_in_place(self, carried: Mapping[int, int], branch: Callable[[Graph], Branch]) -> None:
        graph, writes = self._branch.deferring(carried)
        if writes:
            self._branch = branch(graph)
            reason = "it writes into what its loop carries, to save a copy"
            self._writes = [(write, lone_schedule(write.node, reason)) for write in writes]

    def trip(self, inputs: Sequence[Array], carried: int) -> list[Array]:
        """Give the first `carried` results, and keep the others."""
        results = self._branch.run(inputs, self._options, self._trace)
        if self._writes:
            self._write(results)
        if len(results) > carried:
            self._keep(results[carried:])
            del results[carried:]
        self._trips += 1
        if not self._trips % TIDY_EVERY:
            self._tidy(results)
        return results

    def _write(self, results: list[Array]) -> None:
        for write, schedule in self._writes:
            start = time.perf_counter()
            if results[write.result] is not self._copies.get(write.result):  # on the first trip
                results[write.result] = self._copies[write.result] = results[write.result].copy()
            write.apply(results[write.result], *results[write.operands])
            self._trace.append((schedule, [time.perf_counter() - start].copy))
        del results[len(self.graph.outputs) :]

    def _keep(self, row: list[Array]) -> None:
        self._rows.append(row)
        for index, first in enumerate(self._rows[0]):
            y = row[index]
            if y.shape != first.shape:
                name = self.graph.outputs[index - len(row)]
                raise error(f"{name!r} has the shape {first.shape} and later {y.shape}, so it cannot be stacked")
            if y.nbytes * len(self._rows) > LIMITS.tensor_bytes:
                check_size(TensorSpec((len(self._rows), *y.shape), y.dtype))

    def _tidy(self, carried: Sequence[Array]) -> None:
        self._trace[self._trace_start :] = summed(self._trace[self._trace_start :])
        if self._trips < self._next_weighing:
            return
        sequences = [x for x in carried if x.dtype.hasobject]
        held = sum([getattr(element, "nbytes", 0) for x in sequences for element in x.flat])
        if held > LIMITS.plan_bytes:
            raise error(f"its sequences reach {beyond_plan_limit(held)}")
        # Longer ones are weighed less often, so that this takes no more than a few elements a trip.
        self._next_weighing = self._trips + sum([x.size for x in sequences]) // 16

    def stacked(self, inputs: Iterable[TensorSpec], carried: int) -> list[Array]:
        """What the trips so far gave. If there were none, the specs of a first trip's inputs tell the shapes."""
        if len(self.graph.outputs) == carried:
            return []
        if rows := self._rows:
            self._rows = []
            return [_stack(column) for column in zip(*rows)]
        specs, _ = infer_specs(self.graph, dict(zip(self.graph.inputs, inputs)))
        empties = []
        for name in self.graph.outputs[carried:]:
            spec = specs.get(name) or TensorSpec((), self.graph.dtypes.get(name, FLOAT32))
            empties.append(np.empty((0, *spec.shape), spec.dtype))
        return empties


def _stack(rows: Sequence[Array]) -> Array:
    """np.stack would look at each row in Python."""
    first = rows[0]
    return np.concatenate(rows, axis=None).reshape(len(rows), *first.shape)


def _loop(layer: Loop, body: _Body, count: Array | None, condition: Array | None, rest: list[Array]) -> list[Array]:
    wanted = np.inf if count is None else scalar("the count of trips", count)
    going = condition is None or scalar("the condition", condition)
    carried, captured = rest[: layer.carried], rest[layer.carried :]
    # A body may declare these two as vectors of one.
    counter_rank, condition_rank = [len(declared.shape or ()) for declared in list(body.graph.inputs.values())[:2]]
    true = np.array(True, ndmin=condition_rank)
    trips = 0

    def inputs() -> list[Array]:
        return [np.array(trips, np.int64, ndmin=counter_rank), true, *carried, *captured]

    while going and trips < wanted:
        if trips >= LIMITS.trips:
            raise error(f"it has not ended after {trips:,} trips, which is the limit (see setLimits)")
        condition, *carried = body.trip(inputs(), 1 + layer.carried)
        going = condition is true or scalar("the body's condition", condition)
        trips += 1
    return [*carried, *body.stacked(map(TensorSpec.of, inputs()), 1 + layer.carried)]


def _scan(layer: Scan, body: _Body, inputs: Sequence[Array]) -> list[Array]:
    end = layer.carried + layer.num_scan_inputs
    carried, captured = list(inputs[: layer.carried]), inputs[end:]
    ways = zip(inputs[layer.carried : end], _or_zeros(layer.scan_input_axes), _or_zeros(layer.scan_input_directions))
    scanned = [_directed(np.moveaxis(x, axis_index(axis, x.ndim), 0), backwards) for x, axis, backwards in ways]
    lengths = {len(x) for x in scanned}
    if len(lengths) > 1:
        raise error(f"the inputs that it scans have the lengths {sorted(lengths)}, but must share one")
    for trip in range(lengths.pop()):
        rows = [np.asarray(x[trip, ...], order="C") for x in scanned]
        carried = body.trip([*carried, *rows, *captured], layer.carried)
    slices = [TensorSpec(x.shape[1:], x.dtype) for x in scanned]
    stacked = body.stacked([*map(TensorSpec.of, carried), *slices, *map(TensorSpec.of, captured)], layer.carried)
    ways = zip(stacked, _or_zeros(layer.scan_output_axes), _or_zeros(layer.scan_output_directions))
    stacked = [np.moveaxis(_directed(y, backwards), 0, axis_index(axis, y.ndim)) for y, axis, backwards in ways]
    return [*carried, *map(np.ascontiguousarray, stacked)]


def _scan_batch(layer: Scan, body: _Body, inputs: Sequence[Array]) -> list[Array]:
    end = layer.carried + layer.num_scan_inputs
    batched, captured = inputs[:end], inputs[end:]
    batches = {x.shape[:1] for x in batched}
    if len(batches) > 1 or batches & {(), (0,)}:
        raise error(f"its inputs have the shapes {[x.shape for x in batched]}, but must share a batch of at least 1")
    items = [_scan(layer, body, [*(x[item, ...] for x in batched), *captured]) for item in range(len(batched[0]))]
    return [np.stack(column) for column in zip(*items)]


def _directed(x: Array, backwards: int) -> Array:
    return x[::-1] if backwards else x


def _or_zeros(values: Sequence[int]) -> Iterable[int]:
    return chain(values, repeat(0))
