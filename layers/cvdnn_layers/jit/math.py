"""Expressions (see expression.py) as vector code, with the functions that they need."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

from cvdnn_layers.expression import Expression
from cvdnn_layers.jit import ir
from cvdnn_layers.jit.ir import DOUBLES, INDICES, VECTOR, Value, Variable, intrinsic, max_, min_, select, stack
from cvdnn_layers.jit.storage import STORAGES, Storage
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import load, splat, store


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Within, x86 takes a float below 1.2e-38 for 0. Else each costs Intel's cores a hundred cycles, and a tenth of
    the weights of PP-OCR's published detector are such."""
    if not TARGET.is_x86:
        yield
        return
    before = stack(1, ir.INT32)
    control = stack(1, ir.INT32)
    intrinsic("llvm.x86.sse.stmxcsr", ir.VOID, before.raw)
    control[0] = before[0] | _FLUSH_BITS
    intrinsic("llvm.x86.sse.ldmxcsr", ir.VOID, control.raw)
    yield
    intrinsic("llvm.x86.sse.ldmxcsr", ir.VOID, before.raw)


def builtin(name: str, x: Value, *others: Value) -> Value:
    return intrinsic(f"llvm.{name}.v{LANES}{x.kind.element.intrinsic_name}", x.kind, *[y.raw for y in (x, *others)])


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Highest power first."""
    return reduce(lambda total, c: total * x + c, coefficients[2:], x * coefficients[0] + coefficients[1])


# Minimax fits for relative error, highest power first. In float32 each stays within 4e-7 of its function.
_EXP = (0.0013814559, 0.008368736, 0.04166839, 0.16666521, 0.49999994, 1.0, 1.0)  # for |x| <= ln(2) / 2
_TANH = (
    (1.3354735e-08, 2.0609143e-05, 0.003495592, 0.1338103, 1.0),
    (7.77659e-07, 0.0003285641, 0.025876997, 0.46714345, 1.0),
)
_ERF = (
    (1.9867848e-06, 0.00028456608, 0.0038833437, 0.053101745, 0.19354503, 1.1283791),
    (3.742021e-05, 0.0011855714, 0.01520725, 0.11534999, 0.50485736, 1.0),
)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_SQRT_HALF_BITS = 0x3F3504F3
_FLUSH_BITS = 0x8040  # of MXCSR: for results, and for operands
_PI_PARTS = [float.fromhex(part) for part in ("0x1.921fb4p1", "0x1.4442d0p-23", "0x1.846988p-47")]  # each a float32
_LOG2_HIGH = 0.693359375  # so few bits that its multiples are exact


def _exp_parts(x: Value) -> tuple[Value, Value, Value]:
    """A factor near 1, and a power of 2 as an integer and as a float."""
    shifted = x * math.log2(math.e) + _ROUNDER
    n = shifted - _ROUNDER
    power = shifted.cast("bitcast", INDICES) - splat(_ROUNDER).cast("bitcast", INDICES)
    return _polynomial(x - n * _LOG2_HIGH - n * (math.log(2) - _LOG2_HIGH), _EXP), power, n


def _scalef(factor: Value, power: Value) -> Value:
    """AVX-512 scales by a power of 2 in one instruction."""
    every_lane, as_rounding_is_set = ir.LANE_BITS(-1), ir.INT32(4)
    operands = factor.raw, power.raw, factor.raw, every_lane, as_rounding_is_set
    return intrinsic("llvm.x86.avx512.mask.scalef.ps.512", VECTOR, *operands)


def _two_to_the(power: Value) -> Value:
    """-127 gives 0, and 128 infinity."""
    return ((power + 127) << 23).cast("bitcast", VECTOR)


def exp(x: Value) -> Value:
    return _bounded_exp(min_(max_(x, -110.0), 100.0))


def _bounded_exp(x: Value) -> Value:
    factor, power, n = _exp_parts(x)
    return _scalef(factor, n) if TARGET.has("avx512f") else _scaled(factor, power)


def normal_exp(x: Value) -> Value:
    """Quicker, for x up to 89. It is 0 below e**-87.7, and infinite above e**88.4."""
    factor, power, _ = _exp_parts(max_(x, -88.0))
    return factor * _two_to_the(power)


def _scaled(result: Value, power: Value) -> Value:
    """By a power of 2. In two factors, overflow and underflow come about by themselves."""
    return result * _two_to_the(power >> 1) * _two_to_the(power - (power >> 1))


def sigmoid(x: Value) -> Value:
    # It is 1 long before 80, and the exponential would soon be a slow denormal.
    return 1.0 / (1.0 + _bounded_exp(min_(max_(-x, -80.0), 100.0)))


def _saturating(above: Sequence[float], below: Sequence[float], limit: float, x: Value) -> Value:
    """An odd function that has reached 1 at `limit`: x times a rational function of its square."""
    size = builtin("fabs", x)
    square = x * x
    ratio = min_(size * _polynomial(square, above) / _polynomial(square, below), 1.0)
    return builtin("copysign", select(size > limit, 1.0, ratio), x)


tanh = partial(_saturating, *_TANH, 9.0)


def log(x: Value, kind: ir.Kind = VECTOR, terms: int = 5) -> Value:
    """x is m * 2**e with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1))."""
    tiny = x < 2.0**-126
    bits = select(tiny, x * 2.0**23, x).cast("bitcast", INDICES) - _SQRT_HALF_BITS
    e = ((bits >> 23) - select(tiny, splat(23), 0)).cast("sitofp", kind)
    m = ((bits & 0x7FFFFF) + _SQRT_HALF_BITS).cast("bitcast", VECTOR).cast("fpext", kind)
    s = (m - 1) / (m + 1)
    nan = Value(ir.raw(math.nan, kind))
    result = e * math.log(2) + s * _polynomial(s * s, [2 / (2 * i + 1) for i in reversed(range(terms))])
    return select(x > 0, select(x < math.inf, result, math.inf), select(x == 0, -math.inf, nan))


def power(x: Value, y: Value) -> Value:
    """In doubles, so that 2 ** 3 is 8 and a large result is as exact as a small one."""
    size = builtin("fabs", x)
    whole = builtin("floor", y) == y
    t = min_(max_(y.cast("fpext", DOUBLES) * log(size, DOUBLES, 7), -110), 100)
    n = builtin("rint", t * math.log2(math.e))
    result = _polynomial(t - n * math.log(2), [1 / math.factorial(i) for i in reversed(range(10))])
    result = _scaled(result.cast("fptrunc", VECTOR), n.cast("fptosi", INDICES))
    result = select(whole & (builtin("floor", y * 0.5) != y * 0.5), builtin("copysign", result, x), result)
    undefined = (t != t) | (x < 0) & (size < math.inf) & (builtin("floor", y) != y)
    is_one = (y == 0) | (x == 1) | (size == 1) & (builtin("fabs", y) == math.inf)
    return select(is_one, 1, select(undefined, math.nan, result))


def _sine(name: str, quarter_turns: int, x: Value) -> Value:
    """sin(x + quarter_turns * pi / 2). Vocoders' phases grow without end, so whole half turns are taken off with exact
    products: an FMA's, or else those of doubles."""
    r = x.cast("fpext", VECTOR if TARGET.has("fma") or not TARGET.is_x86 else DOUBLES)
    n = builtin("rint", r * (1 / math.pi) + quarter_turns / 2)
    turns = n - quarter_turns / 2
    for part in _PI_PARTS:
        r = builtin("fmuladd", turns, splat(-part).cast("fpext", r.kind), r)
    r = r.cast("fptrunc", VECTOR)
    value = r * _polynomial(r * r, [(-1) ** i / math.factorial(2 * i + 1) for i in reversed(range(7))])
    odd = min_(max_(n, -(2**30)), 2**30).cast("fptosi", INDICES) << 31
    result = Variable((value.cast("bitcast", INDICES) ^ odd).cast("bitcast", VECTOR))
    huge = builtin("fabs", x) > 2.0**22
    with ir.when(huge.cast("bitcast", ir.LANE_BITS) != 0, likely=False):
        values = stack(LANES, ir.FLOAT)
        store(values, x)
        for i in ir.loop(LANES):
            values[i] = intrinsic(f"llvm.{name}.f32", ir.FLOAT, values[i].raw)  # the C library's
        result.set(select(huge, load(values), result))
    return result.get()


