"""What a plan would spend on one layer, for choices that are made before there is a plan."""

from collections.abc import Sequence

from cvdnn_layers.base import Layer, TensorSpec
from cvdnn_layers.lowering import Backend, Declined, Launch, PlanOptions
from cvdnn_layers.ops.movement import Concat
from cvdnn_onnx.planner.arena import end_to_end, piece_offsets

STEP_CYCLES = 2000  # for the threads to meet, and to fetch what the others wrote


def estimate(backend: Backend, options: PlanOptions, layer: Layer, inputs: Sequence[TensorSpec]) -> float | None:
    """In cycles, whatever the threads. None if the back end has no kernel for it."""
    if layer.shape_only:
        return 0
    outputs = layer.infer(*inputs)
    is_view = len(outputs) == 1 and layer.is_view(inputs, outputs)
    is_joined = isinstance(layer, Concat) and end_to_end(outputs[0], layer.axis, inputs)
    if is_view or is_joined or piece_offsets(layer, inputs, outputs):
        return 0
    try:
        lowering = backend.lower(layer, inputs, outputs, options._replace(threads=1))
    except Declined:
        return None
    return sum(STEP_CYCLES + step.kernel.cycles for step in lowering.steps if isinstance(step.kernel, Launch))
