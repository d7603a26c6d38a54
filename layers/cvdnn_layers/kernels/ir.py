"""The language of kernels: Python that writes LLVM IR as it runs, inside a Numba intrinsic.

Arithmetic on a Value emits an instruction. `for i in loop(n)` emits a loop and `with when(c)` a
branch, while Python's own `for` and `if` unroll and specialise. Numba's auto-vectoriser reaches an
eighth of the FMA peak; explicit vectors, which this makes readable, reach all of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from llvmlite import ir

from cvdnn_layers.kernels.target import LANES

INT, INT32, FLOAT, BOOL = ir.IntType(64), ir.IntType(32), ir.FloatType(), ir.IntType(1)
VECTOR, INDICES, MASK = (ir.VectorType(element, LANES) for element in (FLOAT, INT32, BOOL))
KERNEL = ir.FunctionType(ir.VoidType(), [INT] * 4)

_builders: list[Any] = []  # Numba compiles under a global lock


def emit() -> Any:
    return _builders[-1]


def define(module: Any, name: str, kernel: Callable[..., None], variant: Sequence[Any]) -> Any:
    function = ir.Function(module, KERNEL, name)
    function.attributes.add("noinline")  # or Numba's wrapper would hold a second copy
    _builders.append(ir.IRBuilder(function.append_basic_block()))
    try:
        kernel(*map(Value, function.args), *variant)
        emit().ret_void()
    finally:
        _builders.pop()
    return function


def raw(x: Any, kind: Any = INT) -> Any:
    """The LLVM value of a Value, or of a Python number as a constant of this kind."""
    if isinstance(x, Value):
        return x.raw
    if isinstance(kind, ir.VectorType):
        return kind([raw(x, kind.element)] * kind.count)
    return kind(float(x) if kind == FLOAT else x)


def _pair(a: Any, b: Any) -> tuple[Any, Any, bool]:
    kind = (
        a.kind if isinstance(a, Value) else b.kind if isinstance(b, Value) else VECTOR if isinstance(a, float) else INT
    )
    return raw(a, kind), raw(b, kind), kind in (FLOAT, VECTOR)


def _arithmetic(on_ints: str, on_floats: str = "", swapped: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        a, b, floating = _pair(*((other, self) if swapped else (self, other)))
        return Value(
            getattr(emit(), on_floats)(a, b, flags=["contract"]) if floating else getattr(emit(), on_ints)(a, b)
        )

    return method


def _comparison(operator: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        a, b, floating = _pair(self, other)
        floats = emit().fcmp_unordered if operator == "!=" else emit().fcmp_ordered
        return Value((floats if floating else emit().icmp_signed)(operator, a, b))

    return method


class Value:
    """An integer, a condition, or a vector of floats, indices or conditions. // and % take no negative numbers."""

    def __init__(self, value: Any) -> None:
        self.raw, self.kind = value, value.type

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __lshift__, __rshift__ = map(_arithmetic, ("and_", "or_", "shl", "ashr"))
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))

    def __neg__(self) -> Any:
        return Value(emit().fneg(self.raw) if self.kind == VECTOR else emit().neg(self.raw))

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until the kernel runs: use `when` or `select`")

    def within(self, limit: Any) -> Any:
        """0 <= self < limit, in one comparison."""
        return Value(emit().icmp_unsigned("<", self.raw, raw(limit, self.kind)))

    def bits_as(self, kind: Any) -> Any:
        return Value(emit().bitcast(self.raw, kind))


class Variable(Value):
    """A Value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, initial: Any) -> None:
        self.kind = initial.kind if isinstance(initial, Value) else VECTOR if isinstance(initial, float) else INT
        self._slot = stack(1, self.kind).raw
        self.set(initial)

    @property
    def raw(self) -> Any:
        return emit().load(self._slot)

    def set(self, value: Any) -> None:
        emit().store(raw(value, self.kind), self._slot)


class Pointer:
    """To floats, or to integers. `+` and `[]` count elements."""

    def __init__(self, address: Any, element: Any = FLOAT) -> None:
        self.raw, self.element = (
            emit().inttoptr(raw(address), element.as_pointer()) if isinstance(address, Value) else address,
            element,
        )

    def __add__(self, count: Any) -> Pointer:
        return Pointer(emit().gep(self.raw, [raw(count)]), self.element)

    def __getitem__(self, index: Any) -> Any:
        return Value(emit().load((self + index).raw))

    def __setitem__(self, index: Any, value: Any) -> None:
        emit().store(raw(value, self.element), (self + index).raw)

    @property
    def address(self) -> Any:
        return Value(emit().ptrtoint(self.raw, INT))


def ints(address: Any) -> Pointer:
    return Pointer(address, INT)


def stack(count: int, element: Any = INT) -> Pointer:
    with emit().goto_entry_block():  # or a loop would take more of the stack on each turn
        return Pointer(emit().alloca(element, count), element)


def read(record: Any, address: Any) -> Any:
    """A NamedTuple of integers, from where Python or `write` put it."""
    fields = ints(address)
    return record(*[fields[i] for i in range(len(record._fields))])


def write(values: Sequence[Any]) -> Any:
    """Put integers on the stack, and give their address."""
    fields = stack(len(values))
    for i, value in enumerate(values):
        fields[i] = value
    return fields.address


def call(address: Any, *arguments: Any) -> None:
    """Call another kernel."""
    emit().call(emit().inttoptr(raw(address), KERNEL.as_pointer()), [raw(x) for x in (*arguments, 0, 0, 0, 0)[:4]])


def intrinsic(name: str, result: Any, *arguments: Any) -> Any:
    module, kind = emit().module, ir.FunctionType(result, [x.type for x in arguments])
    function = module.globals.get(name) or ir.Function(module, kind, name)
    return Value(emit().call(function, arguments))


def select(condition: Any, a: Any, b: Any) -> Any:
    return Value(emit().select(raw(condition, BOOL), *_pair(a, b)[:2]))


def least(a: Any, b: Any) -> Any:
    return select(b < a, b, a)


def most(a: Any, b: Any) -> Any:
    return select(b > a, b, a)


def dot(a: Sequence[Any], b: Sequence[Any]) -> Any:
    return reduce(lambda total, term: total + term, [x * y for x, y in zip(a, b)])


def unravel(index: Any, sizes: Sequence[Any]) -> list[Any]:
    """Coordinates, outermost first, given the sizes of all axes but the outermost."""
    coordinates = []
    for size in reversed(sizes):
        coordinates.append(index % size)
        index = index // size
    return [index, *reversed(coordinates)]


@contextmanager
def when(condition: Any) -> Iterator[None]:
    with emit().if_then(condition.raw):
        yield


@contextmanager
def repeat(condition: Callable[[], Any]) -> Iterator[None]:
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


def loop(start: Any, stop: Any = None, step: Any = 1) -> Iterator[Any]:
    """Like `range`, with a positive step."""
    start, stop = (0, start) if stop is None else (start, stop)
    counter = Variable(start)
    with repeat(lambda: counter < stop):
        yield Value(counter.raw)
        counter.set(counter + step)
