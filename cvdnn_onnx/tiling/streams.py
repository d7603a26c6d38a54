"""`Net.createStream`: running a model on an input that arrives in pieces.

The graph is cut into stages wherever its rate changes, and each keeps its own context. Most of a vocoder's halo
comes from its first layers and most of its work from its last, which so need not recompute that halo.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial
from itertools import repeat
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array, Shape, TensorSpec, error
from cvdnn_layers.ops.convolution import Windowed
from cvdnn_layers.recent import Recent
from cvdnn_onnx.graph import Declared, Graph, between, check_size
from cvdnn_onnx.runtime.session import Session
from cvdnn_onnx.specs import Specs
from cvdnn_onnx.tiling.fields import SIZED, Margins, Obstacle, ReceptiveField, Track, with_companions
from cvdnn_onnx.tiling.graphs import Spawn, for_crops, input_specs, key_of, resolve, shapes_of
from cvdnn_onnx.tiling.grids import is_long_enough

# A stream's length is unknown, so the graph is analysed at the first of these that it takes.
TRIAL_LENGTHS = (1024, 2**8 * 3 * 5 * 7, *range(1025, 1057))
MAX_CROPS = 1024  # lengths whose margins a stage remembers
MAX_PIPELINES = 8
# Pixels along the axis, in the longest tensor. Exporters write "to the end" as 1,000,000,000 or more, so a bound beyond
# the first is taken for none. Arithmetic in float32 is exact only up to the second.
ENDLESS = 1 << 29
ENDLESS_IN_FLOATS = 1 << 23
Blobs = dict[str, Array]


class StageContext(NamedTuple):
    """What one stream has left in one stage."""

    start: int = 0  # where `held` begins, in the whole input
    held: Mapping[str, Array] = {}
    sent: Mapping[str, int] = {}  # pixels of each output


class _StreamStage:
    def __init__(self, field: ReceptiveField, whole: Session) -> None:
        self.field = field
        self._session = for_crops(whole, field.graph)
        self._crops = Recent[dict[str, Margins]](max_items=MAX_CROPS)
        for node, edges in field.edges.items():
            if edges[0][1].drifts:
                raise Obstacle(field.graph, node, SIZED)
        period = field.period
        self._shortest = field.length % period or period
        while self._shortest < field.length and not is_long_enough(field, self._shortest):
            self._shortest += -(-self._shortest // period) * period
        # SAME pads with a stride may depend on the length's remainder. Refuse that now, rather than in mid-stream.
        for extra in range(1, period):
            if extra <= 8 or period % extra == 0:
                self._crop(field.length + extra)

    def _crop(self, length: int) -> dict[str, Margins]:
        """Empty if the stage does not take this length."""
        try:
            return self.field.crop(length)
        except error:
            return {}
        except Obstacle:
            if length < self._shortest:
                return {}
            raise

    def _margins(self, length: int) -> dict[str, Margins]:
        return self._crops.remember(length, partial(self._crop, length))

    def check(self, length: int) -> None:
        """Raises an Obstacle if a whole pass of this length would not do what the crops do."""
        if length <= _in_input_pixels(self.field, ENDLESS):
            self._margins(length)

    def advance(self, context: StageContext, given: Mapping[str, Array], last: bool) -> tuple[StageContext, Blobs]:
        """Take a piece of each input, and give what has become final."""
        field = self.field
        start, held, sent = context
        held = {n: np.concatenate([held[n], given[n]] if held else [given[n]], t.dim) for n, t in field.cut.items()}
        available = held[field.lead].shape[field.cut[field.lead].dim]
        if last and start:
            self.check(start + available)
        # Some models take only some lengths, so the newest frames may have to wait.
        for length in range(available, max(available - field.period, 0), -1):
            margins = self._margins(length)
            if margins or last:
                break
        else:
            return StageContext(start, held, sent), self.nothing()
        tracks = {name: field.tracks[name] for name in field.graph.outputs}
        origins = {name: int(start * track.scale) for name, track in tracks.items()}
        firsts = {name: sent.get(name, 0) - origin for name, origin in origins.items()}
        if start and any(y.before > firsts[name] for name, y in margins.items()):
            raise Obstacle(field.graph, field.graph.nodes[-1], f"reads further back at a length of {start + length}")
        stops = {} if last else {name: max(y.size - y.after, firsts[name]) for name, y in margins.items()}
        if stops == firsts:
            return StageContext(start, held, sent), self.nothing()

        feeds = {name: given[name] for name in field.graph.inputs}
        feeds |= {name: held[name][track.part(0, int(length * track.scale))] for name, track in field.cut.items()}
        results = zip(tracks.items(), self._session.run(feeds))
        pieces = {name: y[track.part(firsts[name], stops.get(name))] for (name, track), y in results}
        dropped = self._spent(length, stops)
        held = {name: held[name][track.part(int(dropped * track.scale))].copy() for name, track in field.cut.items()}
        return StageContext(start + dropped, held, {name: origins[name] + stop for name, stop in stops.items()}), pieces

    def _spent(self, length: int, stops: Mapping[str, int]) -> int:
        """How many of a crop's first pixels no output needs from these stops on. They are whole periods."""
        field = self.field
        spare = [(stop - field.margins[name].before) / field.tracks[name].scale for name, stop in stops.items()]
        periods = min([Fraction(length - self._shortest), *spare]) // field.period
        if field.period > 1:
            periods -= 1  # for a pad that fills the last period by reflection
        return max(periods, 0) * field.period

    def nothing(self) -> Blobs:
        """An empty piece of each output."""
        field = self.field
        specs = {name: field.tracks[name].resized(field.specs[name], 0) for name in field.graph.outputs}
        return {name: np.empty(y.shape, y.dtype) for name, y in specs.items()}


