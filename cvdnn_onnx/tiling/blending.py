"""Tiles for a model that no tiling gets exactly: windows of one size that overlap, and fade towards their edges."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction

import numpy as np

from cvdnn_layers.base import TensorSpec, error
from cvdnn_onnx.graph import Graph
from cvdnn_onnx.runtime.session import Session
from cvdnn_onnx.specs import Specs
from cvdnn_onnx.tiling.axes import SpatialAxis, likely_scale, share_that_fits
from cvdnn_onnx.tiling.fields import PROBE, Track, with_companions
from cvdnn_onnx.tiling.graphs import resolve
from cvdnn_onnx.tiling.grids import Grid

DEFAULT_WINDOW = 1 << 18  # pixels: 512 x 512, or 64 x 64 x 64
MULTIPLE = 64  # few models refuse a size that is a multiple of this
# By how many windows the input is lengthened to measure a scale. The first is the most exact, but may pass a bound that
# the picture does not, such as the 1,000,000,000 at which tf2onnx ends a Slice.
GROWTHS = (PROBE, 64, 1)
MAX_UNLIKENESS = 1.5  # a picture's scales differ from axis to axis by a factor of at most e to this


class Blending:
    def __init__(self, graph: Graph, inputs: Specs, axes: Sequence[SpatialAxis]) -> None:
        self._graph = graph
        self._inputs = inputs
        self._axes = axes
        self._lead = axes[0].lead

    def plan(self, session: Session, tile: Sequence[int], overlap: Sequence[int]) -> tuple[list[Grid], Specs]:
        """The grid along each axis, and the whole outputs."""
        graph = self._graph
        axes = self._axes
        window = list(tile) or [self._default_window(axis) for axis in axes]
        candidates = {name: track for axis in axes for name, track in axis.tracks.items()}
        cut, specs = with_companions(self._lead, candidates, lambda names: (names, self._sized(names, window)))
        while not tile and share_that_fits(graph, specs) < 1 and max(window) > 4 * max(*overlap, 1):
            smaller = [size // 2 if size == max(window) else size for size in window]
            if not self._outputs(cut, smaller):
                break
            window = smaller
            specs = self._sized(cut, smaller)
        if not specs.keys() >= set(graph.outputs):
            specs |= self._outputs_of_a_run(session, specs)

        measured = self._measured_tracks(cut, window, specs)
        tracks = measured or {name: self._guessed_tracks(name, specs[name], window) for name in graph.outputs}
        whole = self._outputs(cut, [axis.size for axis in axes]) if measured else {}
        fitted = [min(size, axis.size) for size, axis in zip(window, axes)]
        if measured and self._outputs(cut, fitted):
            specs = self._sized(cut, fitted)  # the model takes a smaller window, so nothing needs padding

        grids = []
        outputs = {name: specs[name] for name in graph.outputs}
        for i, axis in enumerate(axes):
            along = {name: track for name, track in axis.tracks.items() if name in cut}
            totals = {}
            for name in graph.outputs:
                along[name] = track = tracks[name][i]
                y = whole.get(name) or track.grown(specs[name], axis.size - specs[self._lead].shape[axis.dim])
                totals[name] = max(track.pixels(y), 1)
                outputs[name] = track.resized(outputs[name], totals[name])
            grids.append(_grid(self._lead, along, specs, totals, overlap[i]))
        return grids, outputs

    def _outputs_of_a_run(self, session: Session, specs: Specs) -> Specs:
        """For outputs whose shapes depend on data."""
        fed = {name: specs[name] for name in self._inputs}
        zeros = {name: np.zeros(x.shape, x.dtype) if x.value is None else x.value for name, x in fed.items()}
        return {name: TensorSpec(y.shape, y.dtype) for name, y in zip(self._graph.outputs, session.run(zeros))}

    def _default_window(self, axis: SpatialAxis) -> int:
        declared = self._graph.inputs[self._lead].shape
        if declared and isinstance(size := declared[axis.dim], int) and size > 0:
            return size
        return min(round(DEFAULT_WINDOW ** (1 / len(self._axes))), -(-axis.size // MULTIPLE) * MULTIPLE)

    def _sized(self, cut: Collection[str], window: Sequence[int]) -> Specs:
        specs = dict(self._inputs)
        for axis, size in zip(self._axes, window):
            specs |= {n: t.resized(specs[n], math.ceil(size * t.scale)) for n, t in axis.tracks.items() if n in cut}
        return resolve(self._graph, specs)[1]

    def _outputs(self, cut: Collection[str], window: Sequence[int]) -> Specs:
        """Nothing if the model refuses this window, or only a run would tell."""
        with suppress(error, KeyError):
            specs = self._sized(cut, window)
            return {name: specs[name] for name in self._graph.outputs}
        return {}

    def _measured_tracks(self, cut: Collection[str], window: list[int], specs: Specs) -> dict[str, list[Track]]:
        """Each output's axes, from how it grows with the window. Nothing if one does not."""
        tracks: dict[str, list[Track]] = {}
        for name in self._graph.outputs:
            along_axes = [self._measured_track(name, specs[name], cut, window, i) for i in range(len(window))]
            tracks[name] = [track for track in along_axes if track]
            if len({track.dim for track in tracks[name]}) < len(tracks[name]):  # such as a detector's list of boxes
                raise _no_picture(name, specs[name], window)
        return tracks if all(len(measured) == len(window) for measured in tracks.values()) else {}

    def _measured_track(
        self, name: str, y: TensorSpec, cut: Collection[str], window: list[int], index: int
    ) -> Track | None:
        """How the output `y` grows with one axis of the window. That must hold up to the picture's size."""
        axis = self._axes[index]
        size = window[index]

        def output_at(length: int) -> TensorSpec | None:
            return self._outputs(cut, [*window[:index], length, *window[index + 1 :]]).get(name)

        # A model may refuse the picture's own size, but takes a multiple of the window.
        reach = axis.size if output_at(axis.size) else math.ceil(axis.size / size) * size
        checkpoints = {length: output_at(length) for length in (reach, min(2 * size, reach)) if length > size}
        grows = False
        for windows in GROWTHS:
            track = _growth(y, output_at(size + windows * size), windows * size, size)
            if track is None:
                continue
            grows = True
            slack = track.scale * size / 4 + 1  # strides round the sizes
            errors = [
                track.pixels(longer) - track.pixels(track.grown(y, length - size))
                for length, longer in checkpoints.items()
                if longer and longer.rank == y.rank
            ]
            if all(abs(pixels) <= slack for pixels in errors):
                return track
        if grows:
            raise error(
                f"output {name!r} does not grow in step with axis {axis.dim} of input {axis.lead!r} from {size} to "
                f"{reach} pixels, so its tiles cannot be blended"
            )
        return None

    def _guessed_tracks(self, name: str, y: TensorSpec, window: Sequence[int]) -> list[Track]:
        """For a model of fixed size: the last axes, or those before the channels, whichever is more like the window."""

        def unlikeness(first: int) -> float:
            ratios = [math.log(out / size) for out, size in zip(y.shape[first:], window)]
            return max(ratios) - min(ratios) + (0 if first == usual else 1)

        last = y.rank - len(window)
        channels_last = self._axes[-1].dim < self._inputs[self._lead].rank - 1
        usual = last - 1 if channels_last else last  # the input's own layout
        firsts = [first for first in (last, last - 1) if first >= 0 and min(y.shape[first:][: len(window)]) > 1]
        scores = y.rank < 3 <= self._inputs[self._lead].rank and y.size < math.prod(window)
        first = min(firsts, key=unlikeness, default=None)
        if scores or y.dtype.hasobject or first is None or unlikeness(first) > MAX_UNLIKENESS:
            raise _no_picture(name, y, window)
        return [Track(dim, likely_scale(y.shape[dim], size)) for dim, size in enumerate(window, first)]


