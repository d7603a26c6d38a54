"""AMX's instructions written out with vectors, so that kernels for it can be tested on a CPU without it."""

from contextlib import contextmanager
from unittest import mock

from llvmlite.ir import IntType

from cvdnn_layers.jit import amx
from cvdnn_layers.jit.ir import FLOAT, INDICES, INT, VECTOR, Pointer, Value, Variable, emit, loop, stack
from cvdnn_layers.jit.vectors import first_lanes, load, splat, store

SIDE = amx.SIDE


def register(number):
    state = vars(emit())
    if "amx_registers" not in state:
        state["amx_registers"] = stack(8 * SIDE * SIDE, FLOAT)
    return state["amx_registers"] + number * SIDE * SIDE


def shape(number):
    """Rows and words, as they were configured."""
    settings = vars(emit())["amx_settings"]
    return settings[48 + number].cast("zext", INT), settings[16 + 2 * number].cast("zext", INT) // 4


def byte(words, index, signed):
    value = words.cast("bitcast", INDICES) << 24 - 8 * index >> 24
    return value if signed else value & 0xFF


def add_dot(name, total, left, right):
    if name == "tdpbf16ps":
        for half in (lambda x: x << 16), (lambda x: x & -0x10000):
            a, b = (half(x.cast("bitcast", INDICES)).cast("bitcast", VECTOR) for x in (left, right))
            total = total + a * b
        return total
    total = total.cast("bitcast", INDICES)
    for index in range(4):
        total = total + byte(left, index, name[4] == "s") * byte(right, index, name[5] == "s")
    return total.cast("bitcast", VECTOR)


def instruction(name, *operands):
    if name == "ldtilecfg":
        vars(emit())["amx_settings"] = Pointer(Value(operands[0]), IntType(8))
    if name == "tilezero" or name.startswith("tileload"):
        for row in loop(SIDE):
            store(register(operands[0]) + row * SIDE, splat(0.0))
    if name.startswith(("tileload", "tilestore")):
        number, start, pitch = operands
        rows, words = shape(number)
        for row in loop(rows):
            memory = Pointer(Pointer(Value(start)).address + row * Value(pitch))
            held = register(number) + row * SIDE
            source, target = (memory, held) if name.startswith("tileload") else (held, memory)
            store(target, load(source, first_lanes(words)), first_lanes(words))
    if name.startswith("tdp"):
        sums, left, right = map(register, operands)
        for row in loop(SIDE):
            total = Variable(load(sums + row * SIDE))
            for word in loop(shape(operands[1])[1]):
                total.set(add_dot(name, total.get(), splat(left[row * SIDE + word]), load(right + word * SIDE)))
            store(sums + row * SIDE, total)


@contextmanager
def some_amx():
    """The real unit if there is one. It needs vectors of 16 floats."""
    if amx.available():
        yield
        return
    with mock.patch.object(amx, "_instruction", instruction):
        yield
