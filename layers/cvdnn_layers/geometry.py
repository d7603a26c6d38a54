"""The only home of pad, adj and output-size arithmetic. docs/deconvolution.md states the rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cvdnn_layers.base import Params, Shape, error

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
_BEGINS, _ENDS = ("pad_front", "pad_t", "pad_l"), ("pad_back", "pad_b", "pad_r")
# OpenCV's per-axis families: the key that sets every axis at once, and the ONNX attribute for messages.
_FAMILIES = {
    "kernel": ("kernel_size", "kernel_shape"),
    "stride": ("stride", "strides"),
    "dilation": ("dilation", "dilations"),
    "adj": ("adj", "output_padding"),
    "pad": ("pad", "pads"),
}
SLIDING_KEYS = frozenset(
    {f"{family}_{axis}" for family in _FAMILIES if family != "adj" for axis in "dhw"}
    | {"kernel_size", "stride", "dilation", "pad", *_BEGINS, *_ENDS, "pad_mode", "auto_pad"}
)
TRANSPOSED_KEYS = SLIDING_KEYS | {"adj", "adj_d", "adj_h", "adj_w", "output_padding", "output_shape"}


class Axis(NamedTuple):
    """One spatial axis, resolved. `begin` and `end` are the pads; a transposed axis may end with a negative one.

    Sliding: output o and tap j read input `o*stride + j*dilation - begin`.
    Transposed: input i and tap j add to output `i*stride + j*dilation - begin`.
    """

    size: int
    out: int
    kernel: int
    stride: int
    dilation: int
    begin: int
    end: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def reach(self, tap: int, transposed: bool) -> range:
        """The positions i for which both i and `i*stride + tap*dilation - begin` lie inside their maps."""
        count, limit = (self.size, self.out) if transposed else (self.out, self.size)
        shift = tap * self.dilation - self.begin
        return range(max(0, -(shift // self.stride)), min(count, (limit - 1 - shift) // self.stride + 1))


UNIT_AXIS = Axis(1, 1, 1, 1, 1, 0, 0)


def per_axis(family: str, values: Sequence[int]) -> Params:
    """`per_axis("stride", [2, 3])` is `{"stride_h": 2, "stride_w": 3}`."""
    return {f"{family}_{axis}": int(value) for axis, value in zip("dhw"[3 - len(values) :], values)}


def per_side(pads: Sequence[int]) -> Params:
    """ONNX's pads, all begins and then all ends, under OpenCV's names."""
    skipped = 3 - len(pads) // 2
    return dict(zip(_BEGINS[skipped:] + _ENDS[skipped:], map(int, pads)))


def adj_for(mode: str | None, out: int | None, span: int, stride: int, output_padding: int) -> int:
    """OpenCV's adj: the pixels added at the end of the base size that `pad_mode` gives."""
    if mode == "SAME":
        return stride - 1 if out is None else (out - 1) % stride
    return (out - span) % stride if mode == "VALID" and out is not None else output_padding


def _integers(name: str, values: Any) -> Shape:
    array = np.atleast_1d(values)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iuf" or (array % 1 != 0).any())):
        raise error(f"{name} is {values!r}, but must be whole numbers")
    return tuple(int(value) for value in array)


