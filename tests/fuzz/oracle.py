"""Judging one case: the optimized, planned and compiled Net against its own graph, evaluated node by node."""

import numpy as np

from cvdnn_onnx import error, readNetFromONNX
from cvdnn_onnx.importer import import_graph, load_model
from guarded import guarded

TOLERANCE = 1e-4  # of a tensor's largest value
ROUNDING = 2e-6  # likewise: the noise that shows which results hang on the last bits


def reference(graph, feeds, disturb=lambda array: array):
    """Every tensor that the outputs need."""
    needed, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(filter(None, node.outputs)):
            needed.update(node.inputs)
            nodes.append(node)
    values = {**graph.constants, **feeds}
    for node in reversed(nodes):
        inputs = [values[name] if name else None for name in node.inputs]
        if node.branches:
            branch = node.branches[0 if inputs[0].item() else 1]
            inner = reference(branch, dict(zip(branch.inputs, inputs[1:])), disturb)
            results = [inner[name] for name in branch.outputs]
        else:
            results = [disturb(np.asarray(y)) for y in node.evaluate(inputs)]
        values.update(zip(node.outputs, results))
    return values


def largest(array):
    return np.abs(array[np.isfinite(array)].astype(float)).max(initial=0)


def differing(actual, expected, tolerance=TOLERANCE):
    if expected.dtype.kind != "f":
        return actual != expected
    tolerance = max(tolerance, 4 * float(np.finfo(expected.dtype).eps))
    return ~np.isclose(actual.astype(float), expected, 0, tolerance * largest(expected) + 1e-30, equal_nan=True)


def fragile(graph, feeds, name, expected):
    """The elements that rounding alone could change, as where Floor, ArgMax or a division follows a long sum."""
    random, mask = np.random.default_rng(0), np.zeros(expected.shape, bool)

    def disturb(y):
        if y.dtype.kind != "f":
            return y
        return np.asarray(y + random.uniform(-1, 1, y.shape) * ROUNDING * largest(y), y.dtype)

    for _ in range(24):
        try:
            other = reference(graph, {name: disturb(x) for name, x in feeds.items()}, disturb)[name]
        except error:
            continue
        mask |= other.shape != expected.shape or differing(other, expected, TOLERANCE / 4)
    return mask


def judge(data, feeds):
    """A verdict, as docs/production.md lists them, and its detail. Anything that is raised instead is a fault."""
    try:
        graph = import_graph(load_model(data))
        feeds = {name: np.asarray(x, graph.inputs[name].dtype) for name, x in feeds.items() if name in graph.inputs}
        numbers = {name: x for name, x in feeds.items() if not x.dtype.hasobject}
        feeds |= {name: guarded(x, at_end=len(data) % 2) for name, x in numbers.items()}  # a stray read is a crash
        before = {name: x.tobytes() for name, x in feeds.items()}
        net = readNetFromONNX(data)
        runs = [net.forward(feeds, list(graph.outputs)) for _ in range(2)]  # the second meets a used arena
    except error as refusal:
        cause = refusal
        while isinstance(cause, error):
            cause = cause.__cause__
        return ("refused", "") if cause is None else ("vague", f"{type(cause).__name__} in {refusal}")
    assert before == {name: x.tobytes() for name, x in feeds.items()}, "an input was modified"
    if not all(node.branches or node.problem or node.layer.deterministic for node in graph.nodes):
        return "undefined", ""
    values, verdict = reference(graph, feeds), "matched"
    # Padding may be skipped or multiplied, and ONNX does not say which. Only an Inf or NaN weight can tell.
    convolutions = [node for node in graph.nodes if node.type in ("Convolution", "Deconvolution")]
    if not all(np.isfinite(values.get(node.inputs[1], 0)).all() for node in convolutions):
        return "undefined", ""
    for name, actual in [pair for results in runs for pair in zip(graph.outputs, results, strict=True)]:
        expected = values[name]
        assert actual.flags.writeable and not any(np.may_share_memory(actual, x) for x in feeds.values()), "not fresh"
        assert actual.dtype == expected.dtype, f"{name} is {actual.dtype}, not {expected.dtype}"
        wrong = actual.shape != expected.shape or differing(actual, expected)
        if np.any(wrong):
            wrong, verdict = wrong & ~fragile(graph, feeds, name, expected), "fragile"
            assert not wrong.any(), f"{name} differs in {wrong.sum()} of {wrong.size} elements"
    return verdict, ""
