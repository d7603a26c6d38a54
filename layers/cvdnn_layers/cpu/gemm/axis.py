"""The algorithms for one axis of a convolution or a deconvolution. Those of several axes multiply.

A stride-s deconvolution is s small convolutions, its *phases*, whose outputs interleave; a
convolution has one phase. Either way, the axis is a *grid* of positions, at each of which a phase
sums some weighted inputs. The inputs are staged as *planes*, so that neighbours on the grid read
neighbours in memory, and a tap is a plane and a shift. Each sum is a *product*: a row of the GEMM.

    shifted    one plane for each residue of the stride; taps shift into a halo
    im2col     one plane for each tap, and no halo: for maps so small that a halo would be most of them
    Winograd   a position is a tile of outputs, with one plane and one product for each point

With kernel 4, stride 2 and pad 1, y[2i] = w1 x[i] + w3 x[i-1] and y[2i+1] = w0 x[i+1] + w2 x[i]: two phases, one
plane, shifts from 0 to 2, and so a halo of 2. Start the grid one output early (a *lead* of 1), and position i makes
y[2i-1] and y[2i], both from x[i-1] and x[i]. The halo is then 1, and both phases can be rows of one register tile.

The phases of a deconvolution share one Winograd transform of the input. A phase with fewer taps
than the transform has vanishes at some points, and those products are left out.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.gemm.winograd import Transform, matrices
from cvdnn_layers.cpu.launch import ceil_div
from cvdnn_layers.geometry import Axis
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.symbolic import opaque

Phase = tuple[tuple[int, int], ...]  # each tap's index in the kernel, and its offset in the input
WINOGRAD_TILES = 2, 4
MAX_FILTER = 4  # taps of one transform
MAX_WINOGRAD_KERNEL = 64


class Read(NamedTuple):
    offset: int  # the index of a plane's offset
    point: int  # Winograd's
    shift: int


@dataclass(frozen=True, eq=False)
class AxisAlgorithm:
    transform: Transform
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
        return len(self.products) // self.transform.points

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
        matrix = np.eye(self.kernel)[self.filters] if self.filters.ndim == 1 else self.filters
        return tuple(map(tuple, matrix.tolist()))

    def grid(self, out: int) -> int:
        """The positions that make so many outputs. Dilated tiles come in whole runs."""
        dilation = self.transform.dilation
        return ceil_div(out + self.lead, self.phases * self.transform.tile * dilation) * dilation

    def filtered(self, weights: Array, axis: int) -> Array:
        """The kernel's axis becomes one with an entry for each read."""
        if self.filters.ndim == 1:
            return weights.take(self.filters, axis)
        return np.moveaxis(np.tensordot(self.filters.astype(np.float32), weights, (1, axis)), 0, axis)


def _direct(phases: Sequence[Phase], step: int, lead: int, im2col: bool) -> AxisAlgorithm:
    origin = min((offset for phase in phases for _, offset in phase), default=0)
    places = [[(0, at - origin) if im2col else divmod(at - origin, step) for _, at in phase] for phase in phases]
    offsets = sorted({offset for phase in places for _, offset in phase}) or [0]
    plane = {offset: i for i, offset in enumerate(offsets)}
    products = tuple(tuple(Read(plane[offset], 0, shift) for shift, offset in phase) for phase in places)
    taps = np.array([tap for phase in phases for tap, _ in phase], np.intp)
    return AxisAlgorithm(Transform(), step, lead, origin, tuple(offsets), products, taps)


def _winograd(phases: Sequence[Phase], kernel: int, lead: int, tile: int, balanced: bool) -> AxisAlgorithm | None:
    """A long filter is cut into pieces of a tile's length, each of which reads the next tile's transform."""
    offsets = [offset for phase in phases for _, offset in phase]
    origin = min(offsets, default=0)
    dilation = math.gcd(*[offset - origin for offset in offsets])
    if not dilation or dilation > (LANES if len(phases) == 1 else 1):
        return None
    length = (max(offsets) - origin) // dilation + 1
    if length > MAX_FILTER and tile < MAX_FILTER:
        return None
    transform = Transform(tile, min(length, MAX_FILTER), dilation, balanced)
    if balanced and transform.points != 6:
        return None
    products = []
    filters = []
    for phase in phases:
        for point, row in enumerate(matrices(transform)[1]):
            pieces = np.zeros((ceil_div(length, transform.taps), kernel))
            for tap, offset in phase:
                piece, position = divmod((offset - origin) // dilation, transform.taps)
                pieces[piece, tap] = row[position]
            used = np.flatnonzero(pieces.any(1))
            products.append(tuple(Read(0, point, int(piece) * dilation) for piece in used))
            filters.append(pieces[used])
    return AxisAlgorithm(transform, tile, lead, origin, (0,), tuple(products), np.concatenate(filters))


def phases_of(taps: Sequence[int], stride: int, dilation: int, begin: int, transposed: bool) -> list[Phase]:
    phases: list[list[tuple[int, int]]] = [[] for _ in range(stride if transposed else 1)]
    for tap in taps:
        offset = tap * dilation - begin
        if transposed:
            back, phase = divmod(offset, stride)
            phases[phase].append((tap, -back))
        else:
            phases[0].append((tap, offset))
    return [tuple(sorted(phase, key=lambda tap: tap[1])) for phase in phases]


@opaque
@lru_cache(512)
def _algorithms(
    kernel: int, stride: int, dilation: int, begin: int, transposed: bool, taps: Sequence[int]
) -> tuple[AxisAlgorithm, ...]:
    offered: list[AxisAlgorithm | None] = []
    # Starting the grid where the uncropped output starts makes all phases read the same inputs, for one more position.
    for lead in sorted({0, begin % stride}) if transposed else [0]:
        ordered = phases_of(taps, stride, dilation, begin - lead, transposed)
        step = 1 if transposed else stride
        shifted = _direct(ordered, step, lead, im2col=False)
        offered.append(shifted)
        if shifted.halo:
            offered.append(_direct(ordered, step, lead, im2col=True))
        if step == 1 and kernel <= MAX_WINOGRAD_KERNEL:
            offered += [_winograd(ordered, kernel, lead, *form) for form in product(WINOGRAD_TILES, (False, True))]
    return tuple(replace(one, kernel=kernel, transposed=transposed) for one in offered if one)


def algorithms_for(axis: Axis, transposed: bool) -> tuple[AxisAlgorithm, ...]:
    if axis.size < axis.span or axis.out < axis.span:
        return _on_a_small_map(axis, transposed)
    return _algorithms(axis.kernel, axis.stride, axis.dilation, axis.begin, transposed, range(axis.kernel))


@opaque
def _on_a_small_map(axis: Axis, transposed: bool) -> tuple[AxisAlgorithm, ...]:
    """Some taps may meet nothing but padding. A long kernel loses them in eighths, so that sizes share their tables."""
    every = range(axis.kernel)
    taps: Sequence[int] = tuple([tap for tap in every if axis.reach(tap, transposed)]) or every
    eighth = axis.kernel // 8
    if eighth > 8:
        taps = range(taps[0] // eighth * eighth, min((taps[-1] // eighth + 1) * eighth, axis.kernel))
    return _algorithms(axis.kernel, axis.stride, axis.dilation, axis.begin, transposed, taps)


POINTWISE = _algorithms(1, 1, 1, 0, False, range(1))[0]
