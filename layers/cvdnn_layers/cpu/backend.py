"""The CPU's side of the lowering contract. Importing it registers every lowering."""

# ruff: noqa: F401, I001
from collections.abc import Iterable, Sequence

from cvdnn_layers.base import Layer, TensorSpec
from cvdnn_layers.cpu import copy, einsum, elementwise, gather, normalization, quantize, recurrent, reduce
from cvdnn_layers.cpu import resample, sampling, window
from cvdnn_layers.cpu.attention import lowering as attention
from cvdnn_layers.cpu.epilogue import check_storable
from cvdnn_layers.cpu.executor.loop import MAX_OPERANDS
from cvdnn_layers.cpu.executor.pool import POOL
from cvdnn_layers.cpu.executor.table import Linker
from cvdnn_layers.cpu.executor.workspace import Workspaces
from cvdnn_layers.cpu.gemm import convolution, matmul, quantized
from cvdnn_layers.cpu.registry import LOWERINGS, Work
from cvdnn_layers.fused import split
from cvdnn_layers.jit import loader
from cvdnn_layers.lowering import Declined, Launch, Lowering, PlanOptions, Schedule


class CpuBackend:
    def __init__(self) -> None:
        self._workspaces = Workspaces()

    def lower(
        self, layer: Layer, inputs: Sequence[TensorSpec | None], outputs: Sequence[TensorSpec], options: PlanOptions
    ) -> Lowering:
        head, count, epilogue = split(layer, inputs)
        if type(head) not in LOWERINGS:
            raise Declined(f"{head.type} has no native kernel")
        function, dtypes = LOWERINGS[type(head)]
        data = [spec for i, spec in enumerate(inputs[:count]) if spec and i not in head.value_inputs]
        if any([0 in spec.shape for spec in (*data, *outputs)]):
            raise Declined("a tensor is empty")
        for spec in data:
            if dtypes is not None and spec.dtype not in dtypes:
                raise Declined(f"its kernel takes no {spec.dtype}")
        check_storable(epilogue, inputs)
        lowering = function(Work(head, inputs[:count], outputs, epilogue, inputs, options))
        if any([len(step.operands) > MAX_OPERANDS for step in lowering.steps]):
            raise Declined(f"a kernel takes at most {MAX_OPERANDS} operands")
        return lowering

    def linker(self, example: Schedule) -> Linker:
        return Linker(example, self._workspaces)

    def load(self, launches: Iterable[Launch]) -> None:
        loader.load({kernel for launch in launches for kernel in launch.kernels})

    def expect_work(self, options: PlanOptions) -> None:
        POOL.wake(min(options.threads - 1, len(POOL.helpers)))

    def end_pass(self) -> None:
        POOL.rest()
        self._workspaces.end_pass()
