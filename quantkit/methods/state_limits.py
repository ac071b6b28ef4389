"""Clip a recurrent cell's state, where all that leaves the cell is its tanh or sigmoid.

A few cells of a trained LSTM count up for as long as the stream lasts. With their range, the steps
of int16 are too coarse for the others, whose rounding errors add up from call to call. A clipped
counter comes back down too early, so the search keeps this only if it gains.
"""

import math

from quantkit import numerics
from quantkit.ir import Node, Tensor
from quantkit.ir.flow import Dependencies, Link, same_values
from quantkit.methods.method import Method, Price
from quantkit.numerics import Interval
from quantkit.ops import OPS, SHAPE_READERS, selects
from quantkit.working.copy import TensorLimits, WorkingCopy

# The state may go this many times further than its readers can follow.
_REACH = 8


def _limits(work: WorkingCopy) -> dict[Tensor, Interval]:
    found: dict[Tensor, Interval] = {}
    linear = Dependencies(filter(_is_linear, work.model.nodes()))
    for link in same_values(work.model):
        cycle = linear.after(link.writes) & linear.before(link.sources)
        in_int16 = (t.producer and work.precision(t.producer).activations == "int16" for t in cycle)
        if any(in_int16) and (limit := _limit(link, cycle.union(link.writes))):
            seen = numerics.hull(*map(work.interval, cycle))
            if numerics.clamp(seen, limit) != seen:
                found |= dict.fromkeys([*cycle, *link.tensors], limit)
    return found


def _is_linear(node: Node) -> bool:
    return node.op in ("ADD", "SUB", "MUL") or selects(node)


def _limit(link: Link, state: set[Tensor]) -> Interval | None:
    """None unless every op that reads the state from outside its cycle is flat at both ends."""
    flats = []
    for user, _ in (use for tensor in state for use in tensor.uses if use not in link.reads):
        if not isinstance(user, Node):
            return None
        if user.op not in SHAPE_READERS and not state.intersection(user.outputs):
            flats.append((user.op in OPS and OPS[user.op].flat_outside) or (0, math.inf))
    reach = _REACH * max((abs(end) for flat in flats for end in flat), default=math.inf)
    return (-reach, reach) if math.isfinite(reach) else None


def _limit_states(work: WorkingCopy, limits: TensorLimits) -> None:
    for tensor, limit in _limits(work).items():
        limits[tensor] = numerics.clamp(limits[tensor], limit)


def _applies(work: WorkingCopy) -> bool:
    """Where float is allowed and cheap, it holds the state better."""
    request = work.request
    return (request.wide.static or request.target.slow_float) and bool(_limits(work))


STATE_LIMITS: Method = Method(
    "state-limits",
    Price.CLIPS,
    applies=_applies,
    limit_ranges=_limit_states,
)