def atan(x: Value) -> Value:
    """Taylor's series, about 0, 1 or infinity."""
    size = builtin("fabs", x)
    far = size > math.tan(3 * math.pi / 8)
    middle = size > math.tan(math.pi / 8)
    t = select(far, -1.0, select(middle, size - 1, size)) / select(far, size, select(middle, size + 1, 1))
    start = select(far, math.pi / 2, select(middle, math.pi / 4, splat(0.0)))
    return builtin("copysign", start + t * _polynomial(t * t, [(-1) ** i / (2 * i + 1) for i in reversed(range(9))]), x)


def _as_type(storage: Storage, x: Value) -> Value:
    return storage.widen(storage.narrow(x))


def maximum(a: Value, b: Value) -> Value:
    return select(b != b, b, max_(a, b))


def minimum(a: Value, b: Value) -> Value:
    return select(b != b, b, min_(a, b))


_PRIMITIVES: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg", "lt")},
    **{name: partial(builtin, name) for name in ("sqrt", "floor", "ceil", "rint")},
    **{function.__name__: function for function in (exp, log, sigmoid, power, atan, maximum, minimum)},
    **{f"as_{name}": partial(_as_type, storage) for name, storage in STORAGES.items()},
    "equal": operator.eq,
    "sin": partial(_sine, "sin", 0),
    "cos": partial(_sine, "cos", 1),
    "abs": partial(builtin, "fabs"),
    "tanh": tanh,
    "erf": partial(_saturating, *_ERF, 4.0),
    "where": select,
    # An exact sum travels as the bits of an int32.
    "to_bits": lambda x: x.cast("fptosi", INDICES).cast("bitcast", VECTOR),
    "from_bits": lambda *xs: reduce(operator.add, [x.cast("bitcast", INDICES) for x in xs]).cast("sitofp", VECTOR),
}


def evaluate(expression: Expression, inputs: Sequence[Value]) -> Value:
    values: list[Value] = []
    for primitive, *operands in expression:
        if primitive == "input":
            values.append(inputs[operands[0]])
        elif primitive == "constant":
            values.append(splat(float(operands[0])))
        else:
            values.append(_PRIMITIVES[primitive](*[values[i] for i in operands]))
    return values[-1]
