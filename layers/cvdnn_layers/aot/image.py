"""One target's schedules, free of this process's addresses.

A symbol is named by what it holds. So whatever is equal is stored once, in one image or across several.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, get_type_hints

from cvdnn_layers.aot.layout import BuildRecord, FeatureRecord, PlanRecord, Reference, TableRecord, Word
from cvdnn_layers.base import Array
from cvdnn_layers.cpu.executor.loop import MAX_STEPS, Place, TableRow, run_table, worker_loop
from cvdnn_layers.cpu.executor.table import WAKING_CYCLES, is_shared, scratch_bytes
from cvdnn_layers.jit import compiler, host, loader, records
from cvdnn_layers.jit.background import Background
from cvdnn_layers.jit.target import TARGET
from cvdnn_layers.lowering import STORED, Buffer, Call, Launch, Schedule


class BoundSchedule(NamedTuple):
    """A schedule whose steps are all native."""

    schedule: Schedule
    slots: Sequence[int]  # for each of its slots, the library's


class LibraryPlan(NamedTuple):
    """What a call runs, if the context has about so many threads."""

    threads: int
    usual: Sequence[BoundSchedule]
    check: Sequence[BoundSchedule] = ()  # it sets a flag for each tensor that needs the careful schedules
    careful: Sequence[BoundSchedule] = ()


@dataclass
class Image:
    """All by symbol."""

    target: str
    kernels: dict[str, str] = field(default_factory=dict)  # optimised LLVM IR
    words: dict[str, Sequence[Word]] = field(default_factory=dict)
    blobs: dict[str, bytes] = field(default_factory=dict)  # weights, and all else that holds no address
    build: BuildRecord | None = None


def image_of(plans: Sequence[LibraryPlan]) -> Image:
    """For this process's target."""
    writer = _ImageWriter()
    image = writer.image
    plan_records = [writer.plan(plan) for plan in plans]
    features = [_feature(name) for name in TARGET.needs]
    image.build = BuildRecord(
        name=writer.text(TARGET.name),
        features=writer.words(chain(*features)),
        feature_count=len(features),
        run_table=writer.code(loader.kernel_for(run_table)),
        worker_loop=writer.code(loader.kernel_for(worker_loop)),
        plans=writer.words(chain(*plan_records)),
        plan_count=len(plans),
        uses_amx=int(any(["llvm.x86.ldtilecfg" in text for text in image.kernels.values()])),
    )
    return image


def _feature(name: str) -> FeatureRecord:
    return FeatureRecord(*host.CPUID_BITS[name]) if TARGET.is_x86 else FeatureRecord(0, 0, 0, host.HWCAP_BITS[name], 0)


def _symbol(kind: str, content: bytes) -> str:
    return f"{kind}_{hashlib.sha256(content).hexdigest()[:32]}"


def _launch(schedule: Schedule, call: Call) -> Launch:
    launch = schedule.steps[call.step].kernel
    assert isinstance(launch, Launch)
    return launch


def _launches(schedules: Iterable[BoundSchedule]) -> list[Launch]:
    return [_launch(schedule, call) for schedule, _ in schedules for call in schedule.calls]


