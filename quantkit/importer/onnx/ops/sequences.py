"""Sequences of tensors, as exporters use them for `split` and `unbind`. They are unrolled."""

from collections.abc import Iterable

from quantkit.importer.onnx.ops.table import OnnxCall, translates
from quantkit.importer.values.indexing import concatenate, sizes_in, split, stack
from quantkit.importer.values.layout import squeeze
from quantkit.importer.values.value import Unsupported, Value, check_op_count, known, static

_LIMITS = "inside one graph, with a length and positions that are known at conversion"


def _sequence(items: Iterable[Value]) -> Value:
    return Value("sequence", (), items=tuple(items))


def _items(call: OnnxCall) -> list[Value]:
    if call[0].items is None:
        raise Unsupported("its input is not a sequence that was built in this graph")
    return list(call[0].items)


@translates("SequenceEmpty", "SequenceConstruct", limits=_LIMITS)
def _construct(call: OnnxCall) -> Value:
    call.ignore("dtype")
    return _sequence(call.operands)


@translates("SplitToSequence", limits=_LIMITS)
def _split_to_sequence(call: OnnxCall) -> Value:
    x, axis, given = call[0], call.attribute("axis"), call.optional(1)
    keep = call.attribute("keepdims") or given
    if given and given.rank:
        return _sequence(split(x, axis, sizes_in(given)))
    size, each = static([x.shape[axis], *sizes_in(given or known(1))], "the number of pieces")
    check_op_count(size // each)
    pieces = split(x, axis, [min(each, size - start) for start in range(0, size, each)])
    return _sequence(piece if keep else squeeze(piece, [axis]) for piece in pieces)


@translates("SequenceInsert", limits=_LIMITS)
def _insert(call: OnnxCall) -> Value:
    items = _items(call)
    items.insert(call.constant(2).item() if call.optional(2) else len(items), call[1])
    return _sequence(items)


@translates("SequenceAt", limits=_LIMITS)
def _at(call: OnnxCall) -> Value:
    return _items(call)[int(call.constant(1).item())]


@translates("SequenceLength", limits=_LIMITS)
def _length(call: OnnxCall) -> Value:
    return known(len(_items(call)), "int64")


@translates("ConcatFromSequence", limits=_LIMITS)
def _concat(call: OnnxCall) -> Value:
    join = stack if call.attribute("new_axis") else concatenate
    return join(_items(call), call.attribute("axis"))
