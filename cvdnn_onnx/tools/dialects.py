"""How other engines read a ConvTranspose. Measured on OpenCV 4.14 and 5.1, onnxruntime 1.32 and OpenVINO 2026.5.

The tests hold every statement here against the installed engines.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cvdnn_layers.geometry import Axis, Geometry
from cvdnn_onnx.tools.subject import count, spell

Window = tuple[int, int]  # on one axis: the output's size, and where in the uncropped result it begins


class Case(NamedTuple):
    geometry: Geometry
    axes: Sequence[Axis]
    has_pads: bool  # the attribute is there, even if it is all zeros
    grouped: bool
    fed_weights: bool  # or the bias: they depend on the model's inputs
    dynamic: bool  # an input of the model has a dynamic size, if only the batch

    @property
    def windows(self) -> list[Window]:
        return [(axis.out, axis.begin) for axis in self.axes]

    @property
    def same(self) -> bool:
        return self.geometry.auto_pad.startswith("SAME")

    @property
    def overpadded(self) -> bool:
        return any(padding >= stride for padding, stride in zip(self.geometry.output_padding, self.geometry.strides))

    @property
    def beyond_opencv4(self) -> bool:
        """No rewrite can make OpenCV 4 read it."""
        return len(self.axes) == 3 or self.fed_weights

    def cut(self, odd_from_end: bool, counting_padding: bool = True) -> list[Window]:
        """The right sizes, with the surplus split in another way."""
        paddings = [padding if counting_padding else 0 for padding in self.geometry.output_padding]
        totals = [max(axis.begin + axis.end + padding, 0) for axis, padding in zip(self.axes, paddings)]
        odd_at_start = 0 if odd_from_end else 1
        return [(axis.out, (total + odd_at_start) // 2) for axis, total in zip(self.axes, totals)]

    def ungrown(self) -> list[Window]:
        """SAME, where it may crop the result but not extend it."""
        paddings = self.geometry.output_padding
        return [(a.out + min(a.end + padding, 0), a.begin) for a, padding in zip(self.axes, paddings)]


# The windows that an engine gives, or in words what it does instead.
Reading = list[Window] | str


def _onnxruntime(case: Case) -> Reading:
    geometry = case.geometry
    if geometry.full_rank:
        return "refuses an output_shape that lists batch and channels"
    if case.has_pads and geometry.auto_pad != "NOTSET":
        return "refuses pads beside auto_pad"
    if case.overpadded:
        return "refuses an output_padding that is not below the stride"
    return case.ungrown() if case.same and not geometry.output_shape else case.windows


def _openvino(case: Case) -> Reading:
    if case.geometry.output_shape and (case.dynamic or case.overpadded):
        return "may shift the result or refuse it"
    if case.geometry.output_shape:
        return [(axis.out, 0) for axis in case.axes] if case.grouped else case.cut(odd_from_end=False)
    if case.same and case.dynamic:
        return [(a.begin + a.out + a.end + padding, 0) for a, padding in zip(case.axes, case.geometry.output_padding)]
    return case.ungrown() if case.same else case.windows


def _opencv5(case: Case) -> Reading:
    if case.geometry.output_shape:
        return case.cut(odd_from_end=case.geometry.auto_pad == "SAME_UPPER", counting_padding=False)
    return case.windows


def _opencv4(case: Case) -> Reading:
    geometry = case.geometry
    asked = geometry.output_shape
    if case.fed_weights:
        return "refuses weights or a bias that are not constant"
    if len(case.axes) == 3:
        return "does not support 3-D"
    if len(case.axes) == 1:
        return "does not support 1-D"
    if any(axis.span > axis.kernel for axis in case.axes):
        return "does not support dilation: it gives wrong values, refuses or crashes"
    if asked and not geometry.full_rank and geometry.auto_pad != "NOTSET":
        return "refuses auto_pad beside an output_shape without batch and channels"
    if geometry.auto_pad == "NOTSET" and geometry.begins != geometry.ends:
        return "refuses uneven pads"
    if case.overpadded and not asked:
        return "refuses an output_padding that is not below the stride"
    if is_pointwise(case.axes) and geometry.auto_pad == "NOTSET" and any(geometry.begins):
        return "does not support pads on a 1x1 kernel of stride 1: it gives wrong values"
    windows = []
    for axis, pad, padding in zip(case.axes, geometry.begins, geometry.output_padding):
        base = 1 if case.same else axis.kernel
        if geometry.auto_pad == "NOTSET":
            adj = 0 if asked else padding
        else:
            adj = (axis.out - base) % axis.stride if asked else padding
            pad = max(axis.kernel - 1 - adj, 0) // 2 if case.same and axis.kernel >= axis.stride else 0
        out = axis.stride * (axis.size - 1) + base + adj - (2 * pad if geometry.auto_pad == "NOTSET" else 0)
        if out < 1 or (geometry.auto_pad == "VALID" and asked and axis.out < base and adj):
            return "refuses this output_shape"
        windows.append((out, pad))
    return windows


def is_pointwise(axes: Sequence[Axis]) -> bool:
    return all(axis.kernel == axis.stride == 1 for axis in axes)


DIALECTS: dict[str, Callable[[Case], Reading]] = {
    "OpenCV 4": _opencv4,
    "OpenCV 5": _opencv5,
    "onnxruntime": _onnxruntime,
    "OpenVINO": _openvino,
}


def misreadings(case: Case) -> dict[str, str]:
    """What each engine does, if it does not follow the rule."""
    faults = {}
    sizes = [axis.out for axis in case.axes]
    for engine, read in DIALECTS.items():
        reading = read(case)
        if isinstance(reading, str):
            faults[engine] = reading
        elif [out for out, _ in reading] != sizes:
            faults[engine] = f"gives {spell([out for out, _ in reading])}, not {spell(sizes)}"
        elif reading != case.windows:
            shift = [axis.begin - begin for axis, (_, begin) in zip(case.axes, reading)]
            faults[engine] = f"gives the right size, but {spell_shift(shift)}"
    if case.dynamic:  # OpenVINO's users may or may not set the shapes before they compile
        static = misreadings(case._replace(dynamic=False))
        only_dynamic = {engine: does for engine, does in faults.items() if does != static.get(engine)}
        faults = static | {engine: f"{does}, while an input size is dynamic" for engine, does in only_dynamic.items()}
    if "onnxruntime" not in faults and _misinferred(case):
        faults["onnxruntime"] = "computes it right, but infers a wrong shape and may refuse the layers that follow"
    return faults


def _misinferred(case: Case) -> bool:
    """Whether ONNX's own shape inference, which onnxruntime trusts, goes wrong."""
    if case.geometry.output_shape:
        return any(axis.out < axis.size for axis in case.axes)
    return case.same and any(case.geometry.output_padding)


def spell_shift(shift: Sequence[int]) -> str:
    """A positive shift moves the picture towards the end of its axis."""
    ways = [("forward", "back"), ("up", "down"), ("left", "right")][-len(shift) :]
    steps = [f"{count(abs(by), 'pixel')} {on if by > 0 else back}" for by, (back, on) in zip(shift, ways) if by]
    return "shifted " + " and ".join(steps)
