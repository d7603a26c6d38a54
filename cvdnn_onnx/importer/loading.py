"""Reading a model and its weights, from wherever they are, and saying what is wrong if they cannot be read."""

import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import BinaryIO, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped, unused-ignore]

from cvdnn_layers.base import FAULTS, Array, TensorSpec, blame, error
from cvdnn_onnx.graph import check_size
from cvdnn_onnx.importer import wire
from cvdnn_onnx.importer.protos import numpy_type, pb

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | Array | BinaryIO | pb.ModelProto

MAX_PROTOBUF_BYTES = 2**31 - 1
MAX_INLINE_BYTES = 1024  # ONNX's shape inference reads the values of small tensors
# Where a tensor without raw data lists its numbers. The narrower types are in int32_data, float16 as its bits.
_FIELDS: dict[int, tuple[str, type]] = {
    pb.TensorProto.FLOAT: ("float_data", np.float32),
    pb.TensorProto.DOUBLE: ("double_data", np.float64),
    pb.TensorProto.INT64: ("int64_data", np.int64),
    pb.TensorProto.UINT32: ("uint64_data", np.uint64),
    pb.TensorProto.UINT64: ("uint64_data", np.uint64),
}
_LFS_POINTER = rb"version https://git-lfs"
# What gets mistaken for a model, by its first bytes. They only explain a failure, and never cause one.
_LOOKALIKES = {
    rb"\Z": "is empty",
    _LFS_POINTER: "is a Git LFS pointer, not the model itself: fetch that with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body)": "is an HTML page, not a model: download the raw file",
    rb"PK\x03\x04.*data\.pkl": "is a PyTorch checkpoint, not an ONNX model: convert it with torch.onnx.export",
    rb"\x80[\x02-\x05]": "is a pickle, such as a PyTorch checkpoint, not an ONNX model: export it to ONNX",
    rb"PK\x03\x04": "is a zip archive, such as a PyTorch or Keras checkpoint, not an ONNX model",
    rb"\x1f\x8b": "is a gzip archive, not an ONNX model: unpack it",
    rb"\x89HDF": "is an HDF5 file, such as a Keras model, not an ONNX model",
    rb"....TFL3": "is a TensorFlow Lite model, not an ONNX model",
    rb"....ORTM": "is in onnxruntime's own format: use the .onnx file that it was made from",
    rb'....\0\0\0\0\{"': "is a safetensors file, which holds weights but no graph",
    rb"[\s -~]+\Z": "is text, but an ONNX model is binary protobuf",
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]|\x08.?\Z": "starts like an ONNX model, but is truncated or corrupt",
    rb"": "is not an ONNX model",
}


# The raw data of tensors that no longer hold it, by their id. Each tensor is listed too, which keeps that id its own.
Detached = Mapping[int, tuple[pb.TensorProto, bytes]]


