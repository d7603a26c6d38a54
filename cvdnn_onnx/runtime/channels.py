"""Whether a tensor has its channels first or last. ONNX does not say, so this is the one place that guesses."""

from collections.abc import Sequence

from cvdnn_layers.ops.convolution import Windowed
from cvdnn_layers.ops.elementwise import Elementwise
from cvdnn_onnx.graph import Graph

COLOURS = (1, 3, 4)  # the channel counts of images


def looks_channels_last(shape: Sequence[int | str | None], in_doubt: bool = False) -> bool:
    """From the sizes of one picture or of a batch. `in_doubt` is the answer where they allow both layouts.

    (1, 480, 640, 3) does, and (1, 3, 480, 640) does not. (1, 3, 640, 3) allows both, and so does (1, 512, 4, 4).
    """
    if len(shape) < 3 or not _is_few(shape[-1]):
        return False
    first = shape[0] if len(shape) == 3 else shape[1]
    return in_doubt if _is_few(first) or shape[-2] == shape[-1] else True


def takes_channels_last(graph: Graph, name: str, shape: Sequence[int] | None = None) -> bool:
    """Of a model's input. The first layer that cares tells; failing that, the blob's shape or the declared one."""
    same_layout = {name}
    for node in graph.nodes:
        if same_layout.isdisjoint(node.inputs):
            continue
        if isinstance(node.layer, Windowed):
            return False
        if node.type == "Transpose" and _moves_channels_first(list(node.params.get("perm") or ())):
            return True
        if isinstance(node.layer, Elementwise) or node.type in ("Cast", "Identity"):
            same_layout.update(node.outputs)
    if shape is not None:
        return len(shape) >= 4 and looks_channels_last(shape)
    # The declared channels bind every blob, so a declaration alone is believed only of grey and colour pictures.
    declared = graph.inputs[name].shape or ()
    return len(declared) >= 4 and declared[-1] in (1, 3) and looks_channels_last(declared)


def _is_few(size: int | str | None) -> bool:
    return isinstance(size, int) and size <= max(COLOURS)


def _moves_channels_first(perm: list[int]) -> bool:
    last = len(perm) - 1
    return len(perm) >= 4 and perm == [0, last, *range(1, last)]
