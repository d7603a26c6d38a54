"""OpenCV's TextRecognitionModel: from a score for each step and character to text, by CTC. Class 0 is the blank."""

from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from cvdnn_layers.base import Array, error
from cvdnn_onnx.guarded import guarded_methods
from cvdnn_onnx.net.blobs import convert, number
from cvdnn_onnx.net.models import ImageModel, picture

GREEDY, BEAM_SEARCH = "CTC-greedy", "CTC-prefix-beam-search"


@guarded_methods
class TextRecognitionModel(ImageModel):
    _decode_type, _beam_size, _prune_size = "", 10, 0
    _vocabulary: tuple[str, ...] = ()

    def setDecodeType(self, decodeType: str) -> Self:
        self._decode_type = decodeType
        return self

    def setDecodeOptsCTCPrefixBeamSearch(self, beamSize: int, vocPruneSize: int = 0) -> Self:
        if number("beamSize", beamSize, np.int64) < 1:
            raise error(f"beamSize is {beamSize}, but must be at least 1")
        self._beam_size, self._prune_size = int(beamSize), int(number("vocPruneSize", vocPruneSize, np.int64))
        return self

    def setVocabulary(self, vocabulary: Iterable[str]) -> Self:
        words = tuple(vocabulary) if isinstance(vocabulary, Iterable) else (vocabulary,)
        if strangers := [word for word in words if not isinstance(word, str)]:
            raise error(f"the vocabulary holds {strangers[0]!r}, but must be a list of strings")
        self._vocabulary = words
        return self

    def getDecodeType(self) -> str:
        return self._decode_type

    def getVocabulary(self) -> tuple[str, ...]:
        return self._vocabulary

    def recognize(self, frame: ArrayLike, roiRects: object = ...) -> str | tuple[str, ...]:
        """The frame's text or, for a list of (x, y, width, height), the text of each."""
        image = picture(frame)
        if roiRects is ...:
            return self._read(image)
        rects = convert("roiRects", () if roiRects is None else roiRects, np.dtype(np.int64))
        if rects.size and rects.shape[-1:] != (4,):
            raise error(f"roiRects has the shape {rects.shape}, but must be a list of (x, y, width, height)")
        parts = []
        for x, y, width, height in rects.reshape(-1, 4).tolist():
            parts.append(image[y : y + height, x : x + width])
            if min(x, y, width - 1, height - 1) < 0 or parts[-1].shape[:2] != (height, width):
                raise error(f"the rectangle {x, y, width, height} does not lie in the frame of {image.shape[1::-1]}")
        return tuple(map(self._read, parts or [image]))

    def _read(self, image: Array) -> str:
        if self._decode_type not in (GREEDY, BEAM_SEARCH):
            raise error(f"the decodeType is {self._decode_type!r}: give setDecodeType {GREEDY!r} or {BEAM_SEARCH!r}")
        if not self._vocabulary:
            raise error("the vocabulary is not specified: call setVocabulary")
        y, classes = self._only_output(image), len(self._vocabulary) + 1
        if y.ndim != 3 or 1 not in y.shape[:2]:
            raise error(f"the output has the shape {y.shape}, but must be (steps, 1, classes) or (1, steps, classes)")
        if y.shape[2] < classes or y.shape[2] > classes and self._decode_type == BEAM_SEARCH:
            raise error(f"the vocabulary and the blank make {classes} classes, but the output has {y.shape[2]}")
        scores = y.reshape(-1, y.shape[2])[:, :classes]
        if self._decode_type == GREEDY:
            best = scores.argmax(1)
            found = best[(best != 0) & (np.diff(best, prepend=0) != 0)].tolist()
        else:
            if y.shape[1] > 1 and scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=0.01):  # as PP-OCR ends
                scores = np.log(np.maximum(scores, np.finfo(scores.dtype).tiny))
            found = beam_search(scores, self._beam_size, self._prune_size)
        return "".join(self._vocabulary[index - 1] for index in found)


def beam_search(scores: Array, width: int, prune: int = 0) -> tuple[int, ...]:
    """The likeliest text for these log-probabilities, keeping `width` prefixes and each step's best `prune` classes.

    A text sums its paths. If two steps each give the blank 0.6 and "a" 0.4, the best path spells "" with 0.36, but
    "a-", "-a" and "aa" make "a" 0.64. Each prefix has two scores, since a letter repeats only after a blank.
    """
    prefixes: list[tuple[int, ...]] = [()]
    after_blank, after_letter = np.zeros(1), np.full(1, -np.inf)
    for step in scores:
        if 0 < prune < len(step):
            step = np.where(np.isin(np.arange(len(step)), _largest(step, prune)), step, -np.inf)
        last = np.array([prefix[-1] if prefix else 0 for prefix in prefixes])
        either, letters = np.logaddexp(after_blank, after_letter), 1 + _largest(step[1:], 2 * width)
        longer = np.where(letters == last[:, None], after_blank[:, None], either[:, None]) + step[letters]
        after_letter, places = after_letter + step[last], {prefix: i for i, prefix in enumerate(prefixes)}
        for i, prefix in enumerate(prefixes):  # a longer prefix that the beam already has adds to that one
            if prefix and (j := places.get(prefix[:-1])) is not None:
                start = after_blank[j] if last[j] == last[i] else either[j]
                after_letter[i] = np.logaddexp(after_letter[i], start + step[last[i]])
                longer[j, letters == last[i]] = -np.inf
        after_blank = np.concatenate([either + step[0], np.full(longer.size, -np.inf)])
        after_letter = np.concatenate([after_letter, longer.ravel()])
        totals = np.logaddexp(after_blank, after_letter)
        kept = np.argsort(-totals, kind="stable")[: np.clip(np.count_nonzero(totals > -np.inf), 1, width)]
        sources = [(i, *divmod(i - len(prefixes), len(letters))) for i in kept.tolist()]
        prefixes = [prefixes[i] if j < 0 else (*prefixes[j], int(letters[k])) for i, j, k in sources]
        after_blank, after_letter = after_blank[kept], after_letter[kept]
    return prefixes[0]


def _largest(values: Array, count: int) -> Array:
    return np.argpartition(values, -count)[-count:] if count < len(values) else np.arange(len(values))
