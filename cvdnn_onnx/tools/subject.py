"""A model under examination: imported whatever its faults, with a size for every input."""

import os
import warnings
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cvdnn_layers.base import Array, Shape, TensorSpec, error
from cvdnn_layers.ops.convolution import Convolution
from cvdnn_onnx.graph import Graph, Node, check_size
from cvdnn_onnx.importer import Source, import_graph, load_model
from cvdnn_onnx.importer.loading import Model
from cvdnn_onnx.net import Net
from cvdnn_onnx.net.devices import target_id
from cvdnn_onnx.net.inspection import as_shape
from cvdnn_onnx.problems import Lines, NodeWarning, refuse_problems, stopped
from cvdnn_onnx.runtime.blobs import convert
from cvdnn_onnx.runtime.channels import takes_channels_last
from cvdnn_onnx.runtime.session import Session
from cvdnn_onnx.specs import Specs, infer_specs

# The first input's shape, or shapes by input name or position.
Shapes = Sequence[int] | Mapping[Any, Sequence[int]] | None
GUESSES = (64, 224, 48, 256, 28)  # tried in turn for the sizes that nothing tells


class SizeAttempt(NamedTuple):
    """What follows from one guess at the inputs' sizes."""

    inputs: Specs
    specs: Specs
    refusals: dict[Node, str]


class InspectedModel:
    def __init__(self, source: Source | Model, shapes: Shapes = None, target: str = "cpu") -> None:
        self.target = target_id(target)
        self.path = _path_of(source)
        self.model = source if isinstance(source, Model) else load_model(source)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.graph = import_graph(self.model, lenient=True)
        self.warnings = [str(warning.message) for warning in caught]
        self.node_warnings = [warning.message for warning in caught if isinstance(warning.message, NodeWarning)]
        self.varying = set(self.graph.inputs)  # the tensors that depend on the inputs' values
        for node in self.graph.walk():
            if not self.varying.isdisjoint(node.inputs) and not (node.layer and node.layer.shape_only):
                self.varying.update(filter(None, node.outputs))
        self.resize(shapes)

    def files(self) -> list[Path]:
        """Those that the model was read from, with its external weights."""
        return [self.path, *self.model.external_files()] if self.path else []

    def resize(self, shapes: Shapes) -> None:
        """Infer every spec from these shapes, from the declared ones, and from the first guess that the model takes."""
        self.given = {name: as_shape(shape) for name, shape in self.by_input(shapes).items()}
        symbols: dict[object, int] = {}  # inputs that call a size by the same name share it
        for name, shape in self.given.items():
            declared = self.graph.inputs[name].shape
            if declared is not None and len(declared) != len(shape):
                raise error(
                    f"the shape {spell(shape)} has {len(shape)} axes, but the input {name!r} is {spell(declared)}"
                )
            pairs = zip(declared or (), shape)
            symbols.update((key, size) for key, size in pairs if key and (declared or ()).count(key) == 1)
        self.picked = [name for name in self.graph.inputs if name not in self.given and self.open_axes(name) != []]
        self.attempts: list[SizeAttempt] = []
        for guess in GUESSES:
            guessed = {name: self._input(name, guess, symbols) for name in self.graph.inputs}
            inputs = {name: spec for name, spec in guessed.items() if spec}
            attempt = SizeAttempt(inputs, *infer_specs(self.graph, inputs))
            self.attempts.append(attempt)
            if not self.picked or not attempt.refusals:
                break
        self.inputs, self.specs, self.refusals = min(self.attempts, key=lambda attempt: len(attempt.refusals))

    def by_input(self, given: Any) -> dict[str, Any]:
        """By input name, from nothing, from one thing for the first input, or from a dict by name or position."""
        if given is None:
            return {}
        keyed = given if isinstance(given, Mapping) else {0: given}
        return {self.input_name(key, keyed): item for key, item in keyed.items()}

    def input_name(self, key: str | int, named: Container[object] = ()) -> str:
        """A position counts the inputs that are not `named`."""
        names = list(self.graph.inputs)
        others = [name for name in names if name not in named]
        if isinstance(key, int) and key < len(others):
            return others[key]
        if key not in names:
            which = f"number {key + 1 + len(names) - len(others)}" if isinstance(key, int) else repr(key)
            raise error(f"the model has no input {which}: its inputs are {', '.join(map(repr, names)) or 'none'}")
        return str(key)

    def shape(self, tensor: str) -> Shape | None:
        return self.specs[tensor].shape if tensor in self.specs else None

    def flops(self, node: Node) -> int | None:
        """None if the shape of one of its tensors is not known."""
        known = all(name in self.specs for name in node.inputs + node.outputs if name)
        return node.flops(self.specs) if known else None

    def open_axes(self, name: str) -> list[int] | None:
        """The axes of an input that the file leaves dynamic; None if it leaves even the rank open."""
        shape = self.graph.inputs[name].shape
        return None if shape is None else [axis for axis, size in enumerate(shape) if not isinstance(size, int)]

    def _input(self, name: str, guess: int, symbols: Mapping[object, int]) -> TensorSpec | None:
        declared = self.graph.inputs[name]
        shape: Any = self.given.get(name, declared.shape)
        if name in self.picked:
            readers = (node for node in self.graph.readers(name) if node.inputs[0] == name)
            fitting = next(filter(None, (fitting_input(node, self.graph.constants, guess) for node in readers)), ())
            shape = [None] * len(fitting) if shape is None and fitting else shape
            if shape is None:
                return None
            if len(fitting) != len(shape):
                fitting = (1, *[guess] * len(shape))
                if len(shape) == 4:
                    fitting = (1, guess, guess, 3) if takes_channels_last(self.graph, name) else (1, 3, guess, guess)
            shape = [size if isinstance(size, int) else symbols.get(size, other) for size, other in zip(shape, fitting)]
        return TensorSpec(tuple(shape), declared.dtype)

    @property
    def notes(self) -> list[str]:
        """What was assumed of the inputs."""
        return [
            f"the input {name!r} is {spell(self.graph.inputs[name].shape)}, so {spell(self.inputs[name].shape)} "
            "was picked; --shape sets another"
            if name in self.inputs
            else f"the input {name!r} declares no shape; --shape sets one"
            for name in self.picked
        ]

    def feeds(self, given: Mapping[str, object] | None = None, seed: int = 0) -> dict[str, Array]:
        """Inputs on which the model can run: the given ones, which set the shapes, and random ones for the rest."""
        feeds = {
            name: convert(f"input {name!r}", x, self.graph.inputs[name].dtype) for name, x in (given or {}).items()
        }
        if feeds:
            self.resize(self.given | {name: x.shape for name, x in feeds.items()})
        self.require_runnable()
        unfed = [name for name in self.graph.inputs if name not in feeds]
        if unsized := [name for name in unfed if name not in self.inputs]:
            raise error(f"the input {unsized[0]!r} declares no shape: give one, as in --shape 1,3,224,224")
        return feeds | noise({name: self.inputs[name] for name in unfed}, seed)

    def require_runnable(self, at_these_shapes: bool = True) -> None:
        if all(stopped(self.graph)):
            refuse_problems(self.graph.nodes)
        if self.refusals and at_these_shapes and self.takes_whole_batch():
            raise error(Lines.joined([*self.refusals.values(), *self.notes]))

    def takes_whole_batch(self) -> bool:
        """False if its items would run one by one. Raises if the file was exported for another size, and holds it."""
        return Session(self.graph).check_sizes({name: x.shape for name, x in self.inputs.items()})

    def net(self, graph: Graph | None = None) -> Net:
        net = Net(graph or self.graph)
        net.setPreferableTarget(self.target)
        return net


