"""OrtValue, and the values that go into a run and come out of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cvdnn_layers.base import Array
from cvdnn_layers.ops.sequences import EMPTY
from cvdnn_onnx.importer.protos import pb
from cvdnn_onnx.onnxruntime.errors import InvalidArgument, Misuse
from cvdnn_onnx.onnxruntime.signature import dtype_of, element_type_of, sizes_of, tensor_name, type_name

Result = Any  # an array, a list of arrays or of dicts, or None. The caller knows which


class OrtValue:
    """A tensor in the CPU's memory: here only a wrapper, which shares that memory with a NumPy array."""

    def __init__(self, value: Result) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        """Wrap an array."""
        check_device(device_type)
        return cls(np.asarray(numpy_obj))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """Wrap an array, and read its bits as this ONNX type."""
        return cls(data.view(dtype_of(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: DTypeLike | int, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """A new tensor of zeros."""
        check_device(device_type)
        return cls(np.zeros(shape, dtype_of(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Wrap another library's tensor, such as PyTorch's."""
        return cls(np.from_dlpack(data))

    def numpy(self) -> Array:
        """The tensor, not copied."""
        if not self.is_tensor():
            raise Misuse("the OrtValue holds no tensor")
        return self._value

    def contents(self) -> Result:
        """Whatever it holds, as `run` would give it. onnxruntime has no such method."""
        return self._value

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Copy in as many values of the same type."""
        source = np.asarray(data)
        target = self.numpy()
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise Misuse(f"the OrtValue holds {target.size} of {target.dtype}, not {source.size} of {source.dtype}")
        target[...] = source.reshape(target.shape)

    def shape(self) -> list[int]:
        """The tensor's sizes."""
        return list(self.numpy().shape)

    def element_type(self) -> int:
        """ONNX's number for the tensor's type."""
        return element_type_of(self.numpy().dtype)

    def data_type(self) -> str:
        """Such as "tensor(float)"."""
        return tensor_name(self.element_type())

    def data_ptr(self) -> int:
        """The address of the first element."""
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        """The bytes of all elements."""
        return self.numpy().nbytes

    def device_name(self) -> str:
        """Always "cpu"."""
        return "cpu"

    def has_value(self) -> bool:
        """False for an empty optional."""
        return self._value is not None

    def is_tensor(self) -> bool:
        """False for a sequence or an empty optional."""
        return isinstance(self._value, Array)

    def is_tensor_sequence(self) -> bool:
        """Whether it holds a sequence."""
        return isinstance(self._value, list)

    def is_sparse_tensor(self) -> bool:
        """Never."""
        return False

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> object:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


def check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise Misuse(f"the device is {device_type!r}, but cvdnn-onnx has only the CPU's memory")


class Intake:
    """What one input takes, by onnxruntime's rules. They are stricter than a Net's: the type and fixed sizes bind."""

    def __init__(self, name: str, kind: pb.TypeProto) -> None:
        self.name = name
        self.is_optional = kind.HasField("optional_type")
        self._type_name = type_name(kind)
        held = kind.optional_type.elem_type if self.is_optional else kind
        self._is_sequence = held.HasField("sequence_type")
        tensor = held.sequence_type.elem_type if self._is_sequence else held
        self._dtype = dtype_of(tensor.tensor_type.elem_type or pb.TensorProto.FLOAT)
        self._sizes = sizes_of(held)
        self._accepted: tuple[int, ...] | None = None  # the latest shape, which need not be checked again

    def take(self, value: object) -> Array:
        if type(value) is Array and value.shape == self._accepted and value.dtype == self._dtype:
            return value
        if isinstance(value, OrtValue):
            value = value.contents()
        if value is None and self.is_optional:
            return EMPTY
        if self._is_sequence:
            if not isinstance(value, list):
                raise InvalidArgument(f"input {self.name!r} has the type {type(value).__name__}, not a list of arrays")
            return np.fromiter(map(self._tensor, value), object)
        array = self._tensor(value)
        self._check_shape(array.shape)
        self._accepted = array.shape
        return array

    def _tensor(self, value: object) -> Array:
        if isinstance(value, list):
            try:
                return np.array(value, self._dtype)
            except (ValueError, TypeError, OverflowError) as fault:
                raise Misuse(f"input {self.name!r} is a list that makes no {self._type_name}: {fault}") from None
        if not isinstance(value, Array):
            kind = type(value).__name__
            raise Misuse(f"input {self.name!r} has the type {kind}, but must be an array, a list or an OrtValue")
        if value.dtype.newbyteorder("=") != self._dtype:
            raise InvalidArgument(
                f"input {self.name!r} holds {value.dtype}, but must hold {self._dtype}: it is a {self._type_name}"
            )
        return np.asarray(value, self._dtype)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if not self._sizes:  # onnxruntime takes any shape for a scalar too
            return
        fits = [size == declared for size, declared in zip(shape, self._sizes) if isinstance(declared, int)]
        if len(shape) != len(self._sizes) or not all(fits):
            raise InvalidArgument(
                f"input {self.name!r} has the shape {list(shape)}, but the model declares {list(self._sizes)}"
            )


def as_result(y: Array) -> Result:
    """Inside, a sequence is a vector of objects, and an empty optional a scalar one."""
    if not y.dtype.hasobject:
        return y
    return [np.array(item) for item in y] if y.ndim else None
