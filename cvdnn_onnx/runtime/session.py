"""Running a graph: feeds and names in, arrays out. Net, the backend adapter and the tiles all sit on this."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from cvdnn_layers import threads
from cvdnn_layers.base import Array, Shape, TensorSpec, error
from cvdnn_layers.constant import Constant
from cvdnn_layers.garbage import uncollected
from cvdnn_layers.jit.background import Background
from cvdnn_layers.lowering import Backend, PlanOptions
from cvdnn_layers.recent import Recent
from cvdnn_onnx.graph import Graph, prune
from cvdnn_onnx.limits import LIMITS
from cvdnn_onnx.listing import listing
from cvdnn_onnx.planner.actions import Decider
from cvdnn_onnx.planner.estimating import estimate
from cvdnn_onnx.planner.packing import PackedWeights
from cvdnn_onnx.runtime import pickling
from cvdnn_onnx.runtime.blobs import Input, layout_hint
from cvdnn_onnx.runtime.engine import Program, Settings
from cvdnn_onnx.runtime.fixed_sizes import Exported, SizeCheck, as_exported
from cvdnn_onnx.runtime.no_data import WatchedProgram, watched_tensors
from cvdnn_onnx.runtime.plans import PLANNING
from cvdnn_onnx.runtime.traces import Trace

MAX_FEEDINGS = 4
MAX_SIZE_CHECKS = 8
MAX_PROGRAM_BYTES = 128 << 20
BYTES_FOR_A_NODE = 4000  # an estimate, with its plans
_options = lru_cache(16)(PlanOptions)  # quicker than making one, which a tiny layer would feel


class _Request(NamedTuple):
    """All that is kept for one set of outputs."""

    outputs: tuple[str, ...]
    program: Program
    runner: Program | WatchedProgram
    sizes: SizeCheck
    repeated: list[int]  # the places of the outputs that are asked for again later


class Session:
    """A graph and its settings, ready to run from any number of threads. Neither changes: make another Session."""

    def __init__(
        self,
        graph: Graph,
        settings: Settings | None = None,
        exported: Exported | None = None,
        backend: Backend | None = None,
    ) -> None:
        """`exported` has the shapes that the file declared, if the graph's inputs have been declared anew."""
        self.graph = graph
        self.settings = settings or Settings()
        self.exported = {name: x.shape for name, x in graph.inputs.items()} if exported is None else exported
        self.inputs = {name: Input(graph, name) for name in graph.inputs}
        if backend:
            self._backend = backend
        self._folded = WeakValueDictionary[str, Constant]()  # as long as a program reads them
        self._packed = PackedWeights()
        self._requests = Recent[_Request](MAX_PROGRAM_BYTES)
        self._feedings = Recent[Session](max_items=MAX_FEEDINGS)
        self._size_checks = Recent[SizeCheck](max_items=MAX_SIZE_CHECKS)
        # A tiny layer would feel the checks and look-ups that these two spare a call like the last.
        self._usual: dict[str, tuple[Shape, np.dtype]] = {}  # by input, of a blob that was taken, and as exported
        self._latest: _Request | None = None

    def run(
        self, feeds: Mapping[str, object], outputs: tuple[str, ...] = (), trace: Trace | None = None
    ) -> list[Array]:
        """These tensors, or else the graph's outputs, as fresh arrays. `trace` is told what ran.

        Only the inputs that they need must be fed. A feed is anything that `Input.take` converts.
        """
        blobs = {}
        is_as_exported = True
        for name in feeds:
            blob = feeds[name]
            if type(blob) is not Array or (blob.shape, blob.dtype) != self._usual.get(name) or not blob.flags.carray:
                if name not in self.inputs:
                    return self.feeding(feeds).run(feeds, outputs, trace)
                blob = self.inputs[name].take(blob)
                is_as_exported &= self._note_if_as_exported(name, blob)
            blobs[name] = blob
        outputs = outputs or self.graph.outputs
        request = self._latest
        if request is None or request.outputs != outputs:
            request = self._latest = self._requests.get(outputs) or self._request(outputs)
        _, program, runner, sizes, repeated = request
        if len(blobs) < len(self.inputs):
            _check_fed(program.graph, blobs)
        if trace is None:
            trace = []
        try:
            options = self.options()
            items = None if is_as_exported else sizes.items({name: x.shape for name, x in blobs.items()})
            if items:
                return items.run(partial(runner.run, options=options, trace=trace), blobs, sizes.graph)
            results = runner.run(blobs, options, trace)
        except error as refusal:
            if hint := layout_hint(sizes.graph, self.inputs, blobs):
                raise error(f"{refusal}{hint}") from refusal.__cause__
            raise
        finally:
            self._backend.end_pass()
        for place in repeated:
            results[place] = results[place].copy()
        return results

    def check_sizes(self, shapes: Mapping[str, Shape], outputs: tuple[str, ...] = ()) -> bool:
        """Refuse, as a run would, a size that the file was not exported for. False if a run would go item by item."""
        return self._size_check(outputs or self.graph.outputs).items(shapes) is None

    def input(self, name: object) -> Input:
        """An input of the graph, or an initializer that a call may give another value."""
        if isinstance(name, str) and name in self.inputs:
            return self.inputs[name]
        if isinstance(name, str) and name in self.graph.feedable:
            return Input(Graph((), {name: self.graph.feedable[name]}, ()), name)
        raise error(f"there is no input {name!r}; the inputs are {listing(self.inputs)}")

    def feeding(self, names: Iterable[str]) -> Session:
        """The Session for calls that feed these names. This one goes on folding the initializers among them."""
        initializers = [name for name in names if name not in self.inputs]
        for name in initializers:
            self.input(name)
        if not initializers:
            return self
        declared = {name: self.graph.feedable[name] for name in sorted(initializers)}
        return self._feedings.remember(tuple(declared), lambda: self.with_graph(self.graph.fed(declared)))

    def with_graph(self, graph: Graph) -> Session:
        """A Session with the same settings, for an edited graph or a part of this one."""
        is_fed_within = any(name not in self.exported and name not in self.graph.feedable for name in graph.inputs)
        # The file declares no size for an inner tensor, so only the whole graph can be checked.
        return Session(graph, self.settings, {} if is_fed_within else self.exported)

    def configured(self, **changes: bool | int | None) -> Session:
        """A Session of the same graph with these of its settings changed. It is this one if none does."""
        settings = replace(self.settings, **changes)  # type: ignore[arg-type]
        return self if settings == self.settings else Session(self.graph, settings, self.exported)

    def program(self, outputs: tuple[str, ...]) -> Program:
        """The program that computes these tensors, inner ones too. It needs the inputs of its own `graph` only."""
        return self._request(outputs).program

    def options(self) -> PlanOptions:
        settings = self.settings
        return _options(settings.threads or threads.count, settings.winograd, LIMITS.tensor_bytes, settings.rounding)

    def load_kernels(self, inputs: Mapping[str, TensorSpec], outputs: tuple[str, ...] = ()) -> bool:
        """Those that a run would need. False if only a run can tell, since some shape depends on data."""
        return self._request(outputs or self.graph.outputs).runner.load_kernels(inputs, self.options())

    def _request(self, outputs: tuple[str, ...]) -> _Request:
        with PLANNING:
            request = self._requests.get(outputs)
            if request is None:
                request = self._prepare(outputs)
                self._requests.put(outputs, request, BYTES_FOR_A_NODE * (len(request.program.graph.nodes) + 25))
                self._requests.trim()
        return request

    @uncollected()
    def _prepare(self, outputs: tuple[str, ...]) -> _Request:
        _check_known(self.graph, outputs)
        decider = Decider(self._backend, self._packed)
        cycles = partial(estimate, self._backend, self.options())
        program = Program(self.graph, outputs, self.settings.fusion, cycles, decider, self._folded)
        sizes = self._size_check(outputs)
        runner: Program | WatchedProgram = program
        watched = watched_tensors(sizes.graph, program)
        if watched and self.settings.winograd:
            runner = WatchedProgram(program, sizes.graph, watched)
        last_places = {name: place for place, name in enumerate(outputs)}
        repeated = [place for place, name in enumerate(outputs) if place != last_places[name]]
        return _Request(outputs, program, runner, sizes, repeated)

    def _size_check(self, outputs: tuple[str, ...]) -> SizeCheck:
        return self._size_checks.remember(outputs, lambda: SizeCheck(prune(self.graph, outputs), self.exported))

    def _note_if_as_exported(self, name: str, blob: Array) -> bool:
        if blob.shape != as_exported(self.exported.get(name), blob.shape):
            return False
        if not self.inputs[name].dtype.hasobject:  # a sequence's elements are converted each time
            self._usual[name] = blob.shape, blob.dtype
        return True

    @cached_property
    def _backend(self) -> Backend:
        return Background(_cpu_backend).result()

    def __reduce__(self) -> tuple[object, ...]:
        """For the workers of an executor, which run the same release. What must last is a pickled Net."""
        return _restored, (pickling.store_graph(self.graph), self.settings, self.exported)


def _restored(graph: pickling.Stored, settings: Settings, exported: Exported) -> Session:
    return Session(pickling.restore_graph(graph), settings, exported)


def _cpu_backend() -> Backend:
    from cvdnn_layers.cpu.backend import CpuBackend  # it may have to compile, and only a run needs it

    return CpuBackend()


def _check_known(graph: Graph, outputs: Iterable[str]) -> None:
    tensors = graph.names().taken
    for name in outputs:
        if not name or name not in tensors:
            raise error(f"there is no output {name!r}; the outputs are {listing(graph.outputs)}")


def _check_fed(graph: Graph, blobs: Mapping[str, Array]) -> None:
    for name in graph.inputs:
        if name not in blobs:
            raise error(
                f"input {name!r} is not set, or its blob is None: call setInput before forward(), "
                f"or give a dict with a blob for each of {listing(graph.inputs)}"
            )
