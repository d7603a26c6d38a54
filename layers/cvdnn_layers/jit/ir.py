"""The language of kernels: Python that writes LLVM IR as it runs.

Arithmetic on a Value emits an instruction. `for i in loop(n)` emits a loop and `with when(c)` a
branch, while Python's own `for` and `if` unroll and specialise. Numba's auto-vectoriser reaches an
eighth of the FMA peak; explicit vectors, which this makes readable, reach all of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import TypeAlias

import numpy as np
from llvmlite import ir

from cvdnn_layers.jit.target import LANES

INT = ir.IntType(64)
INT32 = ir.IntType(32)
BOOL = ir.IntType(1)
FLOAT = ir.FloatType()
DOUBLE = ir.DoubleType()
VECTOR, DOUBLES, INDICES, MASK = (ir.VectorType(element, LANES) for element in (FLOAT, DOUBLE, INT32, BOOL))
LANE_BITS = ir.IntType(LANES)  # a mask, as one number
VOID = ir.VoidType()
KERNEL = ir.FunctionType(VOID, [INT] * 4)

# A Python number is a constant. A record's fields are declared as they are written, and are Values within a kernel.
Int: TypeAlias = "Value | int"
Number: TypeAlias = "Value | float"
Address: TypeAlias = "Value | int | np.ndarray"
Kind: TypeAlias = ir.Type


class Builder(ir.IRBuilder):
    def __init__(self, block: ir.Block) -> None:
        super().__init__(block)
        self.records: dict[int, tuple[object, Value]] = {}  # by id, each that was read, and its address
        self.constants: dict[tuple[str, str], ir.Constant] = {}  # spelling one out takes longer than an instruction


_builders: list[Builder] = []  # kernels are written under the planner's lock


def emit() -> Builder:
    return _builders[-1]


@contextmanager
def function(module: ir.Module, name: str) -> Iterator[list[Value]]:
    """Write a kernel's body within. Gives its arguments."""
    defined = ir.Function(module, KERNEL, name)
    defined.attributes.add("nounwind")
    _builders.append(Builder(defined.append_basic_block()))
    try:
        yield list(map(Value, defined.args))
        emit().ret_void()
    finally:
        _builders.pop()


def _is_floating(kind: ir.Type) -> bool:
    return isinstance(getattr(kind, "element", kind), (ir.FloatType, ir.DoubleType))


def raw(x: Number, kind: ir.Type = INT) -> ir.Value:
    """The LLVM value of a Value, or of a Python number as a constant of this kind."""
    if isinstance(x, Value):
        return x.raw
    key = repr(x), str(kind)  # 0.0 equals -0.0
    if key not in emit().constants:
        emit().constants[key] = _constant(x, kind)
    return emit().constants[key]


def _constant(x: float, kind: ir.Type) -> ir.Constant:
    if isinstance(kind, ir.VectorType):
        return kind([raw(x, kind.element)] * kind.count)
    return kind(float(x) if _is_floating(kind) else x)


def _kind(*operands: Number) -> ir.Type:
    known = [x.kind for x in operands if isinstance(x, Value)]
    if known:
        return known[0]
    return VECTOR if isinstance(operands[0], float) else INT


def _arithmetic(on_ints: str, on_floats: str = "", swapped: bool = False) -> Callable[[Value, Number], Value]:
    def method(self: Value, other: Number) -> Value:
        operands = [self.raw, raw(other, self.kind)]
        if swapped:
            operands.reverse()
        if not _is_floating(self.kind):
            return Value(getattr(emit(), on_ints)(*operands))
        # Floats may fuse into an FMA. Doubles serve where a result must be NumPy's to the bit.
        flags = ["contract"] if self.kind in (FLOAT, VECTOR) else []
        return Value(getattr(emit(), on_floats)(*operands, flags=flags))

    return method


def _comparison(operator: str) -> Callable[[Value, Number], Value]:
    def method(self: Value, other: Number) -> Value:
        floats = emit().fcmp_unordered if operator == "!=" else emit().fcmp_ordered
        compare = floats if _is_floating(self.kind) else emit().icmp_signed
        return Value(compare(operator, self.raw, raw(other, self.kind)))

    return method


