"""cvdnn_onnx as an `onnx.backend`: pass this module wherever ONNX's tools want one."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from cvdnn_layers.base import Array, error
from cvdnn_onnx.guarded import guarded
from cvdnn_onnx.importer import Source, import_graph, load_model
from cvdnn_onnx.problems import refuse_problems, stopped
from cvdnn_onnx.runtime.session import Session

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]
Inputs = Array | list[Array] | tuple[Array, ...] | Mapping[str, Array]


class _Prepared(base.BackendRep):
    def __init__(self, model: Source) -> None:
        graph = import_graph(load_model(model))
        if any(stopped(graph)):  # a run gives every output
            refuse_problems(graph.nodes)
        self.session = Session(graph)
        self._inputs = list(graph.inputs)
        self._results = base.namedtupledict("Outputs", graph.outputs)

    @guarded
    def run(self, inputs: Inputs, **_: object) -> tuple[Array, ...]:
        """Takes one array, a list in the model's order or a dict. The results go by position or by name."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(self._inputs):
                raise error(f"{len(arrays)} inputs were given, but the model takes {self._inputs}")
            inputs = dict(zip(self._inputs, arrays))
        return self._results(*self.session.run(inputs))


def supports_device(device: str) -> bool:
    return device in ("CPU", "CPU:0")


@guarded
def prepare(model: Source, device: str = "CPU", **_: object) -> base.BackendRep:
    if not supports_device(device):
        raise error(f"the device {device!r} is not available: use 'CPU'")
    return _Prepared(model)


def is_compatible(model: Source, device: str = "CPU", **_: object) -> bool:
    try:
        prepare(model, device)
    except error:
        return False
    return True


def run_model(model: Source, inputs: Inputs, device: str = "CPU", **_: object) -> tuple[Array, ...]:
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Inputs, device: str = "CPU", outputs_info: object = None, **options: int
) -> tuple[Array, ...]:
    """Run one node, at the newest opset unless `opset_version` is given."""
    named = inputs.items() if isinstance(inputs, Mapping) else zip(filter(None, node.input), inputs)
    feeds = {name: np.asarray(x) for name, x in named}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    graph = helper.make_graph([node], "node", declared, [onnx.ValueInfoProto(name=y) for y in node.output if y])
    opset = helper.make_opsetid("", options.get("opset_version", onnx.defs.onnx_opset_version()))
    return run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device)