class Model(NamedTuple):
    proto: pb.ModelProto  # external and detached data are outside it, so copy it with `inlined`
    folder: str | None  # where external data lies; None for a model that came from memory
    linked: tuple[str, ...] = ()  # the folders that the model's file leads to, if it is a link, as in a hub's cache
    detached: Detached = {}

    def array(self, tensor: pb.TensorProto) -> Array:
        """The tensor's value: aligned, C-contiguous, read-only, and tied to no file or buffer."""
        try:
            spec = _spec(tensor)
            if tensor.data_location == pb.TensorProto.EXTERNAL:
                array = _from_bytes(tensor, spec, self._external(tensor, spec))
            elif id(tensor) in self.detached:
                array = _from_bytes(tensor, spec, self.detached[id(tensor)][1])
            elif tensor.HasField("raw_data") and (data := tensor.raw_data):
                array = _from_bytes(tensor, spec, data)
            else:
                array = _from_field(tensor, spec)
        except (*FAULTS, OSError) as fault:
            raise blame(f"tensor {tensor.name!r}", fault) from fault
        if not array.flags.aligned:
            array = array.copy()
        array.flags.writeable = False
        return array

    def inlined(self) -> pb.ModelProto:
        """A copy of the model that needs no other file."""
        from onnx import numpy_helper

        proto = pb.ModelProto()
        proto.CopyFrom(self.proto)
        for original, tensor in zip(self.proto.graph.initializer, proto.graph.initializer):
            if id(original) in self.detached:
                tensor.raw_data = self.detached[id(original)][1]
        for tensor in _messages(proto):
            if isinstance(tensor, pb.TensorProto) and tensor.data_location == pb.TensorProto.EXTERNAL:
                tensor.CopyFrom(numpy_helper.from_array(self.array(tensor), tensor.name))
        return proto

    def external_files(self) -> set[Path]:
        """The files that hold its external data, but for those that are missing or may not be read."""
        tensors = [message for message in _messages(self.proto) if isinstance(message, pb.TensorProto)]
        locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
        files = set()
        for location in locations:
            with suppress(*FAULTS, OSError):
                files.add(self._locate(location))
        return files

    def _external(self, tensor: pb.TensorProto, spec: TensorSpec) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        path = self._locate(entries.get("location", ""))
        for key in "offset", "length":
            if not entries.setdefault(key, "0").isdecimal():
                raise error(f"its external data has the {key} {entries[key]!r}, which is not a count of bytes")
        offset = int(entries["offset"])
        length = int(entries["length"]) or _stored_bytes(tensor, spec)
        _check_count(length, _stored_bytes(tensor, spec), "bytes", spec)
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise error(f"its external data file {str(path)!r} is a Git LFS pointer: fetch it with `git lfs pull`")
            if (size := file.seek(0, os.SEEK_END)) < offset + length:
                raise error(
                    f"its external data file {str(path)!r} is too short, perhaps truncated: "
                    f"it has {size:,} bytes, but the tensor ends at byte {offset + length:,}"
                )
            file.seek(offset)
            return file.read(length)

    def _locate(self, location: str) -> Path:
        """A model may read files in its own folder only, lest it pass off a private file as its weights."""
        if self.folder is None:
            raise error(
                f"it is external data, in the file {location!r}, but the model was given as bytes or an object "
                "and so has no folder: pass the model's path instead"
            )
        folders = [Path(folder).resolve() for folder in (self.folder, *self.linked)]
        relative: PurePath = PurePosixPath(location)
        if "\\" in location and not any(os.path.lexists(folder / relative) for folder in folders):
            relative = PureWindowsPath(location)  # ONNX asks for POSIX paths, but tools on Windows write their own
        paths = [folder.joinpath(*relative.parts) for folder in folders]
        path = next(filter(os.path.lexists, paths), paths[0])
        # Hugging Face's cache links a repository's blobs on to a store that all its repositories share.
        folders += [folder.parent.parent / "blobs" for folder in folders[1:] if folder.name == "blobs"]
        if (
            relative.anchor
            or Path(os.path.normpath("/".join(relative.parts))).parts[:1] == ("..",)
            or not any(Path(os.path.realpath(path)).is_relative_to(folder) for folder in folders)
        ):
            raise error(f"its external data file {location!r} leads outside the model's folder {self.folder!r}")
        if not path.is_file():
            raise error(f"its external data file {location!r} is missing from the model's folder {self.folder!r}")
        return path


def load_model(source: Source | None) -> Model:
    """From a path, a buffer, an open binary file or a ModelProto. A file's extension means nothing."""
    if isinstance(source, pb.ModelProto):
        if not source.HasField("graph"):
            raise error("the ModelProto is empty: it has no graph")
        return Model(source, None)
    if isinstance(source, str | os.PathLike):
        path = os.path.expanduser(os.fsdecode(source))
        proto, detached = _read(path)
        folder, *linked = _folders(Path(path))
        return Model(proto, folder, tuple(linked), detached)
    data = source.read() if isinstance(source, io.BufferedIOBase | io.RawIOBase) else source
    if isinstance(data, bytes | bytearray | memoryview) or (isinstance(data, Array) and data.dtype.itemsize == 1):
        view = memoryview(data)  # type: ignore[arg-type]
        flat = view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()
        return Model(_parse(flat, "the buffer"), None)
    kind = "None" if data is None else type(data).__name__
    if isinstance(data, Array):
        kind = f"an array of {data.dtype}"
    raise error(f"a model is a path, bytes, a uint8 array, a binary file or a ModelProto, but this is {kind}")


def _folders(path: Path) -> Iterator[str]:
    """The file's folder, and the folder of each link's target in turn."""
    folder = path.parent.resolve()
    yield str(folder)
    if path.is_symlink():
        yield from _folders(folder / path.readlink())


def _read(path: str) -> tuple[pb.ModelProto, Detached]:
    if os.path.isdir(path):
        raise error(f"{path!r} is a folder (a directory), not a model's file")
    try:
        if (size := os.path.getsize(path)) > MAX_PROTOBUF_BYTES:
            raise error(f"the file {path!r} is over 2 GB, which no ONNX file can be: save the weights as external data")
        with open(path, "rb") as file:
            if file.seekable():
                with suppress(ValueError, error):  # the whole file is a better witness of what is wrong
                    return _parse_split(*wire.split(file, size))
                file.seek(0)
            data = file.read()
    except FileNotFoundError:
        raise error(f"no such file: {os.path.abspath(path) if path else path!r} does not exist") from None
    except (OSError, ValueError) as fault:
        raise error(f"the file {path[:300]!r} cannot be read: {getattr(fault, 'strerror', fault)}") from None
    return _parse(data, f"the file {path!r}"), {}


