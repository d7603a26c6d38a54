"""The methods of Net that run a model in tiles, or as a stream. Each imports what it needs, so start-up does not."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast
from weakref import WeakKeyDictionary

from cvdnn_layers.base import Array, error
from cvdnn_onnx.graph import Graph
from cvdnn_onnx.net.blobs import Input
from cvdnn_onnx.net.inspection import Inspection
from cvdnn_onnx.optimize.fold import prune
from cvdnn_onnx.planner.keys import SMALL
from cvdnn_onnx.problems import refuse_problems
from cvdnn_onnx.runtime.engine import Engine, Settings
from cvdnn_onnx.tiling.graphs import Runnable, Spawn, remember

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from cvdnn_onnx.tiling.streams import Stream

OutputNames = str | Sequence[str] | None
Results = Array | tuple[Array, ...]
Helper = TypeVar("Helper")
# What has been worked out about a graph. An edit or a new setting replaces the engine, and so drops it.
_HELPERS: WeakKeyDictionary[Engine, dict[Hashable, object]] = WeakKeyDictionary()


class Piecewise(Inspection):
    if TYPE_CHECKING:  # Net's own

        def _input(self, name: object) -> Input: ...
        def _resolve(self, asked: object) -> tuple[str, ...]: ...
        def _kept(self) -> dict[str, Array]: ...
        @staticmethod
        def _spawn(settings: Settings, graph: Graph) -> Runnable: ...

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
        from cvdnn_onnx.tiling.tiles import Tiler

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
        return Stream(self._helper(Pipelines, tensors), take, give)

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
        given = self._kept() if blob is None else blob
        named, blobs = given if isinstance(given, Mapping) else {next(iter(self._graph.inputs), ""): given}, {}
        for name, x in named.items():
            if lazily and isinstance(x, Array) and x.size > SMALL:
                self._input(name).check(x.shape)
                blobs[name] = x
            else:
                blobs[name] = self._input(name).take(x)
        return blobs

    def _helper(
        self, kind: Callable[[Graph, Spawn], Helper], tensors: Sequence[str], fed: Iterable[str] = ()
    ) -> Helper:
        engine, outputs = self._engine, tuple(dict.fromkeys(tensors))
        if initializers := frozenset(fed).difference(engine.graph.inputs):
            engine = engine.feeding(initializers)

        def make() -> Helper:
            graph = replace(prune(engine.graph, outputs), feedable={})
            refuse_problems(graph.nodes)
            return kind(graph, partial(self._spawn, engine.settings))

        return cast(Helper, remember(_HELPERS.setdefault(engine, {}), (kind, outputs), make))
