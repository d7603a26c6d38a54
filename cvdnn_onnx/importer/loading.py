"""Reading a model and its weights."""

from __future__ import annotations

import os
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from cvdnn_layers.base import Array

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | Array | onnx.ModelProto


class Model(NamedTuple):
    proto: onnx.ModelProto  # external data is still outside it
    folder: str | None  # where external data lies; None for a model that came from memory

    def array(self, tensor: onnx.TensorProto) -> Array:
        return np.asarray(numpy_helper.to_array(tensor, self.folder or ""), order="C")


def load_model(source: Source) -> Model:
    if isinstance(source, onnx.ModelProto):
        return Model(source, None)
    if isinstance(source, str | os.PathLike):
        return Model(onnx.load(source, load_external_data=False), os.path.dirname(os.path.abspath(source)))
    return Model(onnx.load_from_string(bytes(source)), None)
