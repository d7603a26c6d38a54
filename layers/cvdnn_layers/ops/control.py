"""Layers that pass tensors on."""

from __future__ import annotations

from collections.abc import Sequence

from cvdnn_layers.base import Array, Layer, TensorSpec, error, register


@register("Identity")
class Identity(Layer):
    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec(x.shape, x.dtype)]

    def reference(self, x: Array) -> Array:
        return x

    def is_view(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
        return True

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        return 0


@register("If")
class If(Layer):
    """The runtime runs one of the node's branches in its place."""

    data_dependent = True

    def reference(self, *inputs: Array) -> Array:
        raise error("an If runs only in a graph, which holds its branches")
