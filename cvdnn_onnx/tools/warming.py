"""Compiling a Net's kernels for ranges of input sizes."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from cvdnn_layers.base import Array, Shape, TensorSpec, error
from cvdnn_onnx.net import Net
from cvdnn_onnx.net.explaining import load_kernels
from cvdnn_onnx.tools.inspected import noise

Ranges = Mapping[str, Sequence[range]]  # by input, the sizes of each axis
SAMPLES = 2048
MAX_RUNS = 128  # of a model whose shapes depend on data, so that planning alone cannot tell its kernels
ALIGNMENTS = (
    1,
    2,
    4,
    8,
    16,
    32,
    64,
    128,
    256,
)  # a model that halves its input five times may take multiples of 32 only


class Sweep(NamedTuple):
    sizes: int  # how many the model takes
    refused: int
    refusal: str  # the first


def warm(
    net: Net, ranges: Ranges, fixed: Mapping[str, Array] | None = None, advance: Callable[[], None] = lambda: None
) -> Sweep:
    """Plan sizes from all over the ranges. `fixed` feeds the other inputs; `advance` is called SAMPLES times.

    Axes that the model declares under one name move together, if they have one range. A size that the model refuses
    is moved to a multiple of 2, then of 4, and so on.
    """
    inputs = {found.name: found for found in net.getInputs()}
    axes: dict[tuple[object, range], list[tuple[str, int]]] = {}
    for name, spans in ranges.items():
        declared = inputs[name].shape or ()
        for axis, span in enumerate(spans):
            label = declared[axis] if axis < len(declared) else None
            shared = isinstance(label, str) and declared.count(label) == 1  # twice in one input, it only means "any"
            axes.setdefault((label if shared else (name, axis), span), []).append((name, axis))

    refusals: dict[Shape, str] = {}  # empty for a size that the model takes

    given, ran = {name: TensorSpec.of(x) for name, x in (fixed or {}).items()}, list[Shape]()
    names = net.getUnconnectedOutLayersNames()
    requests = dict.fromkeys([names[:1], names])  # asking for one output or for all may fuse differently

    def runs(point: Shape) -> bool:
        if point not in refusals:
            sizes = {place: size for places, size in zip(axes.values(), point) for place in places}
            shapes = {name: tuple(sizes[name, axis] for axis in range(len(spans))) for name, spans in ranges.items()}
            specs = {name: TensorSpec(shape, net._inputs[name].dtype) for name, shape in shapes.items()}
            try:
                if not all(load_kernels(net, own, specs | given) for own in requests):
                    feeds = noise(specs) | dict(fixed or {})
                    for outputs in requests:
                        net.forward(feeds, outputs)
                    ran.append(point)
                refusals[point] = ""
            except error as refusal:
                refusals[point] = str(refusal)
        return not refusals[point]

    spans = [span for _, span in axes]
    for point in _points(spans):
        if len(ran) < MAX_RUNS:
            any(runs(tuple(_aligned(size, span, step) for size, span in zip(point, spans))) for step in ALIGNMENTS)
        advance()
    messages = list(filter(None, refusals.values()))
    if len(messages) == len(refusals):
        raise error(messages[0] if len(messages) == 1 else f"no size in the ranges runs; for the first, {messages[0]}")
    return Sweep(len(refusals) - len(messages), len(messages), "".join(messages[:1]))


def _points(spans: Sequence[range]) -> Iterator[Shape]:
    """The diagonal, seeded picks that are denser among the small sizes, and then the finest lattice that fits.

    A layer's algorithm changes only at steps of its own sizes, so a lattice meets those that picks would miss.
    """
    draw, steps, picks = random.Random(0), 16, []
    for sample in range(SAMPLES):
        shares = [sample / steps if sample <= steps else draw.choice([0, 1, *[draw.random()] * 6]) for _ in spans]
        picks.append(tuple(round(span[0] * (span[-1] / span[0]) ** share) for span, share in zip(spans, shares)))
    lattices = ([span[-span[0] % 2**bits :: 2**bits] or span[:1] for span in spans] for bits in range(64))
    lattice = list(product(*next(own for own in lattices if math.prod(map(len, own)) <= SAMPLES - MAX_RUNS)))
    yield from [*picks[:MAX_RUNS], *lattice, *picks[MAX_RUNS:]][:SAMPLES]


def _aligned(size: int, span: range, step: int) -> int:
    """The next multiple of `step` within the range, below or else above, if there is one."""
    below = size - size % step
    return next((near for near in (below, below + step) if near in span), size)
