"""Solve the scale constraints of a whole model, and encode every activation.

Tensors that must share a scale form a group. A tensor stays out of a group, at the price of one
requantizing op, when its own scale is fixed or joining would cost its other readers a bit or more.
"""

from dataclasses import dataclass

import numpy as np

from quantkit import numerics
from quantkit.errors import QuantkitError
from quantkit.ir import Node, Quantization, Tensor, Use, tensor_at
from quantkit.ir.flow import Link
from quantkit.ir.pins import Pin, pins_among
from quantkit.numerics import Interval
from quantkit.ops import OPS, SHAPE_READERS, real_activations
from quantkit.partition import Partition
from quantkit.plan import Encoding, Plan
from quantkit.planner.ranges import Ranges
from quantkit.planner.scales.carried import describe_variable, edge_types, float_links, link_types
from quantkit.planner.scales.whole_numbers import encode_casts
from quantkit.planner.weights.recurrent import RECURRENT_OPS
from quantkit.working.copy import WorkingCopy
from quantkit.working.pinned_ranges import commutes_with_rounding
from quantkit.working.weight_layers import WeightLayer

# Kernels refuse, or overflow at, a multiplier of 256.
_LARGEST_MULTIPLIER = 240.0

_Slot = tuple[Tensor | Use, str]


@dataclass
class _Group:
    interval: Interval
    pinned: tuple[float, int] | None = None
    symmetric: bool = False
    # Whether an op computes on one of its tensors, and so would feel a coarser scale.
    computed_on: bool = False
    smallest_scale: float = 0.0

    @property
    def width(self) -> float:
        return max(self.interval[1], 0) - min(self.interval[0], 0)


def encode_activations(plan: Plan, work: WorkingCopy, ranges: Ranges) -> None:
    """Also encodes the constants that are not weights or biases."""
    _Solver(plan, work, ranges).solve()


