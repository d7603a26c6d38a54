"""The records that the object file holds for the C file. Every field is a 64-bit word, and many are addresses."""

from typing import NamedTuple, TypeAlias


class Reference(NamedTuple):
    """An address that only the linker knows."""

    symbol: str


Word: TypeAlias = int | Reference


class TableRecord(NamedTuple):
    """A list of these ends with one that has no steps."""

    rows: Word  # see executor/loop.py
    steps: int
    labels: Word  # the address of each step's node's label


class PlanRecord(NamedTuple):
    """A list of these serves more and more threads, and its last one any number."""

    threads: int
    check: Word  # tables that set a flag for each tensor that holds no-data values
    usual: Word  # tables
    careful: Word  # the same without Winograd
    arena_bytes: int
    scratch_bytes: int  # for each thread
    wakes: int  # whether it is worth waking the helpers for


class FeatureRecord(NamedTuple):
    """A bit of CPUID, as in jit/host.py, or of Arm's HWCAP."""

    leaf: int
    subleaf: int
    word: int  # of eax, ebx, ecx and edx
    bit: int
    state: int


class BuildRecord(NamedTuple):
    """One target's. A list of these has the best first, and ends with one that has no name."""

    name: Word
    features: Word
    feature_count: int
    uses_amx: int
    run_table: Word
    worker_loop: Word
    plans: Word
    plan_count: int
