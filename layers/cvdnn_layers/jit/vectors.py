"""Loading, storing and shuffling vectors. A masked-off lane touches none of the array.

Where a CPU has no masked instruction, LLVM branches for each lane. So there, one branch takes a whole vector plainly,
and the rest go lane by lane without a branch: those that are off are diverted to a spare word of the stack.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from llvmlite import ir as llvm

from cvdnn_layers.jit import ir
from cvdnn_layers.jit.ir import INDICES, INT32, Int, Number, Pointer, Value, emit, intrinsic, raw, select, when
from cvdnn_layers.jit.storage import STORAGES
from cvdnn_layers.jit.target import LANES, TARGET

LINE = 16  # floats in a cache line
MAX_SHUFFLED_STEP = 4  # a longer step between a row's elements takes a gather
Mask = Value | None  # None stands for all lanes


@cache
def _order(indices: tuple[int, ...]) -> llvm.Constant:
    return INDICES(list(indices))


def broadcast(x: Value) -> Value:
    """A scalar of any kind in every lane."""
    first = emit().insert_element(llvm.VectorType(x.kind, LANES)(llvm.Undefined), x.raw, INT32(0))
    return Value(emit().shuffle_vector(first, first, INDICES(None)))


def splat(x: Number) -> Value:
    """A number in every lane, as a float32 or an int32."""
    if not isinstance(x, Value):
        return Value(raw(x, ir.VECTOR if isinstance(x, float) else INDICES))
    if x.kind == ir.INT:
        return broadcast(x.cast("trunc", INT32))
    return broadcast(x.cast("fptrunc", ir.FLOAT) if x.kind == ir.DOUBLE else x)


def lanes(start: Int = 0) -> Value:
    """start, start + 1, ..."""
    return Value(_order(tuple(range(LANES)))) + splat(start)


class _RunMask(Value):
    """A mask for which scalars tell whether all lanes are on. That is cheaper than asking the lanes."""

    def __init__(self, mask: Value, whole: Value) -> None:
        super().__init__(mask.raw)
        self.whole = whole


def first_lanes(count: Int) -> Value:
    return _RunMask(lanes() < splat(count), Value(raw(count)) >= LANES)


def lanes_within(start: Int, width: Int) -> Value:
    """Those of start, start + 1, ... that lie in a row of `width`."""
    first = Value(raw(start))
    return _RunMask(lanes(start).within(splat(width)), (first >= 0) & (first + LANES <= width))


def _is_whole(mask: Value) -> Value:
    return mask.whole if isinstance(mask, _RunMask) else mask.cast("bitcast", ir.LANE_BITS) == -1


def lane(vector: Value, index: Int = 0) -> Value:
    return Value(emit().extract_element(vector.raw, raw(index)))


def _kind(pointer: Pointer) -> llvm.Type:
    return llvm.VectorType(pointer.element, LANES)


def _as_vector(pointer: Pointer) -> llvm.Value:
    return emit().bitcast(pointer.raw, _kind(pointer).as_pointer())


def _bytes(pointer: Pointer) -> int:
    return getattr(pointer.element, "width", 32) // 8


def _widened(pointer: Pointer, x: Value) -> Value:
    return STORAGES[pointer.dtype].widen(x) if pointer.dtype else x


def _narrowed(pointer: Pointer, x: Value) -> Value:
    return STORAGES[pointer.dtype].narrow(x) if pointer.dtype else x


def _masked_name(operation: str, pointer: Pointer) -> str:
    addresses = f"v{LANES}p0" if operation in ("gather", "scatter") else "p0"
    return f"llvm.masked.{operation}.v{LANES}{pointer.element.intrinsic_name}.{addresses}"


def _masked_read(operation: str, pointer: Pointer, where: llvm.Value, mask: Value, fill: Number) -> Value:
    kind = _kind(pointer)
    plain = pointer.element == ir.FLOAT
    name = _masked_name(operation, pointer)
    loaded = intrinsic(name, kind, where, INT32(_bytes(pointer)), mask.raw, raw(fill if plain else 0, kind))
    return loaded if plain else select(mask, _widened(pointer, loaded), fill)


def _masked_write(operation: str, pointer: Pointer, where: llvm.Value, mask: Value, value: Value) -> None:
    name = _masked_name(operation, pointer)
    intrinsic(name, ir.VOID, _narrowed(pointer, value).raw, where, INT32(_bytes(pointer)), mask.raw)


def load(pointer: Pointer, mask: Mask = None, fill: Number = 0) -> Value:
    if mask is None:
        return _widened(pointer, Value(emit().load(_as_vector(pointer), align=_bytes(pointer))))
    if TARGET.masks_runs(_bytes(pointer)):
        return _masked_read("load", pointer, _as_vector(pointer), mask, fill)
    loaded = ir.Variable(_widened(pointer, Value(_kind(pointer)(None))))
    for whole in ir.either(_is_whole(mask), likely=True):
        loaded.set(load(pointer) if whole else gather(pointer, lanes(), mask, fill))
    return loaded.get()


def load_splat(pointer: Pointer) -> Value:
    return _widened(pointer, broadcast(pointer[0]))


def scalars_at(pointer: Pointer, offsets: Sequence[Int]) -> Iterator[Value]:
    """The floats at these offsets, to multiply vectors by. Arm multiplies by a lane, so one load serves neighbours."""
    for first in range(0, len(offsets), LANES):
        group = offsets[first : first + LANES]
        if TARGET.is_arm and isinstance(group[0], int) and list(group) == list(range(group[0], group[0] + LANES)):
            vector = load(pointer + group[0])
            yield from (lane(pick([vector], [i] * LANES)) for i in range(LANES))
        else:
            yield from (pointer[offset] for offset in group)


def store(pointer: Pointer, value: Value, mask: Mask = None) -> None:
    if mask is None:
        emit().store(_narrowed(pointer, value).raw, _as_vector(pointer), align=_bytes(pointer))
    elif TARGET.has("avx512f"):
        _masked_write("store", pointer, _as_vector(pointer), mask, value)
    else:  # AVX2 has a masked store, but on AMD it is many times slower than a plain one
        for whole in ir.either(_is_whole(mask), likely=True):
            if whole:
                store(pointer, value)
            elif TARGET.masks_runs(_bytes(pointer)):
                _masked_write("store", pointer, _as_vector(pointer), mask, value)
            else:
                scatter(pointer, lanes(), value, mask)


def store_first(pointer: Pointer, value: Value) -> None:
    """Lane 0 alone. Given a constant mask of one lane, LLVM would store a byte as four."""
    pointer[0] = lane(_narrowed(pointer, value))


def _scattered(pointer: Pointer, indices: Value, mask: Mask) -> tuple[llvm.Value, Value]:
    """The lanes' addresses, and what is left of the mask for the instruction to apply."""
    total = broadcast(pointer.address) + indices.cast("sext", llvm.VectorType(ir.INT, LANES)) * _bytes(pointer)
    if mask is not None and not TARGET.masks_gathers(_bytes(pointer)):
        total = select(mask, total, broadcast(ir.stack(1).address))
        mask = None
    addresses = emit().inttoptr(total.raw, llvm.VectorType(pointer.element.as_pointer(), LANES))
    return addresses, Value(raw(1, ir.MASK)) if mask is None else mask


