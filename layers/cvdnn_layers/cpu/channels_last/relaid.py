"""The lowering of a layer whose maps lie channels last, on one side or on both.

Products and pooling have kernels for that. Most other layers only need their axes numbered as they lie: a Concat along
the channels is a Concat along the last axis.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cvdnn_layers.base import FLOAT32, Layer, TensorSpec, create
from cvdnn_layers.cpu.channels_last.pooling import pooling
from cvdnn_layers.cpu.copy import STRIDED_COPY, copying
from cvdnn_layers.cpu.registry import LOWERINGS, Work, lowered, lowers
from cvdnn_layers.cpu.tensors import Tensor, Way
from cvdnn_layers.cpu.views import View
from cvdnn_layers.expression import Term
from cvdnn_layers.layout import Layout, Relaid, to_first, to_last
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.control import Identity
from cvdnn_layers.ops.convolution import Convolution
from cvdnn_layers.ops.movement import Concat, Slice, Split
from cvdnn_layers.ops.normalization import InstanceNormalization
from cvdnn_layers.ops.operands import integers
from cvdnn_layers.ops.padding import Pad
from cvdnn_layers.ops.pooling import AveragePool, GlobalAveragePool, GlobalMaxPool, MaxPool
from cvdnn_layers.ops.quantized import ConvInteger, QLinearConv
from cvdnn_layers.ops.reduction import Reduce
from cvdnn_layers.ops.resize import Resize
from cvdnn_layers.substitutes import BiasedProduct, Dequantized, MeanOfBytes, Standardize

_PRODUCTS = Convolution, ConvInteger, QLinearConv, Dequantized, BiasedProduct


def _on_bytes(work: Work[Layer]) -> Way:
    """A mean's kernels widen whatever they load."""
    lowering, _ = LOWERINGS[type(work.layer)]
    return lowering(work)


@lowers(MeanOfBytes, dtypes=(np.dtype(np.uint8), np.dtype(np.int8)))
def mean_of_bytes(work: Work[MeanOfBytes]) -> Way:
    return _on_bytes(Work(work.layer.inner, work.inputs, work.outputs, work.epilogue, work.options))


@lowers(Relaid, dtypes=None)
def relaid(outer: Work[Relaid]) -> Way:
    layer, layout = outer.layer.inner, outer.layer.layout
    lower = lowered
    if isinstance(layer, MeanOfBytes):
        layer = layer.inner
        lower = _on_bytes
    work = Work(layer, outer.inputs, outer.outputs, outer.epilogue, outer.options, layout)
    if type(layer) in _PRODUCTS:
        return lowered(work)
    if type(layer) is Identity:
        return _transposing(work)
    is_reduction = isinstance(layer, Reduce) or type(layer) in (GlobalAveragePool, GlobalMaxPool)
    if is_reduction and layout.reads_last:
        return lower(_reduction(work._replace(layout=Layout()), layout.writes_last))
    if not all(layout):
        raise Declined("it cannot change the layout")
    if type(layer) in (MaxPool, AveragePool):
        return pooling(work)  # type: ignore[arg-type]
    if type(layer) not in _RENUMBERINGS:
        raise Declined("it has no kernel for maps that lie channels last")
    return lowered(_RENUMBERINGS[type(layer)](work._replace(layout=Layout())))


def _transposing(work: Work[Layer]) -> Way:
    x, y = work.input(), work.output
    order = to_last(range(x.rank)) if work.layout.writes_last else to_first(range(x.rank))
    return Way(STRIDED_COPY, [copying(x, View.of(x.shape).transposed(order), y)])


def _as_they_lie(axes: Sequence[int], work: Work[Layer]) -> list[int]:
    """Axis 1 of a map with four becomes 3, and axis 2 becomes 1."""
    places = to_first(range(work.input().rank))
    return [places[axis] for axis in axes]


def _with_params(work: Work[Layer], **params: object) -> Work[Layer]:
    return work._replace(layer=create(work.layer.type, work.layer.params | params))


def _along_axis(work: Work[Concat | Split]) -> Work[Layer]:
    return _with_params(work, axis=_as_they_lie([work.layer.axis], work)[0])


def _with_axes_operand(work: Work[Layer], position: int, count: int) -> Work[Layer]:
    """If it is omitted, it stands for the first `count` axes. Only its value is read."""
    given = work.optional(position)
    axes = integers("axes", given.value) if given and given.value is not None else range(count)
    inputs = [work.optional(i) for i in range(max(position + 1, len(work.inputs)))]
    inputs[position] = Tensor(TensorSpec.of(np.array(_as_they_lie(axes, work), np.int64)))
    return work._replace(inputs=inputs)


def _resize(work: Work[Resize]) -> Work[Layer]:
    return _with_params(work, axes=_as_they_lie(work.layer.axes or range(work.input().rank), work))


def _standardization(work: Work[Standardize]) -> Work[Layer]:
    axes = tuple(_as_they_lie(work.layer.axes, work))
    return work._replace(layer=Standardize(work.layer.params | {"axes": axes}))


def _scaled(standardized: Term, scale: Term, bias: Term) -> Term:
    return standardized * scale + bias


def _instance_normalization(work: Work[InstanceNormalization]) -> Work[Layer]:
    x, scale, bias = work.given
    if scale.dtype != FLOAT32 or bias.dtype != FLOAT32:
        raise Declined(f"its kernel takes no {scale.dtype}")
    by_channel = [operand.reshaped((1,) * (x.rank - 1) + (operand.size,)) for operand in (scale, bias)]
    layer = Standardize({"axes": tuple(range(1, x.rank - 1)), "epsilon": work.layer.epsilon})
    return Work(layer, [x], work.outputs, work.after(_scaled, *by_channel).epilogue, work.options)


def _reduction(work: Work[Layer], writes_last: bool) -> Work[Layer]:
    layer, x = work.layer, work.input()
    if isinstance(layer, Reduce):
        axes = layer.reduced_axes(x.spec, *work.specs[1:])
        name, keeps_axes = layer.type, bool(layer.keepdims)
    else:
        axes = tuple(range(2, x.rank))
        name, keeps_axes = "ReduceMean" if type(layer) is GlobalAveragePool else "ReduceMax", True
    # Without its channels or without its pixels, the result lies the same way in either layout.
    has_no_layout = 1 in axes or set(range(2, x.rank)) <= set(axes)
    if not axes or not (keeps_axes and writes_last or has_no_layout and not writes_last):
        raise Declined("it cannot change the layout")
    renumbered = create(name, {"axes": _as_they_lie(axes, work), "keepdims": int(keeps_axes)})
    return work._replace(layer=renumbered, inputs=[x])


_RENUMBERINGS: dict[type[Layer], Callable[[Work[Any]], Work[Layer]]] = {
    Concat: _along_axis,
    Split: _along_axis,
    Slice: lambda work: _with_axes_operand(work, 3, work.input(1).size),
    Pad: lambda work: _with_axes_operand(work, 3, work.input().rank),
    Resize: _resize,
    Standardize: _standardization,
    InstanceNormalization: _instance_normalization,
}
