"""Layers that take boxes: pooling each to a fixed size, and suppressing those that overlap."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Annotated, Literal

import numpy as np

from cvdnn_layers.base import Array, Layer, Params, TensorSpec, error, register
from cvdnn_layers.ops.operands import INT64, Flag, Positive, check_floating, scalar, widened
from cvdnn_layers.ops.summation import blocks, matmul

MAX_SIDE = 1 << 20  # of a box, in pixels of the feature map
_NMS_SETTINGS: Params = {"max_output_boxes_per_class": 0, "iou_threshold": 0, "score_threshold": None}  # and defaults
_NMS_BLOCK = 128  # boxes


def _check_boxes(x: TensorSpec, boxes: TensorSpec, columns: int) -> None:
    check_floating(x, boxes)
    if x.rank != 4 or 0 in x.shape[2:]:
        raise error(f"the input has shape {x.shape}, but must be (N, C, H, W), with at least one pixel")
    if boxes.rank != 2 or boxes.shape[1] != columns:
        raise error(f"the boxes have shape {boxes.shape}, but must be (boxes, {columns})")


def _check_places(corners: Array, images: Array, batch: int) -> None:
    if (outside := images[~((images >= 0) & (images < batch))]).size:
        raise error(f"a box has the batch index {outside[0]}, but the input has {batch} images")
    if (wild := corners[~(abs(corners) <= MAX_SIDE / 2)]).size:
        raise error(f"a box has a corner at {wild[0]} on the feature map, but it must be within {MAX_SIDE // 2} of 0")


def _taps(starts: Array, bin_sizes: Array, bins: int, samples: int, size: int) -> tuple[Array, Array]:
    """Along one axis, the pixels that each bin of each box reads, and their weights: (boxes, bins, 2 * samples)."""
    step = bin_sizes[:, None, None]
    dtype = starts.dtype
    at = starts[:, None, None] + np.arange(bins, dtype=dtype)[:, None] * step
    at = at + (np.arange(samples, dtype=dtype) + 0.5) * step / samples
    inside = (at >= -1) & (at <= size)
    kept = inside.any((0, 1))
    kept[kept.argmin()] = True  # samples off the map are zeros, and one stands for them all
    at = at[..., kept].clip(0, size - 1)
    inside = inside[..., kept]
    below = np.floor(at)
    pixels = np.concatenate([below, np.minimum(below + 1, size - 1)], -1).astype(np.intp)
    return pixels, np.concatenate([(1 - (at - below)) * inside, (at - below) * inside], -1)


@register("RoiAlign")
class RoiAlign(Layer):
    """Operands: the feature maps, boxes as rows of x1, y1, x2, y2, and each box's index in the batch."""

    output_height: Positive = 1
    output_width: Positive = 1
    mode: Literal["avg", "max"] = "avg"
    sampling_ratio: Annotated[int, range(257)] = 0  # samples along a bin's side; with 0, one for each pixel it spans
    spatial_scale: float = 1.0
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel"

    def infer(self, x: TensorSpec, boxes: TensorSpec, images: TensorSpec) -> list[TensorSpec]:
        _check_boxes(x, boxes, 4)
        if images.shape != boxes.shape[:1] or images.dtype.kind != "i":
            raise error(f"batch_indices is {images.dtype} {images.shape}, but must be {boxes.shape[0]} integers")
        return [TensorSpec((boxes.shape[0], x.shape[1], self.output_height, self.output_width), x.dtype)]

    def corners(self, boxes: Array, images: Array, batch: int) -> Array:
        """On the feature map, as rows of top, left, bottom and right."""
        shift = 0.5 if self.coordinate_transformation_mode == "half_pixel" else 0.0
        corners = widened(boxes)[:, [1, 0, 3, 2]] * self.spatial_scale - shift
        _check_places(corners, images, batch)
        return corners

    def reference(self, x: Array, boxes: Array, images: Array) -> Array:
        batch, channels, height, width = x.shape
        bins = self.output_height, self.output_width
        aligned = self.coordinate_transformation_mode == "half_pixel"
        corners = self.corners(boxes, images, batch)
        starts = corners[:, :2]
        sides = corners[:, 2:] - corners[:, :2]
        steps = (sides if aligned else np.maximum(sides, 1)) / np.array(bins, sides.dtype)
        counts = np.full(steps.shape, self.sampling_ratio) if self.sampling_ratio else np.ceil(steps).astype(int)
        y = np.zeros((len(boxes), channels, bins[0] * bins[1]), x.dtype)
        pixels = x.transpose(0, 2, 3, 1)
        if 4 * y.size > x.size:  # enough is read to pay for a copy in which a pixel's channels lie together
            pixels = np.ascontiguousarray(pixels)
        for down, across in np.unique(counts[counts.min(1) > 0], axis=0).tolist() if y.size else ():
            alike = np.flatnonzero((counts == (down, across)).all(1))
            for some in blocks(len(alike), 4 * down * across * y.shape[2]):
                which = alike[some]
                rows = _taps(starts[which, 0], steps[which, 0], bins[0], down, height)
                columns = _taps(starts[which, 1], steps[which, 1], bins[1], across, width)
                for box, *taps in zip(which, *rows, *columns):
                    self._pool(pixels[images[box]], taps, down * across, y[box].T)
        return y.reshape(len(boxes), channels, *bins)

    def _pool(self, image: Array, taps: Sequence[Array], samples: int, y: Array) -> None:
        """One box, from an image (H, W, C) to `y` (bins, C)."""
        rows, row_weights, columns, column_weights = taps
        for some in blocks(len(y), rows.shape[1] * columns.shape[1] * y.shape[1]):
            i, j = np.divmod(np.arange(some.start, some.stop), self.output_width)
            weights = (row_weights[i, :, None] * column_weights[j, None]).reshape(len(i), 1, -1)
            values = widened(image[rows[i, :, None], columns[j, None]]).reshape(len(i), -1, y.shape[1])
            # As in onnxruntime and ONNX's tests, the maximum is that of the weighted corners.
            y[some] = (values * weights.mT).max(1) if self.mode == "max" else matmul(weights, values)[:, 0] / samples

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        return 8 * (self.sampling_ratio or 2) ** 2 * outputs[0].size


