"""Keep every tensor within float16's range, for a target that computes in it.

A tensor that would overflow or vanish is held divided by 2 to the power of its shift, which rounds
nothing. Shifts pass through the ops that commute with a factor, and end in the next constant that
can take them in. Any other op is given the true values, by a MUL.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from quantkit.ir import Node, Tensor, check
from quantkit.lists import first_names
from quantkit.ops import (
    MULTIPLYING,
    SHAPE_READERS,
    WEIGHTS,
    op_names,
    real_activations,
    selects,
)
from quantkit.passes.signs import is_never_negative
from quantkit.planner.assign.magnitudes import LARGEST, SMALLEST, Magnitudes, degree, divisor
from quantkit.working.copy import WorkingCopy
from quantkit.working.observed import Observed

# Besides those that only select. A factor on all their operands is one on their result.
_LINEAR = op_names(
    "ABS ADD ADD_N AVERAGE_POOL_2D CUMSUM LEAKY_RELU MEAN NEG RELU RESIZE_BILINEAR SUB SUM"
)
# An infinite operand gives these the right result.
_SATURATING = op_names("LOGISTIC RELU6 RELU_0_TO_1 RELU_N1_TO_1 TANH")
# The largest shift that one factor in float16 can undo.
_LONGEST_STEP = 14
_MOST_NAMED = 3
_UNCHECKED = (
    "With no samples, only constants were fitted to float16's range. No activation was checked for "
    "overflow or underflow on the GPU. Give --data."
)


def fit_to_float16(work: WorkingCopy) -> None:
    if not work.observed:
        work.warnings.append(_UNCHECKED)
    rescaler = _Rescaler(work)
    for graph in work.model.graphs:
        for tensor in real_activations(graph.inputs):
            rescaler.inspect(tensor, 0)
        graph.nodes = [new for node in list(graph.nodes) for new in rescaler.rescaled(node)]
    check(work.model, after="fitting to float16")
    if moved := [tensor.name for tensor, shift in rescaler.shifts.items() if shift]:
        work.notes.append(f"Rescaled by powers of two, to fit float16: {_named(moved)}.")
    work.warnings += [
        f"In float16, {_named(names)} {trouble}, and could not be rescaled. "
        "Scale such values in the model or the app, or run the GPU in float32."
        for trouble, names in rescaler.troubles.items()
    ]


def _named(names: Iterable[str]) -> str:
    return first_names(names, _MOST_NAMED)


class _Rescaler:
    """Takes the nodes in order. Until a node's turn, it reads the tensors that it always did."""

    def __init__(self, work: WorkingCopy) -> None:
        self._work, self._sizes = work, Magnitudes(work)
        self._seen = dict(work.observed)
        self.shifts = defaultdict[Tensor, int](int)
        # By what goes wrong, the names of the tensors.
        self.troubles = defaultdict[str, dict[str, None]](dict)
        # The tensors that hold another's values, by shift.
        self._forms: dict[tuple[Tensor, int], Tensor] = {}
        self._epsilons = {node: _epsilon(node) for node in work.model.nodes() if divisor(node)}
        self._nodes: list[Node] = []

    def rescaled(self, node: Node) -> list[Node]:
        """The node, with those that it needs around it."""
        self._nodes, results = [], real_activations(node.outputs)
        shift = self._shift_operands(node)
        self._nodes.append(node)
        if node.op == "LOG" and shift:
            offset = shift * math.log(2)
            self._observe(self._follow(node, "ADD", offset), results[0], 0, -offset)
            shift = 0
        for tensor in results:
            self.inspect(tensor, shift)
            self.shifts[tensor] = shift
            self._observe(tensor, tensor, shift)
        if shift and results[0].is_returned:
            self._return_true_values(node, shift)
        return self._nodes

    def inspect(self, tensor: Tensor, shift: int) -> None:
        """Note whether it goes wrong when it is held at this shift."""
        peak, readers = math.ldexp(self._sizes.peak(tensor), -shift), tensor.readers
        if tensor.producer and tensor.producer.op == "RSQRT":
            # It is as sound as its operand.
            return
        if peak > LARGEST:
            if tensor.is_returned or not all(reader.op in _SATURATING for reader in readers):
                self.troubles["would overflow"][tensor.name] = None
        elif 0 < peak < 4 * SMALLEST and not self._sizes.is_negligible(tensor):
            self.troubles["would vanish"][tensor.name] = None

    # Each of these gives the node operands that suit it, and returns its results' shift.

    def _shift_operands(self, node: Node) -> int:
        results = real_activations(node.outputs)
        is_free = (
            results
            and node.activation in ("NONE", "RELU")
            and not self._work.rule(node).output_range
            and not any(t.is_variable or t.quantization for t in node.tensors)
            and not (len(results) > 1 and any(t.is_returned for t in results))
            and real_activations(node.operands)
        )
        if node.op in SHAPE_READERS:
            return 0
        if is_free and (power := degree(node)):
            return self._power(node, power)
        if is_free and node.op in MULTIPLYING:
            spec = WEIGHTS[node.op]
            assert spec.source is not None
            shift = self._product(node, spec.source, spec.input)
            if spec.bias is not None and node.optional_input(spec.bias):
                self._read(node, spec.bias, shift)
            return shift
        if is_free and node.op in ("MUL", "BATCH_MATMUL"):
            return self._product(node, *((0, 1) if node.input(0).data is None else (1, 0)))
        if is_free and node.op == "DIV":
            return self._quotient(node)
        if is_free and node.op in ("LOG", "RSQRT", "SQRT"):
            return self._root(node)
        if is_free and (node.op in _LINEAR or selects(node)):
            return self._linear(node)
        self._read_all(node, 0)
        return 0

    def _linear(self, node: Node) -> int:
        sizes, operands = self._sizes, real_activations(node.operands)
        shift = self.shifts[max(operands, key=sizes.peak)]
        if node.op in _LINEAR:
            shift = sizes.fitting(node.outputs[0], shift)
        # A bound such as float32's largest value serves as well when it is infinite.
        terms = operands if node.op in ("MAXIMUM", "MINIMUM") else node.operands
        for tensor in (t for t in terms if t.is_float):
            if shift != self.shifts[tensor] or math.ldexp(sizes.peak(tensor), -shift) > LARGEST:
                shift = int(max(shift, sizes.lowest_shift(tensor)))
        self._read_all(node, shift)
        return shift

    def _power(self, node: Node, power: int) -> int:
        own = max(self.shifts[tensor] for tensor in real_activations(node.operands))
        shift = math.ceil(self._sizes.fitting(node.outputs[0], power * own) / power)
        for index in range(1 if node.op == "POW" else len(node.inputs)):
            self._read(node, index, shift)
        return power * shift

    def _product(self, node: Node, first: int, second: int) -> int:
        """Only the second factor may be a constant."""
        sizes, result, x, y = self._sizes, node.outputs[0], node.input(first), node.input(second)
        of_x, of_y = self.shifts[x], self.shifts[y]
        if y.data is None:
            shift = sizes.fitting(result, of_x + of_y)
            x_is_larger = math.ldexp(sizes.peak(x), -of_x) > math.ldexp(sizes.peak(y), -of_y)
            of_x = shift - of_y if x_is_larger == (shift > of_x + of_y) else of_x
        else:
            shift = sizes.fitting(result, 0)
            weights = math.ldexp(sizes.peak(y), of_x - shift)
            is_lost = 0 < weights < 16 * SMALLEST and not sizes.is_negligible(result)
            if weights > LARGEST or (is_lost and sizes.peak(x)):
                of_x = self._balanced(x, y, shift)
        self._read(node, first, of_x)
        self._read(node, second, shift - of_x)
        return shift

    def _balanced(self, x: Tensor, weights: Tensor, shift: int) -> int:
        """The shift of x at which it peaks as high as its weights, or else at which those fit."""
        sizes = self._sizes
        if not sizes.peak(x):
            return shift - int(sizes.lowest_shift(weights))
        return round((math.log2(sizes.peak(x) / sizes.peak(weights)) + shift) / 2)

    def _quotient(self, node: Node) -> int:
        below = self.shifts[node.input(1)]
        if node.input(1).data is not None:
            below = self._sizes.fitting(node.input(1), 0)
        shift = self._sizes.fitting(node.outputs[0], self.shifts[node.input(0)] - below)
        self._read(node, 0, shift + below)
        self._read_divisor(node, 1, below)
        return shift

    def _root(self, node: Node) -> int:
        """For a logarithm, the shift of its operand."""
        shift = self.shifts[node.input(0)]
        shift += 0 if node.op == "LOG" else shift % 2
        self._read_divisor(node, 0, shift)
        return {"LOG": shift, "SQRT": shift // 2, "RSQRT": -shift // 2}[node.op]

    # Edits

    def _read_divisor(self, node: Node, index: int, shift: int) -> None:
        """An epsilon that float16 loses becomes a floor, which changes no larger value."""
        tensor, floor = node.input(index), math.ldexp(SMALLEST, shift)
        self._read(node, index, shift)
        if node.op != "SQRT" and self._sizes.least.get(tensor, math.inf) < floor:
            self.troubles["would span too wide a range"][tensor.name] = None
        if 0 < self._epsilons.get(node, 0) < floor:
            floored = self._work.like(tensor, "floored")
            self._add(node, "MAXIMUM", node.input(index), SMALLEST, floored)
            self._observe(floored, tensor, shift)
            node.set_input(index, floored)

    def _read_all(self, node: Node, shift: int) -> None:
        for index, tensor in enumerate(node.inputs):
            if tensor and tensor.is_float:
                self._read(node, index, shift)

    def _read(self, node: Node, index: int, shift: int) -> None:
        tensor = node.input(index)
        if tensor.data is None:
            if (form := self._form(node, tensor, shift)) is not tensor:
                node.set_input(index, form)
            return
        if (
            node.op not in ("MAXIMUM", "MINIMUM")
            and math.ldexp(self._sizes.peak(tensor), -shift) > LARGEST
        ):
            self.troubles["would overflow"][tensor.name] = None
        if shift:
            with np.errstate(over="ignore"):
                self._work.set_constant(node, index, np.asarray(np.ldexp(tensor.data, -shift)))

    def _form(self, reader: Node, tensor: Tensor, shift: int) -> Tensor:
        own = self.shifts[tensor]
        if shift != own and (tensor, shift) not in self._forms:
            self.inspect(tensor, shift)
            step = max(-_LONGEST_STEP, min(shift - own, _LONGEST_STEP))
            source = self._form(reader, tensor, shift - step)
            form = self._forms[tensor, shift] = self._work.like(tensor, "scaled")
            self._add(reader, "MUL", source, 2.0**-step, form)
            self._observe(form, tensor, shift)
        return self._forms.get((tensor, shift), tensor)

    def _return_true_values(self, node: Node, shift: int) -> None:
        result = node.outputs[0]
        self.inspect(result, 0)
        while shift:
            step = max(-_LONGEST_STEP, min(shift, _LONGEST_STEP))
            self._observe(self._follow(node, "MUL", 2.0**step), result, shift)
            shift -= step
        self.shifts[result] = 0
        self._observe(result, result, 0)

    def _follow(self, node: Node, op: str, constant: float) -> Tensor:
        """Add an op that writes the latest op's result. Returns what it reads."""
        result = self._nodes[-1].outputs[0]
        earlier = self._work.divert(self._nodes[-1], "scaled")
        self._add(node, op, earlier, constant, result)
        return earlier

    def _add(self, beside: Node, op: str, x: Tensor, constant: float, result: Tensor) -> None:
        new = Node(op, [x, self._work.constant(result, constant)], [result])
        new.sources, rule = list(beside.sources), self._work.rules.get(beside)
        self._work.rules[new] = rule and replace(rule, output_range=None)
        self._nodes.append(new)

    def _observe(self, tensor: Tensor, like: Tensor, shift: int, offset: float = 0.0) -> None:
        if seen := self._seen.get(like.name):
            gain = 2.0**-shift
            low, high = (end * gain + offset for end in seen.interval)
            moved = Observed((low, high), seen.channels and seen.channels.affine(gain, offset))
            self._work.observed[tensor.name] = moved if shift or offset else seen


def _epsilon(node: Node) -> float:
    """The constant that keeps the node's divisor above zero, or 0."""
    tensor = divisor(node)
    guard = tensor and tensor.producer
    if not tensor or not guard or guard.op not in ("ADD", "MAXIMUM"):
        return 0.0
    # A floor would change the sign of a negative divisor. A root has none.
    if node.op == "DIV" and not is_never_negative(tensor):
        return 0.0
    scalars = (x.data.item() for x in guard.operands if x.data is not None and x.data.size == 1)
    return float(next(scalars, 0.0))
