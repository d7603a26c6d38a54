"""From elementwise layers to an ExactFormula, and the pass that computes it."""

from collections.abc import Sequence

import numpy as np

from cvdnn_layers.base import Array, Layer, Shape, TensorSpec
from cvdnn_layers.cpu.elementwise import one_pass
from cvdnn_layers.cpu.exact import ExactFormula, Operation
from cvdnn_layers.cpu.launch import Tensors
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import NamedStep, Tensor, Way, step
from cvdnn_layers.cpu.views import View, element_of, padded
from cvdnn_layers.fused import Epilogue, Fused, Member, Specs, split
from cvdnn_layers.jit.typed import FLOAT_OPERATIONS, KINDS, OPERATIONS
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.elementwise import Broadcasting, Clip
from cvdnn_layers.ops.generators import ConstantOfShape
from cvdnn_layers.ops.ufuncs import BitShift, Function, Mod
from cvdnn_layers.substitutes import SmallComparison, SmallPower

_BITWISE = [layer for layer in Function.__subclasses__() if layer.__name__.startswith("Bitwise")]


class ExactChain(Layer):
    """What stands for elementwise layers that float32 cannot compute."""

    type = "Elementwise"

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = members


def _alone(layer: Layer, inputs: Sequence[object]) -> list[Member]:
    return [(layer, tuple([i if x else None for i, x in enumerate(inputs)]))]


def split_in_any_type(layer: Layer, inputs: Specs) -> tuple[Layer, int, Epilogue]:
    """As `split`, but elementwise layers that make no float32 epilogue become a head of their own."""
    try:
        return split(layer, inputs)
    except Declined:
        if isinstance(layer, Fused) and layer.head:
            raise
    members = layer.members if isinstance(layer, Fused) else _alone(layer, inputs)
    return ExactChain(members), len(inputs), Epilogue()


def _constant(value: float | Array, dtype: np.dtype) -> Operation:
    return Operation("constant", dtype.name, (np.array(value, dtype).view(f"i{dtype.itemsize}").item(),))


class _Writer:
    """A formula in the making. Its methods return the index of the operation that gives their result."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.operands: list[Tensor] = []

    def _add(self, operation: Operation) -> int:
        if operation.dtype not in KINDS:
            raise Declined(f"its kernel takes no {operation.dtype}")
        self.operations.append(operation)
        return len(self.operations) - 1

    def read(self, x: Tensor, shape: Shape) -> int:
        """As in an epilogue, the operands are the inputs from 1 on."""
        known = [i for i, other in enumerate(self.operands) if other.owner is x.owner and other.shape == shape]
        if not known:
            self.operands.append(x.reshaped(shape))
        return self._add(Operation("input", x.dtype.name, (known[0] + 1 if known else len(self.operands),)))

    def apply(self, layer: Layer, dtype: np.dtype, operands: Sequence[int | None]) -> int:
        given = tuple([i for i in operands if i is not None])
        operand_type = np.dtype(self.operations[given[0]].dtype)
        name = layer.type
        if isinstance(layer, Clip):
            return self._clip(layer, dtype, given[0], [*operands[1:], None, None])
        if isinstance(layer, SmallPower) and layer.exponent > 0:
            name = "Mul"
            given *= int(layer.exponent)
        elif isinstance(layer, SmallComparison):
            name = layer.op
        elif isinstance(layer, BitShift):
            name = layer.direction
        elif isinstance(layer, Mod) and dtype.kind != "f":
            name = "remainder" if layer.fmod else "modulo"
        if not (name == "Cast" or name in OPERATIONS or name in FLOAT_OPERATIONS and operand_type.kind == "f"):
            raise Declined(f"its kernel takes no {operand_type}")
        return self._add(Operation(name, dtype.name, given))

    def _clip(self, layer: Clip, dtype: np.dtype, x: int, bounds: Sequence[int | None]) -> int:
        if dtype.kind != "f" and (layer.min, layer.max) != (None, None):
            raise Declined("its bounds are floats, and its input is not")
        for name, bound, default in zip(("Max", "Min"), bounds, layer.defaults(dtype)):
            limit = self._add(_constant(default, dtype)) if bound is None else bound
            x = self._add(Operation(name, dtype.name, (x, limit)))
        return x


def _pass(operations: Sequence[Operation], operands: Sequence[Tensor], output: Tensor) -> NamedStep:
    tensors = [*operands, output]
    elements = [element_of(x.dtype) for x in tensors]
    kernel = one_pass(ExactFormula(tuple(operations)), elements, [View.of(x.shape) for x in tensors])
    return step(kernel, Tensors(x=None, y=output, epilogue=operands))


@lowers(ExactChain, Mod, BitShift, *_BITWISE, dtypes=None)
def exact_chain(work: Work[Layer]) -> Way:
    members = work.layer.members if isinstance(work.layer, ExactChain) else _alone(work.layer, work.inputs)
    specs = [spec and TensorSpec(spec.shape, spec.dtype) for spec in work.specs]  # and then each member's result
    writer = _Writer()
    made: dict[int, int] = {}
    for layer, indices in members:
        assert isinstance(layer, Broadcasting)
        operand_specs = [None if i is None else specs[i] for i in indices]
        aligned = iter(layer.aligned([spec.shape for spec in operand_specs if spec]))
        operands: list[int | None] = []
        for index, spec in zip(indices, operand_specs):
            if index is None or spec is None:
                operands.append(None)
            elif index not in made:
                operands.append(writer.read(work.input(index), tuple(padded(next(aligned), work.output.rank, 1))))
            elif next(aligned) == spec.shape:
                operands.append(made[index])
            else:
                raise Declined("it broadcasts a fused layer's result")
        [result] = layer.infer(*operand_specs)
        made[len(specs)] = writer.apply(layer, result.dtype, operands)
        specs.append(result)
    return Way("elementwise", [_pass(writer.operations, writer.operands, work.output)])


def casting(x: Tensor, y: Tensor) -> NamedStep:
    return _pass([Operation("input", x.dtype.name, (1,)), Operation("Cast", y.dtype.name, (0,))], [x], y)


def filling(y: Tensor, value: float | Array) -> NamedStep:
    integer = f"int{8 * element_of(y.dtype).itemsize}"
    return _pass([_constant(value, y.dtype)._replace(dtype=integer)], [], y)


@lowers(ConstantOfShape)
def fill(work: Work[ConstantOfShape]) -> Way:
    return Way("elementwise", [filling(work.output, work.layer.value)])
