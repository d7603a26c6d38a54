"""The CPU's side of the lowering contract."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cvdnn_layers.base import FLOAT32, Layer, TensorSpec
from cvdnn_layers.cpu import convolution, matrices, passes, windows
from cvdnn_layers.cpu.choice import Chooser
from cvdnn_layers.cpu.launch import Work
from cvdnn_layers.cpu.linker import Linker
from cvdnn_layers.cpu.runner import Workspaces
from cvdnn_layers.fused import split
from cvdnn_layers.kernels import store
from cvdnn_layers.kernels.team import MOST_OPERANDS
from cvdnn_layers.lowering import Host, Lowering, Schedule

_LOWERINGS: dict[str, Callable[[Work], Lowering | None]] = {
    name: lowering
    for names, lowering in {
        "Convolution Deconvolution": convolution.convolution,
        "MatMul": matrices.matmul,
        "Gemm": matrices.gemm,
        "MaxPool AveragePool": windows.pooling,
        "Resize": windows.resize,
        "Pad": windows.pad,
        "Transpose Slice Split Expand Tile DepthToSpace SpaceToDepth": passes.rearrangement,
        "Concat": passes.concat,
        "GlobalAveragePool GlobalMaxPool ReduceMean ReduceSum ReduceMax": passes.reduction,
        "InstanceNormalization GroupNormalization": passes.group_normalization,
        "LayerNormalization": passes.layer_normalization,
        "Standardize": passes.standardization,
        "ArgMax": passes.argmax,
        "Softmax": passes.softmax,
    }.items()
    for name in names.split()
}


class CpuBackend:
    def __init__(self, winograd: bool = True) -> None:
        store.flush()
        self._chooser, self._workspaces = Chooser(winograd), Workspaces()

    def lower(self, layer: Layer, inputs: Sequence[Any], outputs: Sequence[TensorSpec]) -> Lowering | None:
        if (outputs[0].dtype != FLOAT32 and layer.type != "ArgMax") or (len(outputs) > 1 and not layer.strided):
            return None
        parts = split(layer, inputs, outputs[0])
        if parts is None or len(parts.epilogue.operands) > MOST_OPERANDS - 8:
            return None
        head, own, epilogue = parts
        lowering = _LOWERINGS.get(head.type) if head else passes.chain
        data = [spec for i, spec in enumerate(own) if spec and i not in head.value_inputs]
        if not lowering or any([x.dtype != FLOAT32 for x in data]) or any([0 in x.shape for x in (*data, *outputs)]):
            return None
        return lowering(Work(head, own, outputs[0], epilogue, len(inputs), self._chooser))

    def copy(self, spec: TensorSpec) -> Any:
        return spec.dtype == FLOAT32 and spec.size and passes.copy(spec) or Host(lambda x: [x], 1)

    def linker(self, example: Schedule) -> Linker:
        return Linker(example, self._workspaces)
