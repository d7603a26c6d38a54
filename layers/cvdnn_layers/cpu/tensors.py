"""How a lowering names its tensors, and what it returns.

A lowering is handed a Tensor for each input and output, makes more with `temporary`, and gives them to its steps.
Only `numbered` turns them into the planner's numbers. It finds the temporaries among the steps, so one lowering can
take over another's steps as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, Shape, TensorSpec
from cvdnn_layers.lowering import Launch, Lowering, NumpyStep, PackedOperand, Packer, Step

WORD = np.dtype(np.int32)  # 32 bits that a number format has filled: see formats/


class Tensor:
    """A handle of a C-contiguous tensor. A view has the `base` whose memory it shares."""

    __slots__ = ("base", "dtype", "shape", "spec")

    def __init__(self, spec: TensorSpec, base: Tensor | None = None) -> None:
        self.spec = spec
        self.shape = spec.shape
        self.dtype = spec.dtype
        self.base = base

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.spec.size

    @property
    def value(self) -> Array | None:
        return self.spec.value

    @property
    def owner(self) -> Tensor:
        return self.base or self

    def reshaped(self, shape: Sequence[int]) -> Tensor:
        return Tensor(TensorSpec(tuple(shape), self.dtype), self.owner)

    def bitcast(self, dtype: np.dtype) -> Tensor:
        """The same bits, seen as another type of the same size."""
        assert dtype.itemsize == self.dtype.itemsize
        return Tensor(TensorSpec(self.shape, dtype), self.owner)


def temporary(shape: Shape, dtype: np.dtype = FLOAT32) -> Tensor:
    """Memory that lives as long as the layer runs."""
    return Tensor(TensorSpec(shape, dtype))


class Packed:
    """What a packer makes of some of the layer's inputs. Any other reader of those gets them as they are."""

    def __init__(self, packer: Packer, *sources: Tensor) -> None:
        self.packer = packer
        self.sources = sources


Handle = Tensor | Packed | None  # None for an absent tensor, which the kernel's variant must know of
TensorField = Any  # of a kernel's record of tensors: a lowering writes a Handle, and the kernel reads its address


class NamedStep(NamedTuple):
    kernel: Launch | NumpyStep
    tensors: Sequence[Handle]


class Way(NamedTuple):
    """One way to run a layer."""

    algorithm: str
    steps: Sequence[NamedStep]

    @property
    def cycles(self) -> float:
        return sum([step.kernel.cycles for step in self.steps if isinstance(step.kernel, Launch)])


def step(kernel: Launch, tensors: tuple[TensorField, ...]) -> NamedStep:
    """`tensors` is the kernel's record of them, whose last field may be a sequence."""
    *fields, last = tensors
    return NamedStep(kernel, [*fields, *last] if isinstance(last, (tuple, list)) else tensors)


def numpy_step(function: Callable[..., Sequence[Array]], inputs: Sequence[Tensor], reason: str) -> NamedStep:
    """A step that only reads, and may refuse. It gets whole inputs of the layer, and no views."""
    return NamedStep(NumpyStep(function, len(inputs), reason), inputs)


def numbered(way: Way, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Lowering:
    """For the planner, which counts the inputs, then the outputs, and then the temporaries."""
    given = [*inputs, *outputs]
    numbers = {tensor: number for number, tensor in enumerate(given) if tensor}
    temporaries: list[TensorSpec] = []

    def number_of(tensor: Tensor) -> int:
        if tensor.owner not in numbers:
            numbers[tensor.owner] = len(given) + len(temporaries)
            temporaries.append(tensor.owner.spec)
        return numbers[tensor.owner]

    steps = []
    for kernel, handles in way.steps:
        operands: list[int] = []
        packings: list[PackedOperand] = []
        for position, handle in enumerate(handles):
            if isinstance(handle, Packed):
                sources = tuple(map(number_of, handle.sources))
                packings.append(PackedOperand(position, sources, handle.packer))
                operands.append(sources[0])
            else:  # an absent tensor is never read, so any address will do
                operands.append(number_of(handle or next(x for x in handles if isinstance(x, Tensor))))
        steps.append(Step(kernel, tuple(operands), packings=tuple(packings)))
    return Lowering(way.algorithm, steps, temporaries)
