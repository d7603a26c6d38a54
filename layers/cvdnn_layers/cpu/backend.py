"""The CPU's side of the lowering contract. Importing it registers every lowering."""

import importlib
import pkgutil
from collections.abc import Iterable, Sequence

from cvdnn_layers import cpu
from cvdnn_layers.base import Layer, TensorSpec
from cvdnn_layers.cpu.epilogue import check_storable
from cvdnn_layers.cpu.exact_chain import split_in_any_type
from cvdnn_layers.cpu.executor.loop import MAX_OPERANDS
from cvdnn_layers.cpu.executor.pool import POOL
from cvdnn_layers.cpu.executor.table import Linker, load_kernels
from cvdnn_layers.cpu.executor.workspace import Workspaces
from cvdnn_layers.cpu.registry import BoundEpilogue, Work, lowered
from cvdnn_layers.cpu.tensors import Tensor, numbered
from cvdnn_layers.lowering import Declined, Launch, Lowering, PlanOptions, Schedule

for module in pkgutil.walk_packages(cpu.__path__, f"{cpu.__name__}."):
    importlib.import_module(module.name)


class CpuBackend:
    def __init__(self) -> None:
        self._workspaces = Workspaces()

    def lower(
        self, layer: Layer, inputs: Sequence[TensorSpec | None], outputs: Sequence[TensorSpec], options: PlanOptions
    ) -> Lowering:
        head, count, epilogue = split_in_any_type(layer, inputs)
        given = [Tensor(spec) if spec else None for spec in inputs]
        results = [Tensor(spec) for spec in outputs]
        work = Work(head, given[:count], results, BoundEpilogue.of(epilogue, given), options)
        check_storable(work.epilogue)
        lowering = numbered(lowered(work), given, results)
        if any([len(step.operands) > MAX_OPERANDS for step in lowering.steps]):
            raise Declined(f"a kernel takes at most {MAX_OPERANDS} operands")
        return lowering

    def linker(self, example: Schedule) -> Linker:
        return Linker(example, self._workspaces)

    def load(self, launches: Iterable[Launch]) -> None:
        load_kernels(launches)

    def expect_work(self, options: PlanOptions) -> None:
        POOL.wake(min(options.threads - 1, len(POOL.helpers)))

    def end_pass(self) -> None:
        POOL.rest()
        self._workspaces.end_pass()
