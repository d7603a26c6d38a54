"""Loading, storing and shuffling vectors. A masked-off lane touches no memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from cvdnn_layers.kernels.ir import (
    FLOAT,
    INDICES,
    INT,
    INT32,
    MASK,
    VECTOR,
    Pointer,
    Value,
    emit,
    intrinsic,
    loop,
    raw,
    when,
)
from cvdnn_layers.kernels.target import LANES

_ALIGNMENT = INT32(4)


def splat(x: Any) -> Any:
    """A float or an integer in every lane. Integers become 32-bit."""
    if not isinstance(x, Value):
        return Value(raw(x, VECTOR if isinstance(x, float) else INDICES))
    scalar = emit().trunc(x.raw, INT32) if x.kind == INT else x.raw
    first = emit().insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, INT32(0))
    return Value(emit().shuffle_vector(first, first, INDICES(None)))


def lanes(start: Any = 0) -> Any:
    """start, start + 1, ..."""
    return Value(INDICES(list(range(LANES)))) + splat(start)


def _as_vector(pointer: Pointer) -> Any:
    return emit().bitcast(pointer.raw, ir.VectorType(pointer.element, LANES).as_pointer())


def load(pointer: Pointer, mask: Any = None, fill: float = 0.0) -> Any:
    if mask is None:
        return Value(emit().load(_as_vector(pointer), align=4))
    return intrinsic(
        f"llvm.masked.load.v{LANES}f32.p0", VECTOR, _as_vector(pointer), _ALIGNMENT, mask.raw, raw(fill, VECTOR)
    )


def store(pointer: Pointer, value: Any, mask: Any = None) -> None:
    if mask is None:
        emit().store(value.raw, _as_vector(pointer), align=4)
    else:
        intrinsic(
            f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value.raw, _as_vector(pointer), _ALIGNMENT, mask.raw
        )


def _addresses(pointer: Pointer, indices: Any) -> Any:
    wide = ir.VectorType(INT, LANES)
    first = emit().insert_element(wide(ir.Undefined), pointer.address.raw, INT32(0))
    offsets = emit().mul(emit().sext(indices.raw, wide), raw(4, wide))
    total = emit().add(emit().shuffle_vector(first, first, INDICES(None)), offsets)
    return emit().inttoptr(total, ir.VectorType(FLOAT.as_pointer(), LANES))


def gather(pointer: Pointer, indices: Any, mask: Any = None, fill: float = 0.0) -> Any:
    arguments = _addresses(pointer, indices), _ALIGNMENT, raw(1 if mask is None else mask, MASK), raw(fill, VECTOR)
    return intrinsic(f"llvm.masked.gather.v{LANES}f32.v{LANES}p0", VECTOR, *arguments)


def scatter(pointer: Pointer, indices: Any, value: Any, mask: Any = None) -> None:
    arguments = value.raw, _addresses(pointer, indices), _ALIGNMENT, raw(1 if mask is None else mask, MASK)
    intrinsic(f"llvm.masked.scatter.v{LANES}f32.v{LANES}p0", ir.VoidType(), *arguments)


def prefetch(pointer: Pointer, write: bool = False) -> None:
    intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer.raw, INT32(int(write)), INT32(3), INT32(1))


def span(count: Any) -> Iterator[tuple[Any, Any]]:
    """The offset and mask of each vector in `count` elements. The body is emitted twice: unmasked, and for the tail."""
    whole = count & -LANES
    for x in loop(0, whole, LANES):
        yield x, None
    with when(whole < count):
        yield whole, lanes() < splat(count - whole)


def pick(vectors: Sequence[Any], indices: Sequence[int | None]) -> Any:
    """Lane i is element `indices[i]` of the vectors laid end to end. None leaves a lane open."""
    used = sorted({i // LANES for i in indices if i is not None}) or [0]
    halves = used[: (len(used) + 1) // 2], used[(len(used) + 1) // 2 :] or used
    if len(used) <= 2:
        sources = [vectors[half[0]] for half in halves]
        order = [i if i is None else i % LANES + LANES * used.index(i // LANES) for i in indices]
    else:
        sources = [
            pick(vectors, [i if i is not None and i // LANES in half else None for i in indices]) for half in halves
        ]
        order = [i if i is None else lane + LANES * (i // LANES in halves[1]) for lane, i in enumerate(indices)]
    return Value(emit().shuffle_vector(sources[0].raw, sources[1].raw, INDICES([i or 0 for i in order])))


def permute(vector: Any, indices: Any) -> Any:
    """`pick` from one vector, by indices known only at run time. LLVM makes one instruction of this."""
    result, source, order = VECTOR(ir.Undefined), vector.raw, indices.raw
    for lane in map(INT32, range(LANES)):
        result = emit().insert_element(
            result, emit().extract_element(source, emit().extract_element(order, lane)), lane
        )
    return Value(result)


def interleave(vectors: Sequence[Any], run: int = 1) -> list[Any]:
    """The elements of `vectors` taken in turn, `run` at a time. Lanes beyond a whole number of runs are dropped."""
    count = len(vectors)
    if count > 2 and count % 2 == 0 and run == 1:  # one shuffle per vector and halving
        return [part for pair in zip(interleave(vectors[0::2]), interleave(vectors[1::2])) for part in interleave(pair)]
    order = [
        v * LANES + start + i for start in range(0, LANES - run + 1, run) for v in range(count) for i in range(run)
    ]
    return [pick(vectors, (order[i : i + LANES] + [None] * LANES)[:LANES]) for i in range(0, len(order), LANES)]


def deinterleave(vectors: Sequence[Any], step: int, count: int, run: int = 1) -> list[Any]:
    """The inverse of interleaving `step` vectors. Results beyond `step` start that much further on."""
    if step > 2 and step % 2 == 0 and run == 1 and count <= 2 * step and step <= LANES:
        pairs = [deinterleave(vectors[i : i + 2], 2, 2) for i in range(0, step, 2)]
        halves = [deinterleave([pair[odd] for pair in pairs], step // 2, step // 2) for odd in (0, 1)]
        found = [halves[e % 2][e // 2] for e in range(step)]
        later = [pick([found[e], vectors[step]], [*range(1, LANES), LANES + e]) for e in range(max(count - step, 0))]
        return (found + later)[:count]
    used = LANES // run * run
    firsts = [lane // run * step * run + lane % run for lane in range(used)]
    return [pick(vectors, [i + e * run for i in firsts] + [None] * (LANES - used)) for e in range(count)]


MOST_SHUFFLED_STEP = 4


def row_reader(start: Any, step: Any, width: Any, fill: float = 0.0) -> Callable[[Pointer], Any]:
    """What loads elements start, start + step, ... from any row of `width`, with `fill` outside it."""
    if isinstance(step, Value):
        positions = lanes() * splat(step) + splat(start)
        inside = positions.within(splat(width))
        return lambda row: gather(row, positions, inside, fill)
    masks = {i: (lanes(start) + i).within(splat(width)) for i in range(0, step * LANES, LANES)}
    return lambda row: deinterleave([load(row + (start + i), mask, fill) for i, mask in masks.items()], step, 1)[0]


def across(vector: Any, combine: Any) -> Any:
    """All lanes combined, in every lane."""
    for bit in range(LANES.bit_length() - 1):
        vector = combine(vector, pick([vector], [lane ^ (1 << bit) for lane in range(LANES)]))
    return vector
