"""Inputs from files, and results to files."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array, error
from cvdnn_onnx.cli import images
from cvdnn_onnx.cli.images import Preprocessing
from cvdnn_onnx.tools.editing import read_tensor, write_whole
from cvdnn_onnx.tools.inspected import InspectedModel, spell

TENSORS = (".npy", ".npz", ".pb")
WRITABLE = (".npy", ".npz", *images.SUFFIXES)


class InputFile(NamedTuple):
    path: Path
    name: str = ""  # the input that it is for, if the user said

    @classmethod
    def parse(cls, text: str, inspected: InspectedModel) -> InputFile:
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
            feeds |= _read(file, unfed, inspected, preprocessing)
        except (error, OSError, ValueError, EOFError, zipfile.BadZipFile) as fault:
            raise error(f"cannot use {str(file.path)!r}: {getattr(fault, 'strerror', None) or fault}") from None
    return feeds


def _read(
    file: InputFile, unfed: Sequence[str], inspected: InspectedModel, preprocessing: Preprocessing
) -> dict[str, Array]:
    if file.is_image:
        return {unfed[0]: preprocessing.blob(file.path, inspected, unfed[0])}
    data = file.path.read_bytes()
    if file.path.suffix.lower() == ".pb":
        arrays = dict([read_tensor(data)])
    elif not data.startswith((b"\x93NUMPY", b"PK")):
        raise error("it is not in NumPy's format")
    else:
        loaded = np.load(io.BytesIO(data))
        arrays = {"": loaded} if isinstance(loaded, Array) else dict(loaded)
    feeds = {name: arrays[name] for name in unfed if name in arrays}
    if not feeds:
        # np.savez numbers the arrays that it is given without names.
        if len(arrays) != 1 and list(arrays) != [f"arr_{i}" for i in range(len(unfed))]:
            raise error(f"it holds the arrays {list(arrays)}, but the inputs are {list(unfed)}")
        feeds = dict(zip(unfed, arrays.values()))
    for name, x in feeds.items():
        if not isinstance(x, Array) or x.dtype.kind in "OSUmM":
            raise error(f"what it holds for the input {name!r} is not an array of numbers")
        if inspected.given.get(name, x.shape) != x.shape:
            raise error(f"its shape is {spell(x.shape)}, but --shape says {spell(inspected.given[name])}")
    return feeds


def write_tensors(path: Path, results: Mapping[str, Array]) -> None:
    """A .npz file gets every result, and a .npy file the first."""
    data = io.BytesIO()
    if path.suffix.lower() == ".npy":
        np.save(data, next(iter(results.values())))
    else:
        with zipfile.ZipFile(data, "w") as archive:  # np.savez would take an output called "file" for its argument
            for name, y in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, y)
    write_whole(path, data.getvalue())
