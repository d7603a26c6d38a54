"""What every layer shares: the error, tensor specs, the contract and the registry."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cache, cached_property
from inspect import get_annotations
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, Self, TypeVar, get_args, get_origin

import numpy as np

Array = np.ndarray
Shape = tuple[int, ...]
Params = dict[str, Any]
FLOAT32 = np.dtype(np.float32)


class error(Exception):
    """Every refusal. Once cv2 has been imported, it is a `cv2.error` as well."""

    __module__ = "cvdnn_onnx"

    def __new__(cls, *args: object) -> error:
        theirs = getattr(sys.modules.get("cv2"), "error", None)
        return super().__new__(_also(theirs) if cls is error and isinstance(theirs, type) else cls, *args)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return error, self.args


@cache
def _also(theirs: type) -> type[error]:
    text = property(str)  # OpenCV keeps its latest message in these, on its class
    return type("error", (error, theirs), {"__module__": "cvdnn_onnx", "msg": text, "err": text})


# What NumPy raises when a model asks for the impossible.
FAULTS = (error, ValueError, LookupError, TypeError, ArithmeticError, MemoryError)


def blame(label: str, fault: BaseException) -> error:
    """The refusal for `fault`, naming the node that met it."""
    return error(f"{label}: {str(fault) or type(fault).__name__}")


class Labelled(Protocol):
    """All that a refusal or a back end needs of the graph's nodes."""

    @property
    def label(self) -> str: ...


class blaming:
    """A context in which any fault becomes a refusal that names the node. It is a class, for a loop's trips."""

    def __init__(self, node: Labelled) -> None:
        self._node = node

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, fault: BaseException | None, traceback: object) -> None:
        if isinstance(fault, FAULTS):
            raise blame(self._node.label, fault) from fault


def check_choice(name: str, value: object, options: Collection[object]) -> None:
    if isinstance(options, range):
        if not isinstance(value, int | np.integer) or int(value) not in options:
            raise error(f"{name} is {value!r}, but must be a whole number from {options[0]} to {options[-1]}")
    elif value not in options:
        raise error(f"{name} is {value!r}, but must be one of {', '.join(map(str, options))}")


class TensorSpec(NamedTuple):
    """A tensor as the planner sees it. It has a `value` if that is known before the run."""

    shape: Shape
    dtype: np.dtype
    value: Any = None

    @classmethod
    def of(cls, array: Array) -> TensorSpec:
        return cls(array.shape, array.dtype, array)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class OperandFacts(NamedTuple):
    """What the optimizer has seen of a product's operands, beyond their specs. See optimize/facts.py."""

    stored: frozenset[int] = frozenset()  # the positions of those that are constants, and so can be packed once
    trained_weights: bool = False  # they are stored and look trained, so 16 bits will do if the user asks for them
    designed_weights: bool = False  # as a mask's are, so they must be summed plainly: no Winograd
    centred_weights: bool = False  # they are bytes whose zero points are all the middle one: 0 in int8, 128 in uint8
    neutral_zero_points: bool = False  # the input's is the lowest byte, as after a Relu, and the weights' the middle


class Layer:
    """An immutable operation, built from its parameter dict alone.

    A subclass declares its parameters as annotated class attributes, with their defaults. One that is a `Literal[...]`,
    or `Annotated[type, options]`, is checked when the layer is built. The operands, blobs among them, arrive in ONNX's
    order, and an omitted one is None.
    """

    type: ClassVar[str]
    value_inputs: Sequence[int] = ()  # operands whose values decide an output shape: `infer` is given those
    deterministic = True
    data_dependent = False  # only running it tells the output shapes, so it needs no `infer`
    shape_only = False  # it reads no data: `infer` returns specs with their values
    recordable = True  # `infer` may be given Symbols for sizes
    symbolic = False  # `reference` is right for object arrays of whole numbers, so shape arithmetic can be recorded
    facts = OperandFacts()  # `knowing` gives the layer with others
    takes_epilogue = False  # elementwise layers that follow it may be fused into it
    flops_per_element = 1  # of its outputs
    keys: ClassVar[Collection[str]] = ()  # parameters that it takes straight from `params`, without declaring them

    def __init__(self, params: Mapping[str, Any]) -> None:
        self.params = dict(params)
        declared = _declared(self.__class__.__mro__)
        for key, value in params.items():
            if key in declared:
                setattr(self, key, value)
            elif key not in self.keys:
                raise error(f"{self.type} has no parameter {key!r}")
        if missing := sorted(key for key in declared if not hasattr(self, key)):
            raise error(f"{self.type} needs the parameter {missing[0]!r}")
        for key, value in params.items():
            if options := declared.get(key):
                check_choice(key, value, options)

    def knowing(self, facts: OperandFacts) -> Self:
        """The same layer, for operands of which these facts hold."""
        layer = copy.copy(self)
        layer.facts = facts
        layer.signature = self.signature, facts
        return layer

    def infer(self, *inputs: Any, **_: Any) -> Sequence[TensorSpec]:
        """The outputs' specs. All validation happens here, since kernels check no bounds."""
        raise NotImplementedError

    def reference(self, *inputs: Any, **_: Any) -> Any:
        """The definition in plain NumPy: an array, or a sequence of them. It never modifies an input."""
        raise NotImplementedError

    def foresee(self, *inputs: Any, **_: Any) -> Sequence[TensorSpec]:
        """Those outputs of a data-dependent layer that may outgrow its operands, for the limits to be checked first."""
        return ()

    def is_view(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
        """Whether, for these specs, the only output holds the first input's bytes unchanged."""
        return False

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        return self.flops_per_element * sum(output.size for output in outputs)

    def evaluate(self, *inputs: Any) -> list[Array]:
        """`reference`, as a list of arrays, and as silent as IEEE arithmetic is about NaN and Inf."""
        with np.errstate(all="ignore"):
            results = self.reference(*inputs)
        return [np.asarray(result) for result in (results if isinstance(results, tuple | list) else [results])]

    @cached_property
    def signature(self) -> Hashable:
        """Equal for layers that can stand in for each other."""
        if not self.deterministic:
            return self
        return self.__class__, *((key, _frozen(value)) for key, value in sorted(self.params.items()))


def _frozen(value: object) -> Hashable:
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, Array) else repr(value)


@cache
def _declared(lineage: tuple[type, ...]) -> dict[str, Collection[object]]:
    """Each parameter, with the values that it may take. With none, it may take any."""
    bases = [base for base in reversed(lineage) if base is not Layer]
    hints = {key: hint for base in bases for key, hint in get_annotations(base, eval_str=True).items()}
    keys = [key for key in hints if key not in Layer.__annotations__ and get_origin(hints[key]) is not ClassVar]
    return {key: _options(hints[key]) for key in keys}


def _options(hint: object) -> Collection[object]:
    if get_origin(hint) is Annotated:
        return get_args(hint)[1]
    return get_args(hint) if get_origin(hint) is Literal else ()


LAYERS: dict[str, type[Layer]] = {}
LayerClass = TypeVar("LayerClass", bound=type[Layer])


def register(name: str) -> Callable[[LayerClass], LayerClass]:
    def add(cls: LayerClass) -> LayerClass:
        cls.type = name
        LAYERS[name] = cls
        return cls

    return add


def create(layer_type: str, params: Mapping[str, Any]) -> Layer:
    if layer_type not in LAYERS:
        raise error(f"there is no layer type {layer_type!r}; the types are {', '.join(sorted(LAYERS))}")
    return LAYERS[layer_type](params)
