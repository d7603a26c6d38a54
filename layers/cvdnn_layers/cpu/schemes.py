"""The algorithms for one axis of a convolution or a deconvolution. Those of several axes multiply.

A stride-s deconvolution is s small convolutions, its *phases*, whose outputs interleave; a
convolution has one phase. Either way, the axis is a *grid* of positions, at each of which a phase
sums some weighted inputs. The inputs are staged as *planes*, so that neighbours on the grid read
neighbours in memory, and a tap is a plane and a shift. Each sum is a *product*: a row of the GEMM.

    shifted    one plane for each residue of the stride; taps shift into a halo
    unfolded   one plane for each tap, and no halo: im2col, for maps so small that a halo would be most of them
    Winograd   a position is a tile of outputs, with one plane and one product for each point

The phases of a deconvolution share one Winograd transform of the input. A phase with fewer taps
than the transform has vanishes at some points, and those products are left out.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.geometry import Axis
from cvdnn_layers.kernels.target import LANES
from cvdnn_layers.kernels.winograd import Form, matrices
from cvdnn_layers.symbolic import opaque

Phase = tuple[tuple[int, int], ...]  # each tap's index in the kernel, and its offset in the input
Read = tuple[int, int, int]  # the index of a plane's offset, a Winograd point, a shift
WINOGRAD_TILES, LONGEST_FILTER = (2, 4), 4


@dataclass(frozen=True, eq=False)
class Scheme:
    form: Form
    step: int  # inputs from one grid position to the next
    lead: int  # outputs that the grid makes before the first real one
    origin: int  # the input that position 0 starts at
    offsets: tuple[int, ...]  # of the planes, from there
    products: tuple[tuple[Read, ...], ...]  # by phase, then point
    filters: Array  # for each read of each product: a tap's index or, with Winograd, a factor for every tap
    kernel: int = 1
    transposed: bool = False

    @cached_property
    def phases(self) -> int:
        return len(self.products) // self.form.points

    @cached_property
    def halo(self) -> int:
        return max((shift for reads in self.products for _, _, shift in reads), default=0)

    @cached_property
    def classes(self) -> Counter[tuple[Read, ...]]:
        """Products that read the same inputs can be rows of one tile."""
        return Counter(self.products)

    @cached_property
    def key(self) -> tuple[object, ...]:
        """All that the packed weights depend on."""
        return self.products, self.filters.tobytes()

    @cached_property
    def factors(self) -> tuple[tuple[float, ...], ...]:
        """`filters`, with a factor for every tap in either case."""
        return tuple(
            map(tuple, (np.eye(self.kernel)[self.filters] if self.filters.ndim == 1 else self.filters).tolist())
        )

    def grid(self, out: int) -> int:
        return -(-(out + self.lead) // (self.phases * self.form.tile * self.form.dilation)) * self.form.dilation

    def transform(self, weights: Array, axis: int) -> Array:
        """The kernel's axis becomes one with an entry for each read."""
        if self.filters.ndim == 1:
            return weights.take(self.filters, axis)
        return np.moveaxis(np.tensordot(self.filters.astype(np.float32), weights, (1, axis)), 0, axis)


def _direct(phases: Sequence[Phase], step: int, lead: int, unfolded: bool) -> Scheme:
    origin = min((offset for phase in phases for _, offset in phase), default=0)
    places = [
        [(0, offset - origin) if unfolded else divmod(offset - origin, step) for _, offset in phase] for phase in phases
    ]
    offsets = sorted({offset for phase in places for _, offset in phase}) or [0]
    plane = {offset: i for i, offset in enumerate(offsets)}
    products = tuple(tuple((plane[offset], 0, shift) for shift, offset in phase) for phase in places)
    taps = np.array([tap for phase in phases for tap, _ in phase], np.intp)
    return Scheme(Form(), step, lead, origin, tuple(offsets), products, taps)


def _winograd(phases: Sequence[Phase], kernel: int, lead: int, tile: int) -> Scheme | None:
    """A long filter is cut into pieces of a tile's length, each of which reads the next tile's transform."""
    offsets = [offset for phase in phases for _, offset in phase]
    origin = min(offsets, default=0)
    dilation = math.gcd(*[offset - origin for offset in offsets])
    if not dilation or dilation > (LANES if len(phases) == 1 else 1):
        return None
    length = (max(offsets) - origin) // dilation + 1
    if length > LONGEST_FILTER and tile < LONGEST_FILTER:
        return None
    form = Form(tile, min(length, LONGEST_FILTER), dilation)
    products, filters = [], []
    for phase in phases:
        for point, row in enumerate(matrices(form)[1]):
            pieces = np.zeros((-(-length // form.taps), kernel))
            for tap, offset in phase:
                piece, position = divmod((offset - origin) // dilation, form.taps)
                pieces[piece, tap] = row[position]
            used = np.flatnonzero(pieces.any(1))
            products.append(tuple((0, point, int(piece) * dilation) for piece in used))
            filters.append(pieces[used])
    return Scheme(form, tile, lead, origin, (0,), tuple(products), np.concatenate(filters))


def phases_of(taps: Sequence[int], stride: int, dilation: int, begin: int, transposed: bool) -> list[Phase]:
    phases: list[list[tuple[int, int]]] = [[] for _ in range(stride if transposed else 1)]
    for tap in taps:
        back, phase = divmod(tap * dilation - begin, stride)
        phases[phase if transposed else 0].append((tap, -back if transposed else tap * dilation - begin))
    return [tuple(sorted(phase, key=lambda tap: tap[1])) for phase in phases]


@opaque
@lru_cache(512)
def _schemes(
    kernel: int, stride: int, dilation: int, begin: int, transposed: bool, taps: Sequence[int]
) -> tuple[Scheme, ...]:
    found: list[Scheme | None] = []
    # Starting the grid where the uncropped output starts makes all phases read the same inputs, for one more position.
    for lead in sorted({0, begin % stride}) if transposed else [0]:
        ordered, step = phases_of(taps, stride, dilation, begin - lead, transposed), 1 if transposed else stride
        found.append(shifted := _direct(ordered, step, lead, unfolded=False))
        if shifted.halo:
            found.append(_direct(ordered, step, lead, unfolded=True))
        if step == 1 and kernel <= 64:
            found += [_winograd(ordered, kernel, lead, tile) for tile in WINOGRAD_TILES]
    return tuple(replace(scheme, kernel=kernel, transposed=transposed) for scheme in found if scheme)


def schemes_for(axis: Axis, transposed: bool) -> tuple[Scheme, ...]:
    taps: Sequence[int] = range(axis.kernel)
    if min(axis.size, axis.out) < axis.span:  # on so small a map, some taps may meet nothing but padding
        taps = tuple([tap for tap in taps if axis.reach(tap, transposed)]) or taps
    return _schemes(axis.kernel, axis.stride, axis.dilation, axis.begin, transposed, taps)


POINTWISE = _schemes(1, 1, 1, 0, False, range(1))[0]
