"""Layers that pass tensors on, and those that hold subgraphs."""

from collections.abc import Sequence

from cvdnn_layers.base import Array, Layer, TensorSpec, error, register


@register("Identity")
class Identity(Layer):
    flops_per_element = 0

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec(x.shape, x.dtype)]

    def reference(self, x: Array) -> Array:
        return x

    def is_view(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
        return True


class Control(Layer):
    """The runtime runs the node's branches in its place.

    What they read from around them comes last, among the node's operands and among each branch's inputs.
    """

    data_dependent = True

    def reference(self, *inputs: Array) -> Array:
        raise error(f"{self.type} runs only in a graph, which holds its branches")


@register("If")
class If(Control):
    """Its operand is the condition, and its branches are then and else."""


@register("Loop")
class Loop(Control):
    """Its operands are the count of trips, the condition and the carried values. Its branch is the body."""

    carried: int


@register("Scan")
class Scan(Control):
    """Its operands are the carried values, and then those of which each trip takes a slice. Its branch is the body."""

    carried: int
    num_scan_inputs: int
    scan_input_axes: Sequence[int] = ()
    scan_input_directions: Sequence[int] = ()
    scan_output_axes: Sequence[int] = ()
    scan_output_directions: Sequence[int] = ()
    batched: bool = False  # as in opset 8: every operand and result starts with one more axis