def _in_input_pixels(field: ReceptiveField, pixels: int) -> int:
    """About the length of the input at which the longest tensor has so many. It has the analysed one's remainder."""
    length = pixels // max(track.scale for track in field.tracks.values())
    return max(length - (length - field.length) % field.period, field.length)


class Pipeline:
    """A graph's stages, for one kind of input. It holds no stream's state, so streams share it."""

    def __init__(self, whole: Session, inputs: Specs, cut: dict[str, Track]) -> None:
        graph = self._graph = whole.graph
        self._whole = whole
        self._inputs = inputs
        self._cut = cut
        self._is_endless = False
        lead = next(iter(cut))
        self._flat, specs = self._at_a_trial_length(lead)
        length = specs[lead].shape[-1]
        for other in 1, length + 1, length + 2:
            self._check_branches(other)
        self.field = ReceptiveField(self._flat, specs, cut)
        if unmoved := [name for name in graph.outputs if name not in self.field.tracks]:
            raise error(f"output {unmoved[0]!r} cannot stream, since it does not grow with input {lead!r}")
        for name in graph.outputs:
            check_size(self.field.tracks[name].resized(specs[name], 1))
        self.stages = []
        for joint in [*self._joints(), None]:
            part = between(self._flat, {name: specs[name].dtype for name in cut}, [joint] if joint else graph.outputs)
            self.stages.append(_StreamStage(ReceptiveField(part, specs, cut), whole))
            cut = {joint: Track(self.field.tracks[joint].dim)} if joint else {}

    def advance(self, contexts: Sequence[StageContext], blobs: Blobs, last: bool) -> tuple[list[StageContext], Blobs]:
        """The new contexts, and what has become final. A failure leaves the old contexts as they were."""
        if last:
            self._check_total(self._received(contexts) + blobs[self.field.lead].shape[-1])
        updated = []
        pieces: Blobs = {}
        for stage, context in zip(self.stages, contexts or repeat(StageContext())):
            context, pieces = stage.advance(context, blobs | pieces, last)
            updated.append(context)
        return updated, pieces

    def check_up_to(self, length: int) -> None:
        """Raises an Obstacle if the graph does other work for so long an input, as a Slice does beyond its end."""
        self._check_branches(length)
        if length > self.field.length:
            with suppress(error):
                self.field.crop(length)

    def check_endless(self) -> None:
        """The same for a stream, whose end is not known."""
        if self._is_endless:
            return
        field = self.field
        check_exported_sizes(self._whole, shapes_of(self._inputs_at(field.length + field.period)))
        in_floats = any(field.specs[name].dtype.kind not in "biu" for name in field.sized)
        self.check_up_to(_in_input_pixels(field, ENDLESS_IN_FLOATS if in_floats else ENDLESS))
        self._is_endless = True

    def _check_total(self, length: int) -> None:
        self._check_branches(length)
        if length <= _in_input_pixels(self.field, ENDLESS):
            check_exported_sizes(self._whole, shapes_of(self._inputs_at(length)))

    def _received(self, contexts: Sequence[StageContext]) -> int:
        return contexts[0].start + contexts[0].held[self.field.lead].shape[-1] if contexts else 0

    def _inputs_at(self, length: int) -> Specs:
        resized = {name: track.resized(self._inputs[name], length * track.scale) for name, track in self._cut.items()}
        return self._inputs | resized

    def _at(self, length: int) -> tuple[Graph, Specs]:
        return resolve(self._graph, self._inputs_at(length))

    def _at_a_trial_length(self, lead: str) -> tuple[Graph, Specs]:
        declared = (self._graph.inputs[lead].shape or [None])[-1]
        for length in (*TRIAL_LENGTHS, declared):
            if isinstance(length, int):
                with suppress(error):
                    return self._at(length)
        return self._at(self._inputs[lead].shape[-1])

    def _check_branches(self, length: int) -> None:
        """An If must take the same branch at every length."""
        if self._flat.nodes == self._graph.nodes:
            return
        with suppress(error):
            other, _ = self._at(length)
            for node, rival in zip(self._flat.nodes, other.nodes):
                if node.name != rival.name:
                    raise Obstacle(self._flat, node, f"lies in an If that {SIZED}")

    def _joints(self) -> Iterator[str]:
        """The tensors that carry the whole stream into a change of rate."""
        field = self.field
        nodes = field.graph.nodes
        last = {name: i for i, node in enumerate(nodes) for name in node.inputs}
        last |= dict.fromkeys(field.graph.outputs, len(nodes))
        live = set(field.cut)
        has_window = False
        for i, node in enumerate(nodes):
            edges = field.edges.get(node, ())
            changes_rate = any(edge.rows == 1 and reach.up != reach.down for edge, reach in edges)
            if has_window and changes_rate and len(live) == 1 and live.isdisjoint([*field.cut, *field.graph.outputs]):
                yield from live
                has_window = False
            has_window |= bool(edges) and isinstance(node.layer, Windowed)
            live = {n for n in (*live, *node.outputs) if last.get(n, 0) > i and (n in field.tracks or n in field.sized)}


