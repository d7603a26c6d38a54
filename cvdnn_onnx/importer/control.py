"""If, Loop and Scan: how a node's operands and results match those of its subgraphs."""

from collections.abc import Callable, Sequence

import numpy as np

from cvdnn_layers.base import Params, error
from cvdnn_layers.ops.operands import INT64
from cvdnn_layers.ops.sequences import ValueType
from cvdnn_onnx.importer.node import OnnxNode

Types = Sequence[ValueType]
# Builds the subgraph in the attribute of this name, for inputs of these types, and gives its outputs' types.
Build = Callable[[str, Types], Types]


def _either(name: str, first: ValueType, second: ValueType, where: tuple[str, str]) -> ValueType:
    """The type of a value that may come from two places."""
    if first is None or second is None:
        return second if first is None else first
    if first != second and "optional" not in (first.name, second.name):
        if isinstance(first, np.dtype) or isinstance(second, np.dtype):
            raise error(f"{name!r} is {first} {where[0]} and {second} {where[1]}")
        return first._replace(element=_either(name, first.element, second.element, where))
    return first if first.name == "optional" else second


def _check_outputs(node: OnnxNode, key: str, made: Types, carried: int = 0) -> None:
    needed = max(len(node.outputs), carried)
    if len(made) < needed:
        raise error(f"it needs {needed} results, but its {key} gives {len(made)}")


def _results(node: OnnxNode, carried: Sequence[str], made: Types) -> Types:
    """Of a Loop or Scan: the carried values, and then the stacked ones."""
    _check_outputs(node, "body", made, len(carried))
    for name, after in zip(carried, made):
        _either(name, node.scope.dtypes.get(name), after, ("before the first trip", "after it"))
    if any(kind is not None and not isinstance(kind, np.dtype) for kind in made[len(carried) :]):
        raise error("its body gives a sequence or optional to be stacked, but only tensors can be")
    return made


def _if(node: OnnxNode, build: Build) -> tuple[Params, Types]:
    arms = {key: build(key, ()) for key in ("then_branch", "else_branch")}
    for key, made in arms.items():
        _check_outputs(node, key, made)
    return {}, [_either(y, a, b, ("in one branch", "in the other")) for y, a, b in zip(node.outputs, *arms.values())]


def _loop(node: OnnxNode, build: Build) -> tuple[Params, Types]:
    node.inputs += [""] * (2 - len(node.inputs))
    carried = node.inputs[2:]
    made = build("body", [INT64, np.dtype(bool), *map(node.scope.dtypes.get, carried)])
    if not made or (made[0] is not None and made[0].name != "bool"):
        raise error("its body's first output must be the condition, of type bool")
    return {"carried": len(carried)}, _results(node, carried, made[1:])


def _scan(node: OnnxNode, build: Build) -> tuple[Params, Types]:
    params = {name: value for name, value in node.attributes.items() if name != "body" and value != ()}
    if node.opset < 9:
        if node.inputs.pop(0):
            raise error("sequence_lens is not supported")
        params |= {"batched": True, "scan_input_directions": params.pop("directions", ())}
    count = params["num_scan_inputs"]
    if not 1 <= count <= len(node.inputs):
        raise error(f"num_scan_inputs is {count}, but must be from 1 to its {len(node.inputs)} inputs")
    made = build("body", [*map(node.scope.dtypes.get, node.inputs)])
    carried = node.inputs[:-count]
    types = _results(node, carried, made)
    for name, values in params.items():
        needed = count if "input" in name else len(made) - len(carried)
        if isinstance(values, tuple) and len(values) not in (0, needed):
            raise error(f"{name} is {list(values)}, but needs {needed} values")
    return params | {"carried": len(carried)}, types


CONTROL = {"If": _if, "Loop": _loop, "Scan": _scan}
