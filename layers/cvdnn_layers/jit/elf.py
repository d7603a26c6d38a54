"""Loading a cached kernel without LLVM, on x86-64 Linux.

A kernel refers only to its own constants and to a few functions of the C library, each by its whole address. So its
object file runs as it lies, once those addresses are filled in.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
import sys
from ctypes import c_int, c_long, c_size_t, c_void_p
from typing import NamedTuple

_X86_64 = b"\x7fELF\x02\x01", b"\x01\x00\x3e\x00"  # 64 bits, little-endian; relocatable, for this machine
_PROGRAM, _SYMBOLS, _RELOCATIONS = 1, 2, 4  # kinds of section
_WRITABLE, _LOADED = 1, 2  # their flags
_ABSOLUTE_64 = 1  # a kind of relocation


class _Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int

    @property
    def usable(self) -> bool:
        """Whether it is code or constants, and can stay at its offset."""
        fixed = self.flags & (_LOADED | _WRITABLE) == _LOADED
        return self.kind == _PROGRAM and fixed and self.offset % max(self.alignment, 1) == 0


def load(name: str, code: bytes) -> int | None:
    """The function's address, valid until the process ends. None leaves the job to LLVM."""
    if sys.platform != "linux" or (code[:6], code[16:20]) != _X86_64:
        return None
    libc, size = ctypes.CDLL(None), c_size_t(len(code))
    libc.mmap.restype, libc.mmap.argtypes = c_long, (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
    # Not Python's mmap, which is unmapped at exit while a daemon thread may still be running in it.
    base = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if base == -1:
        return None
    ctypes.memmove(base, code, len(code))
    address = _link(name, code, base, libc)
    if address and libc.mprotect(c_void_p(base), size, mmap.PROT_READ | mmap.PROT_EXEC) == 0:
        return address
    libc.munmap(c_void_p(base), size)
    return None


def _link(name: str, code: bytes, base: int, libc: ctypes.CDLL) -> int | None:
    def rows(form: str, offset: int, size: int) -> list[tuple[int, ...]]:
        return list(struct.iter_unpack(form, code[offset : offset + size]))

    start, count = struct.unpack_from("<40xQ12xH", code)
    sections = [_Section(*row) for row in rows("<4xIQ8xQQIIQ8x", start, 64 * count)]
    table = next(section for section in sections if section.kind == _SYMBOLS)
    labels, addresses = [], list[int | None]()
    for at, home, value in rows("<I2xHQ8x", table.offset, table.size):
        at += sections[table.link].offset
        labels.append(label := code[at : code.index(0, at)].decode())
        if home:
            addresses.append(base + sections[home].offset + value if home < count and sections[home].usable else None)
        else:
            addresses.append(ctypes.cast(getattr(libc, label, 0), c_void_p).value)
    for section in sections:
        if section.kind == _RELOCATIONS and (patched := sections[section.info]).usable:
            for at, kind, symbol, addend in rows("<QIIq", section.offset, section.size):
                if kind != _ABSOLUTE_64 or (address := addresses[symbol]) is None:
                    return None
                ctypes.memmove(base + patched.offset + at, struct.pack("<q", address + addend), 8)
    return addresses[labels.index(name)]
