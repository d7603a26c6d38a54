"""Whether a Reshape scrambles a tensor of another size.

A Reshape keeps the order of the elements, and moves only the cuts between axes. A cut is a product of leading sizes:
(1, 4, 4, 6) has the cuts 1, 4, 16 and 96, and (1, 1, 2, 2, 4, 6) has 1, 2, 4, 16 and 96. Cuts that meet at the exported
size must meet at any other. For the blob (1, 4, 6, 4), one side's 16 has become 24: its rows are cut in the middle.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise

from cvdnn_onnx.runtime.fixed_sizes.side_by_side import SizePair

ONE = SizePair(1, 1)


class MergedAxes:
    """The cuts within axes that were made of several, as tokens are of a picture. An axis is known by its extent."""

    def __init__(self) -> None:
        self._cuts: dict[SizePair, set[SizePair]] = defaultdict(set)

    def scrambles(self, old: Sequence[SizePair], new: Sequence[SizePair]) -> bool:
        old_cuts = self._all_cuts(old)
        new_cuts = set(_bounds(new)[1:])
        meeting = {cut.exported for cut in old_cuts} & {cut.exported for cut in new_cuts}
        if meeting != {cut.exported for cut in old_cuts & new_cuts}:
            return True
        # A cut through an axis of constant size, as between groups of channels, must stay at its place in that axis.
        for start, stop in pairwise(sorted({ONE, *old_cuts})):
            if stop.exported * start.given == stop.given * start.exported:
                within = [cut for cut in new_cuts if start.exported < cut.exported < stop.exported]
                if any(cut.exported * start.given != cut.given * start.exported for cut in within):
                    return True
        return False

    def note(self, old: Sequence[SizePair], new: Sequence[SizePair]) -> None:
        """A tensor has been reshaped."""
        old_cuts = self._all_cuts(old)
        for start, extent in zip(_bounds(new), new):
            inner = [cut.over(start) for cut in old_cuts]
            self._cuts[extent] |= {cut for cut in inner if cut and 1 < cut.exported < extent.exported}

    def hides_a_change(self, extent: SizePair) -> bool:
        """As 240 tokens do, which were 12 rows of 20 and are now 20 rows of 12."""
        return not extent.varies and any(cut.varies for cut in self._cuts[extent])

    def strides(self, extent: SizePair) -> set[int]:
        """The exported sizes by which a position along this axis is taken apart, where those vary."""
        strides = [extent, *(extent.over(cut) for cut in self._cuts[extent])]
        return {stride.exported for stride in strides if stride and stride.varies}

    def _all_cuts(self, shape: Sequence[SizePair]) -> set[SizePair]:
        bounds = _bounds(shape)
        inner = {start.times(cut) for start, extent in zip(bounds, shape) for cut in self._cuts[extent]}
        return inner.union(bounds[1:])


def _bounds(shape: Sequence[SizePair]) -> list[SizePair]:
    """For each axis, the product of the sizes before it; and then that of all."""
    return list(accumulate(shape, SizePair.times, initial=ONE))
