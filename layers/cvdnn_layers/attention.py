"""Attention as one layer, which optimize/attention.py finds among a model's nodes."""

from collections.abc import Sequence
from typing import NamedTuple

from cvdnn_layers.base import Layer, TensorSpec, error
from cvdnn_layers.fused import Member
from cvdnn_layers.ops.matrix import MatMul
from cvdnn_layers.ops.movement import Transpose
from cvdnn_layers.ops.normalization import Softmax


class AttentionForm(NamedTuple):
    transposes: tuple[Transpose | None, ...]  # of Q, K and V, which need not be made
    factors: int  # so many of the chain's first members had scaled Q or K, and must be single numbers
    softmax: Softmax
    zeroes_nan: bool  # a query whose keys are all masked gives zeros, as in PyTorch


class Attention(Layer):
    """Softmax(chain(Q @ K)) @ V. Like Fused, it has no reference: where a back end declines it, its parts run.

    The chain is elementwise layers and Reshapes. Their operands index the inputs, then Q @ K, and then their results.
    """

    type = "FusedAttention"

    def __init__(self, form: AttentionForm, chain: Sequence[Member]) -> None:
        self.params, self.form, self.chain = {}, form, tuple(chain)
        self.value_inputs = [i for layer, operands in chain for j in layer.value_inputs if (i := operands[j])]
        layers = [layer and layer.signature for layer in (*form.transposes, form.softmax)]
        self.signature = *layers, form.factors, form.zeroes_nan, *[(own.signature, wires) for own, wires in chain]

    def matrices(self, inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
        """Q, K and V, as they are multiplied."""
        return [own.infer(x)[0] if own else x for own, x in zip(self.form.transposes, inputs)]

    def scores(self, inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
        """Q @ K, and what each member makes of it."""
        specs = [*inputs, *MatMul({}).infer(*self.matrices(inputs)[:2])]
        for layer, operands in self.chain:
            specs += layer.infer(*[i if i is None else specs[i] for i in operands])
        return specs[len(inputs) :]

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        if any([inputs[i].size != 1 for _, (_, i) in self.chain[: self.form.factors] if i]):
            raise error("a factor of Q or K is not one number")
        [shares] = self.form.softmax.infer(self.scores(inputs)[-1])
        return MatMul({}).infer(shares, self.matrices(inputs)[2])
