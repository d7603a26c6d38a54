"""RNN, GRU and LSTM."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np

from cvdnn_layers.base import Array, Layer, Shape, TensorSpec, check_choice, error, register
from cvdnn_layers.expression import sigmoid
from cvdnn_layers.ops.operands import POSITIVE, Flag, check_floating, or_none, specs_of, widened

Activation = Callable[[Array], Array]

# Each function, and the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "Relu": (lambda x: np.maximum(x, 0), ()),
    "Tanh": (np.tanh, ()),
    "Sigmoid": (sigmoid, ()),
    "Softsign": (lambda x: x / (1 + abs(x)), ()),
    "Softplus": (lambda x: np.logaddexp(x, 0), ()),
    "LeakyRelu": (lambda x, alpha: np.where(x < 0, alpha * x, x), (0.01,)),
    "ThresholdedRelu": (lambda x, alpha: np.where(x > alpha, x, 0), (1.0,)),
    "Elu": (lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x), (1.0,)),
    "Affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "ScaledTanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "HardSigmoid": (lambda x, alpha, beta: (alpha * x + beta).clip(0, 1), (0.2, 0.5)),
}
_OPERANDS = ("W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")


class Cell(NamedTuple):
    """What one direction needs at each step. The first axis of each array is the gate."""

    weights: Array  # (gates, hidden, hidden), for the state
    bias: Array  # (gates, 1, hidden), for the state
    peepholes: Array | None
    activations: Sequence[Activation]


@register("RNN")
class RNN(Layer):
    """Operands: X, W, R, and optionally B, sequence_lens, initial_h and, for an LSTM, initial_c and P."""

    hidden_size: Annotated[int | None, POSITIVE] = None
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    layout: Flag = 0
    clip: float | None = None
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    gates: ClassVar[int] = 1
    states: ClassVar[int] = 1
    usual_activations: ClassVar[Sequence[str]] = ("Tanh",)

    def __init__(self, params: Mapping[str, object]) -> None:
        super().__init__(params)
        self._directions = 2 if self.direction == "bidirectional" else 1
        count = len(self.usual_activations)
        if self.clip is not None and not self.clip > 0:
            raise error(f"clip is {self.clip}, but must be positive")
        names = self.activations or [*self.usual_activations] * 2
        if len(names) not in (count * self._directions, count * 2):
            raise error(f"activations is {list(names)}, but each direction needs {count}")
        spellings = {name.lower(): name for name in _ACTIVATIONS}
        functions = []
        unused = iter(self.activation_alpha), iter(self.activation_beta)
        for name in names:
            name = spellings.get(name.lower(), name)
            check_choice("an activation", name, _ACTIVATIONS)
            function, defaults = _ACTIVATIONS[name]
            settings = dict(zip(("alpha", "beta"), map(next, unused, defaults)))
            functions.append(partial(function, **settings) if settings else function)
        self._functions = functions[:count], functions[count:]

    def step(self, cell: Cell, driven: Array, *states: Array) -> list[Array]:
        """The next states. `driven` is the input's part of each gate: (gates, batch, hidden)."""
        return [cell.activations[0](self.clipped(driven + states[0] @ cell.weights + cell.bias)[0])]

    def clipped(self, x: Array) -> Array:
        return x if self.clip is None else x.clip(-self.clip, self.clip)

    def infer(self, x: TensorSpec, w: TensorSpec, r: TensorSpec, *others: TensorSpec | None) -> list[TensorSpec]:
        check_floating(x, w, r, *others[:1], *others[2:])
        if x.rank != 3 or r.rank != 3:
            raise error(f"X has shape {x.shape} and R {r.shape}, but both need rank 3")
        steps, batch = (x.shape[1], x.shape[0]) if self.layout else x.shape[:2]
        sides = self._directions
        hidden = self.hidden_size or r.shape[2]
        rows = self.gates * hidden
        state = (batch, sides, hidden) if self.layout else (sides, batch, hidden)
        needed: list[Shape] = [(sides, rows, x.shape[2]), (sides, rows, hidden), (sides, 2 * rows), (batch,)]
        for name, spec, shape in zip(_OPERANDS, (w, r, *others), [*needed, state, state, (sides, 3 * hidden)]):
            if spec and spec.shape != shape:
                raise error(f"{name} has shape {spec.shape}, but X {x.shape} and hidden_size {hidden} need {shape}")
        sequence = (batch, steps, sides, hidden) if self.layout else (steps, sides, batch, hidden)
        return [TensorSpec(shape, x.dtype) for shape in (sequence, *[state] * self.states)]

    def reference(self, *inputs: Array | None) -> list[Array]:
        outputs = [np.zeros(spec.shape, spec.dtype) for spec in self.infer(*specs_of(*inputs))]
        operands = or_none([x if x is None else widened(x) for x in inputs], 8)
        x, w, r, b, lengths, *initial, peepholes = operands
        y, *finals = outputs
        if self.layout:
            x = x.swapaxes(0, 1)
            y = np.moveaxis(y, 0, 2)
            initial = [state if state is None else state.swapaxes(0, 1) for state in initial]
            finals = [state.swapaxes(0, 1) for state in finals]
        steps, sides, batch, hidden = y.shape
        if lengths is not None and not ((lengths >= 0) & (lengths <= steps)).all():
            raise error(f"sequence_lens is {lengths.tolist()}, but each must be from 0 to the {steps} steps of X")
        if not finals[0].size:
            return outputs
        for side in range(sides):
            gated = self.gates, 1, hidden
            biases = np.zeros((2, *gated), x.dtype) if b is None else b[side].reshape(2, *gated)
            flat = x.reshape(steps * batch, x.shape[2]) @ w[side].T
            driven = flat.reshape(steps, batch, self.gates, hidden).swapaxes(1, 2) + biases[0]
            weights = np.ascontiguousarray(r[side].reshape(self.gates, hidden, hidden).mT)
            peeps = None if peepholes is None else peepholes[side].reshape(3, hidden)
            cell = Cell(weights, biases[1], peeps, self._functions[side])
            states = [np.zeros((batch, hidden), x.dtype) if s is None else s[side] for s in initial[: self.states]]
            is_backward = side == 1 or self.direction == "reverse"
            for t in reversed(range(steps)) if is_backward else range(steps):
                following = self.step(cell, driven[t], *states)
                if lengths is None:
                    y[t, side] = following[0]
                    states = following
                else:  # past its end, a sequence gives zeros and keeps its state
                    running = (t < lengths)[:, None]
                    y[t, side] = np.where(running, following[0], 0)
                    states = [np.where(running, new, old) for new, old in zip(following, states)]
            for final, state in zip(finals, states):
                final[side] = state if lengths is None else np.where(lengths[:, None], state, 0)  # as onnxruntime
        return outputs

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        return 2 * inputs[0].shape[0] * inputs[0].shape[1] * (inputs[1].size + inputs[2].size)


