"""Net: inputs, forward passes and settings."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, overload

from numpy.typing import ArrayLike

from cvdnn_layers.base import Array, error
from cvdnn_onnx.graph import Declared, Graph
from cvdnn_onnx.net import devices, pickling
from cvdnn_onnx.net.blobs import Input, check_copy, convert
from cvdnn_onnx.net.exhaustion import guarded_methods
from cvdnn_onnx.net.fixed_sizes import SizeCheck
from cvdnn_onnx.net.inspection import as_shape
from cvdnn_onnx.net.names import listing
from cvdnn_onnx.net.piecewise import Piecewise
from cvdnn_onnx.runtime.engine import Engine, Settings
from cvdnn_onnx.runtime.plans import Trace

MAX_REQUESTS = 256
Blobs = ArrayLike | Mapping[str, ArrayLike]


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.blobs: dict[str, Array] = {}
        self.trace: Trace = []


@guarded_methods
class Net(Piecewise):
    """A model, ready to run from any number of threads. docs/api.md describes every method."""

    __module__ = "cvdnn_onnx"  # pickles name it, so it must not move with this file

    def __init__(self, graph: Graph | None = None) -> None:
        self._start(graph or Graph((), {}, ()), Settings())

    def _start(self, graph: Graph, settings: Settings) -> None:
        self._engine = Engine(graph, settings)
        self._inputs = {name: Input(graph, name) for name in graph.inputs}
        self._size_check = SizeCheck(graph)
        self._first_input = next(iter(graph.inputs), "")
        self._requests: dict[object, tuple[str, ...]] = {}
        self._thread = _PerThread()
        self._latest_blobs: dict[str, Array] = {}
        self._backend, self._target = "DEFAULT", "CPU"
        self._warned: set[str] = set()
        self._editing = threading.RLock()

    @property
    def _trace(self) -> Trace:
        return self._thread.trace

    def setInput(self, blob: ArrayLike, name: str = "", scalefactor: float = 1.0, mean: ArrayLike = 0) -> None:
        """Keep a copy of `(blob - mean) * scalefactor`: for this thread, and for any thread that has set none."""
        name = name or self._first_input
        wanted = self._input(name)
        exact = wanted.dtype.kind in "biu"  # only the result need fit an integer input
        blob = wanted.normalize(convert(wanted.label, blob) if exact else wanted.take(blob), scalefactor, mean)
        check_copy(wanted.label, blob.shape, wanted.dtype)
        self._thread.blobs[name] = self._latest_blobs[name] = wanted.take(blob).copy()

    def _kept(self) -> dict[str, Array]:
        return self._latest_blobs | self._thread.blobs

    def setInputShape(self, inputName: str, shape: Sequence[int]) -> None:
        """Declare an input's shape anew. No forward pass needs this: each takes its sizes from its blobs."""
        declared = Declared(self._input(inputName).dtype, as_shape(shape))
        if inputName not in self._inputs:  # an initializer has its shape
            return
        with self._editing:
            graph = replace(self._graph, inputs=self._graph.inputs | {inputName: declared})
            self._engine, self._inputs[inputName] = Engine(graph, self._engine.settings), Input(graph, inputName)

    @overload
    def forward(self, blob: list[str] | tuple[str, ...], outputs: object = ...) -> tuple[Array, ...]: ...  # type: ignore[overload-overlap]
    @overload
    def forward(self, blob: Blobs | str = ..., outputs: str | None = ..., *, outputName: str | None = ...) -> Array: ...
    @overload
    def forward(
        self,
        blob: Blobs | None = ...,
        outputs: Sequence[str] = ...,
        *,
        outBlobNames: object = ...,
        outputBlobs: object = ...,
    ) -> tuple[Array, ...]: ...
    def forward(
        self,
        blob: Any = ...,
        outputs: Any = ...,
        *,
        outputName: str | None = None,
        outBlobNames: object = None,
        outputBlobs: object = ...,
    ) -> Any:
        """Run a blob, a dict of blobs by input name, or else what `setInput` has kept.

        Gives the first declared output, or the one named, or a tuple for a list of names. As in
        OpenCV, the names may come first. `outputBlobs` is never written to: results are always fresh.
        """
        second = outputs
        if outputs is None or outputs is ...:
            outputs = outputName if outBlobNames is None else outBlobNames
        if type(blob) is Array and blob.dtype.kind != "U":
            given = {self._first_input: blob}
        elif type(blob) is dict or isinstance(blob, Mapping):
            given = blob  # type: ignore[assignment]
        elif isinstance(outputs, Mapping) and (blob is None or _are_names(blob)):
            raise error(
                "forward was given the outputs' names and then the blobs, in the order of onnxruntime's run. "
                "Here the blobs come first: forward(feeds, names), or forward(feeds, []) for every output"
            )
        elif _are_names(blob) and (outputs is None or len(blob) and _are_blobs(outputs)):
            given, outputs = self._kept(), blob
        elif blob is ... or blob is None or isinstance(blob, list | tuple) and not blob:
            given = self._kept()
            # OpenCV's forward(outputBlobs, outputName) gives a tuple.
            if isinstance(outputs, str | None) and (
                outputBlobs is not ... or blob is not ... and (outputs or second is not ...)
            ):
                outputs = [outputs] if outputs else []
        else:
            given = {self._first_input: blob}

        engine, many = self._engine, isinstance(outputs, (list, tuple))
        try:
            tensors = self._requests[tuple(outputs) if many else outputs]
        except (KeyError, TypeError):
            many = many or getattr(outputs, "ndim", 0) > 0
            tensors = self._resolve(tuple(outputs) if many else outputs)
        inputs, feeds, usual = self._inputs, {}, True
        for name in given:
            if (wanted := inputs.get(name)) is None:
                wanted, usual = self._input(name), False
            feeds[name] = wanted.take(given[name])
        if not usual:
            engine = engine.feeding(frozenset(feeds.keys() - inputs.keys()))
        program = engine.program(tensors)
        complete = usual and len(feeds) == len(inputs)
        if not complete and (unset := [name for name in program.graph.inputs if name not in feeds]):
            raise error(
                f"input {unset[0]!r} is not set, or its blob is None: call setInput before forward(), "
                f"or give forward a dict with a blob for each of {listing(program.graph.inputs)}"
            )

        trace: Trace = []
        try:
            results = engine.run(program, feeds, trace)
        except error as refusal:
            for name, x in feeds.items():  # without declared channels, a layer is the first to meet a wrong layout
                wanted = self._input(name)
                if not wanted.channels and str(x.shape) in str(refusal) and (hint := wanted.hint(x.shape)):
                    raise error(f"{refusal}{hint}") from refusal.__cause__
            raise
        self._thread.trace = trace
        if self._size_check.needed:
            self._size_check(engine.graph, tensors, feeds)
        if not many:
            return results[0]
        if len(results) == 1:
            return (results[0],)
        return tuple([y.copy() if name in tensors[:i] else y for i, (name, y) in enumerate(zip(tensors, results))])

    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Array, ...], ...]:
        """For each of these layers, all of its outputs."""
        groups = [list(filter(None, self._names.layers[self._names.id(name)].outputs)) for name in outBlobNames]
        results = iter(self.forward([name for group in groups for name in group]))
        return tuple(tuple(next(results) for _ in group) for group in groups)

    def _resolve(self, asked: object) -> tuple[str, ...]:
        if self.empty():
            raise error("the Net is empty: make one with readNetFromONNX")
        if isinstance(asked, tuple):
            tensors = tuple(map(self._names.tensor, asked)) or self._graph.outputs
        else:
            tensors = self._graph.outputs[:1] if asked in (None, "") else (self._names.tensor(asked),)
        # Scripts set the two one after the other, so half a wish shows only now.
        self._warn(devices.complaint(self._backend, self._target, final=True))
        if len(self._requests) < MAX_REQUESTS:
            self._requests[asked] = tensors
        return tensors

    @staticmethod
    def _spawn(settings: Settings, graph: Graph) -> Net:
        net = Net()
        net._start(graph, settings)
        return net

    def _input(self, name: object) -> Input:
        if isinstance(name, str) and name in (graph := self._graph).feedable:
            return Input(Graph((), {name: graph.feedable[name]}, ()), name)
        if not isinstance(name, str) or name not in self._inputs:
            raise error(f"there is no input {name!r}; the inputs are {listing(self._inputs)}")
        return self._inputs[name]

    def enableFusion(self, fusion: bool) -> None:
        self._configure(fusion=bool(fusion))

    def enableWinograd(self, useWinograd: bool) -> None:
        self._configure(winograd=bool(useWinograd))

    def setPreferableBackend(self, backendId: int) -> None:
        self._prefer(devices.named("BACKEND", devices.BACKENDS, backendId), self._target)

    def setPreferableTarget(self, targetId: int) -> None:
        self._prefer(self._backend, devices.named("TARGET", devices.TARGETS, targetId))

    def _prefer(self, backend: str, target: str) -> None:
        self._backend, self._target, self._requests = backend, target, {}
        self._warn(devices.complaint(backend, target, final=False))

    def _configure(self, **changes: bool) -> None:
        with self._editing:
            if (settings := replace(self._engine.settings, **changes)) != self._engine.settings:
                self._engine = Engine(self._graph, settings)

    def _warn(self, complaint: str | None) -> None:
        if complaint and complaint not in self._warned:
            self._warned.add(complaint)
            warnings.warn(f"{complaint}, so the model runs on the CPU", stacklevel=5)

    def __getstate__(self) -> pickling.Stored:
        return pickling.store(self._graph, self._engine.settings, self._backend, self._target)

    def __setstate__(self, state: pickling.Stored) -> None:
        graph, settings, backend, target = pickling.restore(state)
        self._start(graph, settings)
        self._prefer(backend, target)


def _are_blobs(value: object) -> bool:
    return isinstance(value, list | tuple) and not any(isinstance(item, str) for item in value)


def _are_names(value: object) -> bool:
    if isinstance(value, Array):
        return value.ndim == 1 and value.dtype.kind == "U"
    return isinstance(value, str) or isinstance(value, list | tuple) and (not value or isinstance(value[0], str))
