"""Loading a cached kernel without LLVM, on Linux for x86-64 and AArch64.

A kernel refers only to its own constants and to a few functions of the C library, each by its whole address. So its
object file runs as it lies, once those addresses are filled in. Only a call on Arm is relative, and reaches 128 MiB: it
goes through a stub, which lies after the file.
"""

import ctypes
import mmap
import platform
import struct
import sys
from ctypes import c_int, c_long, c_size_t, c_void_p
from typing import NamedTuple

_MACHINE = {"x86_64": 62, "aarch64": 183}.get(platform.machine(), 0)
_HEADER = b"\x7fELF\x02\x01", struct.pack("<HH", 1, _MACHINE)  # 64 bits, little-endian; relocatable, for this machine
_PROGRAM, _SYMBOLS, _RELOCATIONS = 1, 2, 4  # kinds of section
_WRITABLE, _LOADED = 1, 2  # their flags
# Kinds of relocation. The two machines share no number.
_ABSOLUTE_64, _ARM_BRANCHES = (1, 257), (282, 283)
_ARM_MOVES = {264: 0, 266: 16, 268: 32, 269: 48}  # each takes 16 bits of the address, from this one on
_STUB, _STUB_CODE = struct.Struct("<IIq"), (0x58000050, 0xD61F0200)  # ldr x16, the address; br x16; the address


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
    if sys.platform != "linux" or (code[:6], code[16:20]) != _HEADER:
        return None
    start, count = struct.unpack_from("<40xQ12xH", code)
    sections = [_Section(*row) for row in struct.iter_unpack("<4xIQ8xQQIIQ8x", code[start : start + 64 * count])]
    table = next(section for section in sections if section.kind == _SYMBOLS)
    libc, size = ctypes.CDLL(None), c_size_t(len(code) + table.size)  # a stub is smaller than its symbol
    libc.mmap.restype, libc.mmap.argtypes = c_long, (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
    # Not Python's mmap, which is unmapped at exit while a daemon thread may still be running in it.
    base = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if base == -1:
        return None
    ctypes.memmove(base, code, len(code))
    address = _link(name, code, sections, table, base, libc)
    # Linux brings Arm's instruction cache up to date when a page first becomes executable.
    if address and libc.mprotect(c_void_p(base), size, mmap.PROT_READ | mmap.PROT_EXEC) == 0:
        return address
    libc.munmap(c_void_p(base), size)
    return None


def _link(
    name: str, code: bytes, sections: list[_Section], table: _Section, base: int, libc: ctypes.CDLL
) -> int | None:
    def rows(form: str, section: _Section) -> list[tuple[int, ...]]:
        return list(struct.iter_unpack(form, code[section.offset : section.offset + section.size]))

    labels, addresses = [], list[int | None]()
    for at, home, value in rows("<I2xHQ8x", table):
        at += sections[table.link].offset
        labels.append(label := code[at : code.index(0, at)].decode())
        if home:
            usable = home < len(sections) and sections[home].usable
            addresses.append(base + sections[home].offset + value if usable else None)
        else:
            addresses.append(ctypes.cast(getattr(libc, label, 0), c_void_p).value)
    stubs = (base + len(code) + 7) & -8
    for section in sections:
        if section.kind == _RELOCATIONS and (patched := sections[section.info]).usable:
            for at, kind, symbol, addend in rows("<QIIq", section):
                place, address = base + patched.offset + at, addresses[symbol]
                if address is None or not _relocate(kind, place, address, addend, stubs + _STUB.size * symbol):
                    return None
    return addresses[labels.index(name)]


def _relocate(kind: int, place: int, address: int, addend: int, stub: int) -> bool:
    """Whether this kind is known. An instruction comes with zeros where its operand goes."""
    if kind in _ABSOLUTE_64:
        ctypes.c_int64.from_address(place).value = address + addend
    elif kind in _ARM_MOVES:
        ctypes.c_uint32.from_address(place).value |= ((address + addend) >> _ARM_MOVES[kind] & 0xFFFF) << 5
    elif kind in _ARM_BRANCHES and not addend:
        ctypes.memmove(stub, _STUB.pack(*_STUB_CODE, address), _STUB.size)
        ctypes.c_uint32.from_address(place).value |= (stub - place) >> 2
    else:
        return False
    return True
