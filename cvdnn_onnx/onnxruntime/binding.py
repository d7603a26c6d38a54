"""IOBinding. Outputs are computed as in any run, and then copied to where they are bound."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from cvdnn_layers.base import Array
from cvdnn_onnx.listing import listing
from cvdnn_onnx.onnxruntime.errors import Misuse, WrongValue
from cvdnn_onnx.onnxruntime.options import RunOptions
from cvdnn_onnx.onnxruntime.signature import dtype_of
from cvdnn_onnx.onnxruntime.values import OrtValue, Result, check_device

if TYPE_CHECKING:
    from cvdnn_onnx.onnxruntime.inference import InferenceSession


class IOBinding:
    """Inputs and outputs that stay bound from one `run_with_iobinding` to the next."""

    def __init__(self, session: InferenceSession) -> None:
        self._input_names = [x.name for x in (*session.get_inputs(), *session.get_overridable_initializers())]
        self._inputs: dict[str, OrtValue] = {}
        self._targets: dict[str, OrtValue | None] = {}  # None where each run gives a new array
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Each run reads this array, as it then is."""
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Each run reads the memory at this address, which the caller must keep alive."""
        check_device(device_type)
        self.bind_ortvalue_input(name, _at_address(buffer_ptr, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Each run reads this value, as it then is."""
        if name not in self._input_names:
            raise Misuse(f"there is no input {name!r}; the inputs are {listing(self._input_names)}")
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Ask for this output: in a new array, or else in the memory at `buffer_ptr`."""
        check_device(device_type)
        if buffer_ptr is None:
            self._targets[name] = None
        elif element_type is None or shape is None:
            raise WrongValue(f"output {name!r} is bound to an address, so it needs an element_type and a shape")
        else:
            self._targets[name] = _at_address(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Each run writes this output into that value."""
        self._targets[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """The latest run's results, in the order in which they were bound."""
        return [self._results.get(name) or target or OrtValue(None) for name, target in self._targets.items()]

    def copy_outputs_to_cpu(self) -> list[Result]:
        """Copies of the latest run's results."""
        return [y.numpy().copy() if y.is_tensor() else y.contents() for y in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        """Forget the inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Forget the outputs."""
        self._targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """No effect: there is no device to wait for."""

    def synchronize_outputs(self) -> None:
        """No effect: there is no device to wait for."""

    def run_on(self, session: InferenceSession, run_options: RunOptions | None) -> None:
        """The work of `session.run_with_iobinding`."""
        if not self._targets:
            raise Misuse("no output is bound: call bind_output")
        results = session.run_with_ort_values(list(self._targets), self._inputs, run_options)
        for (name, target), y in zip(self._targets.items(), results):
            if target is not None:
                _store(name, y.numpy(), target.numpy())
            self._results[name] = target or y


def _store(name: str, y: Array, target: Array) -> None:
    if (y.shape, y.dtype) != (target.shape, target.dtype):
        raise Misuse(f"output {name!r} is {y.shape} of {y.dtype}, but is bound to {target.shape} of {target.dtype}")
    target[...] = y


def _at_address(address: int, element_type: DTypeLike | int, shape: Sequence[int]) -> OrtValue:
    dtype = dtype_of(element_type)
    size = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or (size and not address):
        raise WrongValue(f"no tensor of the shape {list(shape)} can lie at the address {address}")
    memory = (ctypes.c_byte * size).from_address(address) if size else bytearray()  # PyTorch's empty tensors lie at 0
    return OrtValue(np.frombuffer(memoryview(memory), dtype).reshape(shape))
