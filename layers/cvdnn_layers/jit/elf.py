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
from functools import cache
from typing import NamedTuple

_MACHINE = {"x86_64": 62, "aarch64": 183}.get(platform.machine(), 0)
_HEADER = b"\x7fELF\x02\x01", struct.pack("<HH", 1, _MACHINE)  # 64 bits, little-endian; relocatable, for this machine
_SECTION_LIST = struct.Struct("<40xQ12xHH")  # in the header: its start, its length, and which section has the names
_SECTION = struct.Struct("<IIQ8xQQIIQ8x")
_PROGRAM, _SYMBOLS, _RELOCATIONS = 1, 2, 4  # kinds of section
_WRITABLE, _LOADED = 1, 2  # their flags
# Kinds of relocation. The two machines share no number.
_ABSOLUTE_64 = 1, 257
_ARM_BRANCHES = 282, 283
_ARM_MOVES = {264: 0, 266: 16, 268: 32, 269: 48}  # each takes 16 bits of the address, from this one on
_STUB = struct.Struct("<IIq")
_STUB_CODE = 0x58000050, 0xD61F0200  # ldr x16, the address; br x16; the address


class _Section(NamedTuple):
    name: int  # where it starts, in the section of names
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


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.mmap.restype = c_long
    libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
    return libc


def _sections(code: bytes) -> list[_Section]:
    start, count, _ = _SECTION_LIST.unpack_from(code)
    return [_Section(*row) for row in _SECTION.iter_unpack(code[start : start + _SECTION.size * count])]


def _text(code: bytes, strings: _Section, at: int) -> str:
    start = strings.offset + at
    return code[start : code.index(0, start)].decode()


def with_section_appended(code: bytes, name: str, size: int) -> bytes:
    """The object file, changed so that this section is the `size` bytes that will follow it."""
    start, _, names = _SECTION_LIST.unpack_from(code)
    sections = _sections(code)
    index = [_text(code, sections[names], section.name) for section in sections].index(name)
    changed = bytearray(code)
    _SECTION.pack_into(changed, start + _SECTION.size * index, *sections[index]._replace(offset=len(code), size=size))
    return bytes(changed)


def load(name: str, code: bytes) -> int | None:
    """The function's address, valid until the process ends. None leaves the job to LLVM."""
    if sys.platform != "linux" or (code[:6], code[16:20]) != _HEADER:
        return None
    sections = _sections(code)
    table = next(section for section in sections if section.kind == _SYMBOLS)
    size = c_size_t(len(code) + table.size)  # a stub is smaller than its symbol
    libc = _libc()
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

    labels = []
    addresses: list[int | None] = []
    for at, home, value in rows("<I2xHQ8x", table):
        label = _text(code, sections[table.link], at)
        labels.append(label)
        if home:
            usable = home < len(sections) and sections[home].usable
            addresses.append(base + sections[home].offset + value if usable else None)
        else:
            addresses.append(ctypes.cast(getattr(libc, label, 0), c_void_p).value)
    stubs = (base + len(code) + 7) & -8
    for section in sections:
        if section.kind == _RELOCATIONS and sections[section.info].usable:
            for at, kind, symbol, addend in rows("<QIIq", section):
                place = base + sections[section.info].offset + at
                address = addresses[symbol]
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
