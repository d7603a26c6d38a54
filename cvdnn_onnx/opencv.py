"""Reaching OpenCV, which is an extra and is slow to import, and whose names a program may have given to us."""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from cvdnn_layers.base import error

_replaced: dict[str, Any] = {}  # what these names in cv2 stood for, before `replace_in_cv2`


def import_cv2(user: str) -> ModuleType:
    try:
        import cv2
    except ImportError as fault:
        raise error(
            f'{user} needs OpenCV ({fault}): pip install "cvdnn-onnx[opencv]", or "cvdnn-onnx[headless]" on a server'
        ) from fault
    return cv2


def import_cv2_dnn(user: str) -> ModuleType:
    """OpenCV's own dnn module, also after `cv2.dnn = cvdnn_onnx`."""
    import_cv2(user)
    return _replaced.get("dnn", sys.modules["cv2.dnn"])


def opencvs(name: str) -> Any:
    """OpenCV's own `cv2.<name>`, such as `dnn_registerLayer`, also after `cvdnn_onnx.install()`."""
    return _replaced.get(name) or getattr(import_cv2(name), name)


def replace_in_cv2(dnn: ModuleType, names: Mapping[str, object]) -> None:
    """Make `dnn` the submodule of that name, however it is imported, and set these other names of cv2."""
    cv2 = import_cv2("install")
    _replaced.setdefault("dnn", import_cv2_dnn("install"))
    sys.modules["cv2.dnn"] = dnn
    for name, ours in {"dnn": dnn, **names}.items():
        _replaced.setdefault(name, getattr(cv2, name, None))
        setattr(cv2, name, ours)
