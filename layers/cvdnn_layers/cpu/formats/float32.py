"""Plain floats: a word is one channel, and the dot product an FMA."""

from cvdnn_layers.base import FLOAT32, Array
from cvdnn_layers.cpu.formats.base import Format
from cvdnn_layers.jit.ir import Value
from cvdnn_layers.jit.target import LANES, TARGET


class Float32(Format):
    suffix = ""
    dtype = FLOAT32
    long_sum = 1 << 14  # there the error nears 1e-5

    @property
    def rate(self) -> float:
        return TARGET.costs.fmas_per_cycle

    @property
    def operand_registers(self) -> int:
        return 1

    @property
    def product_registers(self) -> int:
        return 1 if LANES == 4 else 0  # SSE has no FMA

    def add(self, total: Value, *, image: Value, weights: Value) -> Value:
        return total + weights * image

    def pack_weights(self, weights: Array) -> Array:
        return weights


FLOATS = Float32()
