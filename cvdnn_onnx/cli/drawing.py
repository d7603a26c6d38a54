"""Captioned panels side by side."""

from collections.abc import Sequence

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_onnx.opencv import import_cv2
from cvdnn_onnx.runtime.channels import looks_channels_last
from cvdnn_onnx.tools.difference import deviation, overlap
from cvdnn_onnx.tools.outcomes import Comparison
from cvdnn_onnx.tools.subject import spell

MARGIN = 12  # pixels, like the next two
CAPTION = 28
PANEL = 340
MISSING = (255, 0, 255)


def side_by_side(title: str, panels: Sequence[tuple[str, Array]]) -> Array:
    cv2 = import_cv2("drawing a picture")
    height, width = (max(image.shape[axis] for _, image in panels) for axis in (0, 1))
    width = max(width, PANEL)
    top = 2 * CAPTION + MARGIN
    canvas = np.full((top + height + MARGIN, MARGIN + len(panels) * (width + MARGIN), 3), 255, np.uint8)

    def write(text: str, left: int, baseline: int, room: int) -> None:
        text = ascii(text)[1:-1]
        scale = 0.55 * min(1, room / cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, 0.55, 1)[0][0])
        cv2.putText(canvas, text, (left, baseline), cv2.FONT_HERSHEY_SIMPLEX, scale, (30, 30, 30), 1, cv2.LINE_AA)

    write(title, MARGIN, CAPTION, canvas.shape[1] - 2 * MARGIN)
    for index, (caption, image) in enumerate(panels):
        left = MARGIN + index * (width + MARGIN)
        write(caption, left, top - 8, width)
        canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
    return canvas


def plot(comparison: Comparison) -> Array:
    """Ours, theirs and the difference, on the plane where they differ most. Pixels that one lacks are magenta."""
    cv2 = import_cv2("--plot")
    ours, theirs = comparison.arrays
    shapes = spell(ours.shape), "nothing" if theirs is None else spell(theirs.shape)
    a = _planes(ours)
    b = np.zeros((1, 0, 0)) if theirs is None else _planes(theirs)
    apart = deviation(*overlap(a, b))
    index = int(apart.max((1, 2), initial=0).argmax())
    a, b, apart = (planes[index] for planes in (a, b, apart))
    frame = np.maximum(np.maximum(a.shape, b.shape), 1)
    zoom = PANEL // frame.max() or PANEL / frame.max()
    size = [max(int(side * zoom), PANEL // 4) for side in frame[::-1]]

    def panel(plane: Array, low: float, high: float, colours: int) -> Array:
        image = np.full((*frame, 3), MISSING, np.uint8)
        if plane.size:
            levels = np.nan_to_num((plane - low) / (high - low or 1), nan=1).clip(0, 1) * 255
            image[: plane.shape[0], : plane.shape[1]] = cv2.applyColorMap(levels.astype(np.uint8), colours)
        return cv2.resize(image, size, interpolation=cv2.INTER_NEAREST if zoom >= 1 else cv2.INTER_AREA)

    finite = a[np.isfinite(a)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    worst = apart.max(initial=0)
    # Rounding noise stays black: the scale ends no lower than the tolerance.
    tolerated = comparison.tolerance * max(-low, high) if np.isfinite(comparison.tolerance) else 0
    top = max(apart[np.isfinite(apart)].max(initial=0), tolerated)
    lacking = "" if a.shape == b.shape else "; magenta: missing"
    first = comparison.first
    if first:
        title = f"{first.outcome.name}: {first.explanation}"
    else:
        title = "the first output" if comparison.outputs else "the last layer that both engines ran"
    panels = [
        (f"ours, {shapes[0]}", panel(a, low, high, cv2.COLORMAP_VIRIDIS)),
        (f"{comparison.engine}, {shapes[1]}", panel(b, low, high, cv2.COLORMAP_VIRIDIS)),
        (f"difference, up to {worst:.2g}{lacking}", panel(apart, 0, top, cv2.COLORMAP_INFERNO)),
    ]
    return side_by_side(title, panels)


def _planes(y: Array) -> Array:
    """The last two axes are the picture, unless they are a width and a few channels."""
    y = np.atleast_2d(y).astype(float)
    if y.ndim == 4 and looks_channels_last(y.shape):
        y = y.transpose(0, 3, 1, 2)
    return y.reshape(-1, *y.shape[-2:]) if y.size else np.zeros((1, 0, 0))
