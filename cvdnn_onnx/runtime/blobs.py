"""What a caller passes, turned into what a kernel may read, or refused with the likely cause."""

import reprlib
import sys
from collections.abc import Mapping

import numpy as np

from cvdnn_layers.base import Array, Shape, TensorSpec, error
from cvdnn_layers.ops.sequences import EMPTY
from cvdnn_onnx.graph import Graph
from cvdnn_onnx.limits import LIMITS
from cvdnn_onnx.runtime.channels import COLOURS, looks_channels_last, takes_channels_last
from cvdnn_onnx.specs import infer_specs


def convert(what: str, value: object, dtype: np.dtype | None = None) -> Array:
    """`value` as a C-contiguous, aligned array of `dtype`. It is copied only if it is not one already."""
    try:
        umat = getattr(sys.modules.get("cv2"), "UMat", None)
        array = np.asarray(umat.get(value) if umat and isinstance(value, umat) else value)
    except (ValueError, TypeError, RuntimeError) as fault:
        raise error(f"{what} is a {type(value).__name__} that is not an array of numbers: {fault}") from fault
    dtype = array.dtype.newbyteorder("=") if dtype is None else dtype
    if array.dtype.kind in "OSU" or not np.can_cast(array.dtype, np.result_type(dtype, float), "same_kind"):
        given = f"an array of {array.dtype.name}" if array.ndim else reprlib.repr(value)
        raise error(f"{what} is {given}, but must be an array of real numbers (not None, strings or complex values)")
    if array.dtype != dtype or not (array.flags.c_contiguous and array.flags.aligned):
        check_copy(what, array.shape, dtype)
    with np.errstate(invalid="ignore"):
        result = np.require(array, dtype, ("C", "A"))
    if dtype.kind in "biu" and array.dtype != dtype:
        lost = result != array
        if lost.any():
            first = array.flat[lost.argmax()]
            raise error(f"{what} holds {first} as {array.dtype.name}, which does not fit its type, {dtype}")
    return result


def check_copy(what: str, shape: Shape, dtype: np.dtype) -> None:
    size = TensorSpec(shape, dtype).nbytes
    if size > LIMITS.tensor_bytes:
        raise error(
            f"{what} of shape {shape} needs {size:,} bytes as {dtype}, "
            f"but the limit is {LIMITS.tensor_bytes:,} (see setLimits)"
        )


def number(what: str, value: object, kind: type[np.number] = np.float64) -> float:
    array = convert(what, value, np.dtype(kind))
    if array.size != 1:
        raise error(f"{what} is {reprlib.repr(value)}, but must be one number")
    return array.item()


class Input:
    """One input of a model. Its declared rank and channel count bind; fixed_sizes/ judges the other sizes."""

    def __init__(self, graph: Graph, name: str) -> None:
        self.label = f"input {name!r}"
        self.dtype = graph.inputs[name].dtype
        self.declared = graph.inputs[name].shape or ()
        self.channel_axis = -1 if takes_channels_last(graph, name) else 1
        # Below rank 4, axis 1 is often a length, so it is left to the layers.
        channels = self.declared[self.channel_axis] if len(self.declared) >= 4 else None
        self.channels = channels if isinstance(channels, int) else None
        self._accepted: Shape | None = None

    def take(self, blob: object) -> Array:
        if type(blob) is np.ndarray and blob.shape == self._accepted and blob.dtype == self.dtype:
            flags = blob.flags
            if flags.c_contiguous and flags.aligned:
                return blob
        if self.dtype.hasobject:
            return _container(self.label, blob)
        blob = convert(self.label, blob, self.dtype)
        self.check(blob.shape)
        return blob

    def check(self, shape: Shape) -> None:
        if self.declared and len(shape) != len(self.declared):
            rule = f"has rank {len(shape)}, but must have rank {len(self.declared)}"
        elif self.channels and shape[self.channel_axis] != self.channels:
            rule = f"has {shape[self.channel_axis]} channels, but must have {self.channels}"
        else:
            self._accepted = shape
            return
        declared = ", ".join(str(size or "?") for size in self.declared)
        raise error(f"{self.label} of shape {shape} {rule}: the model declares ({declared}){self.hint(shape)}")

    def hint(self, shape: Shape) -> str:
        """A guess at the mistake behind a refused shape, as a sentence to append."""
        rank = len(self.declared) or 4
        colours = (self.channels,) if self.channels else COLOURS
        is_colour_image = len(shape) == 3 and looks_channels_last(shape, in_doubt=bool(self.declared))
        is_grey_image = len(shape) == 2 and bool(self.declared)
        if rank == 4 and (is_colour_image or is_grey_image):
            remedy = "use blobFromImage" if self.channel_axis == 1 else "give it the shape (1, height, width, channels)"
            return f". It looks like an image, not a blob: {remedy}"
        if self.declared and len(shape) == rank - 1:
            return ". If it lacks the batch axis, pass blob[None]"
        if len(shape) == rank == 4 and shape[self.channel_axis] not in colours:
            if self.channel_axis == 1 and shape[3] in colours:
                return ". It looks like NHWC, but the model takes NCHW: pass blob.transpose(0, 3, 1, 2)"
            if self.channel_axis == -1 and shape[1] in colours:
                return ". It looks like NCHW, but the model takes NHWC: pass blob.transpose(0, 2, 3, 1)"
        return ""

    def normalize(self, blob: Array, scalefactor: object, mean: object) -> Array:
        """`(blob - mean) * scalefactor`. As in OpenCV, `mean` is filled up to four channels with zeros."""
        scale = number("scalefactor", 1 if scalefactor is None else scalefactor)
        means = convert("mean", 0 if mean is None else mean, np.dtype(float)).ravel().tolist()
        if scale == 1 and not any(means):
            return blob
        check_copy(self.label, blob.shape, np.result_type(blob, 1.0))
        channels = blob.shape[self.channel_axis] if blob.ndim > 1 else 1
        means = (means + [0.0] * (4 - len(means)))[:channels]
        if len(set(means)) <= 1:
            return (blob - max(means, default=0.0)) * scale
        if len(means) < channels:
            raise error(f"mean is {mean!r}, but {self.label} has {channels} channels")
        result = blob * 1.0
        for channel, value in enumerate(means):
            result.swapaxes(0, self.channel_axis)[channel] -= value
        return result * scale


def _container(what: str, value: object) -> Array:
    """A sequence, as a vector of objects that are arrays; or an optional's tensor, or EMPTY if it has none."""
    if value is None:
        return EMPTY
    if isinstance(value, list | tuple) or isinstance(value, np.ndarray) and value.dtype.hasobject:
        if isinstance(value, np.ndarray) and not value.ndim:
            return EMPTY
        return np.fromiter([convert(what, element).copy() for element in value], object)
    return convert(what, value)


def layout_hint(graph: Graph, inputs: Mapping[str, Input], blobs: Mapping[str, Array]) -> str:
    """For a pass that was refused. Without declared channels, a layer is the first to meet a wrong layout."""
    hints = {x.shape: inputs[name].hint(x.shape) for name, x in blobs.items() if not inputs[name].channels}
    if not any(hints.values()):
        return ""
    specs, refusals = infer_specs(graph, {name: TensorSpec(x.shape, x.dtype) for name, x in blobs.items()})
    refused_shapes = [specs[name].shape for node in refusals for name in node.inputs if name]
    return next((hints[shape] for shape in refused_shapes if hints.get(shape)), "")
