"""What this machine's CPU can do. It is asked itself: under an emulator, it is not the one that the system lists."""

import ctypes
import platform
import sys
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from cvdnn_layers import cache as disk
from cvdnn_layers.jit import machine_code
from cvdnn_layers.jit.background import Background
from cvdnn_layers.jit.cpus import ARM, TARGETS, X86, Cpu

_MACHINE = platform.machine().lower()
ARCHITECTURE = {"amd64": X86, "arm64": ARM}.get(_MACHINE, _MACHINE)


class CpuidBit(NamedTuple):
    leaf: int
    subleaf: int
    register: int  # of eax, ebx, ecx and edx
    bit: int
    state: int = 0  # the bits of XCR0 by which the system says that it saves the feature's registers


_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM, _TILES = 0x6, 0xE6, 0x60000
_EXTENDED = 0x80000001
_HAS_XCR0 = CpuidBit(1, 0, _ECX, 27)
CPUID_BITS = {
    "sse3": CpuidBit(1, 0, _ECX, 0),
    "ssse3": CpuidBit(1, 0, _ECX, 9),
    "fma": CpuidBit(1, 0, _ECX, 12, _YMM),
    "cx16": CpuidBit(1, 0, _ECX, 13),
    "sse4.1": CpuidBit(1, 0, _ECX, 19),
    "sse4.2": CpuidBit(1, 0, _ECX, 20),
    "movbe": CpuidBit(1, 0, _ECX, 22),
    "popcnt": CpuidBit(1, 0, _ECX, 23),
    "avx": CpuidBit(1, 0, _ECX, 28, _YMM),
    "f16c": CpuidBit(1, 0, _ECX, 29, _YMM),
    "bmi": CpuidBit(7, 0, _EBX, 3),
    "avx2": CpuidBit(7, 0, _EBX, 5, _YMM),
    "bmi2": CpuidBit(7, 0, _EBX, 8),
    "avx512f": CpuidBit(7, 0, _EBX, 16, _ZMM),
    "avx512dq": CpuidBit(7, 0, _EBX, 17, _ZMM),
    "avx512ifma": CpuidBit(7, 0, _EBX, 21, _ZMM),
    "avx512cd": CpuidBit(7, 0, _EBX, 28, _ZMM),
    "avx512bw": CpuidBit(7, 0, _EBX, 30, _ZMM),
    "avx512vl": CpuidBit(7, 0, _EBX, 31, _ZMM),
    "avx512vbmi": CpuidBit(7, 0, _ECX, 1, _ZMM),
    "avx512vbmi2": CpuidBit(7, 0, _ECX, 6, _ZMM),
    "gfni": CpuidBit(7, 0, _ECX, 8),
    "avx512vnni": CpuidBit(7, 0, _ECX, 11, _ZMM),
    "avx512bitalg": CpuidBit(7, 0, _ECX, 12, _ZMM),
    "avx512vpopcntdq": CpuidBit(7, 0, _ECX, 14, _ZMM),
    "amx-bf16": CpuidBit(7, 0, _EDX, 22, _TILES),
    "amx-tile": CpuidBit(7, 0, _EDX, 24, _TILES),
    "amx-int8": CpuidBit(7, 0, _EDX, 25, _TILES),
    "avxvnni": CpuidBit(7, 1, _EAX, 4, _YMM),
    "avx512bf16": CpuidBit(7, 1, _EAX, 5, _ZMM),
    "sahf": CpuidBit(_EXTENDED, 0, _ECX, 0),
    "lzcnt": CpuidBit(_EXTENDED, 0, _ECX, 5),
    "sse4a": CpuidBit(_EXTENDED, 0, _ECX, 6),
}
HWCAP_BITS = {"lse": 8, "fullfp16": 10, "rdm": 12, "rcpc": 15, "dotprod": 20}  # Linux's, on Arm
_AT_HWCAP = 16
_AMD = int.from_bytes(b"Auth", "little")  # how its vendor's name starts

# Both take a leaf, a subleaf, and where to put the four registers.
_INSTRUCTION = """
define void @NAME(i32 %leaf, i32 %subleaf, ptr %registers) nounwind {
  %answer = call {i32, i32, i32, i32} asm "INSTRUCTION", "={ax},={bx},={cx},={dx},{ax},{cx}"(i32 %leaf, i32 %subleaf)
  store {i32, i32, i32, i32} %answer, ptr %registers
  ret void
}"""


def _loaded(instruction: str) -> Callable[..., None]:
    name = disk.entry_name(instruction, machine_code.SOURCES)
    code = disk.read(name)
    if not code:
        text = _INSTRUCTION.replace("NAME", name).replace("INSTRUCTION", instruction)
        code = machine_code.build(name, text, TARGETS["sse2"])
    return ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)(machine_code.load(name, code))


@cache
def _instructions() -> dict[str, Callable[..., None]]:
    """Both, so that a cache from a CPU without XCR0 serves one that has it."""
    return Background(lambda: {instruction: _loaded(instruction) for instruction in ("cpuid", "xgetbv")}).result()


@cache
def _ask(instruction: str, leaf: int, subleaf: int) -> list[int]:
    registers = (ctypes.c_uint32 * 4)()
    _instructions()[instruction](leaf, subleaf, registers)
    return list(registers)


def _is_set(place: CpuidBit) -> bool:
    last_leaf = _ask("cpuid", place.leaf & 0x80000000, 0)[_EAX]
    if place.leaf > last_leaf or not _ask("cpuid", place.leaf, place.subleaf)[place.register] >> place.bit & 1:
        return False
    return not place.state or _saved_state() & place.state == place.state


def _saved_state() -> int:
    return _ask("xgetbv", 0, 0)[_EAX] if _is_set(_HAS_XCR0) else 0


def _amd_family() -> int:
    signature = _ask("cpuid", 1, 0)[_EAX]
    return (signature >> 8 & 0xF) + (signature >> 20 & 0xFF) if _ask("cpuid", 0, 0)[_EBX] == _AMD else 0


def _arm_features() -> list[str]:
    if sys.platform != "linux":
        return list(HWCAP_BITS) if sys.platform == "darwin" else []
    capabilities = ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP))
    return [feature for feature, bit in HWCAP_BITS.items() if capabilities >> bit & 1]


@cache
def cpu() -> Cpu:
    if ARCHITECTURE == X86:
        return Cpu(X86, [feature for feature, place in CPUID_BITS.items() if _is_set(place)], _amd_family())
    return Cpu(ARCHITECTURE, _arm_features() if ARCHITECTURE == ARM else [])
