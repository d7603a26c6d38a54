"""What an editor sees of the package."""

import ast
import inspect
import sys
from pathlib import Path

import pytest

import cvdnn_onnx as dnn
import cvdnn_onnx.onnxruntime as ort

SOURCE = ast.parse(Path(dnn.__file__).read_text())
(FOR_TYPE_CHECKERS,) = [node for node in SOURCE.body if isinstance(node, ast.If)]


def public_callables(module):
    """Our functions and classes in the module, and the public methods of those classes, by name."""
    for name in dir(module):
        value = getattr(module, name)
        if name.startswith("_") or not callable(value) or not str(value.__module__).startswith("cvdnn_"):
            continue
        yield name, value
        if inspect.isclass(value):
            for method, member in inspect.getmembers(value, lambda m: inspect.isfunction(m) or inspect.ismethod(m)):
                if not method.startswith("_") and member.__module__.startswith("cvdnn_"):
                    yield f"{name}.{method}", member


@pytest.mark.parametrize("module, example", [(dnn, "Net.forward"), (ort, "InferenceSession.run")])
def test_every_public_function_class_and_method_has_a_docstring(module, example):
    members = dict(public_callables(module))
    assert example in members
    assert [name for name, member in members.items() if not member.__doc__] == []


def test_dir_lists_the_names_that_are_imported_late_and_a_type_checker_sees_each():
    declared = {alias.asname for statement in FOR_TYPE_CHECKERS.body for alias in statement.names}
    listed = {name for name in dir(dnn) if not name.startswith("_")}
    assert {"blobFromImage", "NMSBoxes", "check", "compare", "fix"} <= declared == listed - set(dnn.__all__)
    assert {"Net", "DNN_TARGET_CPU", "ClassificationModel"} <= set(dnn.__all__) <= listed


def test_no_catch_all_hides_a_misspelt_name_from_a_type_checker():
    visible = [node for node in (*SOURCE.body, *FOR_TYPE_CHECKERS.body) if isinstance(node, ast.FunctionDef)]
    assert "__getattr__" not in [function.name for function in visible]
    assert not hasattr(dnn, "readNetFromONXX")


def test_help_works_without_opencv(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert "readNet" in dict(inspect.getmembers(dnn))