class Pipelines:
    """A graph's pipelines, by what its inputs are apart from their length."""

    def __init__(self, graph: Graph, spawn: Spawn) -> None:
        self.graph = graph
        self._session = spawn(graph)
        self._pipelines = Recent[Pipeline](max_items=MAX_PIPELINES)

    def get(self, inputs: Specs, lead: str) -> Pipeline:
        length = inputs[lead].shape[-1]
        moving = [name for name, x in inputs.items() if name == lead or self._may_move(name, x, length)]
        tracks = {name: Track(inputs[name].rank - 1, Fraction(inputs[name].shape[-1], length)) for name in moving}
        key = key_of(inputs | {name: track.resized(inputs[name], 0) for name, track in tracks.items()})
        attempt = partial(Pipeline, self._session, inputs)
        return self._pipelines.remember((key, *tracks.values()), partial(with_companions, lead, tracks, attempt))

    def _may_move(self, name: str, x: TensorSpec, length: int) -> bool:
        """Whether this input may run along the axis, at a whole multiple or fraction of the lead's rate."""
        if not x.rank or not x.shape[-1]:
            return False
        declared = (self.graph.inputs[name].shape or [None])[-1]
        if x.shape[-1] == 1 and (length > 1 or declared == 1):
            return False
        return max(x.shape[-1], length) % min(x.shape[-1], length) == 0


