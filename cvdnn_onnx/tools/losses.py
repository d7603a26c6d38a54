"""What quantizing cost: a model beside the float model that it was made from, tensor by tensor.

Quantizers keep the tensors' names, and that is how the two graphs are matched.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array, error
from cvdnn_layers.ops.casting import DequantizeLinear, QuantizeLinear
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.tools.difference import as_scores, relative_error, signal_to_noise
from cvdnn_onnx.tools.isolating import Pieces
from cvdnn_onnx.tools.outcomes import Comparison, Loss
from cvdnn_onnx.tools.subject import InspectedModel, spell


class Twin(NamedTuple):
    """The tensor of the quantized model that stands for one of the float model's."""

    tensor: str
    original: str
    scale: Array | None = None  # these two if it holds integers
    zero_point: Array | None = None

    def to_floats(self, y: Array) -> Array:
        if self.scale is None or self.zero_point is None:
            return y
        return (y.astype(np.float32) - self.zero_point) * self.scale

    def from_floats(self, y: Array) -> Array:
        if self.scale is None or self.zero_point is None:
            return y
        limits = np.iinfo(self.zero_point.dtype)
        return (np.rint(y / self.scale) + self.zero_point).clip(limits.min, limits.max).astype(limits.dtype)


def measure_losses(
    quantized: InspectedModel, original: InspectedModel, feeds: Mapping[str, Array], tolerance: float | None
) -> Comparison:
    """Some loss is expected, so the result is `ok` unless an output is off by more than a given tolerance."""
    _check_alike(quantized, original)
    original_feeds = original.feeds(feeds)
    limit = math.inf if tolerance is None else tolerance
    ours = quantized.net().forward(feeds, [])
    theirs = original.net().forward(original_feeds, [])
    outputs = []
    for name, y, exact in zip(original.graph.outputs, ours, theirs):
        if y.dtype.hasobject or exact.dtype.hasobject:
            continue
        loss = _loss(original.graph, name, y, exact, limit)
        outputs.append(replace(loss, same_top=_same_top(y, exact)))
    if not outputs:
        raise error("no output can be compared, since none is a tensor")

    layers = list(_layer_losses(quantized, original, feeds, original_feeds, limit))
    notes = quantized.warnings + quantized.notes
    if len(layers) <= len(outputs) < len(original.graph.nodes):
        notes.append("the models' inner tensors have no names in common, so the loss cannot be traced to layers")
    worst = min(layers, key=by_own_loss, default=None)
    ok = not any(output.differs for output in outputs)
    name = str(original.path or "the other model")
    return Comparison(ok, name, limit, None, "", layers, notes, (ours[0], theirs[0]), worst=worst, outputs=outputs)


def by_own_loss(loss: Loss) -> float:
    """A key that sorts first the layer that loses most by itself."""
    return math.inf if loss.snr_alone is None else loss.snr_alone


def _check_alike(quantized: InspectedModel, original: InspectedModel) -> None:
    ours, theirs = quantized.graph, original.graph
    if ours.inputs.keys() != theirs.inputs.keys() or len(ours.outputs) != len(theirs.outputs):
        raise error(
            f"the model makes {list(ours.outputs)} of {list(ours.inputs)}, but the other makes {list(theirs.outputs)} "
            f"of {list(theirs.inputs)}: compare a model with the one that it was made from"
        )


def _layer_losses(
    quantized: InspectedModel,
    original: InspectedModel,
    feeds: Mapping[str, Array],
    original_feeds: Mapping[str, Array],
    limit: float,
) -> Iterator[Loss]:
    twins = {twin.tensor: twin for twin in _twins(quantized, original)}
    if not twins:
        return
    pieces = Pieces(quantized, feeds, list(twins))
    for names, needed in pieces.batches():
        ours = pieces.run(needed)
        results = original.net().forward(original_feeds, [twins[name].original for name in needed])
        exact = {name: y for name, y in zip(needed, results) if y.shape == ours[name].shape}
        exact_inputs = {name: twins[name].from_floats(y) for name, y in exact.items()}
        for name in names:
            if name not in exact:
                continue
            twin = twins[name]
            loss = _loss(original.graph, twin.original, twin.to_floats(ours[name]), exact[name], limit)
            alone = twin.to_floats(pieces.alone(name, exact_inputs))
            yield replace(loss, snr_alone=signal_to_noise(exact[name], alone) if alone.shape == loss.shape else None)


