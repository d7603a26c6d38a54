"""OpenCV's TextRecognitionModel: from a score for each step and character to text, by CTC. Class 0 is the blank."""

from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from cvdnn_layers.base import Array, error
from cvdnn_onnx.guarded import guarded_methods
from cvdnn_onnx.models import ctc
from cvdnn_onnx.models.base import ImageModel
from cvdnn_onnx.models.frames import picture
from cvdnn_onnx.runtime.blobs import convert, number

GREEDY = "CTC-greedy"
BEAM_SEARCH = "CTC-prefix-beam-search"


@guarded_methods
class TextRecognitionModel(ImageModel):
    """A model that gives a score for each character at each step along a line of text."""

    _decode_type = ""
    _beam_size = 10
    _prune_size = 0
    _vocabulary: tuple[str, ...] = ()

    def setDecodeType(self, decodeType: str) -> Self:
        """Either "CTC-greedy", or "CTC-prefix-beam-search", which reads log-probabilities."""
        self._decode_type = decodeType
        return self

    def setDecodeOptsCTCPrefixBeamSearch(self, beamSize: int, vocPruneSize: int = 0) -> Self:
        """The prefixes that the search keeps, and the classes that it tries at each step (0 for all)."""
        if number("beamSize", beamSize, np.int64) < 1:
            raise error(f"beamSize is {beamSize}, but must be at least 1")
        self._beam_size = int(beamSize)
        self._prune_size = int(number("vocPruneSize", vocPruneSize, np.int64))
        return self

    def setVocabulary(self, vocabulary: Iterable[str]) -> Self:
        """The text of each class after the first, which is CTC's blank."""
        words = tuple(vocabulary) if isinstance(vocabulary, Iterable) else (vocabulary,)
        if strangers := [word for word in words if not isinstance(word, str)]:
            raise error(f"the vocabulary holds {strangers[0]!r}, but must be a list of strings")
        self._vocabulary = words
        return self

    def getDecodeType(self) -> str:
        """What `setDecodeType` was given."""
        return self._decode_type

    def getVocabulary(self) -> tuple[str, ...]:
        """The text of each class after the blank."""
        return self._vocabulary

    def recognize(self, frame: ArrayLike, roiRects: object = ...) -> str | tuple[str, ...]:
        """The frame's text or, for a list of (x, y, width, height), the text of each."""
        image = picture(frame)
        if roiRects is ...:
            return self._read(image)
        rects = convert("roiRects", () if roiRects is None else roiRects, np.dtype(np.int64))
        if rects.size and rects.shape[-1:] != (4,):
            raise error(f"roiRects has the shape {rects.shape}, but must be a list of (x, y, width, height)")
        parts = [_part(image, *rect) for rect in rects.reshape(-1, 4).tolist()]
        return tuple(map(self._read, parts or [image]))

    def _read(self, image: Array) -> str:
        if self._decode_type not in (GREEDY, BEAM_SEARCH):
            raise error(f"the decodeType is {self._decode_type!r}: give setDecodeType {GREEDY!r} or {BEAM_SEARCH!r}")
        if not self._vocabulary:
            raise error("the vocabulary is not specified: call setVocabulary")
        y = self._only_output(image)
        classes = len(self._vocabulary) + 1
        if y.ndim != 3 or 1 not in y.shape[:2]:
            raise error(f"the output has the shape {y.shape}, but must be (steps, 1, classes) or (1, steps, classes)")
        if y.shape[2] < classes or (y.shape[2] > classes and self._decode_type == BEAM_SEARCH):
            raise error(f"the vocabulary and the blank make {classes} classes, but the output has {y.shape[2]}")
        scores = y.reshape(-1, y.shape[2])[:, :classes]
        if self._decode_type == GREEDY:
            letters = ctc.greedy(scores)
        else:
            is_batch_first = y.shape[1] > 1
            if is_batch_first and _are_probabilities(scores):  # as PP-OCR ends
                scores = np.log(np.maximum(scores, np.finfo(scores.dtype).tiny))
            letters = ctc.beam_search(scores, self._beam_size, self._prune_size)
        return "".join(self._vocabulary[letter - 1] for letter in letters)


def _part(image: Array, x: int, y: int, width: int, height: int) -> Array:
    frame_height, frame_width = image.shape[:2]
    if not (0 <= x < x + width <= frame_width and 0 <= y < y + height <= frame_height):
        raise error(f"the rectangle {x, y, width, height} does not lie in the frame of {frame_width, frame_height}")
    return image[y : y + height, x : x + width]


def _are_probabilities(scores: Array) -> bool:
    return scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=0.01)
