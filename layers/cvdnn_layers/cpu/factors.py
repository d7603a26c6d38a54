"""The operands of a convolution or a matrix product, as both GEMMs take them."""

from __future__ import annotations

from typing import NamedTuple

from cvdnn_layers.base import Layer
from cvdnn_layers.cpu.registry import Work
from cvdnn_layers.cpu.tensors import Packed, Tensor
from cvdnn_layers.lowering import Packer


class Factors(NamedTuple):
    """Only bytes have zero points."""

    x: Tensor
    weights: Tensor
    x_zero: Tensor | None
    weight_zeros: Tensor | None
    are_stored: bool  # the weights, and their zero points

    @classmethod
    def of(cls, work: Work[Layer], x: int = 0, weights: int = 1, zeros: tuple[int, int] | None = None) -> Factors:
        """From their positions among the inputs."""
        stored = work.layer.facts.stored
        if not zeros:
            return cls(work.input(x), work.input(weights), None, None, weights in stored)
        x_zero, weight_zeros = map(work.optional, zeros)
        are_stored = weights in stored and (zeros[1] in stored or not weight_zeros)
        return cls(work.input(x), work.input(weights), x_zero, weight_zeros, are_stored)

    def packed(self, packer: Packer) -> Packed:
        return Packed(packer, self.weights, self.weight_zeros) if self.weight_zeros else Packed(packer, self.weights)