@register("MaxRoiPool")
class MaxRoiPool(Layer):
    """Operands: the feature maps, and boxes as rows of batch index, x1, y1, x2, y2. A bin off the map is 0."""

    pooled_shape: Sequence[int]
    spatial_scale: float = 1.0

    def infer(self, x: TensorSpec, boxes: TensorSpec) -> list[TensorSpec]:
        _check_boxes(x, boxes, 5)
        if len(self.pooled_shape) != 2 or min(self.pooled_shape) < 1:
            raise error(f"pooled_shape is {list(self.pooled_shape)}, but must be a positive height and width")
        return [TensorSpec((boxes.shape[0], x.shape[1], *self.pooled_shape), x.dtype)]

    def reference(self, x: Array, boxes: Array) -> Array:
        corners = widened(boxes)[:, [2, 1, 4, 3]] * self.spatial_scale
        _check_places(corners, boxes[:, 0], len(x))
        corners = np.trunc(corners + np.copysign(0.5, corners))
        y = np.zeros((len(boxes), x.shape[1], *self.pooled_shape), x.dtype)
        for box, (top, left, bottom, right) in enumerate(corners):
            rows = _bins(top, bottom, self.pooled_shape[0], x.shape[2])
            columns = _bins(left, right, self.pooled_shape[1], x.shape[3])
            for i, band in rows.items():
                for j, span in columns.items():
                    y[box, :, i, j] = x[int(boxes[box, 0]), :, band, span].max((1, 2))
        return y


