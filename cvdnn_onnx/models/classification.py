"""OpenCV's ClassificationModel."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from cvdnn_layers.base import error
from cvdnn_onnx.guarded import guarded_methods
from cvdnn_onnx.models.base import ImageModel
from cvdnn_onnx.models.frames import picture


@guarded_methods
class ClassificationModel(ImageModel):
    """A model that gives a score for each class."""

    _softmax = False

    def setEnableSoftmaxPostProcessing(self, enable: bool) -> Self:
        """Whether `classify` turns the scores into probabilities, for a model that does not end in a Softmax."""
        self._softmax = bool(enable)
        return self

    def getEnableSoftmaxPostProcessing(self) -> bool:
        """Whether `classify` turns the scores into probabilities."""
        return self._softmax

    def classify(self, frame: ArrayLike) -> tuple[int, float]:
        """The best class, and its score."""
        scores = self._only_output(picture(frame))
        if not scores.size:
            raise error(f"the output has the shape {scores.shape}, but classify needs a score for each class")
        best = int(scores.argmax())
        top_score = scores.flat[best]
        confidence = 1 / np.exp(scores - top_score).sum() if self._softmax else top_score
        return best, float(confidence)