def gather(pointer: Pointer, indices: Value, mask: Mask = None, fill: Number = 0) -> Value:
    addresses, applied = _scattered(pointer, indices, mask)
    gathered = _masked_read("gather", pointer, addresses, applied, fill)
    return gathered if mask is None or mask is applied else select(mask, gathered, fill)


def scatter(pointer: Pointer, indices: Value, value: Value, mask: Mask = None) -> None:
    _masked_write("scatter", pointer, *_scattered(pointer, indices, mask), value)


def prefetch(pointer: Pointer, write: bool = False, level: int = 1) -> None:
    """Into the L1 cache, or only as far as another level."""
    start = emit().bitcast(pointer.raw, ir.FLOAT.as_pointer())
    intrinsic("llvm.prefetch.p0", ir.VOID, start, INT32(int(write)), INT32(4 - level), INT32(1))


def span(count: Int) -> Iterator[tuple[Int, Mask]]:
    """The offset and mask of each vector in `count` elements. The body is emitted twice: unmasked, and for the tail."""
    whole = count & -LANES
    for x in ir.loop(0, whole, LANES):
        yield x, None
    with when(whole < count):
        yield whole, first_lanes(count - whole)


def pick(vectors: Sequence[Value], indices: Sequence[int | None]) -> Value:
    """Lane i is element `indices[i]` of the vectors laid end to end. None leaves a lane open."""
    used = sorted({i // LANES for i in indices if i is not None}) or [0]
    middle = (len(used) + 1) // 2
    halves = used[:middle], used[middle:] or used
    if len(used) <= 2:
        sources = [vectors[half[0]] for half in halves]
        order = [i if i is None else i % LANES + LANES * used.index(i // LANES) for i in indices]
    else:
        parts = [[i if i is not None and i // LANES in half else None for i in indices] for half in halves]
        sources = [pick(vectors, part) for part in parts]
        starts = {vector: LANES * side for side, half in enumerate(halves) for vector in half}
        order = [i if i is None else lane + starts[i // LANES] for lane, i in enumerate(indices)]
    return Value(emit().shuffle_vector(sources[0].raw, sources[1].raw, _order(tuple([i or 0 for i in order]))))


def permute(vector: Value, indices: Value) -> Value:
    """`pick` from one vector, by indices known only at run time. LLVM makes one instruction of this."""
    result = ir.VECTOR(llvm.Undefined)
    source = vector.raw
    order = indices.raw
    for i in map(INT32, range(LANES)):
        result = emit().insert_element(result, emit().extract_element(source, emit().extract_element(order, i)), i)
    return Value(result)


def interleave(vectors: Sequence[Value], run: int = 1) -> list[Value]:
    """The elements of `vectors` taken in turn, `run` at a time. Lanes beyond a whole number of runs are dropped."""
    count = len(vectors)
    if count > 2 and count % 2 == 0 and run == 1:  # one shuffle per vector and halving
        return [part for pair in zip(interleave(vectors[0::2]), interleave(vectors[1::2])) for part in interleave(pair)]
    starts = range(0, LANES - run + 1, run)
    order = [v * LANES + start + i for start in starts for v in range(count) for i in range(run)]
    return [pick(vectors, (order[i : i + LANES] + [None] * LANES)[:LANES]) for i in range(0, len(order), LANES)]


def load_columns(pointer: Pointer, pitch: Int, rows: Int, columns: Int) -> list[Value]:
    """A matrix's corner, as a vector for each column. Lanes beyond its last row repeat that."""
    last = Value(raw(rows)) - 1
    mask = first_lanes(columns)
    return interleave([load(pointer + ir.min_(i, last) * pitch, mask) for i in range(LANES)])


def store_rows(pointer: Pointer, pitch: Int, vectors: Sequence[Value], rows: Int, columns: Int) -> None:
    """As many of the vectors, and of their lanes, as a matrix has rows and columns."""
    for i, vector in enumerate(vectors):
        with when(Value(raw(rows)) > i):
            store(pointer + i * pitch, vector, first_lanes(columns))


def deinterleave(vectors: Sequence[Value], step: int, count: int, run: int = 1) -> list[Value]:
    """The inverse of interleaving `step` vectors. Results beyond `step` start that much further on."""
    if step > 2 and step % 2 == 0 and run == 1 and count <= 2 * step and step <= LANES:
        pairs = [deinterleave(vectors[i : i + 2], 2, 2) for i in range(0, step, 2)]
        halves = [deinterleave([pair[odd] for pair in pairs], step // 2, step // 2) for odd in (0, 1)]
        parted = [halves[e % 2][e // 2] for e in range(step)]
        later = [pick([parted[e], vectors[step]], [*range(1, LANES), LANES + e]) for e in range(max(count - step, 0))]
        return (parted + later)[:count]
    used = LANES // run * run
    firsts = [lane // run * step * run + lane % run for lane in range(used)]
    return [pick(vectors, [i + e * run for i in firsts] + [None] * (LANES - used)) for e in range(count)]


def row_reader(start: Int, step: Int, width: Int, fill: Number = 0) -> Callable[[Pointer], Value]:
    """What loads elements start, start + step, ... from any row of `width`, with `fill` outside it."""
    if isinstance(step, Value):
        positions = lanes() * splat(step) + splat(start)
        inside = positions.within(splat(width))
        return lambda row: gather(row, positions, inside, fill)
    masks = {i: lanes_within(start + i, width) for i in range(0, step * LANES, LANES)}
    return lambda row: deinterleave([load(row + (start + i), mask, fill) for i, mask in masks.items()], step, 1)[0]


def across(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes combined, in every lane."""
    for bit in range(LANES.bit_length() - 1):
        vector = combine(vector, pick([vector], [lane ^ (1 << bit) for lane in range(LANES)]))
    return vector