class Value:
    """A number or a condition, or a vector of them. // and % take no negative numbers."""

    def __init__(self, value: ir.Value) -> None:
        self.raw = value
        self.kind = value.type

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __and__ = __rand__ = _arithmetic("and_")
    __sub__ = _arithmetic("sub", "fsub")
    __rsub__ = _arithmetic("sub", "fsub", swapped=True)
    __truediv__ = _arithmetic("", "fdiv")
    __rtruediv__ = _arithmetic("", "fdiv", swapped=True)
    __floordiv__ = _arithmetic("udiv")
    __mod__ = _arithmetic("urem")
    __or__, __xor__, __lshift__, __rshift__ = map(_arithmetic, ("or_", "xor", "shl", "ashr"))
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return Value(emit().fneg(self.raw) if _is_floating(self.kind) else emit().neg(self.raw))

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until the kernel runs: use `when` or `select`")

    def within(self, limit: Int) -> Value:
        """0 <= self < limit, in one comparison."""
        return Value(emit().icmp_unsigned("<", self.raw, raw(limit, self.kind)))

    def cast(self, instruction: str, kind: ir.Type) -> Value:
        """By one of LLVM's conversions, such as bitcast or sitofp."""
        return Value(getattr(emit(), instruction)(self.raw, kind))


class Variable(Value):
    """A Value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, initial: Number) -> None:
        self.kind = _kind(initial)
        self._slot = stack(1, self.kind).raw
        self.set(initial)

    @property
    def raw(self) -> ir.Value:
        return emit().load(self._slot)

    def set(self, value: Number) -> None:
        emit().store(raw(value, self.kind), self._slot)

    def get(self) -> Value:
        """What it holds now, whatever is set later."""
        return Value(self.raw)


class Pointer:
    """`+` and `[]` count elements. A tensor's `dtype` says how vectors.py converts them: see storage.py."""

    def __init__(self, address: Address, element: ir.Type = FLOAT, dtype: str = "") -> None:
        assert isinstance(address, Value)
        self.raw = address.raw if address.kind.is_pointer else emit().inttoptr(address.raw, element.as_pointer())
        self.element = element
        self.dtype = dtype

    def __add__(self, count: Int) -> Pointer:
        return Pointer(Value(emit().gep(self.raw, [raw(count)])), self.element, self.dtype)

    def __getitem__(self, index: Int) -> Value:
        return Value(emit().load((self + index).raw))

    def __setitem__(self, index: Int, value: Number) -> None:
        emit().store(raw(value, self.element), (self + index).raw)

    @property
    def address(self) -> Value:
        return Value(emit().ptrtoint(self.raw, INT))


def ints(address: Address) -> Pointer:
    return Pointer(address, INT)


def stack(count: int, element: ir.Type = INT) -> Pointer:
    with emit().goto_entry_block():  # or a loop would take more of the stack on each turn
        return Pointer(Value(emit().alloca(element, count)), element)


def intrinsic(name: str, result: ir.Type, *arguments: ir.Value) -> Value:
    module = emit().module
    kind = ir.FunctionType(result, [x.type for x in arguments])
    return Value(emit().call(module.globals.get(name) or ir.Function(module, kind, name), arguments))


def select(condition: Int, a: Number, b: Number) -> Value:
    kind = _kind(a, b)
    return Value(emit().select(raw(condition, BOOL), raw(a, kind), raw(b, kind)))


def min_(a: Number, b: Number) -> Value:
    return select(b < a, b, a)


def max_(a: Number, b: Number) -> Value:
    return select(b > a, b, a)


def dot(a: Iterable[Number], b: Iterable[Number]) -> Value:
    total = reduce(lambda total, term: total + term, [x * y for x, y in zip(a, b)])
    assert isinstance(total, Value)
    return total


def unravel(index: Value, sizes: Sequence[Int]) -> list[Value]:
    """Coordinates, outermost first, given the sizes of all axes but the outermost."""
    coordinates = []
    for size in reversed(sizes):
        coordinates.append(index % size)
        index = index // size
    return [index, *reversed(coordinates)]


@contextmanager
def when(condition: Int, likely: bool | None = None) -> Iterator[None]:
    with emit().if_then(raw(condition, BOOL), likely):
        yield


def either(condition: Int, likely: bool | None = None) -> Iterator[bool]:
    """Both arms of a branch: `for holds in either(c)` emits its body for True, and then for False."""
    with emit().if_else(raw(condition, BOOL), likely) as arms:
        for arm, holds in zip(arms, (True, False)):
            with arm:
                yield holds


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """A while loop. LLVM is told to leave it as it is, which saves most of the compile time."""
    builder = emit()
    head, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    builder.cbranch(condition().raw, body, after)
    builder.position_at_end(body)
    yield
    module = builder.module
    hints = [module.add_metadata([name]) for name in ("llvm.loop.disable_nonforced", "llvm.loop.unroll.disable")]
    identity = ir.MDValue(module, [], name=str(len(module.metadata)))
    identity.operands = (identity, *hints)
    builder.branch(head).set_metadata("llvm.loop", identity)
    builder.position_at_end(after)


def loop(start: Int, stop: Int | None = None, step: Int = 1) -> Iterator[Value]:
    """Like `range`, with a positive step."""
    counter = Variable(0 if stop is None else start)
    limit = start if stop is None else stop
    with repeat(lambda: counter < limit):
        yield counter.get()
        counter.set(counter + step)
