"""A graph in Graphviz's language."""

from collections.abc import Iterable

import numpy as np

from cvdnn_onnx.graph import Graph
from cvdnn_onnx.net.names import opencv_type, printable

# Graphviz also reads HTML entities in a plain label.
_DOT_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(graph: Graph) -> str:
    """Vertices are numbered, so text from the model appears only inside labels."""
    lines = ["digraph G {", "\tnode [shape=box]"]
    makers = {name: f"input{i}" for i, name in enumerate(graph.inputs)}
    for name, declared in graph.inputs.items():
        shape = " x ".join(str(size or "?") for size in declared.shape or ())
        lines.append(f"\t{makers[name]} [shape=ellipse, label={_label([name, f'{declared.dtype} {shape}'])}]")
    for i, node in enumerate(graph.nodes, 1):
        params = [f"{key} : {_brief(value)}" for key, value in sorted(node.params.items())]
        blobs = [f"blob : {_brief(blob)}" for blob in graph.blobs(node)]
        lines.append(f"\tlayer{i} [label={_label([node.name, opencv_type(node), *params, *blobs])}]")
        lines += [f"\t{makers[name]} -> layer{i} [label={_label([name])}]" for name in node.inputs if name in makers]
        makers.update((name, f"layer{i}") for name in node.outputs if name)
    for i, name in enumerate(graph.outputs):
        lines.append(f"\toutput{i} [shape=ellipse, label={_label([name])}]")
        if name in makers:
            lines.append(f"\t{makers[name]} -> output{i}")
    return "\n".join([*lines, "}", ""])


def _brief(value: object) -> str:
    return f"{value.dtype} {value.shape}" if isinstance(value, np.ndarray) else str(value)


def _label(lines: Iterable[str]) -> str:
    return '"' + "\\n".join(printable(line).translate(_DOT_ESCAPES) for line in lines) + '"'