def _growth(y: TensorSpec, longer: TensorSpec | None, extra: int, window: int) -> Track | None:
    """The one dimension of `y` that is `longer` for an input with `extra` pixels more."""
    if longer is None:
        return None
    dims = [dim for dim, (before, after) in enumerate(zip(y.shape, longer.shape)) if after > before]
    if len(dims) != 1:
        return None
    [dim] = dims
    scale = Fraction(longer.shape[dim] - y.shape[dim], extra).limit_denominator(window)
    return Track(dim, scale) if scale else None


def _no_picture(name: str, y: TensorSpec, window: Sequence[int]) -> error:
    return error(f"output {name!r} has shape {y.shape} for a tile of {window}, so it is no picture to blend")


def _grid(lead: str, tracks: Mapping[str, Track], tile: Specs, totals: Mapping[str, int], overlap: int) -> Grid:
    """Windows that overlap by at least `overlap`, and cover `totals` pixels of each output."""
    sizes = {name: track.pixels(tile[name]) for name, track in tracks.items()}
    period = math.lcm(*[track.scale.denominator for track in tracks.values()])
    covered = int(min(sizes[name] / tracks[name].scale for name in (lead, *totals)))
    last = math.ceil(max((totals[name] - sizes[name]) / tracks[name].scale for name in totals) / period) * period
    if last > 0 and overlap + period > covered:
        raise error(f"overlap is {overlap}, but must be at most {covered - period} for tiles of {sizes[lead]}")
    starts = [*range(0, last, max(covered - overlap, period) // period * period), max(last, 0)]
    bounds = {}
    fades = {}
    for name, total in totals.items():
        size = sizes[name]
        firsts = [int(start * tracks[name].scale) for start in starts]
        if tile[name].dtype.kind in "biu":  # labels have no average, so each pixel comes from the nearest tile
            bounds[name] = [0, *[min((a + b + size) // 2, total) for a, b in zip(firsts, firsts[1:])], total]
            continue
        inward = np.minimum(np.arange(size), np.arange(size)[::-1]) + 0.5
        fade = np.sin(np.minimum(inward / max(float(overlap * tracks[name].scale), 0.5), 1) * np.pi / 2) ** 2
        summed = np.zeros(total)
        for first in firsts:
            summed[first : first + size] += fade[: max(total - first, 0)]
        fades[name] = fade, summed
    return Grid(tracks[lead].dim, sizes[lead], starts, tracks, sizes, bounds, fades)
