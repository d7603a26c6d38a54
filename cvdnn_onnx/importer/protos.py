"""ONNX's messages and type codes, without `import onnx`, which takes longer than all the rest of a start.

So the importer names the package only inside functions, for rare types and for answers that are not yet on disk.
"""

import os
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from cvdnn_layers import cache
from cvdnn_layers.base import Array, error

Plain = TypeVar("Plain")
_FORMAT = 3  # of the answers on disk: raise it whenever one of them changes
# By code, from 1. The later types are not NumPy's own.
_TYPES = dict(enumerate(map(np.dtype, "f4 u1 i1 u2 i2 i4 i8 O ? f2 f8 u4 u8 c8 c16".split()), 1))


def _find(module: str) -> ModuleSpec:
    """Find one of the package's modules as `import` does, but do not run the package's `__init__`."""
    if not (package := find_spec("onnx")):
        raise ModuleNotFoundError("No module named 'onnx'", name="onnx")
    found = (finder.find_spec(f"onnx.{module}", package.submodule_search_locations) for finder in sys.meta_path)
    return next(filter(None, found))


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    # Protobuf keeps one class for each message, so these are the package's own, whichever is imported first.
    pb = module_from_spec(_find("onnx_ml_pb2"))
    pb.__loader__.exec_module(pb)


@lru_cache
def _release() -> tuple[object, ...]:
    """What tells one installed onnx from another."""
    library = str(_find("onnx_cpp2py_export").origin)
    beside = os.listdir(os.path.dirname(os.path.dirname(library)))
    return os.path.getsize(library), *sorted(name for name in beside if name.startswith(("onnx-", "onnx_weekly-")))


def remembered(ask: Callable[..., Plain], *question: object) -> Plain:
    """`ask(*question)`, kept on disk for each release of onnx. Both sides are plain values."""
    entry = cache.entry_name("op", ask.__name__, question, _release(), _FORMAT)
    if not (answer := cache.read(entry)) and (answer := ask(*question)):
        cache.write(entry, answer)
    return answer


def numpy_type(code: int) -> np.dtype:
    if code in _TYPES:
        return _TYPES[code]
    from onnx import helper

    if code not in helper.get_all_tensor_dtypes():
        raise error(f"its data type is {code}, but {code} is no tensor type of ONNX")
    return helper.tensor_dtype_to_np_dtype(code)


@lru_cache
def type_code(dtype: np.dtype) -> int:
    return next(code for code in pb.TensorProto.DataType.values() if code and numpy_type(code) == dtype)


def tensor_proto(array: Array) -> pb.TensorProto:
    """For types of a byte or more."""
    return pb.TensorProto(data_type=type_code(array.dtype), dims=array.shape, raw_data=array.tobytes())


def attribute_proto(name: str, value: str | float | Sequence[float] | Array) -> pb.AttributeProto:
    """Without its type, which `values.tidied` tells from the field that is set."""
    if isinstance(value, Array):
        return pb.AttributeProto(name=name, t=tensor_proto(value))
    listed = value if isinstance(value, tuple | list) else [value]
    items = [item.encode() if isinstance(item, str) else item for item in listed]
    one, many = {bytes: ("s", "strings"), float: ("f", "floats")}.get(type(items[0] if items else 0), ("i", "ints"))
    fields: dict[str, Any] = {many: items} if listed is value else {one: items[0]}
    return pb.AttributeProto(name=name, **fields)