@dataclass(frozen=True)
class Geometry:
    """A parameter dict as tuples with one entry per spatial axis. The kernel is empty if the dict leaves it open."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    begins: Shape
    ends: Shape
    auto_pad: str
    adj: Shape
    output_padding: Shape
    output_shape: Shape  # spatial only; empty if absent
    full_rank: bool  # output_shape came with batch and channels

    @classmethod
    def from_params(cls, params: Mapping[str, Any], rank: int) -> Geometry:
        if not 1 <= rank <= 3:
            raise error(f"the input has rank {rank + 2}, but must be (batch, channels) and 1, 2 or 3 spatial axes")

        def checked(name: str, values: Any, least: int, lengths: Sequence[int] = (rank,)) -> Shape:
            numbers = _integers(name, values)
            if len(numbers) not in lengths:
                rule = f"an input with {rank} spatial axes needs {lengths[0]} values"
                raise error(f"{name} is {list(numbers)}, but {rule}")
            if min(numbers) < least:
                raise error(f"{name} is {list(numbers)}, but every value must be at least {least}")
            return numbers

        def family(prefix: str, least: int, absent: Shape) -> Shape:
            shared, name = _FAMILIES[prefix]
            values = [params[key] for axis in "dhw" if (key := f"{prefix}_{axis}") in params]
            if not values and shared in params:
                values = list(_integers(shared, params[shared]))
                if len(values) == 1:
                    values *= rank
            lengths = (rank, 2 * rank) if prefix == "pad" else (rank,)
            return checked(name, values, least, lengths) if values else absent

        zeros, ones = (0,) * rank, (1,) * rank
        pads = family("pad", 0, zeros)
        if sides := [params[key] for key in _BEGINS + _ENDS if key in params]:
            pads = checked("pads", sides, 0, (2 * rank,))
        mode = params.get("pad_mode") or "NOTSET"
        auto_pad = params.get("auto_pad") or ("SAME_UPPER" if mode == "SAME" else mode)
        if auto_pad not in AUTO_PADS:
            raise error(f"auto_pad is {auto_pad!r}, but must be one of {', '.join(AUTO_PADS)}")
        given = _integers("output_shape", params.get("output_shape", ()))
        full_rank = len(given) == rank + 2
        output_shape = checked("output_shape", given[2:] if full_rank else given, 1) if given else ()
        if any(pads) and auto_pad != "NOTSET" and not output_shape:
            raise error(f"pads is {list(pads)} and auto_pad is {auto_pad}, but only one of them may be set")
        strides = family("stride", 1, ones)
        same = auto_pad.startswith("SAME")
        adj = family("adj", 0, tuple(s - 1 for s in strides) if same and "auto_pad" in params else zeros)
        # Where pad_mode gives adj another meaning, it says nothing of output_padding.
        padding = zeros if same or (output_shape and auto_pad == "VALID") else adj
        padding = checked("output_padding", params.get("output_padding", padding), 0)
        kernel = family("kernel", 1, ())
        dilations = family("dilation", 1, ones)
        begins, ends = pads[:rank], pads[-rank:]
        return cls(kernel, strides, dilations, begins, ends, auto_pad, adj, padding, output_shape, full_rank)

    def _kernel(self, weights: Shape | None) -> Shape:
        if weights is not None and self.kernel not in ((), weights):
            raise error(f"kernel_shape is {list(self.kernel)}, but the weights have a kernel of {list(weights)}")
        kernel = weights or self.kernel
        if not kernel or min(kernel) < 1:
            raise error(f"kernel_shape is {list(kernel)}, but every spatial axis needs at least one tap")
        return kernel

    def sliding(self, sizes: Shape, weights: Shape | None = None, ceil_mode: bool = False) -> tuple[Axis, ...]:
        """The axes of a convolution or a pooling, for an input of these spatial sizes."""
        axes = []
        kernel = self._kernel(weights)
        for n, k, s, d, begin, end in zip(sizes, kernel, self.strides, self.dilations, self.begins, self.ends):
            span = (k - 1) * d + 1
            if self.auto_pad.startswith("SAME"):
                out = -(-n // s)
                total = max((out - 1) * s + span - n, 0)
                begin = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
                end = total - begin
            else:
                out = (n + begin + end - span + (s - 1 if ceil_mode else 0)) // s + 1
                if ceil_mode and (out - 1) * s >= n + begin:  # a window may not start in the end pad
                    out -= 1
                if weights is None and span - s < n + begin + end < span:  # as in onnxruntime, it pools what there is
                    out = 1
            if out < 1 or n < 1:
                raise error(
                    f"the input's size {list(sizes)}, with pads {begin} and {end}, is less than the kernel's {span}"
                )
            axes.append(Axis(n, out, k, s, d, begin, end))
        return tuple(axes)

    def transposed(self, sizes: Shape, weights: Shape | None = None) -> tuple[Axis, ...]:
        """The axes of a deconvolution, for an input of these spatial sizes."""
        axes = []
        for i, (n, k, s, d) in enumerate(zip(sizes, self._kernel(weights), self.strides, self.dilations)):
            if n < 1:
                raise error(f"the input's size is {list(sizes)}, but every spatial axis needs at least one pixel")
            if self.output_padding[i] >= max(s, d):
                rule = f"must be less than the stride ({s}) or the dilation ({d})"
                raise error(f"output_padding is {list(self.output_padding)}, but {rule}")
            full = s * (n - 1) + (k - 1) * d + 1
            natural = full + self.output_padding[i]
            if self.output_shape or self.auto_pad.startswith("SAME"):
                out = self.output_shape[i] if self.output_shape else s * (n - 1) + 1 + self.adj[i]
                most = max(natural, full + s - 1)
                if out > most:
                    name, values = ("output_shape", self.output_shape) if self.output_shape else ("adj", self.adj)
                    raise error(f"{name} is {list(values)}, but an input of size {n} can give at most {most}")
                total = max(natural - out, 0)
                begin = total // 2 if self.auto_pad == "SAME_UPPER" or self.full_rank else total - total // 2
            else:
                begin = self.begins[i]
                out = natural - begin - self.ends[i]
                if out < 1:
                    raise error(f"pads is {list(self.begins + self.ends)}, which leaves nothing of {natural} pixels")
            axes.append(Axis(n, out, k, s, d, begin, full - begin - out))
        return tuple(axes)
