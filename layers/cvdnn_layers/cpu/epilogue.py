"""How a kernel ends: it reads the epilogue's operands, evaluates the expression, and stores each output once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Layer
from cvdnn_layers.cpu.exact import ExactFormula, evaluate_exactly
from cvdnn_layers.cpu.launch import RowTasks, Scratch
from cvdnn_layers.cpu.registry import BoundEpilogue, Work
from cvdnn_layers.cpu.views import Dims, padded, strides_of
from cvdnn_layers.expression import Expression
from cvdnn_layers.jit.ir import Address, Int, Pointer, Value, dot
from cvdnn_layers.jit.math import evaluate
from cvdnn_layers.jit.records import Rows
from cvdnn_layers.jit.storage import STORAGES, tensor
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import Mask, gather, lanes, load, load_splat, pick, prefetch, splat
from cvdnn_layers.lowering import Declined

PLANES_AHEAD = 2  # a task touches too little of each channel for the hardware to see the next one coming


class Access(IntEnum):
    FIXED = 0  # one value for a plane
    BROADCAST = 1  # one for a row
    DENSE = 2
    STRIDED = 3

    @classmethod
    def of(cls, strides: Sequence[int]) -> Access:
        if not any(strides[-3:]):
            return cls.FIXED
        return cls.DENSE if strides[-1] == 1 else cls.STRIDED if strides[-1] else cls.BROADCAST


class Operand(NamedTuple):
    dtype: np.dtype
    access: Access = Access.DENSE
    step: int = 0  # of a STRIDED one, if that is so short that shuffles serve

    def at(self, address: Address) -> Pointer:
        return tensor(address, self.dtype.name)


class Ending(NamedTuple):
    """The part of a kernel's variant that the epilogue decides."""

    expression: Expression | ExactFormula
    operands: tuple[Operand, ...]
    output: Operand

    @classmethod
    def of(cls, work: Work[Layer], strides: Sequence[Sequence[int]]) -> Ending:
        """`strides` are those of each of the epilogue's operands."""
        operands = [Operand(x.dtype, Access.of(steps)) for x, steps in zip(work.epilogue.operands, strides)]
        return cls(work.epilogue.expression, tuple(operands), Operand(work.output.dtype))


class PassArgs(NamedTuple):
    """Of a kernel that is nothing but an ending, over strided views."""

    tasks: RowTasks
    sizes: Dims
    x_offset: int  # into every operand
    y_offset: int
    y_strides: Dims
    strides: Rows[Dims]


def check_storable(epilogue: BoundEpilogue) -> None:
    """An epilogue may read or cast to a type that this CPU's kernels do not know."""
    names = [x.dtype.name for x in epilogue.operands if x.dtype != FLOAT32]
    names += [term[0].removeprefix("as_") for term in epilogue.expression if term[0].startswith("as_")]
    if unknown := [name for name in names if name not in STORAGES]:
        raise Declined(f"its kernel takes no {unknown[0]}")


def map_strides(epilogue: BoundEpilogue, group_size: int = 0) -> list[list[int]]:
    """Each operand's strides over (batch, group, channel, d, h, w), where the output is a batch of feature maps."""
    plain = [strides_of(x.shape) for x in epilogue.operands]
    return [[batch, channel * group_size, channel, *padded(inner, 3, 0)] for batch, channel, *inner in plain]


Row = Callable[[Value, Int, Mask], Value]  # from the head's result, its offset in the row and a mask to the output
Plane = Callable[[Int, Int, Int], Row]  # from the last three coordinates to what finishes the row that starts there


def computing(formula: Expression | ExactFormula, scratch: Scratch | None) -> Callable[[Sequence[Value], Mask], Value]:
    """From a vector of each input to one of the output. An exact formula may refuse, for which it needs the scratch."""
    if isinstance(formula, ExactFormula):
        assert scratch
        return partial(evaluate_exactly, formula, scratch)
    return lambda inputs, mask: evaluate(formula, inputs)


def _every(step: int, start: Pointer) -> Value:
    """Elements 0, step, 2 * step, ... The last load starts early, so as to end with the last of them."""
    offsets = [*range(0, (step - 1) * LANES, LANES), (step - 1) * (LANES - 1)]
    places = [i if i < (step - 1) * LANES else i + step - 1 for i in range(0, step * LANES, step)]
    return pick([load(start + offset) for offset in offsets], places)


class Finisher:
    """An Ending within a kernel."""

    def __init__(
        self, ending: Ending, addresses: Rows[int], strides: Rows[Dims], scratch: Scratch | None = None
    ) -> None:
        self._compute = computing(ending.expression, scratch)
        self._operands = ending.operands
        self.bases = [operand.at(addresses[i]) for i, operand in enumerate(ending.operands)]
        self._strides = [strides[i] for i in range(len(self.bases))]

    def plane(self, *outer: Int, prefetching: bool = False) -> Plane:
        """From the first three coordinates."""
        corners = [base + dot(outer, strides) for base, strides in zip(self.bases, self._strides)]
        fixed = self._constants(Access.FIXED, corners)

        def row(*inner: Int) -> Row:
            starts = [corner + dot(inner, strides[3:]) for corner, strides in zip(corners, self._strides)]
            same = fixed | self._constants(Access.BROADCAST, starts)

            def operand(x: Int, mask: Mask, i: int) -> Value:
                if i in same:
                    return same[i]
                _, _, channel, _, _, step = self._strides[i]
                if self._operands[i].step and mask is None:
                    return _every(self._operands[i].step, starts[i] + x * step)
                if self._operands[i].access == Access.STRIDED:
                    return gather(starts[i] + x * step, lanes() * splat(step), mask)
                if prefetching:
                    prefetch(starts[i] + (x + PLANES_AHEAD * channel))
                return load(starts[i] + x, mask)

            indices = range(len(starts))
            return lambda head, x, mask: self._compute([head, *[operand(x, mask, i) for i in indices]], mask)

        return row

    def _constants(self, access: Access, pointers: Sequence[Pointer]) -> dict[int, Value]:
        return {i: load_splat(pointer) for i, pointer in enumerate(pointers) if self._operands[i].access == access}
