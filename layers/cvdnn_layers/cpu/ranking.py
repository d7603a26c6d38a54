"""TopK. Every element becomes an int64 key, and the lowest keys win.

A bar that k keys are known to reach lets vectors reject most of the others. For a small k it is the worst candidate so
far. For a large one it comes from a first pass, which finds the best key in each of many groups.
"""

import math
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.copy import transposing
from cvdnn_layers.cpu.launch import RowTasks, cut_rows, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.scalar_tasks import bounds
from cvdnn_layers.cpu.tensors import TensorField, Way, step, temporary
from cvdnn_layers.jit.scalar import scalar, view
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.reduction import TopK
from cvdnn_layers.symbolic import min_of, opaque

BLOCK = 64  # elements that are rejected together
MAX_INSERTED = 16  # up to this k, the candidates are kept in order all along
MAX_COUNTED = 512  # up to this k, counting the better keys is quicker than merging
_WORST = 2**63 - 1
_BEST = -(2**63)


class Order(NamedTuple):
    """How the bits of a type are ranked."""

    bits: np.dtype  # the integer type that they are read as
    infinity: int  # its bits, or 0 if the type is an integer
    magnitude: int  # a float's bits but the sign
    flipped: int  # bits to invert in each key

    @classmethod
    def of(cls, dtype: np.dtype, largest: bool) -> "Order":
        signed = np.dtype(f"i{dtype.itemsize}")
        flipped = -1 if largest else 0
        if dtype == np.uint64:
            return cls(signed, 0, 0, flipped ^ _BEST)
        if dtype.kind in "iu":
            return cls(dtype, 0, 0, flipped)
        if dtype.kind != "f" and dtype.name != "bfloat16":
            raise Declined(f"its kernel takes no {dtype}")
        return cls(signed, np.array(np.inf, dtype).view(signed).item(), int(np.iinfo(signed).max), flipped)


@scalar
def key_of(bits: int, order: Order) -> int:
    """The two zeros are equal, and a NaN comes last in either direction."""
    if not order.infinity:
        return bits ^ order.flipped
    size = bits & order.magnitude
    key = (-size if bits < 0 else size) ^ order.flipped
    return _WORST if size > order.infinity else key


@scalar
def _write_keys(elements: Array, keys: Array, order: Order) -> int:
    """Returns the lowest."""
    lowest = _WORST
    for i in range(len(elements)):
        key = key_of(elements[i], order)
        keys[i] = key
        lowest = min(lowest, key)
    return lowest


@scalar
def _count_up_to(keys: Array, bar: int) -> int:
    count = 0
    for i in range(len(keys)):
        count += 1 if keys[i] <= bar else 0
    return count


@scalar
def _bar_for(keys: Array, k: int) -> tuple[int, int]:
    """A bar that the best k keys reach, and others only by a tie; and how many keys are below it.

    Bisection finds it. Unlike a quickselect that runs on vectors, and has no bad case.
    """
    low, high = _WORST, _BEST
    for i in range(len(keys)):
        low = min(low, keys[i])
        high = max(high, keys[i])
    below = 0  # keys under `low`
    while low < high:
        middle = (low & high) + ((low ^ high) >> 1)  # the sum could overflow
        count = _count_up_to(keys, middle)
        if count < k:
            low = middle + 1
            below = count
        else:
            high = middle
        if count == k:
            below = _count_up_to(keys, middle - 1) if middle > low else below
            break
    return high, below


@scalar
def _keep_best(keys: Array, places: Array, k: int) -> int:
    """Move the best k to the front, in the order that they have. Returns their bar."""
    bar, below = _bar_for(keys, k)
    ties = k - below
    kept = 0
    for i in range(len(keys)):
        key = keys[i]
        keys[kept] = key
        places[kept] = places[i]
        is_tie = (key == bar) & (ties > 0)
        ties -= is_tie
        kept += (key < bar) | is_tie
    return bar


@scalar
def _counted_places(keys: Array, places: Array, ties: Array, in_order: Array) -> Array:
    """Each goes behind the better keys, and behind the equal ones that came before it."""
    ties[: len(keys)] = 0
    for i in range(len(keys)):
        key = keys[i]
        better = 0
        for j in range(len(keys)):
            better += 1 if keys[j] < key else 0
        in_order[better + ties[better]] = places[i]
        ties[better] += 1
    return in_order


@scalar
def _sorted_places(keys: Array, places: Array, spare_keys: Array, spare_places: Array, count: int) -> Array:
    """A merge sort, which keeps equal keys in order."""
    run = 1
    while run < count:
        for start in range(0, count, 2 * run):
            middle = min(start + run, count)
            stop = min(start + 2 * run, count)
            left, right = start, middle
            for target in range(start, stop):
                takes_right = (left == middle) | (right < stop) & (keys[min(right, stop - 1)] < keys[left])
                source = right if takes_right else left
                spare_keys[target] = keys[source]
                spare_places[target] = places[source]
                right += takes_right
                left += 1 - takes_right
        keys, spare_keys = spare_keys, keys
        places, spare_places = spare_places, places
        run *= 2
    return places