def _parse_split(data: bytes, weights: list[bytes | None]) -> tuple[pb.ModelProto, Detached]:
    proto = _parse(data, "the file")
    detached = {}
    for tensor, raw in zip(proto.graph.initializer, weights):
        if raw and len(raw) > MAX_INLINE_BYTES:
            detached[id(tensor)] = tensor, raw
        elif raw is not None:
            tensor.raw_data = raw
    return proto, detached


def _parse(data: bytes | memoryview, what: str) -> pb.ModelProto:
    proto = pb.ModelProto()
    try:
        proto.ParseFromString(data)
        # The opsets follow the graph, so a file that is cut between two fields parses, but lacks them.
        if proto.HasField("graph") and (proto.opset_import or proto.ir_version in (1, 2)):
            return _with_text_names(proto)
        detail = "it imports no opset" if proto.HasField("graph") else "it has no graph"
    except DecodeError as fault:
        detail = str(fault)
        if re.search("alloc|out of memory", detail.lower()):
            raise MemoryError from fault
        if "depth" in detail.lower():
            raise error(f"{what} nests its subgraphs deeper than protobuf's limit, which is about 30") from None
    head = bytes(data[:512])
    cause = next(cause for pattern, cause in _LOOKALIKES.items() if re.match(pattern, head, re.DOTALL))
    raise error(f"{what} {cause}" + (f" ({len(data):,} bytes; {detail})" if head[:1] == b"\x08" else ""))


def _spec(tensor: pb.TensorProto) -> TensorSpec:
    spec = TensorSpec(tuple(tensor.dims), numpy_type(tensor.data_type))
    if min(spec.shape, default=0) < 0:
        raise error(f"its dims are {spec.shape}, but cannot be negative")
    check_size(spec)
    return spec


def _packed_bits(tensor: pb.TensorProto) -> int | None:
    """Of each element, if that is less than a byte."""
    packed = re.fullmatch(r"U?INT([24])|FLOAT([46])E\w+", pb.TensorProto.DataType.Name(tensor.data_type))
    return int(packed[1] or packed[2]) if packed else None


def _stored_bytes(tensor: pb.TensorProto, spec: TensorSpec) -> int:
    if spec.dtype.isbuiltin != 1 and (bits := _packed_bits(tensor)):
        return -(-spec.size * bits // 8)
    return spec.nbytes


def _check_count(count: int, needed: int, unit: str, spec: TensorSpec) -> None:
    if count != needed:
        raise error(
            f"its data is too {'short' if count < needed else 'long'}: it has {count:,} {unit}, "
            f"but its dims {spec.shape} of {spec.dtype} need {needed:,}"
        )


def _from_bytes(tensor: pb.TensorProto, spec: TensorSpec, data: bytes) -> Array:
    _check_count(len(data), _stored_bytes(tensor, spec), "bytes", spec)
    if spec.dtype.kind == "b":
        return np.frombuffer(data, np.uint8).reshape(spec.shape).astype(bool)
    if spec.dtype.isbuiltin == 1:  # no copy: the array keeps the bytes
        return np.frombuffer(data, spec.dtype).reshape(spec.shape)
    from onnx import numpy_helper

    return numpy_helper.to_array(pb.TensorProto(data_type=tensor.data_type, dims=spec.shape, raw_data=data))


def _from_field(tensor: pb.TensorProto, spec: TensorSpec) -> Array:
    if spec.dtype.isbuiltin == 1 and spec.dtype.kind in "biuf":
        field, kept_as = _FIELDS.get(tensor.data_type, ("int32_data", np.int32))
        _check_count(len(numbers := getattr(tensor, field)), spec.size, "values", spec)
        array: Array = np.array(numbers, kept_as).reshape(spec.shape)
        return array.astype(np.uint16).view(np.float16) if spec.dtype == np.float16 else array.astype(spec.dtype)
    from onnx import helper, numpy_helper

    needed = 2 * spec.size if spec.dtype.kind == "c" else spec.size
    if _packed_bits(tensor) in (2, 4):  # an entry holds a byte of them, whereas it holds one number of 6 bits
        needed = _stored_bytes(tensor, spec)
    _check_count(len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))), needed, "values", spec)
    return numpy_helper.to_array(tensor)


def _with_text_names(proto: pb.ModelProto) -> pb.ModelProto:
    """Protobuf gives a name that is not UTF-8 as bytes. Its odd bytes become escapes, so that every name is text."""
    graph = proto.graph
    names = [value.name for value in (*graph.input, *graph.node, *graph.output)]
    if bytes in map(type, chain(names, *(node.output for node in graph.node))):
        for message in _messages(proto):
            for field, value in message.ListFields():
                if field.type == field.TYPE_STRING and isinstance(value, bytes):
                    setattr(message, field.name, _text(value))
                elif field.type == field.TYPE_STRING and not isinstance(value, str):
                    value[:] = [_text(name) for name in value]
    return proto


def _text(name: str | bytes) -> str:
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _messages(message: Message) -> Iterator[Message]:
    """This message and all within it: subgraphs, functions, attributes and tensors."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from _messages(child)
