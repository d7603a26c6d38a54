"""Taking the weights out of a file as it is read. Protobuf would copy them in, and copy them again to hand them out."""

from typing import BinaryIO

from cvdnn_onnx.limits import LIMITS

# Field numbers.
_GRAPH = 7  # in a model
_INITIALIZER = 5  # in a graph
_RAW_DATA = 9  # in a tensor
# Wire types.
_VARINT = 0
_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}


def split(file: BinaryIO, size: int) -> tuple[bytes, list[bytes | None]]:
    """The model without its initializers' raw data, and that of each in turn. ValueError if it is not well formed."""
    weights: list[bytes | None] = []
    return _without(file, size, (_GRAPH, _INITIALIZER, _RAW_DATA), weights), weights


def _without(file: BinaryIO, end: int, path: tuple[int, ...], weights: list[bytes | None]) -> bytes:
    """The message from here to `end`, less the fields at `path` within it."""
    kept = bytearray()
    while file.tell() < end:
        tag = _read_varint(file)
        number, kind = divmod(tag, 8)
        if kind == _VARINT:
            kept += _varint(tag) + _varint(_read_varint(file))
            continue
        length = _read_varint(file) if kind == _DELIMITED else _FIXED_BYTES.get(kind, end)
        stop = file.tell() + length
        if stop > end:
            raise ValueError("a field is of no known type, or longer than its message")
        if kind != _DELIMITED:
            kept += _varint(tag) + file.read(length)
        elif (number,) == path and length > LIMITS.tensor_bytes:
            file.seek(stop)  # unread, and refused by its name and dims once those are parsed
        elif (number,) == path:
            weights[-1] = file.read(length)
        else:
            if number == path[0] == _INITIALIZER:
                weights.append(None)
            value = _without(file, stop, path[1:], weights) if number == path[0] else file.read(length)
            kept += _varint(tag) + _varint(len(value)) + value
    if file.tell() > end:
        raise ValueError("a number runs past its message")
    return bytes(kept)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        [byte] = file.read(1)  # a ValueError at the file's end
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("a number has over 64 bits")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
