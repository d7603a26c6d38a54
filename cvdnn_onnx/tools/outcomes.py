"""What `compare` gives back. `--json` prints these fields."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cvdnn_layers.base import Array
from cvdnn_onnx.tools.describing import LayerRecord


@dataclass(frozen=True)
class Outcome:
    """One output of one layer, in both engines."""

    name: str
    type: str
    tensor: str
    shape: tuple[int, ...]
    their_shape: tuple[int, ...] | None  # None if they refused it
    error: float | None  # the largest difference over the largest value; None if the shapes differ
    differs: bool


@dataclass(frozen=True)
class Loss(Outcome):
    """One tensor of a quantized model, against the float model's. The ratios are of signal to noise, in decibels."""

    snr: float
    snr_alone: float | None = None  # when the layer gets the float model's inputs
    same_top: float | None = None  # of a classifier's output: the share of its rows whose best class stays


@dataclass(frozen=True)
class Difference:
    layer: LayerRecord  # as `dump --json` gives it
    outcome: Outcome
    cause: str  # "size", "shift", "values" or "refusal"
    explanation: str
    shift: tuple[int, ...] | None = None  # of their picture against ours, if that makes the common part agree
    # "here" if our layer makes something else of their inputs, "earlier" if it then agrees, "fusion" if it differs
    # only where an engine may fuse it with others, and "unknown" if the layer could not be run alone.
    origin: str = "unknown"
    error_alone: float | None = None  # on their inputs


@dataclass(frozen=True)
class Comparison:
    ok: bool  # the engines agree
    engine: str  # with its version; or the other model
    tolerance: float
    first: Difference | None
    refusal: str  # what the other engine said, if it refused the model or crashed
    layers: Sequence[Outcome]  # against another model, each is a Loss
    notes: list[str]
    # Ours and theirs at the first layer that differs, else at the last. Against another model, the first output.
    arrays: tuple[Array, Array | None] = field(repr=False, compare=False)
    culprit: Difference | None = None  # the first layer whose origin is "here": `first`, a later one or none
    worst: Outcome | None = None  # against "float32" or another model: the layer that loses most, on exact inputs
    outputs: Sequence[Loss] = ()  # against another model