class _Solver:
    def __init__(self, plan: Plan, work: WorkingCopy, ranges: Ranges) -> None:
        self.plan, self.work, self.ranges = plan, work, ranges
        static = [node for node in work.model.nodes() if work.precision(node).static]
        self.static = [node for node in static if node.op != "CAST"]
        self.casts = [node for node in static if node.op == "CAST"]
        self.pins = pins_among(work.model.nodes())
        self.types: dict[Tensor | Use, str] = edge_types(work)
        self.slots = Partition[_Slot]()
        self.groups: dict[_Slot, _Group] = {}
        # The reads that belong to a link's group, whether or not their tensor does.
        self.linked: dict[Use, _Slot] = {}
        self.constants: dict[tuple[Tensor, str, float, int], Encoding] = {}

    def solve(self) -> None:
        links = self.assign_types()
        for node in self.static:
            self.constrain(node)
        for pin in self.pins:
            self.keep(pin)
        for source in (node.input(0) for node in self.casts if node.input(0).is_float):
            # The ops that carry whole numbers to a cast must not round them on the way.
            if not (group := self.group((source, "int16"))).computed_on:
                group.pinned = group.pinned or (1.0, 0)
        for link in links:
            self.join(link)
        for node in self.static:
            self.bound_multiplier(node)
        for place in self.types:
            if self.types[place] == "float32":
                continue
            if isinstance(place, Tensor):
                self.plan.written[place] = self.encoding(place)
            else:
                self.plan.read[place] = self.read_encoding(place)
        for pin in self.pins:
            # In every recipe. The rewriter drops the pin's own ops, which then convert nothing.
            encoding = Encoding(pin.integers.dtype, pin.integers.quantization)
            self.plan.read[pin.quantize, 0] = self.plan.written[pin.result] = encoding
            self.plan.read[pin.dequantize, 0] = self.plan.written[pin.integers] = encoding
        encode_casts(self.plan, self.work, self.casts)
        for node in self.work.model.nodes():
            if node.op in SHAPE_READERS and node.input(0) in self.plan.written:
                self.plan.read[node, 0] = self.plan.written[node.input(0)]

    def assign_types(self) -> list[Link]:
        """Returns the links whose values are quantized, those of single ops first."""
        carried = float_links(self.work.model)
        carried_types = link_types(self.work, carried, self.types)
        links = []
        for node in self.static:
            link = Link(_data_reads(node), real_activations(node.outputs))
            dtype = self.work.precision(node).activations
            self.types |= dict.fromkeys([*link.reads, *link.writes], dtype)
            if OPS[node.op].same_scale:
                links.append(link)
        for link, dtype in zip(carried, carried_types, strict=True):
            self.types |= dict.fromkeys([*link.reads, *link.writes], dtype)
            if link.is_variable:
                self.plan.layers |= describe_variable(self.work, link, dtype)
            if dtype != "float32":
                links.append(link)
        return links

    def slot(self, place: Tensor | Use) -> _Slot:
        """uint8 is int8 with another zero point, so the two share groups."""
        if place in self.linked:
            return self.linked[place]
        tensor = place if isinstance(place, Tensor) else tensor_at(place)
        return tensor, self.types[place].removeprefix("u")

    def group(self, slot: _Slot) -> _Group:
        root = self.slots.find(slot)
        if root not in self.groups:
            tensor, dtype = root
            assert isinstance(tensor, Tensor)
            computed_on = any(u.op in OPS and not OPS[u.op].selects for u in tensor.readers)
            self.groups[root] = _Group(self.ranges.interval(tensor, dtype), computed_on=computed_on)
            if tensor.data is not None and dtype == "int8":
                self.groups[root].pinned = self.work.model.constant_pins.parameters(tensor.data)
        return self.groups[root]

    def constrain(self, node: Node) -> None:
        spec, rule = OPS[node.op], self.work.rule(node)
        dtype = self.work.precision(node).activations
        pin = spec.int8_output if dtype == "int8" else spec.int16_output
        if rule.output_range and pin:
            raise QuantkitError(
                f"{rule.origin} fixes the range of {node.op} {node.name!r}, whose {dtype} kernel "
                "has an output range of its own. Remove the range, or match another layer."
            )
        if rule.output_range:
            pin = numerics.activation_parameters(
                rule.output_range, dtype, rule.symmetric_activations
            )
        for tensor in real_activations(node.outputs):
            self.group((tensor, dtype)).pinned = pin
        if rule.symmetric_activations:
            for tensor in real_activations(node.tensors):
                self.group((tensor, dtype)).symmetric = True

    def keep(self, pin: Pin) -> None:
        """The op before a pin writes its integers, unless its kernel or another reader objects."""
        dtype, source = pin.integers.dtype, pin.source
        self.group((pin.result, dtype)).pinned = pin.parameters
        maker = source.producer
        # Its inputs would be clipped to the range of their averages.
        shares = maker and maker.op in OPS and OPS[maker.op].same_scale
        averages = maker and shares and not commutes_with_rounding(maker)
        readers = [node for node in source.readers if node.op not in SHAPE_READERS]
        if len(readers) == 1 and not (source.is_returned or averages):
            group = self.group((source, dtype))
            group.pinned = group.pinned or pin.parameters

    def join(self, link: Link) -> None:
        members = [self.slot(tensor) for tensor in link.writes]
        # A variable that is never read, or an op whose results are indices, has only sources.
        own = members[0] if members else self.slot(link.reads[0])
        for member in members:
            self.merge(own, member)
        sources = [self.slot(read) for read in link.reads if tensor_at(read).data is None]
        for source in sources:
            if self.may_join(self.group(source), self.group(own), own[1], len(link.reads) == 1):
                self.merge(own, source)
        group = self.group(own)
        for user, index in link.reads:
            tensor = tensor_at((user, index))
            # An op's result already shows what it takes of a constant, except for unseen rows.
            looked_up = isinstance(user, Node) and user.op in ("GATHER", "GATHER_ND")
            if tensor.data is not None and (looked_up or user not in self.work.layers):
                group.interval = numerics.hull(group.interval, self.work.interval(tensor))
            elif tensor.data is None and user not in self.work.layers:
                group.interval = numerics.hull(group.interval, self.ranges.interval(tensor, own[1]))
            self.linked[user, index] = own

    def may_join(self, source: _Group, link: _Group, dtype: str, only_source: bool) -> bool:
        if link.pinned:
            return source.pinned == link.pinned or not (source.pinned or source.computed_on)
        if source.pinned:
            low, high = numerics.covered_interval(*source.pinned, dtype)
            step = source.pinned[0]
            return only_source or (
                low - step <= link.interval[0] and link.interval[1] <= high + step
            )
        return only_source or not source.computed_on or link.width < 2 * source.width

    def merge(self, first: _Slot, second: _Slot) -> None:
        a, b = self.group(first), self.group(second)
        self.slots.join([first, second])
        self.groups[self.slots.find(first)] = _Group(
            numerics.hull(a.interval, b.interval),
            a.pinned or b.pinned,
            a.symmetric or b.symmetric,
            a.computed_on or b.computed_on,
        )

    def bound_multiplier(self, node: Node) -> None:
        """An output that was always near zero would need a multiplier that no kernel has."""
        if OPS[node.op].same_scale or not node.outputs[0].is_float or node.op in RECURRENT_OPS:
            return
        scales = [self.parameters(self.slot(read))[0] for read in _data_reads(node)]
        if layer := WeightLayer.of(node):
            largest = numerics.weight_limits(self.work.precision(node).weights.bits)[1]
            scales.append(max(layer.weights.max(), -layer.weights.min()) / largest)
        multiplies = layer or node.op in ("MUL", "BATCH_MATMUL")
        if multiplies or node.op in ("ADD", "SUB", "MEAN", "SUM"):
            group = self.group(self.slot(node.outputs[0]))
            floor = float(np.prod(scales) if multiplies else max(scales)) / _LARGEST_MULTIPLIER
            group.smallest_scale = max(group.smallest_scale, floor)

    def parameters(self, slot: _Slot) -> tuple[float, int]:
        group = self.group(slot)
        return group.pinned or numerics.activation_parameters(
            group.interval, slot[1], group.symmetric, group.smallest_scale
        )

    def encoding(self, place: Tensor | Use) -> Encoding:
        dtype = self.types[place]
        scale, zero_point = self.parameters(self.slot(place))
        return Encoding(
            dtype, Quantization.per_tensor(scale, zero_point + 128 * (dtype == "uint8"))
        )

    def read_encoding(self, read: Use) -> Encoding:
        user, tensor, encoding = read[0], tensor_at(read), self.encoding(read)
        scale, zero_point = encoding.scale, encoding.zero_point
        if isinstance(user, Node) and user.op in OPS and (allowed := OPS[user.op].input_scales):
            scale = float(np.clip(scale, allowed[0], allowed[1] * 0.999))
        quantization = Quantization.per_tensor(scale, zero_point)
        if tensor.data is None:
            return Encoding(encoding.dtype, quantization)
        key = (tensor, encoding.dtype, scale, zero_point)
        if key not in self.constants:
            values = numerics.quantize(tensor.data, scale, zero_point, encoding.dtype)
            self.constants[key] = Encoding(encoding.dtype, quantization, values)
        return self.constants[key]


def _data_reads(node: Node) -> list[Use]:
    """The float inputs that are quantized per tensor by their range."""
    if node.op in RECURRENT_OPS:
        return [(node, 0)]
    weights = OPS[node.op].weights
    skipped = (weights.input, weights.bias) if weights else ()
    return [(node, i) for i, t in enumerate(node.inputs) if t and t.is_float and i not in skipped]
