"""Choosing a convolution's algorithm: the fastest by cost.py's estimate, unless it costs too much memory or packing."""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import product

from cvdnn_layers.base import Shape
from cvdnn_layers.cpu.algorithm import Algorithm, algorithm_for
from cvdnn_layers.cpu.cost import best_box, grid_of
from cvdnn_layers.cpu.schemes import Scheme
from cvdnn_layers.kernels.target import LANES

MOST_COMBINED = 110  # vectors that the output transform may hold
EXACT_SIZE = 32  # up to this, a pixel more or less changes how well tiles and vectors fit
FEW_OUTPUTS = 2048  # pixels; above this, an upright tile is not worth a thought
MANY_WEIGHTS, WORTH_PACKING = 1 << 15, 1.25  # so many are packed anew only for such a speed-up
FEW_WEIGHTS, MOST_LEAN_TAPS = 1 << 16, 64  # so few are always kept packed, and so is a larger kernel
# The speed-ups for which packed weights may outweigh a layer's input and output. Winograd's are several copies.
WORTH_A_COPY, WORTH_SEVERAL = 1.05, 1.3

Options = tuple[tuple[Scheme, ...], ...]  # for each of D, H and W


class Chooser:
    """One Net's choices. Sizes are rounded up, so that a new one seldom needs a new search.

    Another algorithm means packing the weights again, and keeping both packings. So sizes are rounded further
    for the algorithm than for the box, and a large layer stays with one that it has unless a new one pays.
    """

    def __init__(self, winograd: bool) -> None:
        self._winograd = winograd
        self._chosen: dict[tuple[Options, int, int, bool], dict[Shape, Algorithm]] = {}

    def choose(
        self, options: Options, channels: int, outputs: int, sizes: Shape, packable: bool = True
    ) -> tuple[Algorithm, Shape, float]:
        """The algorithm and the box for an output of (batch, d, h, w), and the cycles for each pixel of the grid.

        The left matrix of a MatMul is not `packable`.
        """
        chosen, rough = self._chosen.setdefault((options, channels, outputs, packable), {}), rounded(sizes, 1)
        if rough not in chosen:
            best = _best_algorithm(options, channels, outputs, rough, self._winograd, packable)
            if chosen and best.weights > MANY_WEIGHTS:
                kept = min(dict.fromkeys(chosen.values()), key=lambda known: best_box(known, rough)[0])
                if best_box(kept, rough)[0] < WORTH_PACKING * best_box(best, rough)[0] + best.weights / 2:
                    best = kept
            chosen[rough] = best
        return chosen[rough], *best_box(chosen[rough], rounded(sizes, 3))[1:]


def rounded(sizes: Shape, bits: int) -> Shape:
    """Up, to this many significant bits."""
    return tuple(
        [size if size <= EXACT_SIZE else -(-size >> (cut := size.bit_length() - bits)) << cut for size in sizes]
    )


@lru_cache(4096)
def _best_algorithm(
    options: Options, channels: int, outputs: int, sizes: Shape, winograd: bool, packable: bool
) -> Algorithm:
    def floor(a: Algorithm) -> float:
        """The least that it can cost, which spares most algorithms the search for a box."""
        per_vector = a.weights / 2 + a.planes * channels * 3 + a.products * outputs * 2
        return per_vector * math.prod(grid_of(a, sizes)) / LANES

    def cheapest(lean: bool) -> Algorithm:
        small = packable and math.prod(sizes) <= FEW_OUTPUTS
        best, *others = sorted(algorithms(options, channels, outputs, winograd, small, lean), key=floor)
        for other in others:
            if floor(other) < (cost := best_box(best, sizes)[0]) and best_box(other, sizes)[0] < cost:
                best = other
        return best

    if not packable:
        return cheapest(lean=True)
    best = cheapest(lean=False)
    inputs = channels * math.prod(grid_of(best, sizes)) * math.prod(scheme.step for scheme in best.schemes)
    if best.weights <= max(inputs + outputs * math.prod(sizes), FEW_WEIGHTS) or best.taps > MOST_LEAN_TAPS:
        return best
    lean, worth = cheapest(lean=True), WORTH_SEVERAL if best.winograd else WORTH_A_COPY
    return lean if best_box(lean, sizes)[0] < worth * best_box(best, sizes)[0] else best


@lru_cache(512)
def algorithms(
    options: Options, channels: int, outputs: int, winograd: bool, small: bool, lean: bool
) -> list[Algorithm]:
    def allowed(d: Scheme, h: Scheme, w: Scheme) -> bool:
        points = h.form.points * w.form.points
        if points == 1:
            return d.form.points == 1
        # Two axes are transformed at most: with three, the weights outgrow the caches and the rounding error grows.
        # A transform along H alone would need W's stride, so W comes first.
        return winograd and d.form.points == 1 and w.form.points > 1 and points * w.phases <= MOST_COMBINED

    return [
        algorithm_for(own, channels, outputs, upright, lean)
        for own in product(*options)
        if allowed(*own)
        for upright in {False, small}
    ]
