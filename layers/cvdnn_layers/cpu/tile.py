"""The register tile: sums that stay in registers, under the GEMMs, attention and the recurrent layers.

Each step loads a few vectors of one side and broadcasts a few words of the other, and adds every product. With 8 words
and 3 vectors, 11 loads feed 24 multiplications, and 24 + 3 + 1 of the 32 registers are in use.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import TypeVar

from cvdnn_layers.cpu.formats.base import Format
from cvdnn_layers.jit.ir import VECTOR, Value, Variable, loop, raw, select, when
from cvdnn_layers.jit.target import TARGET
from cvdnn_layers.jit.vectors import splat

RUN = 1024  # steps, after which a long sum is put aside
LOOP_CYCLES = 0.3  # for each step
Item = TypeVar("Item")


class Side(Enum):
    IMAGE = auto()
    WEIGHTS = auto()


class RegisterTile:
    """`sums[i][j]` belongs to the i-th word of the `broadcast` side, and the j-th vector of the other."""

    def __init__(self, format: Format, words: int, vectors: int, broadcast: Side = Side.WEIGHTS) -> None:
        self.format = format
        self.broadcast = broadcast
        self.sums = [[Variable(Value(raw(0, format.sum_kind))) for _ in range(vectors)] for _ in range(words)]

    def __iter__(self) -> Iterator[tuple[int, int, Variable]]:
        return ((i, j, total) for i, totals in enumerate(self.sums) for j, total in enumerate(totals))

    def add(self, words: Iterable[Value], vectors: Sequence[Value], format: Format | None = None) -> None:
        """One step, in the tile's format or that of its corrections. A generator's words are loaded one at a time."""
        add = (format or self.format).add
        for totals, word in zip(self.sums, words):
            spread = splat(word)
            for total, vector in zip(totals, vectors):
                if self.broadcast is Side.IMAGE:
                    total.set(add(total, image=spread, weights=vector))
                else:
                    total.set(add(total, image=vector, weights=spread))

    def add_paired(
        self,
        words: Iterable[Sequence[Value]],
        vectors: Sequence[Sequence[Value]],
        plus: Callable[[Value, Value], Value],
    ) -> None:
        """Three steps, in two multiplications and two additions: see formats/pairing.py."""
        add = self.format.add
        for totals, triple in zip(self.sums, words):
            a1, a2, a3 = map(splat, triple)
            for total, b1, b2, b3 in zip(totals, *vectors):
                total.set(add(add(total, image=a3, weights=b3), image=plus(a1, b2), weights=plus(a2, b1)))

    def rescaled(self, i: int, j: int, word_step: Value, vector_steps: Value) -> Value:
        """A sum of a format that has steps, as floats."""
        return self.sums[i][j].cast("sitofp", VECTOR) * vector_steps * splat(word_step)

    def in_runs(self, steps: Iterable[Item]) -> Iterator[Item]:
        """The same steps, with the sums put aside now and then, which keeps the error of a long sum small."""
        pairs = [(total, Variable(0.0)) for _, _, total in self]
        count = Variable(0)
        for step in steps:
            yield step
            count.set(count + 1)
            with when(count % RUN == 0):
                for total, aside in pairs:
                    aside.set(aside + total)
                    total.set(0.0)
        for total, aside in pairs:
            total.set(aside + total)


def most_vectors(format: Format, words: int) -> int:
    """With which the sums, a row of vectors, one broadcast word and a product fit in the registers."""
    free = TARGET.registers - format.operand_registers - format.product_registers
    return free // (words + format.operand_registers)


def step_cycles(format: Format, words: int, vectors: int) -> float:
    """A step waits for its multiplications, for its loads, or for the step before."""
    costs = TARGET.costs
    loads = words * costs.scalar_load + vectors * costs.vector_load
    return max(words * vectors / format.rate, loads, costs.fma_latency) + LOOP_CYCLES


def tile_widths(count: Value, widest: int, narrower: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Where the tiles that cover `count` start, and how wide they are. Each width emits the body once."""
    whole = count // widest * widest
    for start in loop(0, whole + select(count - whole > max(narrower, default=0), 1, 0), widest):
        yield start, widest
    for below, width in pairwise([0, *narrower]):
        with when((count - whole > below) & (count - whole <= width)):
            yield whole, width
