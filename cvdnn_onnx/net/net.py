"""Net: inputs, forward passes (whole, in tiles or as a stream) and settings."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from numpy.typing import ArrayLike

from cvdnn_layers.base import Array, error
from cvdnn_layers.recent import Recent
from cvdnn_onnx.graph import SMALL, Declared, Graph, prune
from cvdnn_onnx.guarded import guarded_methods
from cvdnn_onnx.net import devices
from cvdnn_onnx.net.inspection import Inspection, PerThread, as_shape
from cvdnn_onnx.problems import refuse_problems
from cvdnn_onnx.runtime import pickling
from cvdnn_onnx.runtime.blobs import Input, check_copy, convert
from cvdnn_onnx.runtime.engine import Settings
from cvdnn_onnx.runtime.plans import Trace
from cvdnn_onnx.runtime.session import Session
from cvdnn_onnx.tiling.graphs import Spawn

if TYPE_CHECKING:
    from concurrent.futures import Executor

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
        self._start(graph or Graph((), {}, ()), Settings())

    def _start(self, graph: Graph, settings: Settings) -> None:
        self._use(Session(graph, settings))
        self._first_input = next(iter(graph.inputs), "")
        self._requests = Recent[tuple[str, ...]](max_items=MAX_REQUESTS)
        self._thread = PerThread()
        self._latest_blobs: dict[str, Array] = {}
        self._backend, self._target = "DEFAULT", "CPU"
        self._warned: set[str] = set()
        self._editing = threading.RLock()

    def _use(self, session: Session) -> None:
        self.session = session
        self._helpers = Recent[object](max_items=MAX_HELPERS)  # what tiling has worked out about its graph

    @property
    def _engine(self) -> Session:
        return self.session

    @property
    def _inputs(self) -> dict[str, Input]:
        return self.session.inputs

    def _kept(self) -> dict[str, Array]:
        return self.kept_blobs()

    def setInput(self, blob: ArrayLike, name: str = "", scalefactor: float = 1.0, mean: ArrayLike = 0) -> None:
        """Keep a copy of `(blob - mean) * scalefactor`: for this thread, and for any thread that has set none."""
        name = name or self._first_input
        wanted = self.session.input(name)
        exact = wanted.dtype.kind in "biu"  # only the result need fit an integer input
        blob = wanted.normalize(convert(wanted.label, blob) if exact else wanted.take(blob), scalefactor, mean)
        check_copy(wanted.label, blob.shape, wanted.dtype)
        self._thread.blobs[name] = self._latest_blobs[name] = wanted.take(blob).copy()

    def kept_blobs(self) -> dict[str, Array]:
        """What `setInput` has kept, as this thread sees it. For the Model classes."""
        return self._latest_blobs | self._thread.blobs

    def tensor_name(self, name: str) -> str:
        """The tensor that an output's or a layer's name stands for. For the Model classes."""
        return self._names.tensor(name)

    def setInputShape(self, inputName: str, shape: Sequence[int]) -> None:
        """Declare an input's shape anew. No forward pass needs this: each takes its sizes from its blobs."""
        declared = Declared(self.session.input(inputName).dtype, as_shape(shape))
        if inputName not in self.session.inputs:  # an initializer has its shape
            return
        with self._editing:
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
            given, outputs = self.kept_blobs(), blob
        elif blob is ... or blob is None or isinstance(blob, list | tuple) and not blob:
            given = self.kept_blobs()
            # OpenCV's forward(outputBlobs, outputName) gives a tuple.
            has_output_blobs = outputBlobs is not ... or blob is not ... and (outputs or second is not ...)
            if has_output_blobs and isinstance(outputs, str | None):
                outputs = [outputs] if outputs else []
        else:
            given = {self._first_input: blob}

        many = isinstance(outputs, (list, tuple)) or getattr(outputs, "ndim", 0) > 0
        asked = tuple(outputs) if many else outputs
        try:
            tensors = self._requests.get(asked)
        except TypeError:  # it cannot be hashed, so it is no name
            tensors = None
        trace: Trace = []
        results = self.session.run(given, tensors or self._resolve(asked), trace)
        self._thread.trace = trace
        return tuple(results) if many else results[0]

    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Array, ...], ...]:
        """For each of these layers, all of its outputs."""
        groups = [list(filter(None, self._node(name).outputs)) for name in outBlobNames]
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
            if stored := (blobs := self._taken(piece)).keys() - self._graph.inputs.keys():
                raise error(f"{min(stored)!r} is an initializer, to which a stream cannot give another value")
            return blobs

        tensors, give = self._asked(outputs)
        return Stream(self._helper(Pipelines, tensors, ()), take, give)

    def forwardStream(self, blobs: object = None) -> Iterator[Array]:
        """The first output in pieces. What must see the whole input runs at once, and the rest as pieces are taken."""
        from cvdnn_onnx.tiling.heads import HeadAndTail

        tensors, feeds = self._resolve(None), {name: x.copy() for name, x in self._taken(blobs).items()}
        return self._helper(HeadAndTail, tensors, feeds).forward(feeds)

    def _asked(self, outputs: OutputNames) -> tuple[tuple[str, ...], Callable[[Mapping[str, Array]], Results]]:
        names = tuple(outputs) if isinstance(outputs, list | tuple | Array) else None
        tensors = self._resolve(outputs if names is None else names)
        return tensors, lambda found: found[tensors[0]] if names is None else tuple(found[name] for name in tensors)

    def _taken(self, blob: object, lazily: bool = False) -> dict[str, Array]:
        """`lazily`, a large array is left as it is, so that a memory map is read and converted a tile at a time."""
        given = self.kept_blobs() if blob is None else blob
        named, blobs = given if isinstance(given, Mapping) else {self._first_input: given}, {}
        for name, x in named.items():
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

    def _resolve(self, asked: object) -> tuple[str, ...]:
        if self.empty():
            raise error("the Net is empty: make one with readNetFromONNX")
        if isinstance(asked, tuple):
            tensors = tuple(map(self._names.tensor, asked)) or self._graph.outputs
        else:
            tensors = self._graph.outputs[:1] if asked in (None, "") else (self._names.tensor(asked),)
        # Scripts set the two one after the other, so half a wish shows only now.
        self._warn(devices.complaint(self._backend, self._target, final=True))
        return self._requests.remember(asked, lambda: tensors)

    def enableFusion(self, fusion: bool) -> None:
        self._configure(fusion=bool(fusion))

    def enableWinograd(self, useWinograd: bool) -> None:
        self._configure(winograd=bool(useWinograd))

    def setPreferableBackend(self, backendId: int) -> None:
        self._prefer(devices.named("BACKEND", devices.BACKENDS, backendId), self._target)

    def setPreferableTarget(self, targetId: int) -> None:
        self._prefer(self._backend, devices.named("TARGET", devices.TARGETS, targetId))

    def _prefer(self, backend: str, target: str) -> None:
        self._backend, self._target = backend, target
        self._requests = Recent(max_items=MAX_REQUESTS)
        self._configure(rounding=target == "CPU_16BIT")
        self._warn(devices.complaint(backend, target, final=False))

    def _configure(self, **changes: bool) -> None:
        with self._editing:
            session = self.session.configured(**changes)
            if session is not self.session:
                self._use(session)

    def _warn(self, complaint: str | None) -> None:
        if complaint and complaint not in self._warned:
            self._warned.add(complaint)
            warnings.warn(f"{complaint}, so the model runs on the CPU", stacklevel=5)

    def __getstate__(self) -> pickling.Stored:
        return pickling.store(self._graph, self.session.settings, self._backend, self._target)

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
