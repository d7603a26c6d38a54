"""Hypothesis strategies for valid convolutions and deconvolutions."""

from typing import NamedTuple

from hypothesis import assume
from hypothesis import strategies as st

from cvdnn_onnx.importer import import_graph, load_model
from models import node_model, randn


class Case(NamedTuple):
    op: str
    x: tuple
    weights: tuple
    attributes: dict

    def arrays(self):
        outputs = self.weights[0] if self.op == "Conv" else self.weights[1] * self.attributes.get("group", 1)
        return randn(*self.x), randn(*self.weights, seed=1), randn(outputs, seed=2)

    def model(self):
        return node_model(self.op, *self.arrays(), **self.attributes)

    def layer(self):
        return import_graph(load_model(self.model())).nodes[0].layer


def _sizes(draw, rank):
    width = st.integers(1, 9) | st.integers(10, (300, 70, 20)[rank - 1])
    return [*(draw(st.integers(1, 11 if rank == 2 else 5)) for _ in range(rank - 1)), draw(width)]


@st.composite
def cases(draw, op, modes=("pads", "VALID", "SAME_UPPER", "SAME_LOWER"), most_channels=10):
    rank = draw(st.sampled_from([1, 2, 2, 3]))

    def per_axis(*choices):
        return [draw(st.sampled_from(choices)) for _ in range(rank)]

    sizes, kernel = _sizes(draw, rank), per_axis(1, 2, 3, 4, *([5, 7, 9] if rank < 3 else []))
    strides, dilations = per_axis(1, 1, 2, 2, 3, 5), per_axis(1, 1, 1, 2, 3)
    group, channels, outputs = draw(st.sampled_from([1, 1, 2, 3])), *(draw(st.integers(1, most_channels)) for _ in "cm")
    attributes = {"strides": strides, "dilations": dilations, "group": group}
    spans, mode = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)], draw(st.sampled_from(modes))
    pads = per_axis(0, 1, 2, 4) + per_axis(0, 1, 3) if mode == "pads" else [0] * 2 * rank
    attributes |= {"pads": pads} if mode == "pads" else {"auto_pad": mode}
    cut = [begin + end for begin, end in zip(pads, pads[rank:])]
    if op == "Conv":
        sizes = [max(n, span - total) for n, span, total in zip(sizes, spans, cut)]
        weights = outputs * group, channels, *kernel
    else:
        attributes["output_padding"] = [draw(st.integers(0, max(s, d) - 1)) for s, d in zip(strides, dilations)]
        full = [s * (n - 1) + span for n, s, span in zip(sizes, strides, spans)]
        assume(all(size > total for size, total in zip(full, cut)))
        if draw(st.integers(0, 3)) == 0:
            attributes["output_shape"] = [draw(st.integers(max(n - 4, 1), n + s - 1)) for n, s in zip(full, strides)]
        weights = channels * group, outputs, *kernel
    return Case(op, (draw(st.integers(1, 3)), channels * group, *sizes), weights, attributes)
