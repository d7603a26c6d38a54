"""OpenCV's classes that lead from a picture to a result, on our Net. docs/models.md describes them."""

from cvdnn_onnx.models.base import ImageModel as Model
from cvdnn_onnx.models.classification import ClassificationModel
from cvdnn_onnx.models.faces import FaceDetectorYN
from cvdnn_onnx.models.keypoints import KeypointsModel
from cvdnn_onnx.models.segmentation import SegmentationModel
from cvdnn_onnx.models.text_detection import TextDetectionModel_DB
from cvdnn_onnx.models.text_recognition import TextRecognitionModel

__all__ = [
    "ClassificationModel",
    "FaceDetectorYN",
    "KeypointsModel",
    "Model",
    "SegmentationModel",
    "TextDetectionModel_DB",
    "TextRecognitionModel",
]
