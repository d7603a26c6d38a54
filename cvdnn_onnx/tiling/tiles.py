"""`Net.forwardTiled`: choosing the tiles, cutting the inputs and joining the outputs."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array, Shape, TensorSpec, error
from cvdnn_layers.ops.operands import along
from cvdnn_layers.recent import Recent
from cvdnn_onnx.graph import Graph
from cvdnn_onnx.limits import LIMITS
from cvdnn_onnx.runtime.fixed_sizes import as_exported
from cvdnn_onnx.runtime.session import Session
from cvdnn_onnx.specs import Specs
from cvdnn_onnx.tiling.axes import SpatialAxis, share_that_fits, spatial_axes
from cvdnn_onnx.tiling.blending import Blending
from cvdnn_onnx.tiling.executors import run_tiles
from cvdnn_onnx.tiling.fields import Obstacle, ReceptiveField, Track, with_companions
from cvdnn_onnx.tiling.graphs import Spawn, for_crops, input_specs, key_of, resolve, shapes_of
from cvdnn_onnx.tiling.grids import Grid, TapTable, exact_grid, overlap_of, with_tap_tables

DEFAULT_BYTES = 1 << 30  # for a tile's tensors. The limits are only ceilings.
MAX_TILINGS = 8
PerAxis = int | Sequence[int] | None


class Tiling(NamedTuple):
    session: Session
    grids: Sequence[Grid]
    outputs: Specs
    tables: Sequence[TapTable] = ()


def receptive_fields(graph: Graph, specs: Specs, axes: Sequence[SpatialAxis]) -> list[ReceptiveField | Obstacle]:
    def along_axis(axis: SpatialAxis) -> ReceptiveField | Obstacle:
        try:
            return with_companions(axis.lead, axis.tracks, partial(ReceptiveField, graph, specs))
        except Obstacle as obstacle:
            return obstacle

    return [along_axis(axis) for axis in axes]


class Tiler:
    """A graph, pruned to the outputs that were asked for, and its latest tilings."""

    def __init__(self, graph: Graph, spawn: Spawn) -> None:
        self._graph = graph
        self._session = spawn(graph)
        self._for_crops = for_crops(self._session, graph)
        self._tilings = Recent[Tiling](max_items=MAX_TILINGS)

    def forward(
        self,
        blobs: Mapping[str, Array],
        tile: PerAxis,
        overlap: PerAxis,
        out: Sequence[Array] | None,
        executor: Executor | None,
        progress: Callable[[int, int], object] | None,
    ) -> dict[str, Array]:
        if executor is not None and not hasattr(executor, "submit") or hasattr(executor, "get_executor"):
            raise error(f"executor is {executor!r}, but must be an Executor, such as Dask's client.get_executor()")
        if progress is not None and not callable(progress):
            raise error(f"progress is {progress!r}, but must be a function of the tiles done and their total")
        inputs = input_specs(self._graph, blobs)
        sizes = _whole_numbers("tileSize", tile, 1), _whole_numbers("overlap", overlap, 0)
        key = key_of(inputs), sizes, LIMITS.plan_bytes, LIMITS.tensor_bytes
        session, grids, outputs, tables = self._tilings.remember(key, partial(self._plan, inputs, *sizes))
        results = _results(outputs, out, blobs)
        for name, y in results.items():
            if out is not None and any(name in grid.fades for grid in grids):
                y[...] = 0
        counts = [len(grid.starts) for grid in grids]
        total = math.prod(counts)

        def cut(number: int, place: Sequence[int]) -> tuple[str, dict[str, Array]]:
            feeds = {name: _crop(name, blobs[name], grids, place) for name in inputs}
            for table in tables:
                feeds |= table.feeds(grids, place)
            spans = [f"{g.starts[k]}:{g.starts[k] + g.window} of axis {g.dim}" for g, k in zip(grids, place)]
            return f"tile {number} of {total} (input pixels {', '.join(spans)})", feeds

        tiles = itertools.starmap(cut, enumerate(np.ndindex(*counts), 1))
        with closing(run_tiles(session, tiles, executor)) as done:
            for number, (place, pieces) in enumerate(zip(np.ndindex(*counts), done), 1):
                for (name, y), piece in zip(results.items(), pieces):
                    _paste(name, piece, y, grids, place)
                if progress:
                    progress(number, total)
        return results

    def _plan(self, inputs: Specs, tile: Sequence[int], overlap: Sequence[int]) -> Tiling:
        if not any(x.size for x in inputs.values()):  # such as a batch of none, which is one tile
            results = self._session.run({name: np.empty(x.shape, x.dtype) for name, x in inputs.items()})
            return Tiling(self._session, [], dict(zip(self._graph.outputs, map(TensorSpec.of, results))))
        exported = {name: as_exported(self._session.exported.get(name), x.shape) for name, x in inputs.items()}
        shapes = shapes_of(inputs)
        if overlap:  # the picture may have any size, and each pass checks that of its window
            batches = {name: shape[0] for name, shape in shapes.items() if len(shape) > 1}
            shapes = exported | {name: (size, *exported[name][1:]) for name, size in batches.items()}
        if self._session.check_sizes(shapes):
            return self._plan_batch(inputs, tile, overlap)
        return self._plan_items(inputs, exported, tile, overlap)

    def _plan_items(
        self, inputs: Specs, exported: Mapping[str, Shape], tile: Sequence[int], overlap: Sequence[int]
    ) -> Tiling:
        """For a graph that holds the size of its batch: one item's tiles, each of which the Session runs for all."""
        batched = [name for name, x in inputs.items() if x.shape[:1] != exported[name][:1]]
        size = exported[batched[0]][0]
        total = inputs[batched[0]].shape[0]
        batch = Track(0)
        tiling = self._plan_batch(inputs | {name: batch.resized(inputs[name], size) for name in batched}, tile, overlap)
        for name, y in tiling.outputs.items():
            if y.shape[:1] != (size,) or any(grid.dim == 0 for grid in tiling.grids):
                raise error(f"the model holds a batch of {size}, and output {name!r} has none: give so many at a time")
        only_batch = {name: (size, *[None] * (inputs[name].rank - 1)) for name in batched}
        session = self._session if overlap else Session(tiling.session.graph, self._session.settings, only_batch)
        outputs = {name: batch.resized(y, total) for name, y in tiling.outputs.items()}
        return tiling._replace(session=session, outputs=outputs)

    def _plan_batch(self, inputs: Specs, tile: Sequence[int], overlap: Sequence[int]) -> Tiling:
        axes = spatial_axes(self._graph, inputs)
        tile = _per_axis("tileSize", tile, axes)
        overlap = _per_axis("overlap", overlap, axes)
        if overlap:
            return Tiling(self._session, *Blending(self._graph, inputs, axes).plan(self._session, tile, overlap))
        return self._plan_exact(inputs, axes, tile)

    def _plan_exact(self, inputs: Specs, axes: Sequence[SpatialAxis], tile: Sequence[int]) -> Tiling:
        graph, specs = resolve(self._graph, inputs)
        per_axis = receptive_fields(graph, specs, axes)
        fields = [field for field in per_axis if isinstance(field, ReceptiveField)]
        for i, (axis, field) in enumerate(zip(axes, per_axis)):
            if isinstance(field, Obstacle) and (not fields or tile and tile[i] < axis.size):
                raise _inexact(axis.lead, axis.dim, field)
        sizes = [size for size, field in zip(tile, per_axis) if field in fields] or _default_tile(graph, specs, fields)
        grids = _exact_grids(graph, inputs, fields, sizes)
        cut = [field for field, grid in zip(fields, grids) if len(grid.starts) > 1]
        drifting = {node for field in cut for node, edges in field.edges.items() if edges[0][1].drifts}
        tiled, tables = with_tap_tables(graph, specs, drifting)
        session = self._for_crops if tiled.nodes == self._graph.nodes else for_crops(self._session, tiled)
        return Tiling(session, grids, {name: specs[name] for name in graph.outputs}, tables)


