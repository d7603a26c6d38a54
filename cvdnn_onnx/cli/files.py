"""Inputs from files, and results to files."""

import io
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple, Self
from urllib.parse import quote

import numpy as np

from cvdnn_layers.base import Array, TensorSpec, error
from cvdnn_onnx.cli import images
from cvdnn_onnx.cli.images import Preprocessing
from cvdnn_onnx.graph import UniqueNames, check_size
from cvdnn_onnx.guarded import guarded
from cvdnn_onnx.tools.editing import read_tensor
from cvdnn_onnx.tools.subject import InspectedModel, spell
from cvdnn_onnx.tools.writing import write_whole

TENSORS = (".npy", ".npz", ".pb")
WRITABLE = (".npy", ".npz", *images.SUFFIXES)
# A name with which an unpacked archive would leave its folder: from the root, a drive or a parent.
ESCAPING = re.compile(r"^/|^[A-Za-z]:[^0-9]|(^|/)\.\.(/|$)|\\")


class InputFile(NamedTuple):
    path: Path
    name: str = ""  # the input that it is for, if the user said

    @classmethod
    def parse(cls, text: str, inspected: InspectedModel) -> Self:
        name, equals, rest = text.partition("=")
        if not equals or Path(text).expanduser().exists():
            return cls(Path(text).expanduser())
        return cls(Path(rest).expanduser(), inspected.input_name(name))

    @property
    def is_image(self) -> bool:
        return self.path.suffix.lower() not in TENSORS


def read_feeds(files: Sequence[InputFile], inspected: InspectedModel, preprocessing: Preprocessing) -> dict[str, Array]:
    """A file is for the input that the user names, else for the one that the file names, else for the next."""
    feeds: dict[str, Array] = {}
    for file in sorted(files, key=lambda file: not file.name):
        unfed = [file.name] if file.name else [name for name in inspected.graph.inputs if name not in feeds]
        try:
            if not unfed or unfed[0] in feeds:
                raise error("every input that it could be for already has a file")
            feeds |= guarded(_read, "reading it")(file, unfed, inspected, preprocessing)
        except (error, OSError, ValueError, EOFError, zipfile.BadZipFile) as fault:
            raise error(f"cannot use {str(file.path)!r}: {getattr(fault, 'strerror', None) or fault}") from None
    return feeds


def _read(
    file: InputFile, unfed: Sequence[str], inspected: InspectedModel, preprocessing: Preprocessing
) -> dict[str, Array]:
    if file.is_image:
        return {unfed[0]: preprocessing.blob(file.path, inspected, unfed[0])}
    arrays = dict([read_tensor(file.path.read_bytes())]) if file.path.suffix.lower() == ".pb" else _numpy(file.path)
    feeds = {name: arrays[key] for name, key in npz_keys(unfed).items() if key in arrays}
    feeds |= {name: arrays[name] for name in unfed if name in arrays}
    if not feeds:
        # np.savez numbers the arrays that it is given without names.
        if len(arrays) != 1 and list(arrays) != [f"arr_{i}" for i in range(len(unfed))]:
            raise error(f"it holds the arrays {list(arrays)}, but the inputs are {list(unfed)}")
        feeds = dict(zip(unfed, arrays.values()))
    for name, x in feeds.items():
        if x.dtype.kind in "OSUmM":
            raise error(f"what it holds for the input {name!r} is not an array of numbers")
        if inspected.given.get(name, x.shape) != x.shape:
            raise error(f"its shape is {spell(x.shape)}, but --shape says {spell(inspected.given[name])}")
    return feeds


def _numpy(path: Path) -> dict[str, Array]:
    with path.open("rb") as opened:
        stream = opened if opened.seekable() else io.BytesIO(opened.read())
        if stream.read(2) != b"PK":
            return {"": _array(stream)}
        with zipfile.ZipFile(stream) as archive:
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            return {name.removesuffix(".npy"): _array(archive.open(name)) for name in names}


def _array(stream: IO[bytes]) -> Array:
    """The header is read first, since a small file can ask for any amount of memory."""
    stream.seek(0)
    magic = stream.read(8)
    if magic[:6] != np.lib.format.MAGIC_PREFIX:
        raise error("it is not in NumPy's format")
    read_header = np.lib.format.read_array_header_1_0 if magic[6:7] == b"\1" else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    check_size(TensorSpec(shape, dtype))
    stream.seek(0)
    return np.lib.format.read_array(stream)


def npz_keys(names: Iterable[str]) -> dict[str, str]:
    """Each tensor's key in a .npz file, which is also a path there. It is the name, percent-encoded if need be."""
    keys = {name: name for name in names}
    unused = UniqueNames(keys)
    for name in keys:
        if ESCAPING.search(name) or not name.isprintable():
            keys[name] = unused.fresh(quote(name, safe=""))
    return keys


def write_tensors(path: Path, results: Mapping[str, Array]) -> None:
    """A .npz file gets every result, and a .npy file the first."""
    data = io.BytesIO()
    if path.suffix.lower() == ".npy":
        np.save(data, next(iter(results.values())))
    else:
        with zipfile.ZipFile(data, "w") as archive:  # np.savez would take an output called "file" for its argument
            for name, key in npz_keys(results).items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, results[name])
    write_whole(path, data.getvalue())
