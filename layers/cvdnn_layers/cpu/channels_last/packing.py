"""Weights for the GEMM on rows.

A group's are its format's header and then its panels. A panel has, for each plane, the format's leading vectors and
then the vectors of each word. So 100 outputs in panels of 64 are two of those, and the second is 48 wide.
"""

import math
from enum import Enum, auto
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array, TensorSpec
from cvdnn_layers.cpu.channels_last.winograd import Transforms
from cvdnn_layers.cpu.formats.rows import RowCoding
from cvdnn_layers.cpu.gemm.winograd import matrices
from cvdnn_layers.cpu.launch import aligned, ceil_div
from cvdnn_layers.cpu.tensors import WORD
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.lowering import Packer


class Order(Enum):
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
    def group_words(self) -> int:
        each_output = self.transforms.planes * (self.coding.leads + self.words)
        return self.coding.header_words(self.terms) + ceil_div(self.outputs, LANES) * LANES * each_output


@lru_cache(2048)
def packer_for(panels: Panels, order: Order) -> Packer:
    return Packer((panels, order), partial(_pack, panels, order), TensorSpec((panels.groups, panels.group_words), WORD))


def _pack(panels: Panels, order: Order, weights: Array, zeros: Array | None = None) -> Array:
    packed = aligned(4 * panels.groups * panels.group_words).view(WORD).reshape(panels.groups, -1)
    if order is Order.OUTPUTS_LAST:
        grouped = weights.reshape(panels.groups, panels.channels, panels.outputs).mT[..., None]
    else:
        grouped = weights.reshape(panels.groups, panels.outputs, panels.channels, panels.taps)
    for group, target in enumerate(packed):
        group_zeros = zeros if zeros is None or zeros.size == 1 else zeros.reshape(panels.groups, -1)[group]
        with np.errstate(all="ignore"):
            words, leads, header = panels.coding.pack(_as_planes(grouped[group], panels.transforms), group_zeros)
        target[: header.size] = header.view(WORD)
        _fill_panels(
            target[header.size :], words.view(WORD), [lead.view(WORD) for lead in leads], panels.vectors * LANES
        )
    return packed


def _as_planes(weights: Array, transforms: Transforms) -> Array:
    """From (outputs, channels, taps) to (planes, outputs, terms), where a row's terms go by tap and then channel."""
    outputs, channels, taps = weights.shape
    if transforms.planes == 1:
        return weights.mT.reshape(1, outputs, -1)
    to_points = np.kron(matrices(transforms.h)[1], matrices(transforms.w)[1]).astype(np.float32)
    return (to_points @ weights.reshape(-1, taps).T).reshape(-1, outputs, channels)


def _fill_panels(target: Array, words: Array, leads: list[Array], width: int) -> None:
    planes, outputs, depth = words.shape
    start = 0
    for first in range(0, outputs, width):
        count = min(width, outputs - first)
        shape = planes, len(leads) + depth, ceil_div(count, LANES) * LANES
        panel = target[start : start + math.prod(shape)].reshape(shape)
        panel[:, :, count:] = 0
        for i, lead in enumerate(leads):
            panel[:, i, :count] = lead[:, first : first + count]
        panel[:, len(leads) :, :count] = words[:, first : first + count].mT
        start += panel.size
