"""Compiling a Net's kernels for ranges of input sizes, or some typical layers' when the model is not known yet."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, Shape, TensorSpec, create, error
from cvdnn_onnx.graph import Declared, Graph, Node
from cvdnn_onnx.net import Net
from cvdnn_onnx.net.devices import target_id
from cvdnn_onnx.runtime.session import Session
from cvdnn_onnx.tools.subject import InspectedModel, count, noise

Ranges = Mapping[str, Sequence[range]]  # by input, the sizes of each axis
SweptAxis = tuple[object, range]  # a label, and the sizes. Equal ones move together.
SAMPLES = 2048
DIAGONAL_STEPS = 16
MAX_RUNS = 128  # of a model whose shapes depend on data, so that planning alone cannot tell its kernels
ALIGNMENTS = [2**bits for bits in range(9)]  # a model that halves its input five times may take multiples of 32 only
# The type, the parameters, and the shapes of the input and the weights.
TYPICAL = [
    ("Convolution", {"stride": 2, "pad": 1}, (1, 3, 128, 128), (32, 3, 3, 3)),
    ("Convolution", {"pad": 1}, (1, 64, 56, 56), (64, 64, 3, 3)),
    ("Convolution", {}, (1, 64, 56, 56), (64, 64, 1, 1)),
    ("Convolution", {"pad": 1, "group": 64}, (1, 64, 56, 56), (64, 1, 3, 3)),
    ("Deconvolution", {"stride": 2}, (1, 64, 32, 32), (64, 32, 2, 2)),
    ("Deconvolution", {"stride": 2, "pad": 1}, (1, 64, 32, 32), (64, 32, 4, 4)),
    ("Deconvolution", {"stride": 2, "pad": 1, "adj": 1}, (1, 64, 32, 32), (64, 32, 3, 3)),
    ("Deconvolution", {"stride": 2, "pad": 1}, (1, 32, 64, 64), (32, 3, 4, 4)),
]


def warm_typical(target: str, advance: Callable[[], None]) -> None:
    """Each layer with a bias, alone and before a Relu."""
    rng = np.random.default_rng(0)
    for kind, params, x, weights in TYPICAL:
        channels = weights[1] if kind == "Deconvolution" else weights[0]
        # Weights that do not look trained, such as all ones, would get neither Winograd nor 16 bits.
        constants = {"w": rng.standard_normal(weights, FLOAT32), "b": rng.standard_normal(channels, FLOAT32)}
        nodes = (
            Node.of(kind, create(kind, params), ["x", "w", "b"], ["y"]),
            Node.of("Relu", create("Relu", {}), ["y"], ["z"]),
        )
        net = Net(Graph(nodes, {"x": Declared(FLOAT32, x)}, ("y", "z"), constants))
        net.setPreferableTarget(target_id(target))
        for output in "yz":
            _runnable_here(net.session).run({"x": np.ones(x, FLOAT32)}, (output,), [])
        advance()


def warm(inspected: InspectedModel, ranges: Ranges, fixed: dict[str, Array], advance: Callable[[], None]) -> list[str]:
    """Plan sizes from all over the ranges, for the inputs that are not `fixed`. `advance` is called SAMPLES times.

    A size that the model refuses is moved to a multiple of 2, then of 4, and so on. Gives notes.
    """
    ranged = [name for name, spans in ranges.items() if any(len(span) > 1 for span in spans)]
    if both := [name for name in ranged if name in fixed]:
        raise error(f"the input {both[0]!r} has both a range of sizes and a file, which has one size")
    fixed = fixed if ranged else inspected.feeds(fixed)
    inspected.require_runnable(at_these_shapes=False)
    free = {name: spec for name, spec in inspected.inputs.items() if name not in fixed}
    places = _shared_axes(inspected, free, ranges)
    axes = list(dict.fromkeys(axis for swept in places.values() for axis in swept))
    session = inspected.net().session
    running = _runnable_here(session)
    names = inspected.graph.outputs
    requests = dict.fromkeys([names[:1], names])  # asking for one output or for all may fuse differently
    given = {name: TensorSpec.of(x) for name, x in fixed.items()}
    ran: list[Shape] = []
    refusals: dict[Shape, str] = {}  # empty for a size that the model takes

    def runs(point: Shape) -> bool:
        if point not in refusals:
            sizes = dict(zip(axes, point))
            specs = {name: TensorSpec(tuple(sizes[axis] for axis in places[name]), x.dtype) for name, x in free.items()}
            try:
                if not all(session.load_kernels(specs | given, outputs) for outputs in requests):
                    for outputs in requests:
                        running.run(noise(specs) | fixed, outputs)
                    ran.append(point)
                refusals[point] = ""
            except error as refusal:
                refusals[point] = str(refusal)
        return not refusals[point]

    spans = [span for _, span in axes]
    for point in _points(spans):
        if len(ran) < MAX_RUNS:
            for step in ALIGNMENTS:
                if runs(tuple(_aligned(size, span, step) for size, span in zip(point, spans))):
                    break
        advance()
    messages = list(filter(None, refusals.values()))
    if len(messages) == len(refusals):
        raise error(messages[0] if len(messages) == 1 else f"no size in the ranges runs; for the first, {messages[0]}")
    notes = [f"planned {count(len(refusals) - len(messages), 'size')} within the ranges"] if ranged else []
    notes += [f"the model refuses {len(messages)} others, as in: {messages[0]}"] if messages else []
    return inspected.notes + notes


def _runnable_here(session: Session) -> Session:
    from cvdnn_onnx.tools.other_cpus import runnable_here  # it imports the kernels, which most commands do without

    return runnable_here(session)


def _shared_axes(inspected: InspectedModel, free: dict[str, TensorSpec], ranges: Ranges) -> dict[str, list[SweptAxis]]:
    """An axis is labelled by the name that the model declares. An input without a range follows those that it names."""
    declared = {name: inspected.graph.inputs[name].shape or ("",) * x.rank for name, x in free.items()}
    axes: dict[str, list[SweptAxis]] = {}
    for name in filter(ranges.__contains__, free):
        # Twice in one input, a name only means "any".
        unique = [size if isinstance(size, str) and declared[name].count(size) == 1 else "" for size in declared[name]]
        axes[name] = [(label or (name, i), span) for i, (label, span) in enumerate(zip(unique, ranges[name]))]
    named = {label: (label, span) for swept in axes.values() for label, span in swept if len(span) > 1}
    for name in filter(lambda name: name not in ranges, free):
        axes[name] = [named.get(label, (n, range(n, n + 1))) for label, n in zip(declared[name], free[name].shape)]
    return axes


def _points(spans: Sequence[range]) -> Iterator[Shape]:
    """The diagonal, seeded picks that are denser among the small sizes, and then the finest lattice that fits.

    A layer's algorithm changes only at steps of its own sizes, so a lattice meets those that picks would miss.
    """
    draw = random.Random(0)
    picks = []
    for sample in range(SAMPLES):
        if sample <= DIAGONAL_STEPS:
            shares = [sample / DIAGONAL_STEPS] * len(spans)
        else:  # each end of a range gets one pick in eight
            shares = [draw.choice([0, 1, *[draw.random()] * 6]) for _ in spans]
        picks.append(tuple(round(span[0] * (span[-1] / span[0]) ** share) for span, share in zip(spans, shares)))
    lattices = ([span[-span[0] % 2**bits :: 2**bits] or span[:1] for span in spans] for bits in range(64))
    finest = next(sizes for sizes in lattices if math.prod(map(len, sizes)) <= SAMPLES - MAX_RUNS)
    lattice = list(product(*finest))
    yield from [*picks[:MAX_RUNS], *lattice, *picks[MAX_RUNS:]][:SAMPLES]


def _aligned(size: int, span: range, step: int) -> int:
    """The next multiple of `step` within the range, below or else above, if there is one."""
    below = size - size % step
    return next((near for near in (below, below + step) if near in span), size)
