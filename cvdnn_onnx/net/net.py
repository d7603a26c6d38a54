"""Net: inputs, forward passes (whole, in tiles or as a stream) and settings."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from numpy.typing import ArrayLike

from cvdnn_layers.base import Array, error
from cvdnn_layers.recent import Recent
from cvdnn_onnx.graph import SMALL, Declared, Graph, prune
from cvdnn_onnx.guarded import guarded, guarded_methods, guards_itself, refuse_exhaustion
from cvdnn_onnx.listing import listing
from cvdnn_onnx.net import devices, versions
from cvdnn_onnx.net.inspection import Inspection, PerThread, as_shape
from cvdnn_onnx.net.overloads import ABSENT, Asked, as_asked, sort_arguments
from cvdnn_onnx.problems import refuse_problems
from cvdnn_onnx.runtime import pickling
from cvdnn_onnx.runtime.blobs import check_copy, convert
from cvdnn_onnx.runtime.engine import Settings
from cvdnn_onnx.runtime.locks import ProcessLock
from cvdnn_onnx.runtime.session import Session
from cvdnn_onnx.runtime.traces import Trace
from cvdnn_onnx.tiling.graphs import Spawn

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from cvdnn_onnx.net.asynchronous import AsyncArray
    from cvdnn_onnx.tiling.streams import Stream

MAX_REQUESTS = 256
MAX_HELPERS = 8
Blobs = ArrayLike | Mapping[str, ArrayLike]
OutputNames = str | Sequence[str] | None
Results = Array | tuple[Array, ...]
Helper = TypeVar("Helper")


@guarded_methods
class Net(Inspection):
    """A model, ready to run from any number of threads. docs/api.md describes every method."""

    __module__ = "cvdnn_onnx"  # pickles name it, so it must not move with this file

    def __init__(self, graph: Graph | None = None) -> None:
        self._start(Session(graph or Graph((), {}, ())))

    def _start(self, session: Session) -> None:
        self._use(session)
        self._first_input = next(iter(session.inputs), "")
        self._input_aliases: dict[str, str] = {}  # from setInputsNames
        self._thread = PerThread()
        self._latest_blobs: dict[str, Array] = {}
        self._warned: set[str] = set()
        self._editing = ProcessLock()
        self._first_output: tuple[str, ...] = ()  # once it has been resolved
        self._prefer("DEFAULT", "CPU")

    def _use(self, session: Session) -> None:
        self.session = session
        self._helpers = Recent[object](max_items=MAX_HELPERS)  # what tiling has worked out about its graph

    def setInput(self, blob: ArrayLike, name: str = "", scalefactor: float = 1.0, mean: ArrayLike = 0) -> None:
        """Keep a copy of `(blob - mean) * scalefactor`: for this thread, and for any thread that has set none."""
        name = self._input_name(name) or self._first_input
        wanted = self.session.input(name)
        is_integer = wanted.dtype.kind in "biu"  # then only the result need fit
        blob = convert(wanted.label, blob) if is_integer else wanted.take(blob)
        blob = wanted.normalize(blob, scalefactor, mean)
        check_copy(wanted.label, blob.shape, wanted.dtype)
        self._thread.blobs[name] = self._latest_blobs[name] = wanted.take(blob).copy()

    def setInputsNames(self, inputBlobNames: Sequence[str]) -> None:
        """Give the inputs further names, in their order. A name that the file gives an input goes on meaning that."""
        names = as_asked(inputBlobNames)
        inputs = self.session.inputs
        if not isinstance(names, tuple) or not all(isinstance(name, str) for name in names):
            raise error(f"inputBlobNames is {inputBlobNames!r}, but must be a list of names")
        if len(set(names)) != len(names) or len(names) > len(inputs):
            raise error(f"inputBlobNames is {list(names)}, but needs at most one name for each of {listing(inputs)}")
        self._input_aliases = {str(alias): name for alias, name in zip(names, inputs) if alias not in inputs}

    def _input_name(self, name: str) -> str:
        return self._input_aliases.get(name, name) if isinstance(name, str) else name

    def kept_blobs(self) -> dict[str, Array]:
        """What `setInput` has kept, as this thread sees it. For the Model classes."""
        return self._latest_blobs | self._thread.blobs

    def tensor_name(self, name: str) -> str:
        """The tensor that an output's or a layer's name stands for. For the Model classes."""
        return self._names.tensor(name)

    def setInputShape(self, inputName: str, shape: Sequence[int]) -> None:
        """Declare an input's shape anew. No forward pass needs this: each takes its sizes from its blobs."""
        inputName = self._input_name(inputName)
        declared = Declared(self.session.input(inputName).dtype, as_shape(shape))
        if inputName not in self.session.inputs:  # an initializer has its shape
            return
        with self._editing.lock:
            graph = replace(self._graph, inputs=self._graph.inputs | {inputName: declared})
            self._use(self.session.with_graph(graph))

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
    @guards_itself
    def forward(
        self,
        blob: Any = ABSENT,
        outputs: Any = ABSENT,
        *,
        outputName: str | None = None,
        outBlobNames: object = None,
        outputBlobs: object = ABSENT,
    ) -> Any:
        """Run a blob, a dict of blobs by input name, or else what `setInput` has kept.

        Gives the first declared output, or the one named, or a tuple for a list of names. As in
        OpenCV, the names may come first. `outputBlobs` is never written to: results are always fresh.
        """
        try:
            names = outputName if outBlobNames is None else outBlobNames
            # The plainest call is told first, since a tiny layer would feel the overloads.
            if type(blob) is Array and outputs is ABSENT and names is None and blob.dtype.kind != "U":
                feeds: Mapping[str, object] = {self._first_input: blob}
                asked = None
                tensors = self._first_output or self._tensors(None)
            else:
                blob, asked = sort_arguments(blob, outputs, names, outputBlobs is not ABSENT)
                feeds = self._feeds(blob)
                tensors = self._tensors(asked)
            trace: Trace = []
            results = self.session.run(feeds, tensors, trace)
            self._thread.trace = trace
            return tuple(results) if type(asked) is tuple else results[0]
        except Exception as fault:
            refuse_exhaustion("forward", fault)
            raise

    def forwardAsync(self, outputName: str = "") -> AsyncArray:
        """Start `forward(outputName)` on a thread of its own, with the blobs and settings that the Net has now."""
        from cvdnn_onnx.net.asynchronous import AsyncArray

        if not isinstance(outputName, str | None):
            raise error(f"outputName is {outputName!r}, but must be one name")
        run = partial(guarded(self.session.run, "forwardAsync"), self.kept_blobs(), self._tensors(outputName))
        return AsyncArray(lambda: run()[0])

    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Array, ...], ...]:
        """For each of these layers, all of its outputs."""
        groups = [list(filter(None, self.layer_node(name).outputs)) for name in outBlobNames]
        results = iter(self.forward([name for group in groups for name in group]))
        return tuple(tuple(next(results) for _ in group) for group in groups)

    def forwardTiled(
        self,
        blob: object = None,
        tileSize: int | Sequence[int] | None = None,
        overlap: int | Sequence[int] | None = None,
        out: Array | list[Array] | tuple[Array, ...] | None = None,
        executor: Executor | None = None,
        *,
        outputs: OutputNames = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> Results:
        """What `forward(blob, outputs)` gives, computed tile by tile. With `overlap`, tiles are blended instead."""
        from cvdnn_onnx.tiling.tiles import Tiler  # here, so that start-up does not pay for it

        tensors, give = self._asked(outputs)
        targets = out if out is None or isinstance(out, list | tuple) else [out]
        blobs = self._taken(blob, lazily=True)
        return give(self._helper(Tiler, tensors, blobs).forward(blobs, tileSize, overlap, targets, executor, progress))

    def createStream(self, outputs: OutputNames = None) -> Stream:
        """A stream along the last axis: `push` each piece of the input, and then `finish`."""
        from cvdnn_onnx.tiling.streams import Pipelines, Stream

        def take(piece: object) -> dict[str, Array]:
            blobs = self._taken(piece)
            if stored := blobs.keys() - self._graph.inputs.keys():
                raise error(f"{min(stored)!r} is an initializer, to which a stream cannot give another value")
            return blobs

        tensors, give = self._asked(outputs)
        return Stream(self._helper(Pipelines, tensors, ()), take, give)

    def forwardStream(self, blobs: object = None) -> Iterator[Array]:
        """The first output in pieces. What must see the whole input runs at once, and the rest as pieces are taken."""
        from cvdnn_onnx.tiling.heads import HeadAndTail

        tensors = self._tensors(None)
        feeds = {name: x.copy() for name, x in self._taken(blobs).items()}
        return self._helper(HeadAndTail, tensors, feeds).forward(feeds)

    def _asked(self, outputs: OutputNames) -> tuple[tuple[str, ...], Callable[[Mapping[str, Array]], Results]]:
        """The tensors, and what puts their values in the form that `forward` would give."""
        asked = as_asked(outputs)
        tensors = self._tensors(asked)
        if isinstance(asked, tuple):
            return tensors, lambda results: tuple(results[name] for name in tensors)
        return tensors, lambda results: results[tensors[0]]

    def _feeds(self, blob: object) -> Mapping[str, object]:
        if blob is ABSENT:
            return self.kept_blobs()
        if type(blob) is not dict and not isinstance(blob, Mapping):
            return {self._first_input: blob}
        return {self._input_name(name): x for name, x in blob.items()} if self._input_aliases else blob

    def _taken(self, blob: object, lazily: bool = False) -> dict[str, Array]:
        """`lazily`, a large array is left as it is, so that a memory map is read and converted a tile at a time."""
        blobs = {}
        for name, x in self._feeds(ABSENT if blob is None else blob).items():
            if lazily and isinstance(x, Array) and x.size > SMALL:
                self.session.input(name).check(x.shape)
                blobs[name] = x
            else:
                blobs[name] = self.session.input(name).take(x)
        return blobs

    def _helper(self, kind: Callable[[Graph, Spawn], Helper], tensors: Sequence[str], fed: Iterable[str]) -> Helper:
        session = self.session.feeding(fed)
        outputs = tuple(dict.fromkeys(tensors))

        def make() -> Helper:
            graph = replace(prune(session.graph, outputs), feedable={})
            refuse_problems(graph.nodes)
            return kind(graph, session.with_graph)

        return cast(Helper, self._helpers.remember((kind, session, outputs), make))

    def _tensors(self, asked: Asked) -> tuple[str, ...]:
        try:
            tensors = self._requests.get(asked)
        except TypeError:  # it cannot be hashed, so `_resolve` will find that it is no name
            tensors = None
        return tensors or self._resolve(asked)

    def _resolve(self, asked: Asked) -> tuple[str, ...]:
        if self.empty():
            raise error("the Net is empty: make one with readNetFromONNX")
        if isinstance(asked, tuple):
            tensors = tuple(map(self._names.tensor, asked)) or self._graph.outputs
        else:
            tensors = self._graph.outputs[:1] if asked in (None, "") else (self._names.tensor(asked),)
        # Scripts set the two one after the other, so half a wish shows only now.
        self._warn(devices.complaint(self._backend, self._target, final=True))
        self._first_output = self._graph.outputs[:1]
        return self._requests.remember(asked, lambda: tensors)

    def enableFusion(self, fusion: bool) -> None:
        """With False, layers are not merged."""
        self._configure(fusion=bool(fusion))

    def enableWinograd(self, useWinograd: bool) -> None:
        """With False, no convolution uses Winograd's algorithm."""
        self._configure(winograd=bool(useWinograd))

    def setPreferableBackend(self, backendId: int) -> None:
        """One of the DNN_BACKEND_* constants. Any but the CPU's warns once, and runs on the CPU."""
        self._prefer(devices.named("BACKEND", devices.BACKENDS, backendId), self._target)

    def setPreferableTarget(self, targetId: int) -> None:
        """One of the DNN_TARGET_* constants. DNN_TARGET_CPU_16BIT asks for products in 16 bits."""
        self._prefer(self._backend, devices.named("TARGET", devices.TARGETS, targetId))

    def _prefer(self, backend: str, target: str) -> None:
        self._backend = backend
        self._target = target
        # The next pass must go through `_resolve`, which warns.
        self._requests = Recent[tuple[str, ...]](max_items=MAX_REQUESTS)
        self._first_output = ()
        self._configure(rounding=target == "CPU_16BIT")
        self._warn(devices.complaint(backend, target, final=False))

    def _configure(self, **changes: bool) -> None:
        with self._editing.lock:
            session = self.session.configured(**changes)
            if session is not self.session:
                self._use(session)

    def _warn(self, complaint: str | None) -> None:
        if complaint and complaint not in self._warned:
            self._warned.add(complaint)
            warnings.warn(f"{complaint}, so the model runs on the CPU", stacklevel=5)

    def __getstate__(self) -> pickling.Stored:
        session = self.session
        return {
            "version": versions.VERSION,
            "graph": pickling.store_graph(session.graph),
            "exported": dict(session.exported),
            "input_aliases": self._input_aliases,
            "settings": {
                "fusion": session.settings.fusion,
                "winograd": session.settings.winograd,
                "backend": self._backend,
                "target": self._target,
            },
        }

    def __setstate__(self, state: pickling.Stored) -> None:
        state = versions.migrated(state)
        chosen = state["settings"]
        settings = Settings(fusion=chosen["fusion"], winograd=chosen["winograd"])
        self._start(Session(pickling.restore_graph(state["graph"]), settings, state["exported"]))
        self._input_aliases = dict(state["input_aliases"])
        self._prefer(chosen["backend"], chosen["target"])
