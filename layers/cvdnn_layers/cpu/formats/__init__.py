"""The number formats in which the GEMMs and attention multiply. base.py says what a format knows.

float32          one channel in a word
int16            floats, rounded: two channels in a word
split_bfloat16   floats, for AMX: one channel as two halves
int8             bytes, in pairs or quads; byte_passes puts a tensor into those
"""

from cvdnn_layers.cpu.formats.base import Format
from cvdnn_layers.cpu.formats.int8 import AMX_QUADS, PAIRS, QUADS, ByteFormat
from cvdnn_layers.cpu.formats.int16 import INT16
from cvdnn_layers.cpu.formats.split_bfloat16 import SPLIT_BFLOAT16


def roundings(channels: int) -> list[Format]:
    """The formats of 16 bits that this CPU gains by, and that are exact enough for a sum over these channels."""
    return [format for format in (INT16, SPLIT_BFLOAT16) if format.available() and format.bears(channels)]


def byte_formats() -> list[ByteFormat]:
    """Those that this CPU has, the fastest last."""
    return [format for format in (PAIRS, QUADS, AMX_QUADS) if format.available()]
