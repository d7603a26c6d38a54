"""The classes that users have registered, and the nodes that each runs."""

from collections.abc import Callable
from functools import partial

from cvdnn_layers.base import LAYERS, Layer, error
from cvdnn_onnx.graph import Node
from cvdnn_onnx.importer.converters import find
from cvdnn_onnx.importer.node import OnnxNode
from cvdnn_onnx.net.names import CUSTOM, ONNX_OPS, OPENCV_TYPES, opencv_params
from cvdnn_onnx.runtime.custom import CustomLayer, UserClass

_CLASSES: dict[str, list[UserClass]] = {}  # as in OpenCV, a later class hides an earlier one until unregistered


def registerLayer(type: str, cls: UserClass) -> None:
    """Have `cls` run the nodes of this type, in the Nets that are read from now on."""
    if not isinstance(type, str) or not callable(cls):
        raise error(f"registerLayer was given {type!r} and {cls!r}, but takes a type's name and a class")
    _CLASSES.setdefault(type, []).append(cls)


def unregisterLayer(type: str) -> None:
    """Take back the latest `registerLayer` of this type. Nets that have been read keep the class."""
    del _CLASSES.get(type, [])[-1:]


def registered() -> dict[str, UserClass]:
    return {name: stack[-1] for name, stack in _CLASSES.items() if stack}


def builders() -> dict[str, Callable[[OnnxNode], Layer]]:
    """By op: "Foo" in any domain, "my.Foo" in one, and ".Foo" in the standard one."""
    named = {name: partial(_build, name, cls) for name, cls in registered().items()}
    # One of OpenCV's types, such as Pooling, stands for several ops. An op's own name, such as Softmax, does not.
    by_type = {op: kind for op, kind in OPENCV_TYPES.items() if kind in named and kind not in LAYERS}
    standard = {f".{op}": named[kind] for op, kind in by_type.items() if op not in named}
    return standard | {ONNX_OPS.get(name, name): build for name, build in named.items()}


def _build(layer_type: str, cls: UserClass, node: OnnxNode) -> Layer:
    theirs = opencv_params(node.type, node.attributes)
    converter = find(node.type) if layer_type in ONNX_OPS else None
    params = converter(node) if converter else {name: node.take(name) for name in list(node.attributes)}
    node.type = CUSTOM + layer_type
    wired = Node(node.type, node.type, theirs | params, tuple(node.inputs), tuple(node.outputs))
    return CustomLayer(cls, wired, node.constants)
