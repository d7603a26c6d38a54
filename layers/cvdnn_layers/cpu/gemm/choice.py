"""Choosing a convolution's algorithm: the fastest by cost.py's estimate, unless it costs too much memory or packing."""

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from cvdnn_layers.base import Shape
from cvdnn_layers.cpu.formats import roundings
from cvdnn_layers.cpu.formats.base import Format, WinogradSum
from cvdnn_layers.cpu.formats.float32 import FLOATS
from cvdnn_layers.cpu.gemm.algorithm import Algorithm, Packing, algorithm_for
from cvdnn_layers.cpu.gemm.axis import AxisAlgorithm
from cvdnn_layers.cpu.gemm.cost import best_box, grid_of, least_cycles
from cvdnn_layers.cpu.gemm.winograd import noise_gain
from cvdnn_layers.cpu.launch import ceil_div

MAX_COMBINED = 110  # vectors that the output transform may hold
EXACT_SIZE = 32  # up to this, a pixel more or less changes how well tiles and vectors fit
FEW_WEIGHTS = 1 << 16  # so few are always kept packed
MAX_UNPACKED_TAPS = 64  # and so is a larger kernel
# The speed-ups for which packed weights may outweigh a layer's input and output. Winograd's are several copies.
WORTH_A_COPY = 1.05
WORTH_SEVERAL = 1.3
WORTH_ROUNDING = 1.15  # the speed-up for which 16 bits replace float32

Candidates = tuple[tuple[AxisAlgorithm, ...], ...]  # for each of D, H and W


class Request(NamedTuple):
    """What an algorithm is wanted for."""

    candidates: Candidates
    channels: int
    outputs: int
    format: Format  # if the weights are packable, 16 bits are only an offer
    winograd: bool
    packable: bool = True  # the left matrix of a MatMul is not
    in_words: bool = False  # each pass puts the weights into words, so no packing of them can be kept


def choose(request: Request, sizes: Shape) -> tuple[Algorithm, Shape, float]:
    """The algorithm and the box for an output of (batch, d, h, w), and the cycles for each pixel of the grid.

    Sizes are rounded up, so that a new one seldom needs a new search. Another algorithm means packing the weights
    again, so they are rounded further for that than for the box. Earlier sizes play no part: the algorithm decides
    a result's last bits.
    """
    search = _best_offer if request.packable and request.format.is_rounded else _best_algorithm
    a = search(request, rounded(sizes, 1))
    _, box, pixel_cycles = best_box(a, rounded(sizes, 3))
    return a, box, pixel_cycles


def rounded(sizes: Shape, bits: int) -> Shape:
    """Up, to this many significant bits: 100 becomes 128 with one, and 112 with three."""

    def up(size: int) -> int:
        unit = 1 << (size.bit_length() - bits)
        return ceil_div(size, unit) * unit

    return tuple([size if size <= EXACT_SIZE else up(size) for size in sizes])


@lru_cache(4096)
def _best_algorithm(request: Request, sizes: Shape) -> Algorithm:

    def cheapest(prepacked: bool) -> Algorithm:
        best, *others = sorted(algorithms(request, prepacked), key=lambda a: least_cycles(a, sizes))
        for other in others:
            cycles = best_box(best, sizes).cycles
            if least_cycles(other, sizes) < cycles and best_box(other, sizes).cycles < cycles:
                best = other
        return best

    if not request.packable or request.in_words:
        return cheapest(prepacked=False)
    best = cheapest(prepacked=True)
    worth = _worth_keeping(best, sizes)
    if worth == 1 or not request.format.packs_in_a_task:
        return best
    rival = cheapest(prepacked=False)
    return rival if best_box(rival, sizes).cycles < worth * best_box(best, sizes).cycles else best


def _worth_keeping(a: Algorithm, sizes: Shape) -> float:
    """The speed-up that its packed weights must bring."""
    inputs = a.channels * math.prod(grid_of(a, sizes)) * math.prod(axis.step for axis in a.axes)
    is_light = a.weights <= max(inputs + a.outputs * math.prod(sizes), FEW_WEIGHTS)
    if is_light or a.taps > MAX_UNPACKED_TAPS or a.packing is not Packing.PREPACKED:
        return 1
    return WORTH_SEVERAL if a.winograd else WORTH_A_COPY


@lru_cache(4096)
def _best_offer(request: Request, sizes: Shape) -> Algorithm:
    """Of float32, and all that this CPU has for 16 bits."""
    formats = FLOATS, *roundings(request.channels)
    plain, *others = [_best_algorithm(request._replace(format=format), sizes) for format in formats]
    kept = plain.packing is Packing.PREPACKED
    worth = {plain: 1} | {a: max(WORTH_ROUNDING, 1 if kept else _worth_keeping(a, sizes)) for a in others}
    return min(worth, key=lambda a: worth[a] * best_box(a, sizes).cycles)


def _is_allowed(request: Request, d: AxisAlgorithm, h: AxisAlgorithm, w: AxisAlgorithm) -> bool:
    # Two axes are transformed at most: with three, the weights outgrow the caches and the rounding error grows.
    if d.transform.points > 1:
        return False
    points = h.transform.points * w.transform.points
    if points == 1:
        return True
    # A transform along H alone would need W's stride, so W comes first.
    if not request.winograd or w.transform.points == 1 or points * w.phases > MAX_COMBINED:
        return False
    if any(axis.transform.points == 6 and axis.transform.balanced != request.format.is_rounded for axis in (h, w)):
        return False
    h_bits, w_bits = h.transform.fraction_bits, w.transform.fraction_bits
    transformed = WinogradSum(
        request.channels,
        taps=d.kernel * h.kernel * w.kernel,
        noise_gain=noise_gain(h.transform) * noise_gain(w.transform),
        fraction_bits=None if h_bits is None or w_bits is None else h_bits + w_bits,
    )
    return request.format.bears_winograd(transformed)


@lru_cache(512)
def algorithms(request: Request, prepacked: bool) -> list[Algorithm]:
    return [
        algorithm_for(axes, request.channels, request.outputs, prepacked, request.format)
        for axes in product(*request.candidates)
        if _is_allowed(request, *axes)
    ]
