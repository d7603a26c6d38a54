"""The contract between the planner and a back end."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from cvdnn_layers.base import Array, Layer, TensorSpec


@dataclass(frozen=True)
class Packed:
    """An input rearranged for a kernel: once per Net if it is stored, and on every call if it is not."""

    operand: int
    key: Hashable  # equal keys pack equal arrays equally
    pack: Callable[[Array], Array] = field(compare=False)
    spec: TensorSpec = field(compare=False)  # of what `pack` returns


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


@dataclass(eq=False, slots=True)
class Buffer:
    """Where a C-contiguous tensor lives. The slots are STORED, ARENA, and then the call's inputs and its outputs."""

    slot: int
    index: int = 0  # of its offset into the slot or, if it is STORED, of its folded value. Offset 0 is always 0.
    array: Any = None  # if it is STORED, and the same for any size. An omitted operand has no value at all.


class Call(NamedTuple):
    node: Any  # the graph's Node; back ends use only its `label`
    step: int  # an index; equal layers share their steps
    buffers: Sequence[Buffer]


class Bound(NamedTuple):
    """A step at one size."""

    algorithm: str
    kernel: Any
    specs: Sequence[Any]  # of its operands, if it is a Host


class Schedule(NamedTuple):
    """Schedules for different sizes share their `calls` where they can."""

    calls: Sequence[Call]
    steps: Sequence[Bound]
    offsets: Sequence[int]
    folded: Mapping[int, Array]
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

    def linker(self, example: Schedule) -> Callable[[Schedule], Runner]:
        """What makes a runner of any schedule with the example's calls."""
