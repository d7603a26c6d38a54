"""Warming the cache for a CPU whose kernels this machine cannot run."""

from collections.abc import Sequence

from cvdnn_layers.base import Layer, TensorSpec
from cvdnn_layers.cpu.backend import CpuBackend
from cvdnn_layers.jit.target import RUNS_HERE, TARGET
from cvdnn_layers.lowering import Declined, Launch, Lowering, PlanOptions
from cvdnn_onnx.runtime.session import Session


class _CachingBackend(CpuBackend):
    """It compiles a layer's kernels, and then leaves the layer to NumPy."""

    def lower(
        self, layer: Layer, inputs: Sequence[TensorSpec | None], outputs: Sequence[TensorSpec], options: PlanOptions
    ) -> Lowering:
        lowering = super().lower(layer, inputs, outputs, options)
        self.load([step.kernel for step in lowering.steps if isinstance(step.kernel, Launch)])
        raise Declined(f"this CPU cannot run kernels for {TARGET.name}")


def runnable_here(session: Session) -> Session:
    """One whose passes put the same kernels into the cache, and give results on this machine, if slowly."""
    return session if RUNS_HERE else Session(session.graph, session.settings, session.exported, _CachingBackend())
