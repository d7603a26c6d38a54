"""The versions of a pickled Net, and the way from each to the next. Only this file knows of old ones."""

from cvdnn_layers.base import error
from cvdnn_onnx.runtime.pickling import Stored

VERSION = 2


def migrated(state: Stored) -> Stored:
    """The state of a Net in any version so far, as this release would have stored it."""
    if state.get("version") == 1:
        state = _from_version_1(state)
    if state.get("version") != VERSION:
        raise error(
            f"this Net was pickled in format version {state.get('version')!r}, "
            f"but this release of cvdnn-onnx reads up to version {VERSION}: upgrade it"
        )
    return state


def _from_version_1(state: Stored) -> Stored:
    """It kept one shape for each input, so that is taken for the exported one."""
    exported = {name: x["shape"] for name, x in state["graph"]["inputs"].items()}
    return state | {"version": 2, "graph": _completed(state["graph"]), "exported": exported, "input_aliases": {}}


def _completed(graph: Stored) -> Stored:
    """The first release to write version 1 lacked some fields that the second has."""
    nodes = [{"problem": ""} | node | {"branches": list(map(_completed, node["branches"]))} for node in graph["nodes"]]
    return {"declared_outputs": {}, "metadata": {}, "feedable": {}, "dtypes": {}} | graph | {"nodes": nodes}
