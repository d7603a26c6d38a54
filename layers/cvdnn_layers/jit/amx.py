"""Intel's matrix unit. Its eight registers hold 16 by 16 words, and one instruction adds the product of two to a third.

A word is two bfloat16 or four bytes, as in dots.py. So the unit does 256 of a vector's dot products in 16 cycles.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

from llvmlite import ir

from cvdnn_layers.jit.ir import VOID, Int, Pointer, Value, intrinsic, min_, raw, stack
from cvdnn_layers.jit.target import RUNS_HERE, TARGET

SIDE = 16  # words, of a register
_SUMS, _LEFT, _RIGHT = range(4), range(4, 6), range(6, 8)  # the registers' roles
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_BYTE, _SHORT = ir.IntType(8), ir.IntType(16)


@cache
def available() -> bool:
    """Linux lends the registers only to a process that asks, since they make each signal's frame 8 KiB larger."""
    if sys.platform != "linux" or not TARGET.has("amx-int8"):
        return False
    if not RUNS_HERE:  # the machine that runs the kernels will ask
        return True
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))) == 0


def padded_depth(words: int) -> int:
    """A sum is taken in equal steps of at most SIDE words."""
    return words if words <= SIDE else -(-words // SIDE) * SIDE


def _instruction(name: str, *operands: int | ir.Value) -> None:
    intrinsic(f"llvm.x86.{name}", VOID, *[_BYTE(x) if isinstance(x, int) else x for x in operands])


def _rows(start: Pointer, pitch: Int) -> tuple[ir.Value, ir.Value]:
    return Pointer(start.address, _BYTE).raw, raw(pitch * 4)


@contextmanager
def configured(depth: Int = SIDE) -> Iterator[None]:
    """For sums over so many words. The registers are given back, or each switch of threads would save them."""
    settings, step = stack(64, _BYTE), min_(Value(raw(depth)), SIDE)
    widths = Pointer(settings.address + 16, _SHORT)
    for i in range(64):
        settings[i] = int(i == 0)  # the first is the palette
    for register in range(8):
        widths[register] = (step * 4).cast("trunc", _SHORT) if register in _LEFT else SIDE * 4
        settings[48 + register] = step.cast("trunc", _BYTE) if register in _RIGHT else SIDE
    _instruction("ldtilecfg", settings.raw)
    yield
    _instruction("tilerelease")


def product(
    steps: Iterable[tuple[Pointer, Pointer]],
    pitch: Int,
    down: int,
    across: int,
    target: Pointer,
    target_pitch: Int,
    of_bytes: bool = False,
    once: bool = False,
    image_pitch: Int | None = None,
) -> None:
    """Up to four registers of sums, `down` by `across`, stored as a matrix at `target`.

    Each step is SIDE words of a right matrix, whose rows lie `pitch` apart, and of a left one, whose rows of SIDE words
    lie end to end. Of bytes, the left ones are signed and the right ones are not. A right matrix that is read only
    `once` does not push the left one out of the L1 cache.

    With an `image_pitch` the left matrix is the image: its rows lie that far apart, and its bytes are unsigned.
    """
    load_right = "tileloaddt164" if once else "tileloadd64"
    left_pitch = SIDE if image_pitch is None else image_pitch
    dot_of_bytes = "tdpbsud" if image_pitch is None else "tdpbusd"
    for register in _SUMS[: down * across]:
        _instruction("tilezero", register)
    for right, left in steps:
        for i in range(down):
            _instruction("tileloadd64", _LEFT[i], *_rows(left + i * SIDE * left_pitch, left_pitch))
            for j in range(across):
                if i == 0:
                    _instruction(load_right, _RIGHT[j % 2], *_rows(right + j * SIDE, pitch))
                _instruction(dot_of_bytes if of_bytes else "tdpbf16ps", i * across + j, _LEFT[i], _RIGHT[j % 2])
    for register in _SUMS[: down * across]:
        corner = target + (register // across * target_pitch + register % across) * SIDE
        _instruction("tilestored64", register, *_rows(corner, target_pitch))
