"""Compiling a Net's kernels for ranges of input sizes."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from cvdnn_layers.base import Array, Shape, TensorSpec, error
from cvdnn_onnx.net import Net
from cvdnn_onnx.tools.inspected import noise

Ranges = Mapping[str, Sequence[range]]  # by input, the sizes of each axis
SAMPLES = 64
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
    sizes: int  # how many ran
    refused: int
    refusal: str  # the first


def warm(
    net: Net, ranges: Ranges, fixed: Mapping[str, Array] | None = None, advance: Callable[[], None] = lambda: None
) -> Sweep:
    """Run sizes from all over the ranges, on noise. `fixed` feeds the other inputs; `advance` is called SAMPLES times.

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

    refusals: dict[Shape, str] = {}  # empty for a size that ran

    def runs(point: Shape) -> bool:
        if point not in refusals:
            sizes = {place: size for places, size in zip(axes.values(), point) for place in places}
            shapes = {name: tuple(sizes[name, axis] for axis in range(len(spans))) for name, spans in ranges.items()}
            specs = {name: TensorSpec(shape, net._inputs[name].dtype) for name, shape in shapes.items()}
            try:
                feeds = noise(specs) | dict(fixed or {})
                net.forward(feeds)  # asking for one output or for all may fuse differently
                if len(net.getUnconnectedOutLayersNames()) > 1:
                    net.forward(feeds, [])
                refusals[point] = ""
            except error as refusal:
                refusals[point] = str(refusal)
        return not refusals[point]

    spans = [span for _, span in axes]
    for point in _points(spans):
        any(runs(tuple(_aligned(size, span, step) for size, span in zip(point, spans))) for step in ALIGNMENTS)
        advance()
    messages = list(filter(None, refusals.values()))
    if len(messages) == len(refusals):
        raise error(messages[0] if len(messages) == 1 else f"no size in the ranges runs; for the first, {messages[0]}")
    return Sweep(len(refusals) - len(messages), len(messages), "".join(messages[:1]))


def _points(spans: Sequence[range]) -> Iterator[Shape]:
    """The diagonal, both ends included, and then corners and seeded picks. They are denser among the small sizes."""
    draw, steps = random.Random(0), SAMPLES // 4
    for sample in range(SAMPLES):
        shares = [sample / steps if sample <= steps else draw.choice([0, 1, *[draw.random()] * 6]) for _ in spans]
        yield tuple(round(span[0] * (span[-1] / span[0]) ** share) for span, share in zip(spans, shares))


def _aligned(size: int, span: range, step: int) -> int:
    """The next multiple of `step` within the range, below or else above, if there is one."""
    below = size - size % step
    return next((near for near in (below, below + step) if near in span), size)