class Stream:
    """One input on its way through a model. `Net.createStream` makes it, and one thread at a time may use it."""

    def __init__(
        self, pipelines: Pipelines, take: Callable[[object], Blobs], give: Callable[[Blobs], Array | tuple[Array, ...]]
    ) -> None:
        self._pipelines = pipelines
        self._take = take
        self._give = give
        self._blobs: Blobs = {}
        self._contexts: list[StageContext] = []
        self._finished = False
        self._pipeline: Pipeline | None = None
        # The declared shapes are often enough to refuse a model before the first piece.
        inputs = pipelines.graph.inputs
        with refusing(), suppress(error):
            self._pipeline = self._plan({name: _likely_blob(x) for name, x in inputs.items() if x.shape is not None})

    def push(self, piece: object) -> Array | tuple[Array, ...]:
        """All the output that is final once this piece is known. Inputs that do not stream need come only once."""
        self._check_open()
        blobs = self._take(piece)
        with refusing():
            pipeline = self._pipeline if self._contexts and self._pipeline else self._plan(blobs)
            field = pipeline.field
            blobs = {name: x for name, x in self._blobs.items() if name not in field.cut} | blobs
            length = blobs[field.lead].shape[-1] if field.lead in blobs and blobs[field.lead].ndim else 0
            for name in field.graph.inputs:
                shape: Sequence[int | Fraction] = field.specs[name].shape
                shape = (*shape[:-1], length * field.cut[name].scale) if name in field.cut else shape
                if name not in blobs or blobs[name].shape != shape:
                    fault = f"has shape {blobs[name].shape}" if name in blobs else "is missing"
                    raise error(f"input {name!r} {fault}, but this stream needs ({', '.join(map(str, shape))})")
            contexts, pieces = pipeline.advance(self._contexts, blobs, False)
        self._pipeline = pipeline
        if length:
            self._contexts = contexts
        self._blobs = {name: (x[..., :0] if name in field.cut else x).copy() for name, x in blobs.items()}
        return self._give(pieces)

    def finish(self) -> Array | tuple[Array, ...]:
        """The rest of the output."""
        self._check_open()
        if not self._pipeline:
            raise error("the stream got no piece, so there is nothing to finish")
        with refusing():
            pieces = self._pipeline.advance(self._contexts, self._blobs, True)[1] if self._contexts else {}
        self._finished = True
        self._contexts = []
        return self._give(pieces or self._pipeline.stages[-1].nothing())

    def _check_open(self) -> None:
        if self._finished:
            raise error("the stream is finished: start another with createStream")

    def _plan(self, blobs: Blobs) -> Pipeline:
        graph = self._pipelines.graph
        inputs = input_specs(graph, self._blobs | blobs)

        def prominence(name: str) -> tuple[bool, bool, int]:
            declared = graph.inputs[name].shape or [None]
            x = inputs[name]
            return declared[-1] != 1 and x.rank > 1, not isinstance(declared[-1], int), x.rank

        lead = max((name for name, x in inputs.items() if x.rank), key=prominence, default="")
        if not lead:
            raise error("the model cannot stream, since none of its inputs has an axis")
        empty = {name: Track(x.rank - 1).resized(x, 1) for name, x in inputs.items() if x.shape[-1:] == (0,)}
        pipeline = self._pipelines.get(inputs | empty, lead)
        pipeline.check_endless()
        return pipeline


def check_exported_sizes(whole: Session, shapes: Mapping[str, Shape]) -> None:
    """Refuse an input that a whole pass would, since the stages take any."""
    if not whole.check_sizes(shapes):
        raise error("the model holds the size of its batch, so give each item a stream of its own")


def _likely_blob(declared: Declared) -> Array:
    shape = [n if isinstance(n, int) and n > 0 else 64 if i else 1 for i, n in enumerate(declared.shape or ())]
    return np.broadcast_to(np.ones((), declared.dtype), shape)


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except Obstacle as obstacle:
        raise error(f"the model cannot stream along its last axis, since {obstacle}") from None