def _path_of(source: Source | Model) -> Path | None:
    """An open file has a name too."""
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return Path(os.fsdecode(name)).expanduser() if isinstance(name, str | os.PathLike) else None


def noise(specs: Mapping[str, TensorSpec], seed: int = 0) -> dict[str, Array]:
    """Wide integers are usually indices or lengths, so they stay at 0 and 1."""
    rng = np.random.default_rng(seed)
    feeds = {}
    for name, spec in specs.items():
        check_size(spec)
        if spec.dtype.kind in "biu":
            top = 127 if spec.dtype.kind != "b" and spec.dtype.itemsize == 1 else 1
            least = 1 if spec.size == 1 else 0  # a lone one is likely a length
            feeds[name] = rng.integers(least, top, spec.shape, spec.dtype, endpoint=True)
        else:
            feeds[name] = rng.random(spec.shape, np.float32).astype(spec.dtype, copy=False)
    return feeds


def fitting_input(node: Node, stored: Mapping[str, Array | TensorSpec], size: int) -> Shape:
    """A shape that a convolution with known weights should take, or () for any other node."""
    weights = stored.get(node.inputs[1]) if len(node.inputs) > 1 else None
    if not isinstance(node.layer, Convolution) or weights is None or len(weights.shape) < 3:
        return ()
    rank = len(weights.shape) - 2
    try:
        geometry = node.layer.geometry(rank)
    except error:
        return ()
    sizes = [-(-out // stride) for out, stride in zip(geometry.output_shape, geometry.strides)] or [size] * rank
    return 1, node.layer.channels(weights.shape)[0], *sizes


def spell(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "of unknown shape"
    return "x".join("?" if size is None or isinstance(size, str) else str(size) for size in shape) or "scalar"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
