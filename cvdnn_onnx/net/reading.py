"""The ways to make a Net."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cvdnn_layers.base import FLOAT32, LAYERS, Params, create, error
from cvdnn_onnx.graph import Declared, Graph, Node
from cvdnn_onnx.guarded import guarded
from cvdnn_onnx.importer import Source, import_graph, load_model
from cvdnn_onnx.net import custom
from cvdnn_onnx.net.names import CUSTOM, ONNX_OPS
from cvdnn_onnx.net.net import Net
from cvdnn_onnx.runtime.blobs import check_copy, convert
from cvdnn_onnx.runtime.custom import CustomLayer

OTHER_FORMATS = (".caffemodel", ".prototxt", ".pb", ".pbtxt", ".tflite", ".t7", ".net", ".weights", ".cfg", ".xml")
# What OpenCV adds to a layer's dict for its own use.
BOOKKEEPING = ("name", "type", "depth", "has_dynamic_shapes", "output_shape_spatial")


@guarded
def readNetFromONNX(
    onnxFile: Source | None = None, engine: int = 0, mapExternalData: bool = False, *, buffer: Source | None = None
) -> Net:
    """Read a model from a path, bytes, a uint8 array or a ModelProto. OpenCV 5's other arguments have no effect."""
    return Net(import_graph(load_model(buffer if onnxFile is None else onnxFile), custom=custom.builders()))


@guarded
def readNet(
    model: Source | None = None,
    config: Source | None = "",
    framework: object = "",
    engine: int = 0,
    *,
    bufferModel: Source | None = None,
    bufferConfig: object = None,
) -> Net:
    """OpenCV's `readNet(model, config, framework)` and `readNet(framework, bufferModel)`, for ONNX models."""
    if isinstance(model, str) and not isinstance(config, str | os.PathLike | None):
        framework = model
        model = config
    elif bufferModel is not None:
        framework = model or framework
        model = bufferModel
    elif isinstance(config, str | os.PathLike) and os.fspath(config).endswith(".onnx"):  # OpenCV takes either order
        model = config
    if not framework and isinstance(model, str | os.PathLike) and os.fspath(model).endswith(OTHER_FORMATS):
        framework = os.path.splitext(model)[1]
    if framework and str(framework).lower() != "onnx":
        raise error(f"the model's format is {framework!r}, but only ONNX can be read: convert it, or use cv2.dnn")
    return readNetFromONNX(model)


@guarded
def createLayer(type: str, params: Params | None = None, blobs: Sequence[object] = ()) -> Net:
    """A Net of one float32 layer, from a parameter dict as `dump` prints it and the layer's stored operands."""
    if not isinstance(type, str) or not isinstance(params, Mapping | None) or not isinstance(blobs, list | tuple):
        raise error("createLayer takes a layer type's name, a dict of parameters and a list of blobs")
    user_class = custom.registered().get(type)
    spellings = {name.lower(): name for name in LAYERS} | {op.lower(): ours for ours, op in ONNX_OPS.items()}
    type = CUSTOM + type if user_class else spellings.get(type.lower(), type)
    constants = {}
    for i, blob in enumerate(blobs):
        array = convert(f"blob {i}", blob)
        keeps_type = array.dtype.kind in "biu" and type not in ONNX_OPS  # shapes and indices
        dtype = array.dtype if keeps_type else FLOAT32
        check_copy(f"blob {i}", array.shape, dtype)
        constants[f"blob{i}"] = array.astype(dtype)
    params = {key: value for key, value in (params or {}).items() if key not in BOOKKEEPING}
    if "auto_pad" in params and "adj" in params:  # only OpenCV 5 writes both, and its adj is ONNX's attribute
        params["output_padding"] = params.pop("adj")
    node = Node("layer", type, params, ("input", *constants), ("output",))
    layer = CustomLayer(user_class, node, constants) if user_class else create(type, params)
    return Net(Graph((replace(node, layer=layer),), {"input": Declared(FLOAT32, None)}, ("output",), constants))
