"""ONNX's op schemas as plain values, straight from its compiled extension.

`import onnx` also loads ml_dtypes, which can take a quarter of a cold start. The extension alone is quick, but must not
be loaded before its package in the user's process. So this file also runs as a script, and imports nothing of ours.
"""

import marshal
import os
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any

Fields = dict[str, Any]


def versions(op: str) -> list[Fields]:
    """Of a standard op, oldest first."""
    catalogue = None if "onnx" in sys.modules else _from_a_child()
    return _versions(op) if catalogue is None else catalogue.get(op, [])


def _definitions() -> Any:
    return import_module("onnx.onnx_cpp2py_export").defs


def _versions(op: str) -> list[Fields]:
    defs = _definitions()
    if not defs.has_schema(op):
        return []
    opsets = range(1, defs.get_schema(op).since_version + 1)
    schemas = [defs.get_schema(op, opset) for opset in opsets if defs.has_schema(op, opset)]
    return [_fields(schema) for schema in {schema.since_version: schema for schema in schemas}.values()]


def _fields(schema: Any) -> Fields:
    # Not `formal.types`, which raises in onnx 1.20.
    allowed = {rule.type_param_str: rule.allowed_type_strs for rule in schema.type_constraints}

    def operand(formal: Any) -> Fields:
        return {
            "name": formal.name,
            "optional": formal.option == schema.FormalParameterOption.Optional,
            "variable": formal.type_str if formal.is_homogeneous else "",
            "types": allowed.get(formal.type_str, [formal.type_str]),
        }

    attributes = schema.attributes
    return {
        "since": schema.since_version,
        "kinds": {name: int(attribute.type) for name, attribute in attributes.items()},
        "required": [name for name, attribute in attributes.items() if attribute.required],
        "min_inputs": schema.min_input,
        "max_inputs": schema.max_input,
        "max_outputs": schema.max_output,
        "expands": schema.has_function or schema.has_context_dependent_function,
        "inputs": list(map(operand, schema.inputs)),
        "outputs": list(map(operand, schema.outputs)),
    }


@cache
def _from_a_child() -> dict[str, list[Fields]] | None:
    """None if there is no Python to start, as in a frozen or an embedding program, or if it fails."""
    import subprocess

    if hasattr(sys, "frozen") or not os.path.basename(sys.executable or "").lower().startswith("python"):
        return None
    command = [sys.executable, "-I", "-S", __file__, *map(str, sys.path)]
    try:
        return marshal.loads(subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout)
    except (OSError, subprocess.CalledProcessError, EOFError, ValueError):
        return None


def _print_all() -> None:
    sys.path[:] = sys.argv[1:]
    package = find_spec("onnx")
    assert package
    sys.modules["onnx"] = module_from_spec(package)  # whose `__init__` never runs
    ops = [schema.name for schema in _definitions().get_all_schemas() if not schema.domain]
    marshal.dump({op: _versions(op) for op in ops}, sys.stdout.buffer)


if __name__ == "__main__":
    _print_all()