def _exact_grids(graph: Graph, inputs: Specs, fields: Sequence[ReceptiveField], sizes: Sequence[int]) -> list[Grid]:
    """Each axis is cut with the earlier ones already cut, since what a node does may depend on several sizes."""
    grids: list[Grid] = []
    cropped = dict(inputs)
    for field, size in zip(fields, sizes):
        if any(len(grid.starts) > 1 for grid in grids):
            try:
                field = ReceptiveField(*resolve(graph, cropped), field.cut)
            except Obstacle as obstacle:
                raise _inexact(field.lead, field.cut[field.lead].dim, obstacle) from None
        grid = exact_grid(field, size)
        cropped |= {name: track.resized(cropped[name], grid.sizes[name]) for name, track in field.cut.items()}
        grids.append(grid)
    return grids


def _inexact(name: str, dim: int, obstacle: Obstacle) -> error:
    return error(
        f"no tiling of axis {dim} of input {name!r} is exact, since {obstacle}. "
        "Pass overlap= (--overlap) to blend tiles instead"
    )


def _default_tile(graph: Graph, specs: Specs, fields: Sequence[ReceptiveField]) -> list[int]:
    """Halve the longest side until a crop fits. Only the limits can make a tile smaller than its halos."""
    tile = [field.length for field in fields]
    overlaps = [overlap_of(field) for field in fields]
    periods = [field.period for field in fields]
    for budget, floors in (DEFAULT_BYTES, list(map(max, overlaps, periods))), (math.inf, periods):
        share = share_that_fits(graph, specs, budget)
        while math.prod(min((size + o) / f.length, 1) for size, o, f in zip(tile, overlaps, fields)) > share:
            sides = [i for i, size in enumerate(tile) if size > floors[i]]
            if not sides:
                break
            longest = max(sides, key=tile.__getitem__)
            tile[longest] = -(-tile[longest] // 2)
    return tile


def _whole_numbers(name: str, value: PerAxis, minimum: int) -> tuple[int, ...]:
    if value is None:
        return ()
    with suppress(ValueError):
        array = np.atleast_1d(value)
        numbers = array.ndim == 1 and array.size and array.dtype.kind in "iuf"
        if numbers and all(minimum <= n == int(n) for n in array[array < 2**62]):
            return tuple(int(min(n, 2**62)) for n in array)
    raise error(f"{name} is {value!r}, but must be a whole number of at least {minimum}, or one for each spatial axis")


def _per_axis(name: str, values: Sequence[int], axes: Sequence[SpatialAxis]) -> list[int]:
    if len(values) not in (0, 1, len(axes)):
        raise error(f"{name} is {list(values)}, but input {axes[0].lead!r} has {len(axes)} spatial axes")
    return [values[0]] * len(axes) if len(values) == 1 else list(values)


def _results(outputs: Specs, out: Sequence[Array] | None, blobs: Mapping[str, Array]) -> dict[str, Array]:
    if out is None:
        for name, y in outputs.items():
            if y.nbytes > LIMITS.tensor_bytes:
                raise error(
                    f"output {name!r} of shape {y.shape} needs {y.nbytes:,} bytes, but the limit is "
                    f"{LIMITS.tensor_bytes:,}: pass a memory map as out=, or see setLimits"
                )
        return {name: np.zeros(y.shape, y.dtype) for name, y in outputs.items()}
    if len(out) != len(outputs):
        raise error(f"out holds {len(out)} arrays, but there are {len(outputs)} outputs")
    for i, ((name, y), array) in enumerate(zip(outputs.items(), out)):
        usable = isinstance(array, Array) and array.flags.writeable
        if not usable or array.shape != y.shape or array.dtype != y.dtype:
            given = f"{array.dtype} {array.shape}" if usable else "not a writeable array"
            raise error(f"out is {given}, but output {name!r} needs a writeable array of {y.dtype} {y.shape}")
        if any(np.shares_memory(array, other) for other in (*blobs.values(), *out[:i])):
            raise error("out shares memory with an input or another output, but tiles read beyond what they write")
    return dict(zip(outputs, out))


def _crop(name: str, x: Array, grids: Sequence[Grid], place: Sequence[int]) -> Array:
    index = [slice(None)] * x.ndim
    shape = list(x.shape)
    for grid, k in zip(grids, place):
        if track := grid.tracks.get(name):
            span = grid.span(name, k)
            shape[track.dim] = grid.sizes[name]
            index[track.dim] = slice(min(span.start, x.shape[track.dim] - 1), span.stop)
    crop = np.asarray(x[tuple(index)])
    missing = [(0, size - present) for size, present in zip(shape, crop.shape)]
    return crop if list(crop.shape) == shape else np.pad(crop, missing, "reflect")


def _paste(name: str, piece: Array, y: Array, grids: Sequence[Grid], place: Sequence[int]) -> None:
    index = [slice(None)] * y.ndim
    weights = []
    sizes = dict(enumerate(y.shape)) | {g.tracks[name].dim: g.sizes[name] for g in grids if name in g.tracks}
    if piece.shape != tuple(sizes.values()):
        raise error(f"the size of output {name!r} depends on data, so its tiles cannot be joined")
    for grid, k in zip(grids, place):
        if track := grid.tracks.get(name):
            share, fade = grid.share(name, k)
            origin = grid.span(name, k).start
            index[track.dim] = share
            piece = piece[track.part(share.start - origin, share.stop - origin)]
            if fade is not None:
                weights.append(along(fade, track.dim, y.ndim))
    y[*index] = y[*index] + math.prod(weights, start=piece) if weights else piece
