"""Choosing a convolution's algorithm: the fastest by cost.py's estimate, unless it costs too much memory or packing."""

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from cvdnn_layers.base import Shape
from cvdnn_layers.cpu.gemm.algorithm import Algorithm, Packing, algorithm_for
from cvdnn_layers.cpu.gemm.axis import AxisAlgorithm
from cvdnn_layers.cpu.gemm.cost import best_box, grid_of
from cvdnn_layers.cpu.gemm.microkernel import VectorAxis
from cvdnn_layers.cpu.gemm.rounding import MAX_NOISE
from cvdnn_layers.cpu.gemm.splitting import MAX_NOISE_GAIN
from cvdnn_layers.cpu.gemm.task import Element
from cvdnn_layers.cpu.gemm.winograd import noise_gain
from cvdnn_layers.jit import amx
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.ops.quantized import MAX_INT32_TERMS

MAX_COMBINED = 110  # vectors that the output transform may hold
EXACT_SIZE = 32  # up to this, a pixel more or less changes how well tiles and vectors fit
FEW_OUTPUTS = 2048  # pixels; above this, vectors of channels are not worth a thought
FEW_WEIGHTS, MAX_UNPACKED_TAPS = 1 << 16, 64  # so few are always kept packed, and so is a larger kernel
# The speed-ups for which packed weights may outweigh a layer's input and output. Winograd's are several copies.
WORTH_A_COPY, WORTH_SEVERAL = 1.05, 1.3
WORTH_ROUNDING = 1.15  # the speed-up for which 16 bits replace float32

Candidates = tuple[tuple[AxisAlgorithm, ...], ...]  # for each of D, H and W


class Request(NamedTuple):
    """What an algorithm is wanted for."""

    candidates: Candidates
    channels: int
    outputs: int
    element: Element  # if the weights are packable, 16 bits are only an offer
    winograd: bool
    packable: bool = True  # the left matrix of a MatMul is not


def choose(request: Request, sizes: Shape) -> tuple[Algorithm, Shape, float]:
    """The algorithm and the box for an output of (batch, d, h, w), and the cycles for each pixel of the grid.

    Sizes are rounded up, so that a new one seldom needs a new search. Another algorithm means packing the weights
    again, so they are rounded further for that than for the box. Earlier sizes play no part: the algorithm decides
    a result's last bits.
    """
    search = _best_offer if request.packable and request.element.is_rounded else _best_algorithm
    a = search(request, rounded(sizes, 1))
    return a, *best_box(a, rounded(sizes, 3))[1:]


def rounded(sizes: Shape, bits: int) -> Shape:
    """Up, to this many significant bits."""
    return tuple([n if n <= EXACT_SIZE else -(-n >> (cut := n.bit_length() - bits)) << cut for n in sizes])


@lru_cache(4096)
def _best_algorithm(request: Request, sizes: Shape) -> Algorithm:
    element, small = request.element, request.packable and math.prod(sizes) <= FEW_OUTPUTS

    def floor(a: Algorithm) -> float:
        """The least that it can cost, which spares most algorithms the search for a box."""
        per_vector = a.weights / (16 if element.on_amx else 2) + a.planes * a.channels * 3 + a.products * a.outputs * 2
        return per_vector * math.prod(grid_of(a, sizes)) / LANES

    def cheapest(prepacked: bool) -> Algorithm:
        best, *others = sorted(algorithms(request, small, prepacked), key=floor)
        for other in others:
            if floor(other) < (cost := best_box(best, sizes)[0]) and best_box(other, sizes)[0] < cost:
                best = other
        return best

    if not request.packable or element.is_exact:  # bytes are held once
        return cheapest(prepacked=False)
    best = cheapest(prepacked=True)
    if element == Element.ROUNDED or (worth := _worth_keeping(best, sizes)) == 1:
        return best
    rival = cheapest(prepacked=False)
    return rival if best_box(rival, sizes)[0] < worth * best_box(best, sizes)[0] else best


def _worth_keeping(a: Algorithm, sizes: Shape) -> float:
    """The speed-up that its packed weights must bring."""
    inputs = a.channels * math.prod(grid_of(a, sizes)) * math.prod(axis.step for axis in a.axes)
    light = a.weights <= max(inputs + a.outputs * math.prod(sizes), FEW_WEIGHTS) or a.taps > MAX_UNPACKED_TAPS
    return 1 if light or a.packing is not Packing.PREPACKED else WORTH_SEVERAL if a.winograd else WORTH_A_COPY


@lru_cache(4096)
def _best_offer(request: Request, sizes: Shape) -> Algorithm:
    """Of float32, and all that this CPU has for 16 bits."""
    elements = Element.FLOAT32, *roundings(request.channels)
    plain, *others = [_best_algorithm(request._replace(element=element), sizes) for element in elements]
    kept = plain.packing is Packing.PREPACKED
    worth = {plain: 1} | {a: max(WORTH_ROUNDING, 1 if kept else _worth_keeping(a, sizes)) for a in others}
    return min(worth, key=lambda a: worth[a] * best_box(a, sizes)[0])


def roundings(channels: int) -> list[Element]:
    """The 16-bit elements that are exact enough for a sum over these, and by which this CPU has anything to gain."""
    gains = 2 * TARGET.costs.dots_per_cycle > TARGET.costs.fmas_per_cycle
    return [Element.ROUNDED] * (gains and 2 <= channels <= MAX_NOISE) + [Element.SPLIT] * amx.available()


@lru_cache(512)
def algorithms(request: Request, small: bool, prepacked: bool) -> list[Algorithm]:
    candidates, channels, outputs, element, winograd, _ = request

    def allowed(d: AxisAlgorithm, h: AxisAlgorithm, w: AxisAlgorithm) -> bool:
        points = h.transform.points * w.transform.points
        if points == 1:
            return d.transform.points == 1
        if element.in_quads:  # bytes have no room for a transform
            return False
        if any(own.transform.points == 6 and own.transform.balanced != element.is_rounded for own in (h, w)):
            return False
        if element == Element.PAIRS:  # with its fraction bits, the largest sum must still fit an int32
            bits, terms = [h.transform.fraction_bits, w.transform.fraction_bits], d.kernel * h.kernel * w.kernel
            if None in bits or 2 * channels * terms << sum(filter(None, bits)) > MAX_INT32_TERMS:
                return False
        gain = noise_gain(h.transform) * noise_gain(w.transform)
        if element == Element.ROUNDED and channels * gain > MAX_NOISE or element.on_amx and gain > MAX_NOISE_GAIN:
            return False
        # Two axes are transformed at most: with three, the weights outgrow the caches and the rounding error grows.
        # A transform along H alone would need W's stride, so W comes first.
        return winograd and d.transform.points == 1 and w.transform.points > 1 and points * w.phases <= MAX_COMBINED

    return [
        algorithm_for(own, channels, outputs, vector_axis, prepacked, element)
        for own in product(*candidates)
        if allowed(*own)
        for vector_axis in list(VectorAxis)[: 1 + (small and not element.on_amx)]
    ]
