"""A user's class as a layer. It follows OpenCV's protocol: `__init__(params, blobs)`, `getMemoryShapes`, `forward`."""

import copy
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, Layer, Params, TensorSpec, error
from cvdnn_onnx.graph import Node
from cvdnn_onnx.runtime.blobs import check_copy, convert
from cvdnn_onnx.runtime.locks import ProcessLock

UserClass = Callable[[Params, list[Array]], Any]


class CustomLayer(Layer):
    """The stored operands are the user's `blobs`, and the others are the inputs of its `forward`."""

    deterministic = False  # it may keep state, so it is neither folded nor merged with its like
    recordable = False

    def __init__(self, cls: UserClass, node: Node, constants: Mapping[str, Array]) -> None:
        self.user_class = cls
        self.type = node.type  # type: ignore[misc]
        self.params = dict(node.params)
        self._fed = [i for i, name in enumerate(node.inputs) if name and name not in constants]
        self._turn = ProcessLock()
        self._output_count = len(node.outputs)
        with self._user_code():
            self._user = cls(copy.deepcopy(node.params), [constants[n].copy() for n in node.inputs if n in constants])
        self.data_dependent = bool(getattr(self._user, "dataDependent", False))

    @contextmanager
    def _user_code(self) -> Iterator[None]:
        try:
            with self._turn.lock:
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
        returned = [y.shape for y in results]
        promised = [spec.shape for spec in specs]
        if returned != promised:
            raise error(f"forward returned the shapes {returned}, but getMemoryShapes promised {promised}")
        return results

    def _unforeseen(self, results: Sequence[object], first: np.dtype) -> list[Array]:
        """Results of any shape. Real numbers take the first input's type if that is one; indices and masks stay."""
        if len(results) < self._output_count:
            raise error(f"forward returned {len(results)} arrays, but the node has {self._output_count} outputs")
        arrays = [convert("the result of forward", y) for y in results]
        for y in arrays:
            check_copy("the result of forward", y.shape, y.dtype)
        real = first if first.kind == "f" else FLOAT32
        return [y.astype(real if y.dtype.kind == "f" else y.dtype) for y in arrays]
