"""The number formats in which the GEMMs and attention multiply. base.py says what a format knows.

float32          one channel in a word
int16            floats, rounded: two channels in a word
split_bfloat16   floats, for AMX: one channel as two halves
int8             bytes, in pairs or quads; byte_passes puts a tensor into those
rows             what each adds for the GEMM on rows; pairing has a faster way for the first two
"""

import numpy as np

from cvdnn_layers.cpu.formats.base import Format
from cvdnn_layers.cpu.formats.float32 import FLOATS
from cvdnn_layers.cpu.formats.int8 import AMX_QUADS, PAIRS, QUADS, ByteFormat, ByteRows, PairRows, QuadRows
from cvdnn_layers.cpu.formats.int16 import INT16, Int16Rows
from cvdnn_layers.cpu.formats.pairing import PairedFloat32, PairedInt16
from cvdnn_layers.cpu.formats.rows import RowCoding
from cvdnn_layers.cpu.formats.split_bfloat16 import SPLIT_BFLOAT16, SplitRows


def roundings(channels: int) -> list[Format]:
    """The formats of 16 bits that this CPU gains by, and that are exact enough for a sum over these channels."""
    return [format for format in (INT16, SPLIT_BFLOAT16) if format.available() and format.bears(channels)]


def byte_formats() -> list[ByteFormat]:
    """Those that this CPU has, the fastest last."""
    return [format for format in (PAIRS, QUADS, AMX_QUADS) if format.available()]


def float_codings(rounds: bool, pairs: bool) -> tuple[RowCoding, ...]:
    """Those for the GEMM on rows that this CPU has. The first is plain float32."""
    codings = [RowCoding(FLOATS), Int16Rows(INT16), SplitRows(SPLIT_BFLOAT16)]
    if pairs:
        codings += [PairedFloat32(FLOATS), PairedInt16(INT16)]
    return tuple(
        [coding for coding in codings if coding.format.available() and (rounds or not coding.format.is_rounded)]
    )


def byte_codings(dtype: np.dtype, is_centred: bool) -> tuple[ByteRows, ...]:
    """The same for an input of bytes. Weights are centred if their zero points are the middle byte."""
    quads = [QuadRows(format, dtype, is_centred) for format in (QUADS, AMX_QUADS) if format.available()]
    return tuple(quads) or (PairRows(PAIRS, dtype),)


def column_coding(dtype: np.dtype, is_centred: bool) -> ByteRows:
    """For a depthwise layer, which has no rows to sum."""
    return QuadRows(QUADS, dtype, is_centred) if is_centred and QUADS.available() else PairRows(PAIRS, dtype)
