"""Telling apart the ways to call `forward`: OpenCV's four, and ours that take the blobs.

forward(), forward("y"), forward(["y", "z"])         what setInput has kept
forward(["y", "z"], outputBlobs)                     the same; OpenCV would fill the list
forward(outputBlobs), forward(outputBlobs, "y")      the same, as a tuple; in Python the list is None or []
forward(blob, names), forward({"x": blob}, names)    these blobs; the names are optional
"""

from collections.abc import Mapping
from typing import Any

from cvdnn_layers.base import Array, error

ABSENT: Any = ...  # an argument that was not given, where None means something
Asked = Any  # None for the first output, one name, or a tuple of names, in which () is all. The Net checks the names.


def sort_arguments(first: Any, second: Any, keyword_names: object, has_output_blobs: bool) -> tuple[object, Asked]:
    """The blob or blobs, which are ABSENT if those of setInput are meant, and the outputs that are asked for."""
    names = keyword_names if second is None or second is ABSENT else second
    if type(first) is dict or first is ABSENT and not has_output_blobs:
        return first, as_asked(names)
    if isinstance(names, Mapping) and (first is None or _are_names(first)):
        raise error(
            "forward was given the outputs' names and then the blobs, in the order of onnxruntime's run. "
            "Here the blobs come first: forward(feeds, names), or forward(feeds, []) for every output"
        )
    if _are_names(first) and (names is None or len(first) > 0 and _are_blobs(names)):
        return ABSENT, as_asked(first)
    is_empty_list = first is None or isinstance(first, list | tuple) and not first
    if not is_empty_list and first is not ABSENT:
        return first, as_asked(names)
    # A lone forward(None) is forward(outputName=None). With anything after it, the None stands for outputBlobs.
    starts_with_output_blobs = is_empty_list and (second is not ABSENT or isinstance(names, str) and names != "")
    if (has_output_blobs or starts_with_output_blobs) and isinstance(names, str | None):
        return ABSENT, (names,) if names else ()
    return ABSENT, as_asked(names)


def as_asked(names: Any) -> Asked:
    is_several = isinstance(names, (list, tuple)) or getattr(names, "ndim", 0) > 0
    return tuple(names) if is_several else names


def _are_blobs(value: object) -> bool:
    return isinstance(value, list | tuple) and not any(isinstance(item, str) for item in value)


def _are_names(value: object) -> bool:
    if isinstance(value, Array):
        return value.ndim == 1 and value.dtype.kind == "U"
    if isinstance(value, list | tuple):
        return not value or isinstance(value[0], str)
    return isinstance(value, str)
