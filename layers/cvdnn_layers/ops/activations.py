"""The activation functions that fuse."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from cvdnn_layers.base import Shape, error, register
from cvdnn_layers.expression import Primitives, Values
from cvdnn_layers.ops.elementwise import Elementwise, TakesAxis, broadcast, define


def _unit_clamp(m: Primitives, x: Values) -> Values:
    return m.minimum(m.maximum(x, 0), 1)


def _mish(p: Elementwise, m: Primitives, x: Values) -> Values:
    """tanh(log(1 + e)) is n / (n + 2), with n = e (e + 2). From 20 on it rounds to 1."""
    e = m.exp(m.minimum(x, 20))
    n = e * (e + 2)
    return x * (n / (n + 2))


# Each op's parameters with their defaults, and its formula. `p` is the layer.
_ACTIVATIONS: dict[str, tuple[dict[str, float], Callable[..., Values]]] = {
    "Relu": ({}, lambda p, m, x: m.maximum(x, 0)),
    "LeakyRelu": ({"alpha": 0.01}, lambda p, m, x: m.where(x < 0, x * p.alpha, x)),
    "Elu": ({"alpha": 1.0}, lambda p, m, x: m.where(x < 0, p.alpha * (m.exp(x) - 1), x)),
    "Selu": (
        {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875},
        lambda p, m, x: p.gamma * m.where(x < 0, p.alpha * (m.exp(x) - 1), x),
    ),
    "Mish": ({}, _mish),
    "Sigmoid": ({}, lambda p, m, x: m.sigmoid(x)),
    "HardSigmoid": ({"alpha": 0.2, "beta": 0.5}, lambda p, m, x: _unit_clamp(m, x * p.alpha + p.beta)),
    "HardSwish": ({}, lambda p, m, x: x * _unit_clamp(m, x * (1 / 6) + 0.5)),
    "Tanh": ({}, lambda p, m, x: m.tanh(x)),
    "Softsign": ({}, lambda p, m, x: x / (1 + m.abs(x))),
}
for _name, (_parameters, _formula) in _ACTIVATIONS.items():
    define(_name, (Elementwise,), _parameters, formula=_formula)


@register("Celu")
class Celu(Elementwise):
    alpha: float = 1.0

    def __init__(self, params: Mapping[str, object]) -> None:
        super().__init__(params)
        if self.alpha == 0:
            raise error("alpha is 0, but Celu divides by it")

    def formula(self, m: Primitives, x: Values) -> Values:
        return m.where(x < 0, self.alpha * (m.exp(x / self.alpha) - 1), x)


@register("Gelu")
class Gelu(Elementwise):
    approximate: Literal["none", "tanh"] = "none"

    def formula(self, m: Primitives, x: Values) -> Values:
        if self.approximate == "tanh":
            return 0.5 * x * (1 + m.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
        return 0.5 * x * (1 + m.erf(x * math.sqrt(0.5)))


@register("PRelu")
class PRelu(TakesAxis, Elementwise):
    def aligned(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        x, slope = shapes
        aligned = super().aligned(shapes) if len(slope) == 1 < len(x) else shapes
        if self.axis is None and len(x) > 2 and slope == x[1:2] and slope != x[-1:]:  # as MXNet writes it
            aligned = [x, slope + (1,) * (len(x) - 2)]
        if broadcast(aligned) != x:
            raise error(f"the slope has shape {slope}, but must broadcast to the input's {x}")
        return aligned

    def formula(self, m: Primitives, x: Values, slope: Values) -> Values:
        return m.where(x < 0, x * slope, x)