def _twins(quantized: InspectedModel, original: InspectedModel) -> Iterator[Twin]:
    """For each float tensor that depends on the input, in running order."""
    graph = quantized.graph
    for name in *original.graph.inputs, *original.graph.makers:
        spec = original.specs.get(name)
        dtype = spec.dtype if spec else original.graph.dtypes.get(name)
        if name not in original.varying or dtype is None or dtype.kind != "f":
            continue
        if _is_only_rectified(original.graph, name):
            continue
        for alias in dict.fromkeys([name, _before_rectifying(original.graph, name)]):
            twin = _in_integers(graph, alias) or Twin(_after_rounding(graph, alias), alias)
            if twin.tensor in graph.makers:
                yield twin._replace(original=name)
                break


def _is_only_rectified(graph: Graph, name: str) -> bool:
    """A quantizer merges such a layer and its Relu, since rounding clips too. The result has either one's name."""
    readers = graph.readers(name)
    return name in graph.makers and graph.uses(name) == len(readers) == 1 and readers[0].type in ("Relu", "Clip")


def _before_rectifying(graph: Graph, name: str) -> str:
    maker = graph.makers.get(name)
    return maker.inputs[0] if maker and maker.inputs and _is_only_rectified(graph, maker.inputs[0]) else name


def _after_rounding(graph: Graph, name: str) -> str:
    """What the next layers get of a tensor in QDQ form."""
    readers = graph.readers(name)
    if name in graph.outputs or not readers or not all(isinstance(node.layer, QuantizeLinear) for node in readers):
        return name
    restoring = [node for node in graph.readers(readers[0].outputs[0]) if isinstance(node.layer, DequantizeLinear)]
    return restoring[0].outputs[0] if restoring else name


def _in_integers(graph: Graph, name: str) -> Twin | None:
    """In its operator form, onnxruntime's quantizer keeps a tensor `x` only as `x_quantized`."""
    tensor = f"{name}_quantized"
    if name in graph.makers or tensor not in graph.makers:
        return None
    # Its scale and zero point are the operands that follow it, wherever it is read.
    for reader in graph.readers(tensor):
        position = reader.inputs.index(tensor)
        stored = [graph.constants.get(operand) for operand in reader.inputs[position + 1 : position + 3]]
        if len(stored) == 2:
            scale, zero_point = stored
            if scale is not None and zero_point is not None and scale.size == 1 and zero_point.dtype.kind in "iu":
                return Twin(tensor, name, scale.reshape(()), zero_point.reshape(()))
    return None


def _loss(graph: Graph, name: str, y: Array, exact: Array, limit: float) -> Loss:
    if y.shape != exact.shape and y.ndim != exact.ndim:
        raise error(f"output {name!r} is {spell(y.shape)} in the model, but {spell(exact.shape)} in the other")
    node = graph.makers.get(_before_rectifying(graph, name)) or Node(name, "input", {}, (), (name,))
    if y.shape != exact.shape:  # such as a detector's list of boxes
        return Loss(node.name, node.type, name, y.shape, exact.shape, None, limit < math.inf, -math.inf)
    apart = relative_error(exact, y)
    return Loss(node.name, node.type, name, y.shape, exact.shape, apart, apart > limit, signal_to_noise(exact, y))


def _same_top(y: Array, exact: Array) -> float | None:
    scores, exact_scores = as_scores(y), as_scores(exact)
    if scores is None or exact_scores is None or y.shape != exact.shape:
        return None
    return float(np.mean(scores.argmax(1) == exact_scores.argmax(1)))
