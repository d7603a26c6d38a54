"""The contract between the planner and a back end."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from cvdnn_layers.base import Array, Layer, TensorSpec


class Packed(NamedTuple):
    """An input rearranged for a kernel: once per Net if it is stored, and on every call if it is not."""

    operand: int
    key: Hashable  # equal keys pack equal arrays equally
    pack: Callable[[Array], Array]
    spec: TensorSpec  # of what `pack` returns


class Host(NamedTuple):
    """A kernel in NumPy. `function` takes the first `inputs` operands and returns the others."""

    function: Callable[..., Sequence[Array]]
    inputs: int


class Step(NamedTuple):
    kernel: Any  # a Host, or whatever the back end launches
    operands: Sequence[int | Packed]  # indices into the layer's inputs, then outputs, then temporaries


class Lowering(NamedTuple):
    """How one layer runs at one set of specs. It holds no weights and no addresses, so equal layers share it."""

    algorithm: str
    steps: Sequence[Step]
    temporaries: Sequence[TensorSpec] = ()


STORED, ARENA, FIRST_INPUT = 0, 1, 2


class Buffer:
    """Where a C-contiguous tensor lives: `offset` bytes into a slot.

    The slots are STORED (see `array`), ARENA, and then the call's inputs and its outputs. The other
    fields are the planner's, but for `address`, where a back end may note where the array lies.
    """

    __slots__ = ("address", "array", "first", "last", "nbytes", "offset", "parent", "slot")

    def __init__(self, slot: int, nbytes: int = 0, first: int = 0, array: Any = None) -> None:
        self.slot, self.offset, self.array, self.address = slot, 0, array, 0
        self.nbytes, self.first, self.last = nbytes, first, first
        self.parent: Buffer | None = None


class Call(NamedTuple):
    """A step with its operands placed. An omitted operand is a STORED buffer without an array, and has no spec."""

    node: Any  # the graph's Node; back ends use only its `label`
    algorithm: str
    kernel: Any
    buffers: Sequence[Buffer]
    specs: Sequence[Any]


class Schedule(NamedTuple):
    calls: Sequence[Call]
    arena_bytes: int
    outputs: Sequence[TensorSpec]


class Runner(Protocol):
    def __call__(self, inputs: Sequence[Any]) -> tuple[list[Any], Callable[[], Sequence[float]]]:
        """Run on C-contiguous inputs, from any thread. Gives fresh outputs, and a way to get each call's seconds."""


class Backend(Protocol):
    """One device's fast paths. An instance serves one Net."""

    def lower(self, layer: Layer, inputs: Sequence[Any], outputs: Sequence[TensorSpec]) -> Lowering | None:
        """None leaves the layer to its reference."""

    def copy(self, spec: TensorSpec) -> Any:
        """The kernel that copies its first operand to its second."""

    def link(self, schedule: Schedule) -> Runner: ...
