"""Weights for the GEMM on rows.

A group's are its format's header and then its panels. A panel has, for each plane, the format's leading vectors and
then the vectors of each word. So 100 outputs in panels of 64 are two of those, and the second is 48 wide.
"""

import math
from collections.abc import Iterator
from enum import Enum, auto
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array, TensorSpec
from cvdnn_layers.constant import Rebuild
from cvdnn_layers.cpu.channels_last.winograd import Transforms
from cvdnn_layers.cpu.formats.rows import CodedWeights, RowCoding
from cvdnn_layers.cpu.gemm.winograd import matrices
from cvdnn_layers.cpu.launch import aligned, ceil_div
from cvdnn_layers.cpu.tensors import WORD
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.lowering import Packer

_CODED_AT_ONCE = 1 << 17  # weights


class WeightOrder(Enum):
    """How a layer stores its weights."""

    OUTPUTS_FIRST = auto()  # (outputs, channels, *taps): a Convolution, or a Gemm with transB
    OUTPUTS_LAST = auto()  # (channels, ...): a MatMul, or a Deconvolution's products before they are added up


class Panels(NamedTuple):
    coding: RowCoding
    transforms: Transforms
    vectors: int  # in a whole panel
    groups: int
    outputs: int  # of one group, and so are the channels
    channels: int
    taps: int

    @property
    def terms(self) -> int:
        """Of one row."""
        return self.channels * self.taps if self.transforms.planes == 1 else self.channels

    @property
    def words(self) -> int:
        return self.coding.words(self.terms)

    @property
    def header_words(self) -> int:
        return self.coding.header_words(self.terms)

    @property
    def group_words(self) -> int:
        each_output = self.transforms.planes * (self.coding.leads + self.words)
        return self.header_words + ceil_div(self.outputs, LANES) * LANES * each_output


@lru_cache(2048)
def packer_for(panels: Panels, order: WeightOrder) -> Packer:
    spec = TensorSpec((panels.groups, panels.group_words), WORD)
    return Packer((panels, order), partial(_pack, panels, order), spec, partial(_inverse, panels, order))


def _pack(panels: Panels, order: WeightOrder, weights: Array, zeros: Array | None = None) -> Array:
    packed = aligned(4 * panels.groups * panels.group_words).view(WORD).reshape(panels.groups, -1)
    with np.errstate(all="ignore"):
        for group, group_weights in enumerate(_grouped(panels, order, weights)):
            _pack_group(panels, group_weights, _zeros_of(zeros, group, panels), packed[group])
    return packed


def _pack_group(panels: Panels, weights: Array, zeros: Array | None, target: Array) -> None:
    width = panels.vectors * LANES
    at_once = width * max(_CODED_AT_ONCE // (width * panels.transforms.planes * panels.terms or 1), 1)
    pieces = [slice(first, first + at_once) for first in range(0, panels.outputs, at_once)]
    coder = panels.coding.coder(_as_planes(weights[piece], panels.transforms) for piece in pieces)
    targets = _each_panel(panels, target)
    for piece in pieces:
        words, leads = coder.pack(_as_planes(weights[piece], panels.transforms), _part(zeros, piece))
        for first, panel in zip(range(0, words.shape[1], width), targets):
            outputs = slice(first, first + width)
            _fill(panel, words[:, outputs], [lead[:, outputs] for lead in leads])
    target[: panels.header_words] = coder.header().view(WORD)


def _inverse(
    panels: Panels, order: WeightOrder, packed: Array, weights: Array, zeros: Array | None = None
) -> Rebuild | None:
    is_lossless = all(panels.coding.is_lossless(group[: panels.header_words]) for group in packed)
    if panels.transforms.planes > 1 or not is_lossless:
        return None
    return partial(_unpack, panels, order, packed, TensorSpec(weights.shape, weights.dtype), zeros)


def _unpack(panels: Panels, order: WeightOrder, packed: Array, spec: TensorSpec, zeros: Array | None) -> Array:
    weights = np.empty(spec.shape, spec.dtype)
    width = panels.vectors * LANES
    leads = panels.coding.leads
    for group, target in enumerate(_grouped(panels, order, weights)):
        header = packed[group, : panels.header_words]
        group_zeros = _zeros_of(zeros, group, panels)
        for first, panel in zip(range(0, panels.outputs, width), _each_panel(panels, packed[group])):
            outputs = slice(first, first + width)
            filled = panel[:, :, : panels.outputs - first]
            coded = CodedWeights(np.ascontiguousarray(filled[:, leads:].mT), [filled[:, i] for i in range(leads)])
            with np.errstate(all="ignore"):
                [rows] = panels.coding.unpack(coded, header, _part(group_zeros, outputs), spec.dtype)
            target[outputs] = rows[:, : panels.terms].reshape(-1, panels.taps, panels.channels).mT
    return weights


def _grouped(panels: Panels, order: WeightOrder, weights: Array) -> Array:
    """A view as (groups, outputs, channels, taps)."""
    if order is WeightOrder.OUTPUTS_LAST:
        return weights.reshape(panels.groups, panels.channels, panels.outputs).mT[..., None]
    return weights.reshape(panels.groups, panels.outputs, panels.channels, panels.taps)


def _zeros_of(zeros: Array | None, group: int, panels: Panels) -> Array | None:
    return _part(zeros, slice(group * panels.outputs, (group + 1) * panels.outputs))


def _part(zeros: Array | None, outputs: slice) -> Array | None:
    """There is one zero point for all outputs, or one for each."""
    return zeros if zeros is None or zeros.size == 1 else zeros.ravel()[outputs]


def _as_planes(weights: Array, transforms: Transforms) -> Array:
    """From (outputs, channels, taps) to (planes, outputs, terms), where a row's terms go by tap and then channel."""
    outputs, channels, taps = weights.shape
    if transforms.planes == 1:
        return weights.mT.reshape(1, outputs, -1)
    return (_to_points(transforms) @ weights.reshape(-1, taps).T).reshape(-1, outputs, channels)


@cache
def _to_points(transforms: Transforms) -> Array:
    return np.kron(matrices(transforms.h)[1], matrices(transforms.w)[1]).astype(np.float32)


def _each_panel(panels: Panels, group: Array) -> Iterator[Array]:
    """Views as (planes, leads and then words, outputs up to a whole vector)."""
    width = panels.vectors * LANES
    start = panels.header_words
    for first in range(0, panels.outputs, width):
        vectors = min(panels.vectors, ceil_div(panels.outputs - first, LANES))
        shape = panels.transforms.planes, panels.coding.leads + panels.words, vectors * LANES
        yield group[start : start + math.prod(shape)].reshape(shape)
        start += math.prod(shape)


def _fill(panel: Array, words: Array, leads: list[Array]) -> None:
    count = words.shape[1]
    panel[:, :, count:] = 0
    for i, lead in enumerate(leads):
        panel[:, i, :count] = lead.view(WORD)
    panel[:, len(leads) :, :count] = words.view(WORD).mT
