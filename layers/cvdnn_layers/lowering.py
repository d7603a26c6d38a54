"""The contract between the planner and a back end."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from cvdnn_layers.base import Array, Labelled, Layer, TensorSpec
from cvdnn_layers.constant import Constant, Rebuild
from cvdnn_layers.symbolic import DATA

MIN_DROPPED_BYTES = 1 << 14  # smaller weights are not worth rebuilding


class PlanOptions(NamedTuple):
    """All that a plan depends on, beside the graph and its inputs' specs. It is in every planning key."""

    threads: int = 1
    winograd: bool = True
    tensor_bytes: int = 0  # the limit under which the tensors were checked
    rounding: bool = False  # whether a layer with trained weights may multiply in 16 bits


@dataclass(frozen=True)
class Packer:
    """Makes one array for a kernel of some inputs: once per Net if they are stored, and on every call if not."""

    key: Hashable  # equal keys pack equal arrays equally
    pack: Callable[..., Array] = field(compare=False)
    spec: TensorSpec | None = field(compare=False)  # of what `pack` returns
    # Takes the packed array and then the inputs. Gives a way back to the first of those, or None if a bit was lost.
    inverse: Callable[..., Rebuild | None] | None = field(default=None, compare=False)


AS_IT_IS = Packer(None, lambda array, *others: array, None)
DATA.add(Packer)  # it follows the algorithm, and so the size. As data, another one needs no new recording.


class PackedArray:
    """Where it can, it takes the place of its first source, so that weights are held once."""

    def __init__(self, sources: Sequence[Constant | None], packer: Packer) -> None:
        arrays = [source and source.array() for source in sources]
        self.array = packer.pack(*arrays)
        self.address = self.array.ctypes.data
        self.nbytes = 0 if self.array is arrays[0] else self.array.nbytes
        weights = sources[0]
        if packer.inverse and weights and weights.spec.nbytes >= MIN_DROPPED_BYTES:
            rebuild = packer.inverse(self.array, *arrays)
            if rebuild:
                weights.drop(rebuild)


class Launch(NamedTuple):
    """A native kernel, with its arguments for one size."""

    kernels: Sequence[int]  # itself, and then those that it calls
    arguments: array[int]
    tasks: int
    cycles: float  # an estimate, for all tasks together
    scratch_bytes: int = 0  # for each thread
    tables: Sequence[Array] = ()  # what `arguments` points into


class NumpyStep(NamedTuple):
    """A kernel in NumPy. `function` takes the first `inputs` operands and returns the others."""

    function: Callable[..., Sequence[Array]]
    inputs: int
    reason: str  # why it is not native


class PackedOperand(NamedTuple):
    """An operand of a step that a packer makes, such as weights less their zero points."""

    position: int  # among the step's operands, where the first source stands for it
    sources: Sequence[int]  # the layer's inputs that the packer takes
    packer: Packer


class Step(NamedTuple):
    kernel: Launch | NumpyStep
    operands: Sequence[int]  # indices into the layer's inputs, then outputs, then temporaries
    packings: Sequence[PackedOperand] = ()


class Lowering(NamedTuple):
    """How one layer runs at one set of specs. It holds no weights and no tensors, so equal layers share it."""

    algorithm: str
    steps: Sequence[Step]
    temporaries: Sequence[TensorSpec] = ()


class Declined(Exception):
    """Why a layer is left to NumPy. Plans for other sizes share the reason, so it quotes no size."""


STORED, ARENA, FIRST_INPUT = 0, 1, 2


@dataclass(eq=False, slots=True)
class Buffer:
    """Where a C-contiguous tensor lives. The slots are STORED, ARENA, and then the call's inputs and its outputs."""

    slot: int
    index: int = 0  # of its offset into the slot, and of its value if that is folded. Offset 0 is always 0.
    constant: Constant | None = None  # if it is STORED, and the same for any size. An omitted operand has no value.
    array: Array | None = None  # the constant's, once a call reads it as it is


class Call(NamedTuple):
    node: Labelled
    step: int  # an index; equal layers share their steps
    buffers: Sequence[Buffer]


class SizedStep(NamedTuple):
    """A step at one size."""

    algorithm: str
    kernel: Launch | NumpyStep
    specs: Sequence[TensorSpec | None] = ()  # of its operands, if it is a NumpyStep
    packers: Sequence[Packer] = ()  # for each of its operands that is packed once


class Schedule(NamedTuple):
    """Schedules for different sizes share their `calls` where they can."""

    calls: Sequence[Call]
    steps: Sequence[SizedStep]
    offsets: Sequence[int]  # that of packed weights is their address
    folded: Mapping[int, Array]
    arena_bytes: int
    slots: int
    outputs: Sequence[TensorSpec]
    packings: frozenset[PackedArray] = frozenset()  # that it keeps alive


class Runner(Protocol):
    def __call__(self, inputs: Sequence[Array]) -> tuple[list[Array], Callable[[], Sequence[float]]]:
        """Run on C-contiguous inputs, from any thread. Gives fresh outputs, and a way to get each call's seconds."""


class Backend(Protocol):
    """One device's fast paths. An instance serves one Net."""

    def lower(
        self, layer: Layer, inputs: Sequence[TensorSpec | None], outputs: Sequence[TensorSpec], options: PlanOptions
    ) -> Lowering:
        """Raises Declined. An Identity is lowered to a copy."""

    def linker(self, example: Schedule) -> Callable[[Schedule, PlanOptions], Runner]:
        """What makes a runner of any schedule with the example's calls."""

    def load(self, launches: Iterable[Launch]) -> None:
        """Have their kernels ready, as linking would."""

    def expect_work(self, options: PlanOptions) -> None:
        """A plan is being made, and will run at once."""

    def end_pass(self) -> None:
        """A forward pass is over, whether it succeeded or not."""
