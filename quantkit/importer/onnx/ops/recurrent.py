"""LSTM, GRU and RNN, as a WHILE around dense layers, which quantize like any others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from quantkit.importer.onnx.ops.activations import hard_sigmoid
from quantkit.importer.onnx.ops.gathering import reverse_sequences
from quantkit.importer.onnx.ops.table import OnnxCall, translates
from quantkit.importer.values.arithmetic import add, cast, clip, elementwise, mul, sub, where
from quantkit.importer.values.control import loop
from quantkit.importer.values.indexing import full, gather, narrow, reverse, split, stack
from quantkit.importer.values.layout import move_axis, unsqueeze
from quantkit.importer.values.products import dense
from quantkit.importer.values.value import Unsupported, Value, known

_Activation = Callable[[Value], Value]
_PLAIN_ACTIVATIONS = {"sigmoid": "LOGISTIC", "tanh": "TANH", "relu": "RELU"}
_LIMITS = "activations Sigmoid, Tanh, Relu and HardSigmoid"


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. A step takes the projected input and the states."""

    call: OnnxCall
    direction: int
    activations: Sequence[_Activation]

    def parameter(self, index: int) -> Value | None:
        stacked = self.call.optional(index)
        return stacked and gather(stacked, known(self.direction), 0)

    @property
    def recurrent(self) -> Value:
        return gather(self.call[2], known(self.direction), 0)

    def biases(self) -> list[Value]:
        """For the input and for the hidden state."""
        rows = self.recurrent.shape[0]
        return split(self.parameter(3) or full([2 * rows], 0), 0, [rows, rows])

    def gates(self, x: Value, count: int) -> list[Value]:
        return split(x, -1, [self.recurrent.shape[1]] * count)

    def activate(self, index: int, x: Value) -> Value:
        bound = self.call.attribute("clip")
        return self.activations[index](clip(x, -bound, bound) if bound else x)


def _rnn_step(cell: _Cell, projected: Value, states: list[Value]) -> list[Value]:
    return [cell.activate(0, add(projected, dense(states[0], cell.recurrent, cell.biases()[1])))]


def _lstm_step(cell: _Cell, projected: Value, states: list[Value]) -> list[Value]:
    hidden, memory = states
    total = add(projected, dense(hidden, cell.recurrent, cell.biases()[1]))
    write, output, forget, candidate = cell.gates(total, 4)
    peepholes = cell.parameter(7)

    def gate(x: Value, index: int, seen: Value) -> Value:
        return cell.activate(
            0, add(x, mul(seen, cell.gates(peepholes, 3)[index])) if peepholes else x
        )

    write = gate(write, 0, memory)
    forget = sub(1, write) if cell.call.attribute("input_forget") else gate(forget, 2, memory)
    memory = add(mul(forget, memory), mul(write, cell.activate(1, candidate)))
    return [mul(gate(output, 1, memory), cell.activations[2](memory)), memory]


def _gru_step(cell: _Cell, projected: Value, states: list[Value]) -> list[Value]:
    (hidden,), weights, bias = states, cell.recurrent, cell.biases()[1]
    size = weights.shape[1]

    def rows(x: Value, first: int, last: int) -> Value:
        return dense(x, *(narrow(y, 0, first * size, last * size) for y in (weights, bias)))

    gates, candidate = split(projected, -1, [2 * size, size])
    update, reset = cell.gates(cell.activate(0, add(gates, rows(hidden, 0, 2))), 2)
    if cell.call.attribute("linear_before_reset"):
        recalled = mul(reset, rows(hidden, 2, 3))
    else:
        recalled = rows(mul(reset, hidden), 2, 3)
    candidate = cell.activate(1, add(candidate, recalled))
    return [add(mul(sub(1, update), candidate), mul(update, hidden))]


_KINDS = {
    "RNN": (_rnn_step, ["Tanh"], 1),
    "GRU": (_gru_step, ["Sigmoid", "Tanh"], 1),
    "LSTM": (_lstm_step, ["Sigmoid", "Tanh", "Tanh"], 2),
}


@translates(*_KINDS, limits=_LIMITS)
def _recurrent(call: OnnxCall) -> list[Value]:
    call.ignore("hidden_size")
    mode = call.choice("direction", "forward", "reverse", "bidirectional")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[mode]
    each = len(_KINDS[call.op][1])
    activations = _activations(call, _KINDS[call.op][1] * len(backwards))
    runs = [
        _run(_Cell(call, direction, activations[direction * each :]), flag)
        for direction, flag in enumerate(backwards)
    ]
    outputs, *states = zip(*runs, strict=True)
    results = [stack(outputs, 1), *(stack(state, 0) for state in states)]
    return [move_axis(y, -2, 0) for y in results] if call.attribute("layout") else results


def _activations(call: OnnxCall, default: list[str]) -> list[_Activation]:
    alphas, betas = (iter(call.attribute(f"activation_{name}", [])) for name in ("alpha", "beta"))
    result: list[_Activation] = []
    for name in call.attribute("activations", default):
        if name.lower() in _PLAIN_ACTIVATIONS:
            result.append(partial(elementwise, _PLAIN_ACTIVATIONS[name.lower()]))
        elif name.lower() == "hardsigmoid":
            result.append(partial(hard_sigmoid, alpha=next(alphas, 0.2), beta=next(betas, 0.5)))
        else:
            raise Unsupported(f"activation {name!r} is not supported")
    return result


def _run(cell: _Cell, backwards: bool) -> list[Value]:
    """The outputs of every step, then the last states."""
    call, (advance, _, state_count) = cell.call, _KINDS[cell.call.op]
    time_first = partial(move_axis, source=int(bool(call.attribute("layout"))), destination=0)
    x, lengths = time_first(call[0]), call.optional(4)
    steps, batch = x.shape[:2]
    if lengths and lengths.data is not None and set(lengths.data.flat) == {steps}:
        lengths = None
    initial = [
        gather(time_first(given), known(cell.direction), 0)
        if (given := call.optional(5 + index))
        else full([batch, cell.recurrent.shape[1]], 0)
        for index in range(state_count)
    ]

    def in_order(y: Value) -> Value:
        if not backwards:
            return y
        return reverse_sequences(y, lengths, 0, 1) if lengths else reverse(y, 0)

    weights = gather(call[1], known(cell.direction), 0)
    projected = dense(in_order(x), weights, cell.biases()[0])

    def step(index: Value, states: list[Value]) -> tuple[list[Value], list[Value]]:
        new = advance(cell, gather(projected, index, 0), states)
        if not lengths:
            return new, new[:1]
        live = unsqueeze(elementwise("LESS", index, cast(lengths, "int32")), [1])
        return [where(live, *pair) for pair in zip(new, states, strict=True)], [
            where(live, new[0], 0)
        ]

    if steps == 1:  # A streaming model needs no loop.
        states, (output,) = step(known(0, "int32"), initial)
        return [unsqueeze(output, [0]), *states]
    if not call.node.output[0]:  # Nothing reads the sequence, so it is not collected.
        states, _ = loop(lambda *arguments: (step(*arguments)[0], []), initial, steps)
        return [unsqueeze(states[0], [0]), *states]
    states, (outputs,) = loop(step, initial, steps)
    return [in_order(outputs), *states]