class _ImageWriter:
    def __init__(self) -> None:
        self.image = Image(TARGET.name)
        self._arrays: dict[int, tuple[Array, Reference]] = {}  # by id; an array is kept, so that its id stays its own

    def plan(self, plan: LibraryPlan) -> PlanRecord:
        everything = [*plan.check, *plan.usual, *plan.careful]
        return PlanRecord(
            threads=plan.threads,
            check=self._tables(plan.check),
            usual=self._tables(plan.usual),
            careful=self._tables(plan.careful),
            arena_bytes=max([bound.schedule.arena_bytes for bound in everything]),
            scratch_bytes=scratch_bytes(_launches(everything)),
            wakes=int(sum([launch.cycles for launch in _launches(plan.usual)]) > WAKING_CYCLES),
        )

    def words(self, words: Iterable[Word]) -> Reference:
        listed = [word if isinstance(word, Reference) else int(word) for word in words]
        symbol = _symbol("words", repr(listed).encode())
        self.image.words[symbol] = listed
        return Reference(symbol)

    def text(self, text: str) -> Reference:
        return self._blob(text.encode(errors="backslashreplace") + b"\0")

    def code(self, kernel: int) -> Reference:
        definition = loader.DEFINITIONS[kernel]
        name = definition.name
        if name not in self.image.kernels:
            text = loader.llvm_ir(definition.function, definition.variant, name)
            work = Background(lambda: compiler.portable_ir(text, TARGET, definition.is_scalar))
            self.image.kernels[name] = work.result()
        return Reference(name)

    def _blob(self, content: bytes) -> Reference:
        symbol = _symbol("blob", content)
        self.image.blobs.setdefault(symbol, content)
        return Reference(symbol)

    def _array(self, array: Array) -> Reference:
        if id(array) not in self._arrays:
            assert array.flags.c_contiguous
            self._arrays[id(array)] = array, self._blob(array.tobytes())
        return self._arrays[id(array)][1]

    def _cell(self, kernel: int) -> Word:
        """A Kernel is the address of a word that holds the code's."""
        return self.words([self.code(kernel)]) if kernel else 0

    def _tables(self, schedules: Sequence[BoundSchedule]) -> Reference:
        rows = []
        labels = []
        for bound in schedules:
            packed = {packing.address: packing.array for packing in bound.schedule.packings}
            rows += [self._row(bound, call, packed) for call in bound.schedule.calls]
            labels += [self.text(call.node.label) for call in bound.schedule.calls]
        tables = []
        for first in range(0, len(rows), MAX_STEPS):
            part = slice(first, first + MAX_STEPS)
            tables.append(TableRecord(self.words(chain(*rows[part])), len(rows[part]), self.words(labels[part])))
        return self.words(chain(*tables, TableRecord(0, 0, 0)))

    def _row(self, bound: BoundSchedule, call: Call, packed: dict[int, Array]) -> list[Word]:
        launch = _launch(bound.schedule, call)
        head: dict[str, Word] = {
            "kernel": self._cell(launch.kernels[0]),
            "arguments": self._arguments(launch),
            "first": 0,
            "stop": launch.tasks,
            "shared": is_shared(launch),
            "operands": len(call.buffers),
        }
        row = [head[name] for name in TableRow._fields[:-1]]
        for buffer in call.buffers:
            place = {"slot": bound.slots[buffer.slot], "offset": self._offset(bound.schedule, buffer, packed)}
            row += [place[name] for name in Place._fields]
        return row

    def _offset(self, schedule: Schedule, buffer: Buffer, packed: dict[int, Array]) -> Word:
        """The slot STORED starts at 0, so an offset into it is an address."""
        offset = schedule.offsets[buffer.index]
        if buffer.slot != STORED:
            return offset
        if offset:
            return self._array(packed[offset])
        array = schedule.folded.get(buffer.index, buffer.array)
        return 0 if array is None else self._array(array)

    def _arguments(self, launch: Launch) -> Reference:
        """The type of the kernel's record tells which of its words are addresses."""
        record_type, *_ = get_type_hints(loader.DEFINITIONS[launch.kernels[0]].function).values()
        tables = {records.address(table): table for table in sorted(launch.tables, key=lambda table: table.nbytes)}
        words: list[Word] = list(launch.arguments)
        kinds = records.word_types(record_type)
        assert kinds.count(records.Table) == len(launch.tables), record_type
        for position, kind in enumerate(kinds):
            if kind is records.Kernel:
                words[position] = self._cell(launch.arguments[position])
            elif kind is records.Table:
                words[position] = self._array(tables[launch.arguments[position]])
        return self.words(words)
