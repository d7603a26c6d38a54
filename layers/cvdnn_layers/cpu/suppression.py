"""NonMaxSuppression. A task is one class of one image.

The scores that pass go into a heap, which gives up only as many as are looked at. Each of those meets the kept boxes,
a vector of them at a time. The arithmetic is that of ops/regions.py, in the same order and precision.
"""

from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Array
from cvdnn_layers.cpu.launch import MAX_AXIS, launch
from cvdnn_layers.cpu.ranking import BLOCK, Order, key_of
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.status import Rule, refuse
from cvdnn_layers.cpu.tensors import TensorField, Way, step
from cvdnn_layers.jit.scalar import scalar, view
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.operands import INT64
from cvdnn_layers.ops.suppression import KeptBoxes

_BOX_BITS = 31  # a heap's entry is the score's key, and then the box, which so decides a tie
_Box = tuple[float, float, float, float, float]  # two low sides, two high ones and the area


class SuppressionArgs(NamedTuple):
    images: int
    classes: int
    boxes: int
    centred: int  # this and the rest are 0 or 1
    has_max_boxes: int
    has_max_overlap: int
    has_min_score: int


class SuppressionTensors(NamedTuple):
    boxes: TensorField
    scores: TensorField
    max_boxes: TensorField
    max_overlap: TensorField
    min_score: TensorField
    kept: TensorField
    counts: TensorField


@scalar
def _list_candidates(scores: Array, bar: float, takes_all: bool, heap: Array, order: Order) -> int:
    """Returns how many there are. A NaN is never one."""
    bits = scores.view(np.int32)
    count = 0
    for start in range(0, len(scores), BLOCK):
        block = scores[start : start + BLOCK]
        passing = np.int32(0)
        last = np.int32(0)
        for i in range(len(block)):
            passes = (block[i] > bar) | takes_all & (block[i] == bar)
            passing = np.int32(passing + passes)
            last = max(last, np.int32(i if passes else 0))
        if passing == 1:  # the usual case among few candidates, in which vectors have found it already
            heap[count] = start + last
            count += 1
        elif passing:
            for i in range(last + 1):
                heap[count] = start + i
                count += (block[i] > bar) | takes_all & (block[i] == bar)
    for i in range(count):
        heap[i] |= key_of(bits[heap[i]], order) << _BOX_BITS
    return count


@scalar
def _sift_down(heap: Array, count: int, slot: int, entry: int) -> None:
    while 2 * slot + 1 < count:
        child = 2 * slot + 1
        child += heap[min(child + 1, count - 1)] < heap[child]
        if entry <= heap[child]:
            break
        heap[slot] = heap[child]
        slot = child
    heap[slot] = entry


@scalar
def _sides(box: Array, centred: int) -> _Box:
    y1, x1, y2, x2 = box[0], box[1], box[2], box[3]
    if centred:
        half = np.float32(0.5)
        y1, y2 = y1 - y2 * half, y1 + y2 * half
        x1, x2 = x1 - x2 * half, x1 + x2 * half
    top, bottom = np.minimum(y1, y2), np.maximum(y1, y2)
    left, right = np.minimum(x1, x2), np.maximum(x1, x2)
    return top, left, bottom, right, (bottom - top) * (right - left)


@scalar
def _shared(low: float, high: float, other_low: float, other_high: float) -> float:
    length = (high if high < other_high else other_high) - (low if low > other_low else other_low)
    return length if length > 0 else np.float32(0)  # type: ignore[return-value]


@scalar
def _is_suppressed(box: _Box, blocks: Array, count: int, max_overlap: float) -> bool:
    """`blocks` is (blocks, 5, BLOCK). The last is filled up with NaN, which overlaps nothing."""
    top, left, bottom, right, area = box
    for index in range((count + BLOCK - 1) // BLOCK):
        kept = blocks[index]
        overlaps = False
        for i in range(BLOCK):
            shared = _shared(top, bottom, kept[0, i], kept[2, i]) * _shared(left, right, kept[1, i], kept[3, i])
            overlaps |= shared / (area + kept[4, i] - shared) > max_overlap
        if overlaps:
            return True
    return False


@scalar
def suppress(p: SuppressionArgs, tensors: SuppressionTensors, task: int, scratch: int, variant: Order) -> None:
    max_boxes = view(tensors.max_boxes, np.int64, 1)[0] if p.has_max_boxes else 0
    max_overlap = view(tensors.max_overlap, np.float32, 1)[0] if p.has_max_overlap else np.float32(0)
    min_score = view(tensors.min_score, np.float32, 1)[0] if p.has_min_score else np.float32(-np.inf)
    if not 0 <= max_overlap <= 1:
        refuse(scratch, Rule.OVERLAP, 0, 1)
        return
    lists = p.images * p.classes
    boxes = view(tensors.boxes, np.float32, (p.images, p.boxes, 4))[task // p.classes]
    scores = view(tensors.scores, np.float32, (lists, p.boxes))[task]
    kept = view(tensors.kept, np.int32, (lists, p.boxes))[task]
    blocks = view(scratch, np.float32, (p.boxes // BLOCK + 1, 5, BLOCK))
    heap = view(scratch + 4 * blocks.size, np.int64, p.boxes)

    waiting = _list_candidates(scores, min_score, not p.has_min_score, heap, variant)
    for slot in range(waiting // 2 - 1, -1, -1):
        _sift_down(heap, waiting, slot, heap[slot])
    count = 0
    while waiting and count < max_boxes:
        best = heap[0] & ((1 << _BOX_BITS) - 1)
        waiting -= 1
        _sift_down(heap, waiting, 0, heap[waiting])
        box = _sides(boxes[best], p.centred)
        if _is_suppressed(box, blocks, count, max_overlap):
            continue
        if count % BLOCK == 0:
            blocks[count // BLOCK, :, :] = np.nan
        for side in range(5):
            blocks[count // BLOCK, side, count % BLOCK] = box[side]
        kept[count] = best
        count += 1
    view(tensors.counts, np.int64, lists)[task] = count


@lowers(KeptBoxes, dtypes=None)
def lower_suppression(work: Work[KeptBoxes]) -> Way:
    operands = [work.optional(i) for i in range(5)]
    for x, dtype in zip(operands, (FLOAT32, FLOAT32, INT64, FLOAT32, FLOAT32)):
        if x and x.dtype != dtype:
            raise Declined(f"its kernel takes no {x.dtype}")
    images, classes, boxes = work.output.shape
    if boxes >= MAX_AXIS:
        raise Declined("it has too many boxes for 32-bit positions")
    given = [int(x is not None) for x in operands[2:]]
    tasks = images * classes
    arguments = SuppressionArgs(images, classes, boxes, work.layer.center_point_box, *given)
    order = Order.of(FLOAT32, largest=True)
    kernel = launch(suppress, order, arguments, tasks, tasks * (4 * boxes + 100), 7 * boxes + 5 * BLOCK)
    return Way("suppression", [step(kernel, SuppressionTensors(*operands, *work.outputs))])
