"""Images to blobs and back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from cvdnn_layers.base import Array, Shape, TensorSpec, error
from cvdnn_onnx.cli import options
from cvdnn_onnx.cli.terminal import tell
from cvdnn_onnx.graph import check_size
from cvdnn_onnx.guarded import is_out_of_memory
from cvdnn_onnx.opencv import import_cv2, import_cv2_dnn
from cvdnn_onnx.runtime.channels import COLOURS, looks_channels_last, takes_channels_last
from cvdnn_onnx.tools.subject import InspectedModel, spell
from cvdnn_onnx.tools.writing import write_whole

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pnm", ".jp2", ".gif", ".avif")


def channel_axis(shape: Shape, nhwc: bool) -> int:
    """-1 or -3. Where the sizes allow both, the layout of the model's input decides."""
    can_be_first = len(shape) > 2 and shape[-3] in COLOURS
    return -1 if looks_channels_last(shape, in_doubt=nhwc or not can_be_first) else -3


def takes_nhwc(inspected: InspectedModel, name: str) -> bool:
    return takes_channels_last(inspected.graph, name)


def read_image(path: Path, channels: int = 3) -> Array:
    """Grey, BGR or BGRA, with values from 0 to 255 whatever the file's depth."""
    cv2 = import_cv2("reading an image")
    colours = {1: cv2.IMREAD_GRAYSCALE, 3: cv2.IMREAD_COLOR, 4: cv2.IMREAD_UNCHANGED}[channels]
    data = np.fromfile(path, np.uint8)
    try:
        image = cv2.imdecode(data, colours | cv2.IMREAD_ANYDEPTH)
    except cv2.error as fault:
        if is_out_of_memory(fault):
            raise
        image = None
    if image is None:
        raise error("it is not a .npy, .npz or .pb file, nor an image that OpenCV can read")
    stored = np.atleast_3d(image).shape[2]
    if channels == 4 and stored != 4:
        image = cv2.cvtColor(image, cv2.COLOR_GRAY2BGRA if stored == 1 else cv2.COLOR_BGR2BGRA)
    return image if image.dtype == np.uint8 else image.astype(np.float32) / (257 if image.dtype == np.uint16 else 1)


def write_image(path: Path, image: Array) -> None:
    cv2 = import_cv2("writing an image")
    try:
        done, data = cv2.imencode(path.suffix.lower(), image)
    except cv2.error as fault:
        if is_out_of_memory(fault):
            raise
        done = False
    if not done:
        raise error(f"cannot write {str(path)!r}: OpenCV has no format {path.suffix!r} for this picture; try .png")
    write_whole(path, data.tobytes())


@dataclass(frozen=True)
class Preprocessing:
    """The arguments of blobFromImage."""

    scale: tuple[float, ...] = (1.0,)  # this and the mean: one for all channels, or one for each in the blob's order
    mean: tuple[float, ...] = (0.0,)
    size: Shape | None = None  # width and height
    swap_rb: bool = False
    own_size: bool = False  # whatever the model declares, since it will run in tiles

    @classmethod
    def parse(cls, scale: str | None, mean: str | None, size: str | None, swap_rb: bool) -> Self:
        factors = options.numbers("--scale", scale or "1", "1/255 or --scale 1/58.4,1/57.1,1/57.4", COLOURS)
        means = options.numbers("--mean", mean or "0", "127.5 or --mean 104,117,123", COLOURS)
        sizes = options.sizes("--size", size, "640x480") if size else None
        if 0 in factors:
            raise error(f"--scale is {scale!r}, but 0 would erase the image")
        if sizes and len(sizes) > 2:
            raise error(f"--size is {size!r}, but must be a width and a height, as in --size 640x480")
        return cls(factors, means, sizes and (sizes[0], sizes[-1]), swap_rb)

    def note_if_idle(self, has_image: bool) -> None:
        if self != Preprocessing() and not has_image:
            tell("note", "--scale, --mean, --size and --swap-rb act on input images only, and there is none")

    def blob(self, path: Path, inspected: InspectedModel, name: str) -> Array:
        """The image, laid out as that input wants it."""
        dtype = inspected.graph.inputs[name].dtype
        shape = inspected.inputs[name].shape if name in inspected.inputs else (1, 3, 0, 0)
        channel = channel_axis(shape, takes_nhwc(inspected, name))
        height, width = (-3, -2) if channel == -1 else (-2, -1)
        if len(shape) not in (3, 4) or shape[channel] not in COLOURS:
            raise error(f"the input {name!r} is {spell(shape)}, but an image has two axes and 1, 3 or 4 channels")
        channels = shape[channel]
        for option, values in ("--mean", self.mean), ("--scale", self.scale):
            if len(values) not in (1, channels):
                raise error(f"{option} has {len(values)} values, but the input {name!r} has {channels} channels")
        image = read_image(path, channels)
        open_axes = None if self.own_size else inspected.open_axes(name)

        def side(axis: int, in_image: int) -> int:
            declared = open_axes is not None and len(shape) + axis not in open_axes
            return shape[axis] if declared or name in inspected.given else in_image

        size = self.size or (side(width, image.shape[1]), side(height, image.shape[0]))
        check_size(TensorSpec((channels, *size), np.dtype(np.float32)))
        mean = self.mean * 4 if len(self.mean) == 1 else self.mean
        blob = import_cv2_dnn("reading an image").blobFromImage(image, 1, size, mean, self.swap_rb and channels > 1)
        blob *= np.array(self.scale, np.float32)[:, None, None]
        blob = blob.transpose(0, 2, 3, 1) if channel == -1 else blob
        return (blob.round() if dtype.kind in "iu" else blob).reshape(blob.shape[-len(shape) :])

    def image(self, y: Array, fed: Shape | None, nhwc: bool) -> Array:
        """An output as 8-bit pixels. If it has the channels of the image blob `fed`, the preprocessing is undone."""
        picture = _channels_to_end(y, nhwc)
        if picture is None:
            raise error(f"the output is {spell(y.shape)}, which is not one picture of 1, 3 or 4 channels: use .npy")
        picture = np.nan_to_num(picture.astype(np.float32))
        low, high = float(picture.min()), float(picture.max())
        if fed and picture.shape[2] == fed[channel_axis(fed, nhwc)] and (set(self.scale) != {1} or high > 1):
            picture = picture / self.scale + self.mean
        elif low >= 0 and high <= 1:
            picture = picture * 255
        elif low < 0 or not 2 < high <= 255:
            tell("note", f"the output runs from {low:.3g} to {high:.3g}, and was stretched to run from black to white")
            picture = (picture - low) * 255 / (high - low or 1)
        if self.swap_rb and picture.shape[2] > 1:
            picture = picture[..., [2, 1, 0, 3][: picture.shape[2]]]
        return picture.round().clip(0, 255).astype(np.uint8)


def _channels_to_end(y: Array, nhwc: bool) -> Array | None:
    if y.ndim == 2 and y.size:
        return y[..., None]
    y = y[0] if y.ndim == 4 and len(y) == 1 else y
    if y.ndim != 3 or not y.size:
        return None
    picture = y if channel_axis(y.shape, nhwc) == -1 else y.transpose(1, 2, 0)
    return picture if picture.shape[2] in COLOURS else None