@register("GRU")
class GRU(RNN):
    linear_before_reset: int = 0
    gates = 3  # update, reset, candidate
    usual_activations = ("Sigmoid", "Tanh")

    def step(self, cell: Cell, driven: Array, *states: Array) -> list[Array]:
        [h] = states
        f, g = cell.activations[:2]
        count = 3 if self.linear_before_reset else 2
        recurrent = h @ cell.weights[:count] + cell.bias[:count]
        update, reset = f(self.clipped(driven[:2] + recurrent[:2]))
        recalled = reset * recurrent[2] if self.linear_before_reset else (reset * h) @ cell.weights[2] + cell.bias[2]
        return [(1 - update) * g(self.clipped(driven[2] + recalled)) + update * h]


@register("LSTM")
class LSTM(RNN):
    input_forget: int = 0
    gates = 4  # input, output, forget, candidate
    states = 2
    usual_activations = ("Sigmoid", "Tanh", "Tanh")

    def step(self, cell: Cell, driven: Array, *states: Array) -> list[Array]:
        h, c = states
        f, g, squash = cell.activations[:3]
        gates = driven + h @ cell.weights + cell.bias
        if cell.peepholes is not None:
            gates[::2] += cell.peepholes[::2, None] * c
        admit, output, forget = f(self.clipped(gates[:3]))
        c = (1 - admit if self.input_forget else forget) * c + admit * g(self.clipped(gates[3]))
        if cell.peepholes is not None:  # the output gate sees the new cell
            output = f(self.clipped(gates[1] + cell.peepholes[1] * c))
        return [output * squash(c), c]
