"""Deciding, once for each set of shapes, whether a graph takes them whole, item by item or not at all."""

from collections.abc import Hashable, Mapping
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from cvdnn_layers.base import Shape, TensorSpec, error
from cvdnn_layers.recent import Recent
from cvdnn_onnx.graph import Graph
from cvdnn_onnx.runtime.fixed_sizes.items import Items
from cvdnn_onnx.runtime.fixed_sizes.search import Findings, Holder, search
from cvdnn_onnx.runtime.plans import PLANNING

MAX_REMEMBERED = 256
# A probe's sizes are multiples of the exported ones, and leave the same remainders by this: 513 stays 32n + 1.
PROBE_STEP = 32
Exported = Mapping[str, tuple[int | str | None, ...] | None]  # by input, the shape that the file declared
Shapes = Mapping[str, Shape]


def as_exported(declared: tuple[int | str | None, ...] | None, shape: Shape) -> Shape:
    """The shape, with the declared size on each axis that has one."""
    if not declared or len(declared) != len(shape):
        return shape
    return tuple([fixed if isinstance(fixed, int) and fixed > 0 else size for fixed, size in zip(declared, shape)])


class _Verdict(NamedTuple):
    items: Items | None


class SizeCheck:
    """For a graph as it was imported, less what its outputs do not need."""

    def __init__(self, graph: Graph, exported: Exported) -> None:
        self.graph = graph
        self._exported = exported
        runs_user_code = any(node.layer and not node.layer.recordable for node in graph.walk())
        self._probe_step = 1 if runs_user_code else PROBE_STEP  # it might allocate for the size that it is told
        self._probes = Recent[Findings](max_items=MAX_REMEMBERED)
        self._verdicts = Recent[_Verdict](max_items=MAX_REMEMBERED)

    def items(self, shapes: Shapes) -> Items | None:
        """How to cut a batch that the graph cannot take whole, or None if it can. Any other size is refused."""
        shapes = {name: shapes[name] for name in self.graph.inputs if name in shapes}
        key = tuple(shapes.items())
        verdict = self._verdicts.get(key)
        if verdict is None:
            with PLANNING:
                verdict = self._verdicts.remember(key, lambda: _Verdict(self._decide(shapes)))
        return verdict.items

    def _decide(self, given: Shapes) -> Items | None:
        exported = {name: as_exported(self._exported.get(name), shape) for name, shape in given.items()}
        items = Items.of(exported, given)
        # Where items can stand in, a search of each new size would cost more than a whole batch gains.
        holder = self._holder(exported, given, exactly=items is None)
        if holder is None:
            return None
        if items is None:
            raise error(_refusal(holder, exported, given))
        if item_holder := self._holder(exported, items.shapes, exactly=True):
            raise error(_refusal(item_holder, exported, given))
        return items._replace(refusal=_refusal(holder, exported, given))

    def _holder(self, exported: Shapes, given: Shapes, exactly: bool) -> Holder | None:
        """A probe at a far larger size shows every node that depends on these axes. Most often there is none."""
        if exported == given:
            return None
        kind, probe = self._probe(exported, given)
        general = self._probes.remember(kind, partial(self._search, exported, probe))
        if general.holder is None and general.is_general:
            return None
        if general.holder and not exactly:
            return general.holder._replace(refusal="")
        exact = self._search(exported, given)
        if exact.holder is None and exact.hides_a_change and general.holder:
            return general.holder._replace(refusal="")  # anchors for 12 rows of 20 fit 20 rows of 12, by chance
        return exact.holder

    def _probe(self, exported: Shapes, given: Shapes) -> tuple[Hashable, Shapes]:
        """Axes that have changed in the same ratio grow alike. The kind is equal for sizes that one probe serves."""
        factors = {Fraction(1): 1}
        kind = []
        probe = {}
        for name, shape in given.items():
            sizes = []
            for fixed, size in zip(exported[name], shape):
                ratio = Fraction(1) if size == fixed else Fraction(size, fixed)
                factor = factors.setdefault(ratio, 1 + self._probe_step * len(factors))
                sizes.append(fixed * factor)
                kind.append((name, factor, min(fixed, 2)))  # a dynamic axis of 0 or 1 shows less than a longer one
            probe[name] = tuple(sizes)
        return tuple(kind), probe

    def _search(self, exported: Shapes, given: Shapes) -> Findings:
        def specs(shapes: Shapes) -> dict[str, TensorSpec]:
            return {name: TensorSpec(shape, self.graph.inputs[name].dtype) for name, shape in shapes.items()}

        return search(self.graph, specs(exported), specs(given))


def _refusal(holder: Holder, exported: Shapes, given: Shapes) -> str:
    name = next(name for name in given if given[name] != exported[name])
    cause = holder.refusal or f"{holder.label} holds the size that the model was exported for"
    if holder.reason:
        cause += f": {holder.reason}"
    return (
        f"{cause}. The input {name!r} is declared {exported[name]}, but given {given[name]}: "
        "use the declared size, or export the model with dynamic axes"
    )