@scalar
def _find_group_bests(row: Array, bests: Array, order: Order) -> None:
    """Element i belongs to group i % len(bests)."""
    bests[:] = _WORST
    for start in range(0, len(row), len(bests)):
        part = row[start : start + len(bests)]
        for i in range(len(part)):
            bests[i] = min(bests[i], key_of(part[i], order))


@scalar
def _best_of_many(row: Array, k: int, groups: int, lists: Array, order: Order) -> Array:
    """Only the best k groups are read again: for 300 of 24,000, that is 300 of 2,683 groups, with 9 elements each.

    Candidates pile up, and are cut down to k whenever their list is full.
    """
    keys = lists[0]
    places = lists[1]
    bests = lists[2][:groups]
    chosen = lists[3]
    _find_group_bests(row, bests, order)
    bar, _ = _bar_for(bests, k)
    chosen_count = 0
    for group in range(groups):
        chosen[chosen_count] = group
        chosen_count += bests[group] <= bar
    count = 0
    for start in range(0, len(row), groups):
        for i in range(chosen_count):
            place = start + chosen[i]
            if place >= len(row):
                break
            key = key_of(row[place], order)
            keys[count] = key
            places[count] = place
            count += key <= bar
        if count > 2 * k:
            bar = _keep_best(keys[:count], places, k)
            count = k
    if count > k:
        _keep_best(keys[:count], places, k)
    if k <= MAX_COUNTED:
        return _counted_places(keys[:k], places, lists[2], lists[3])
    return _sorted_places(keys, places, lists[2], lists[3], k)


@scalar
def _best_of_few(row: Array, k: int, lists: Array, order: Order) -> Array:
    """Each candidate is inserted where it belongs."""
    keys = lists[0]
    places = lists[1]
    block_keys = lists[2]
    count = 0
    bar = _WORST
    for start in range(0, len(row), BLOCK):
        block = row[start : start + BLOCK]
        if _write_keys(block, block_keys, order) >= bar and count == k:
            continue
        for i in range(len(block)):
            key = block_keys[i]
            if key >= bar and count == k:
                continue
            count = min(count + 1, k)
            slot = count - 1
            while slot > 0 and keys[slot - 1] > key:
                keys[slot] = keys[slot - 1]
                places[slot] = places[slot - 1]
                slot -= 1
            keys[slot] = key
            places[slot] = start + i
            bar = keys[count - 1]
    return places


class TopKArgs(NamedTuple):
    tasks: RowTasks  # of whole rows
    length: int
    k: int
    groups: int
    capacity: int  # of each of four lists in scratch


class TopKTensors(NamedTuple):
    x: TensorField
    values: TensorField
    indices: TensorField


class TopKVariant(NamedTuple):
    order: Order
    few: bool


@scalar
def top_k(p: TopKArgs, tensors: TopKTensors, task: int, scratch: int, variant: TopKVariant) -> None:
    x = view(tensors.x, variant.order.bits, (p.tasks.rows, p.length))
    values = view(tensors.values, variant.order.bits, (p.tasks.rows, p.k))
    indices = view(tensors.indices, np.int64, (p.tasks.rows, p.k))
    lists = view(scratch, np.int64, (4, p.capacity))
    first, stop, _, _ = bounds(p.tasks, task)
    for row in range(first, stop):
        if variant.few:
            places = _best_of_few(x[row], p.k, lists, variant.order)
        else:
            places = _best_of_many(x[row], p.k, p.groups, lists, variant.order)
        for i in range(p.k):
            indices[row, i] = places[i]
            values[row, i] = x[row, places[i]]


@opaque
def _groups_for(length: int, k: int) -> int:
    """There are then as many groups as elements that are read again."""
    return math.isqrt(length * k)


@lowers(TopK, dtypes=None)
def lower_top_k(work: Work[TopK]) -> Way:
    x = work.input()
    axis = work.layer.axis % x.rank
    outer = math.prod(x.shape[:axis])
    inner = math.prod(x.shape[axis + 1 :])
    length = x.shape[axis]
    k = work.output.shape[axis]
    groups = _groups_for(length, k)
    capacity = min_of(2 * k + groups, length) + BLOCK
    tasks = cut_rows(outer * inner, 1, length // 2 + 100 * k)
    variant = TopKVariant(Order.of(x.dtype, bool(work.layer.largest)), few=bool(k <= MAX_INSERTED))
    arguments = TopKArgs(tasks, length, k, groups, capacity)
    kernel = launch(top_k, variant, arguments, tasks.total, tasks.cycles, 8 * capacity)
    values = work.output
    indices = work.optional_output(1) or temporary(values.shape, np.dtype(np.int64))
    if inner == 1:
        return Way("top k", [step(kernel, TopKTensors(x, values, indices))])
    rows = temporary((outer, inner, length), x.dtype)
    best = [temporary((outer, inner, k), y.dtype) for y in (values, indices)]
    steps = [transposing(x.reshaped((outer, length, inner)), rows), step(kernel, TopKTensors(rows, *best))]
    return Way("top k", [*steps, *map(transposing, best, work.outputs)])