def _bins(first: float, last: float, count: int, size: int) -> dict[int, slice]:
    """The pixels of each bin that has any."""
    edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / count)
    starts, stops = ((side + first).clip(0, size).astype(int) for side in (np.floor(edges[:-1]), np.ceil(edges[1:])))
    return {i: slice(start, stop) for i, (start, stop) in enumerate(zip(starts, stops)) if start < stop}


@register("NonMaxSuppression")
class NonMaxSuppression(Layer):
    """From boxes (N, boxes, 4) and scores (N, classes, boxes) to rows of batch, class and box, the best first."""

    center_point_box: Flag = 0
    data_dependent = True

    def foresee(self, boxes: Array, scores: Array, *settings: Array | None) -> list[TensorSpec]:
        """The rows if no box is suppressed."""
        candidates, max_boxes, _ = _candidates(boxes, scores, *settings)
        rows = int(np.minimum(candidates.sum(2), max_boxes).sum()) if scores.size else 0
        return [TensorSpec((rows, 3), INT64)]

    def reference(self, boxes: Array, scores: Array, *settings: Array | None) -> Array:
        candidates, max_boxes, iou = _candidates(boxes, scores, *settings)
        first, second = boxes[..., :2], boxes[..., 2:]
        if self.center_point_box:
            first, second = first - second / 2, first + second / 2
        lows, highs = np.minimum(first, second), np.maximum(first, second)

        def rows() -> Iterator[tuple[int, int, int]]:
            for batch, label in np.argwhere(candidates.any(2)) if scores.size else ():
                order = np.flatnonzero(candidates[batch, label])
                order = order[np.argsort(-scores[batch, label, order], kind="stable")]
                for box in islice(_survivors(lows[batch], highs[batch], order, iou), max_boxes):
                    yield batch, label, box

        return np.fromiter(rows(), (INT64, 3))


def _candidates(boxes: Array, scores: Array, *settings: Array | None) -> tuple[Array, int, float]:
    """Which scores pass, how many boxes a class may keep, and by how much they may overlap."""
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        shapes = f"the boxes have shape {boxes.shape} and the scores {scores.shape}"
        raise error(f"{shapes}, but they must be (N, boxes, 4) and (N, classes, boxes)")
    given = {name: scalar(name, x) for name, x in zip(_NMS_SETTINGS, settings) if x is not None and x.size}
    max_boxes, iou, min_score = (_NMS_SETTINGS | given).values()
    if not 0 <= iou <= 1:
        raise error(f"iou_threshold is {iou}, but must be from 0 to 1")
    passing = ~np.isnan(scores) if min_score is None else scores > min_score
    return passing, max(max_boxes, 0), iou


def _survivors(lows: Array, highs: Array, order: Array, iou: float) -> Iterator[int]:
    """The boxes, in this order, that no earlier survivor overlaps by more than `iou`."""
    boxes = np.stack([*lows[order].T, *highs[order].T, (highs - lows).prod(1)[order]])
    kept = boxes[:, :0]
    for start in range(0, len(order), _NMS_BLOCK):  # a block meets the earlier survivors, and then itself
        block = boxes[:, start : start + _NMS_BLOCK]
        alive = np.ones(block.shape[1], bool)
        for first in range(0, kept.shape[1], 4 * _NMS_BLOCK):
            alive &= ~_overlapping(block, kept[:, first : first + 4 * _NMS_BLOCK], iou).any(1)
        within = np.triu(_overlapping(block, block, iou), 1)
        for i in np.flatnonzero(within.any(1) & alive):
            if alive[i]:
                alive &= ~within[i]
        yield from order[start : start + _NMS_BLOCK][alive].tolist()
        kept = np.concatenate([kept, block[:, alive]], 1)


def _overlapping(some: Array, others: Array, iou: float) -> Array:
    """For each pair. The rows of both are two low corners, two high ones and the areas."""
    a, b = some[:, :, None], others[:, None]
    sides = [(np.minimum(a[i + 2], b[i + 2]) - np.maximum(a[i], b[i])).clip(0) for i in (0, 1)]
    shared = sides[0] * sides[1]
    return shared / (a[4] + b[4] - shared) > iou
