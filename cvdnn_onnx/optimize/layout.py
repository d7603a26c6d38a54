"""Choosing the feature maps that lie channels last, by what the back end estimates for each layer in each layout.

Elementwise layers tie their maps into a *region*, which has one layout. A convolution can read one layout and write
the other, so a region that ends at one costs no pass of its own. A layer that knows no layouts needs a transposed copy.

The choice is made once, at the sizes that the model declares or at typical ones. It decides a result's last bits, so
it must not depend on the size that happened to come first.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import product

from cvdnn_layers.base import Layer, TensorSpec, error
from cvdnn_layers.layout import Layout, Relaid, map_operands
from cvdnn_layers.ops.activations import PRelu
from cvdnn_layers.ops.control import Identity
from cvdnn_layers.ops.convolution import Convolution
from cvdnn_layers.ops.elementwise import is_fusable
from cvdnn_layers.ops.quantized import ConvInteger, QLinearConv
from cvdnn_layers.ops.shape import Squeeze
from cvdnn_layers.substitutes import BiasedProduct, Dequantized
from cvdnn_onnx.graph import Declared, Graph, Node
from cvdnn_onnx.optimize.labelling import Labelling
from cvdnn_onnx.optimize.relaying import relaid
from cvdnn_onnx.specs import Specs, can_infer, infer, stored_specs

# The cycles that a layer would take on these operands; None if it has no kernel for them.
Estimate = Callable[[Layer, Sequence[TensorSpec]], float | None]

TYPICAL_SIZES = 256, 224  # for an axis that the model leaves open, tried in turn
MAP_RANKS = 3, 4, 5
NEVER = 1e15  # cycles
PARTS_SLOWDOWN = 3
MIN_CHANNELS = 8  # an elementwise layer on fewer, channels last, fills too little of a vector
_CONVOLUTIONS = Convolution, ConvInteger, QLinearConv, Dequantized, BiasedProduct


def choose_layouts(graph: Graph, estimate: Estimate) -> Graph:
    if not any(isinstance(node.layer, _CONVOLUTIONS) for node in graph.nodes):
        return graph
    specs = _typical_specs(graph)
    choice = _Choice(graph, specs, estimate)
    last = choice.last_maps()
    return relaid(graph, specs, choice.maps_read, last) if last else graph


def _typical_specs(graph: Graph) -> Specs:
    """Of as many tensors as can be told. Their ranks hold at any size."""
    best: Specs = {}
    for inputs in _typical_inputs(graph):
        specs = stored_specs(graph) | inputs
        refused = False
        for node in graph.nodes:
            try:
                _carry(node, specs)
            except error:
                refused = True
        if not refused:
            return specs
        best = max(best, specs, key=len)
    return best


def _carry(node: Node, specs: Specs) -> None:
    if not can_infer(node, specs) or _squeezes_by_size(node, specs):
        return
    if node.parts and all(x.value is not None for x in node.operands(specs) if x):  # only they can be evaluated
        for part in node.parts:
            _carry(part, specs)
    else:
        infer(node, specs)


def _squeezes_by_size(node: Node, specs: Specs) -> bool:
    """Without axes, a Squeeze drops whichever happen to be 1."""
    return isinstance(node.layer, Squeeze) and not any(node.inputs[1:]) and specs[node.inputs[0]].value is None


def _typical_inputs(graph: Graph) -> Iterator[Specs]:
    def typical(declared: Declared, size: int, channels: int) -> TensorSpec:
        shape = declared.shape or ()
        guesses = [1, channels if len(shape) > 3 else size, *[size // 4 if len(shape) > 4 else size] * len(shape)]
        sizes = [given if isinstance(given, int) and given > 0 else guess for given, guess in zip(shape, guesses)]
        return TensorSpec(tuple(sizes), declared.dtype)

    tried = []
    for channels, size in product((3, 1, TYPICAL_SIZES[0]), TYPICAL_SIZES):
        inputs = {name: typical(x, size, channels) for name, x in graph.inputs.items() if x.shape is not None}
        if inputs not in tried:
            tried.append(inputs)
            yield inputs


class _Choice:
    """One question for each region: does it lie channels last?"""

    def __init__(self, graph: Graph, specs: Specs, estimate: Estimate) -> None:
        self._graph = graph
        self._specs = specs
        self._estimate = estimate
        self._estimates: dict[Hashable, float | None] = {}
        self._parents: dict[Hashable, Hashable] = {}
        self.maps_read: dict[Node, Sequence[int]] = {}  # the nodes that can go channels last, and their maps
        self._costs: dict[Node, dict[tuple[bool, bool], float]] = {}  # of those that are not elementwise
        for node in graph.nodes:
            if all(name in specs for name in (*node.inputs, *node.outputs) if name):
                self._consider(node)

    def _consider(self, node: Node) -> None:
        positions = self._elementwise_maps(node) if is_fusable(node.layer) else self._layer_maps(node)
        if not positions:
            return
        self.maps_read[node] = positions
        for position in positions:
            if self._graph.makers.get(node.inputs[position]) in self.maps_read:
                self._join(node, node.inputs[position])
        for name in node.outputs:
            self._join(node if node not in self._costs else node.outputs[0], name)

    def _elementwise_maps(self, node: Node) -> Sequence[int]:
        """Stored operands are permuted once, and a scalar needs nothing."""
        rank = self._specs[node.outputs[0]].rank
        fed = [i for i, name in enumerate(node.inputs) if name and name not in self._graph.constants]
        maps = [i for i in fed if self._specs[node.inputs[i]].rank > 0]
        is_regular = rank in MAP_RANKS and all(self._specs[node.inputs[i]].rank == rank for i in maps)
        return maps if is_regular and not self._has_flat_slope(node) else ()

    def _has_flat_slope(self, node: Node) -> bool:
        """A PRelu's then goes with the channels or with the width, by their sizes."""
        if not isinstance(node.layer, PRelu) or node.layer.axis is not None:
            return False
        slope = self._specs[node.inputs[1]]
        return slope.rank == 1 and slope.size > 1

    def _layer_maps(self, node: Node) -> Sequence[int]:
        if not node.inputs or not all(node.outputs):
            return ()
        positions = map_operands(node.layer, len(node.inputs))
        if any(not node.inputs[i] or self._specs[node.inputs[i]].rank not in MAP_RANKS for i in positions):
            return ()
        inputs = node.operands(self._specs)
        writes_map = self._specs[node.outputs[0]].rank in MAP_RANKS
        layouts = [Layout(*sides) for sides in product((False, True), (False, True) if writes_map else (False,))]
        offers = {layout: self._cycles(node.layer, inputs, layout) for layout in layouts[1:]}
        if all(cycles is None for cycles in offers.values()):
            return ()
        planar = self._cycles(node.layer, inputs, Layout())
        if planar is None and not node.parts:
            return ()
        if planar is None:  # its parts will run, each in a pass of its own
            planar = PARTS_SLOWDOWN * max(cycles or 0 for cycles in offers.values())
        reading = sum(self._transposing(node.inputs[i]) for i in positions)
        writing = sum(map(self._transposing, node.outputs)) if writes_map else NEVER
        costs = {}
        for reads, writes in product((False, True), repeat=2):
            offer = offers.get(Layout(reads, writes))
            costs[reads, writes] = planar + reads * reading + writes * writing if offer is None else offer
        self._costs[node] = costs
        return positions

    def _cycles(self, layer: Layer, inputs: Sequence[TensorSpec], layout: Layout) -> float | None:
        if any(layout):
            layer = Relaid(layer, layout)
            inputs = layer.as_they_lie(inputs)
        values = [x.value.tobytes() for i, x in enumerate(inputs) if x and i in layer.value_inputs]
        key = layer.signature, *[x and (x.shape, x.dtype) for x in inputs], *values
        if key not in self._estimates:
            self._estimates[key] = None
            with suppress(error):
                self._estimates[key] = self._estimate(layer, inputs)
        return self._estimates[key]

    def _transposing(self, name: str) -> float:
        return self._cycles(Identity({}), [self._specs[name]._replace(value=None)], Layout(writes_last=True)) or 0.0

    def _region(self, member: Hashable) -> Hashable:
        """A tensor's, or that of the maps that a node reads."""
        while (parent := self._parents.setdefault(member, member)) != member:
            self._parents[member] = member = self._parents[parent]
        return member

    def _join(self, member: Hashable, other: Hashable) -> None:
        self._parents[self._region(member)] = self._region(other)

    def last_maps(self) -> set[Hashable]:
        """The tensors that are made channels last, and the nodes that read so."""
        labelling = Labelling()
        for node, positions in self.maps_read.items():
            maps = {node.inputs[i] for i in positions}
            arriving = sum(self._transposing(x) for x in maps if self._graph.makers.get(x) not in self.maps_read)
            leaving = sum(self._transposing(y) for y in node.outputs if self._is_needed_planar(y))
            costs = self._costs.get(node) or self._elementwise_costs(node)
            with_copies = {sides: cost + sides[0] * arriving + sides[1] * leaving for sides, cost in costs.items()}
            labelling.charge_pair(self._region(node), self._region(node.outputs[0]), with_copies)
        regions = labelling.cheapest()
        return {member for member in self._parents if self._region(member) in regions}

    def _elementwise_costs(self, node: Node) -> dict[tuple[bool, bool], float]:
        is_narrow = self._specs[node.outputs[0]].shape[1] < MIN_CHANNELS
        return {(False, False): 0, (True, True): self._transposing(node.outputs[0]) / 2 if is_narrow else 0}

    def _is_needed_planar(self, name: str) -> bool:
        def takes_any_layout(reader: Node) -> bool:
            maps = self.maps_read.get(reader, ())
            return all(i in maps for i, operand in enumerate(reader.inputs) if operand == name)

        return name in self._graph.outputs or not all(map(takes_any_layout, self._graph.readers(name)))
