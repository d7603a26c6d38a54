"""Reaching OpenCV, which is an extra and is slow to import."""

from types import ModuleType

from cvdnn_layers.base import error


def import_cv2(user: str) -> ModuleType:
    try:
        import cv2
    except ImportError as fault:
        raise error(
            f'{user} needs OpenCV ({fault}): pip install "cvdnn-onnx[opencv]", or "cvdnn-onnx[headless]" on a server'
        ) from fault
    return cv2
