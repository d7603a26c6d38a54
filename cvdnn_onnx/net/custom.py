"""Layers that users write to OpenCV's protocol: `__init__(params, blobs)`, `getMemoryShapes` and `forward`."""

import copy
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from cvdnn_layers.base import FLOAT32, LAYERS, Array, Layer, Params, TensorSpec, error
from cvdnn_onnx.graph import Node
from cvdnn_onnx.importer.converters import find
from cvdnn_onnx.importer.node import OnnxNode
from cvdnn_onnx.net.blobs import check_copy, convert
from cvdnn_onnx.net.names import CUSTOM, ONNX_OPS, OPENCV_TYPES, opencv_params

UserClass = Callable[[Params, list[Array]], Any]
_CLASSES: dict[str, list[UserClass]] = {}  # as in OpenCV, a later class hides an earlier one until unregistered


def registerLayer(type: str, cls: UserClass) -> None:
    """Have `cls` run the nodes of this type, in the Nets that are read from now on."""
    if not isinstance(type, str) or not callable(cls):
        raise error(f"registerLayer was given {type!r} and {cls!r}, but takes a type's name and a class")
    _CLASSES.setdefault(type, []).append(cls)


def unregisterLayer(type: str) -> None:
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
    return CustomLayer(cls, theirs | params, node, node.constants)


class CustomLayer(Layer):
    """The stored operands are the user's `blobs`, and the others are the inputs of its `forward`."""

    deterministic = False  # it may keep state, so it is neither folded nor merged with its like
    recordable = False

    def __init__(self, cls: UserClass, params: Params, node: Node | OnnxNode, constants: Mapping[str, Array]) -> None:
        self.user_class, self.type, self.params = cls, node.type, dict(params)  # type: ignore[misc]
        self._fed = [i for i, name in enumerate(node.inputs) if name and name not in constants]
        self._turn, self._output_count = threading.RLock(), len(node.outputs)
        with self._user_code():
            self._user = cls(copy.deepcopy(params), [constants[n].copy() for n in node.inputs if n in constants])
        self.data_dependent = bool(getattr(self._user, "dataDependent", False))

    @contextmanager
    def _user_code(self) -> Iterator[None]:
        try:
            with self._turn:
                yield
        except error:
            raise
        except Exception as fault:
            raise error(f"the registered class raised {type(fault).__name__}: {fault}") from fault

    def infer(self, *inputs: TensorSpec | Array) -> list[TensorSpec]:
        fed = [inputs[i] for i in self._fed]
        shapes = [list(x.shape) for x in fed]
        with self._user_code():
            # OpenCV 5 never asks, and shapes every output like the first input.
            shapes = self._user.getMemoryShapes(shapes) if hasattr(self._user, "getMemoryShapes") else shapes[:1]
            return [TensorSpec(tuple(map(operator.index, s)), fed[0].dtype if fed else FLOAT32) for s in shapes]

    def reference(self, *inputs: Array) -> list[Array]:
        with self._user_code():
            # Plans are remembered, but users' layers note in getMemoryShapes what their next forward needs.
            specs = [] if self.data_dependent else self.infer(*inputs)
            results = self._user.forward([inputs[i].copy() for i in self._fed])
            if not isinstance(results, list | tuple):
                raise error(f"forward returned a {type(results).__name__}, but must return a list of arrays")
            if self.data_dependent:
                return self._unforeseen(results, inputs[self._fed[0]].dtype if self._fed else FLOAT32)
            results = [convert("the result of forward", y, spec.dtype).copy() for y, spec in zip(results, specs)]
        found, promised = [y.shape for y in results], [spec.shape for spec in specs]
        if found != promised:
            raise error(f"forward returned the shapes {found}, but getMemoryShapes promised {promised}")
        return results

    def _unforeseen(self, results: Sequence[object], first: np.dtype) -> list[Array]:
        """Results of any shape. Real numbers take the first input's type if that is one; indices and masks stay."""
        if len(results) < self._output_count:
            raise error(f"forward returned {len(results)} arrays, but the node has {self._output_count} outputs")
        arrays = [convert("the result of forward", y) for y in results]
        for y in arrays:
            check_copy("the result of forward", y.shape, y.dtype)
        return [y.astype((first if first.kind == "f" else FLOAT32) if y.dtype.kind == "f" else y.dtype) for y in arrays]
