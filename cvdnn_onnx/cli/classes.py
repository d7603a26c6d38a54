"""`run --top`: a classifier's best classes, and their labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np

from cvdnn_layers.base import Array, error
from cvdnn_onnx.graph import Graph
from cvdnn_onnx.tools.difference import as_scores
from cvdnn_onnx.tools.subject import count, spell


class RankedClass(TypedDict):
    index: int
    label: str | None
    score: float  # as the model gives it
    softmax: float | None  # None if the scores are probabilities already, or integers


def read_labels(path: Path) -> list[str]:
    """One for each line that is not blank."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise error(f"the labels in {str(path)!r} are not in UTF-8: save the file in that encoding") from None
    except OSError as fault:
        raise error(f"cannot read the labels in {str(path)!r}: {fault.strerror}") from None
    return [" ".join(line.split()) for line in lines if line.strip()]


def scores_output(graph: Graph) -> str:
    """The first output that is not of wide integers, since some models give the best class before the scores."""
    for name in graph.outputs:
        if graph.dtypes.get(name) not in (np.int32, np.int64):
            return name
    return graph.outputs[0]


def top_classes(name: str, y: Array, top: int, labels: Sequence[str] | None) -> list[list[RankedClass]]:
    """For each item of the batch, the best first."""
    rows = as_scores(y)
    if rows is None:
        raise error(f"--top needs one score for each class, but the output {name!r} is {spell(y.shape)}")
    if labels is not None and len(labels) != rows.shape[1]:
        raise error(
            f"--labels has {count(len(labels), 'line')}, but the output {name!r} has {rows.shape[1]:,} classes: "
            "give one line for each, in order"
        )
    ranked = []
    for scores in rows.astype(float):
        shares = None if y.dtype.kind in "iu" else _softmax(scores)
        ranked.append(
            [
                RankedClass(
                    index=index,
                    label=labels[index] if labels else None,
                    score=float(scores[index]),
                    softmax=None if shares is None else float(shares[index]),
                )
                for index in np.argsort(-scores, kind="stable")[:top].tolist()
            ]
        )
    return ranked


def _softmax(scores: Array) -> Array | None:
    """Only of scores that look like logits."""
    if not np.isfinite(scores.max()) or scores.min() >= 0 and scores.max() <= 1:
        return None
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()
