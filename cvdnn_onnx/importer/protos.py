"""ONNX's messages and type codes, without `import onnx`, which takes longer than all the rest of a start.

So the importer names the package only inside functions, for rare types and for answers that are not yet on disk.
"""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec, source_hash
from inspect import getfile
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from cvdnn_layers import cache
from cvdnn_layers.base import Array, error

Plain = TypeVar("Plain")
# By code, from 1. The later types are not NumPy's own.
_TYPES = dict(enumerate(map(np.dtype, "f4 u1 i1 u2 i2 i4 i8 O ? f2 f8 u4 u8 c8 c16".split()), 1))
_ATTRIBUTE_FIELDS: dict[type, tuple[str, str]] = {str: ("s", "strings"), float: ("f", "floats")}


def _messages() -> ModuleType:
    """The module that protoc generated for onnx, found as `import` would, but without running the package's `__init__`.

    Protobuf keeps one class for each message, so these are the package's own, whichever is imported first. Should a
    release keep them elsewhere, the package itself serves, and only the start is slower.
    """
    package = find_spec("onnx")
    folders = package.submodule_search_locations if package else []
    for finder in sys.meta_path:
        spec = finder.find_spec("onnx.onnx_ml_pb2", folders)
        if spec and spec.loader:
            module = module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    return import_module("onnx")


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    pb = _messages()


@lru_cache
def _release() -> str:
    """The names of the metadata folders beside onnx, which hold its version. "" in a bundle that has none.

    importlib.metadata would take a twentieth of a start.
    """
    package = find_spec("onnx")
    if not package or not package.origin:
        return ""
    site = Path(package.origin).parents[1]
    return " ".join(sorted(folder.name for folder in site.glob("onnx*-info")))


@lru_cache
def _fingerprint(module: str) -> bytes:
    return source_hash(Path(getfile(sys.modules[module])).read_bytes())


def remembered(ask: Callable[..., Plain], *question: object) -> Plain:
    """`ask(*question)`, kept on disk for each release of onnx and of the module that asks. Both are plain values."""
    if not _release():
        return ask(*question)
    entry = cache.entry_name("op", ask.__name__, question, _release(), _fingerprint(ask.__module__))
    answer = cache.read(entry)
    if not answer:
        answer = ask(*question)
        if answer:  # a file's unknown ops would fill the cache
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
    is_list = isinstance(value, tuple | list)
    items = list(value) if isinstance(value, tuple | list) else [value]
    single, plural = _ATTRIBUTE_FIELDS.get(type(items[0]) if items else int, ("i", "ints"))
    encoded = [item.encode() if isinstance(item, str) else item for item in items]
    fields: dict[str, Any] = {plural: encoded} if is_list else {single: encoded[0]}
    return pb.AttributeProto(name=name, **fields)
