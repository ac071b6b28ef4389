"""Find a block's queries, keys and values, and how it attends."""

from typing import NamedTuple

import numpy as np

from quantkit.decoders.decoder import BlockAttention
from quantkit.decoders.recovery.dataflow import Dataflow
from quantkit.decoders.recovery.layers import FoundNorm, Siblings, StoredRows
from quantkit.decoders.recovery.mismatch import expect
from quantkit.ir import Array, Node, Tensor

# A position whose score is lowered by more than this is masked.
_MASKING = -100
_HIDDEN = -1e30


class FoundAttention(NamedTuple):
    weights: dict[str, StoredRows]
    attention: BlockAttention
    head_size: int
    scale: float


def find_attention(flow: Dataflow, block: int, depth: int, context: int) -> FoundAttention:
    """`depth` is that of the projections' input."""
    products, softmaxes = (flow.nodes(op, depth + 1) for op in ("BATCH_MATMUL", "SOFTMAX"))
    is_plain = (len(products), len(softmaxes)) == (2, 1)
    expect(is_plain, f"block {block} does not attend with a softmax between two products")
    scores, masked = products[0].outputs[0], softmaxes[0].input(0)
    writes = [_write(flow, f"kv_cache_{kind}_{block}", depth + 1) for kind in "kv"]
    keys, values = (node.input(1) for node in writes)
    left, right = products[0].operands
    queries = right if writes[0] in flow.behind(left) else left
    head_size = queries.allocated_shape[-1]
    siblings, norms = Siblings(flow, depth), FoundNorm.all_at(flow, depth + 1)
    ones = siblings.giving(1) | {t: 1 for norm in norms for t in norm.passing()}

    weights: dict[str, StoredRows] = {}
    # At position 0 nothing is turned, so the ones come out as gains and scales.
    scale = flow.value(masked, {scores: 1})[0] * softmaxes[0].options.get("beta", 1)
    for role, tensor in (("value", values), ("key", keys), ("query", queries)):
        norm = next((norm for norm in norms if norm.rsqrt in flow.behind(tensor)), None)
        weights |= siblings.weights(role, _rows(flow, siblings, norm.source if norm else tensor))
        if role == "value":
            continue
        factors = flow.value(tensor, ones)[:head_size]
        if norm is None:
            scale *= factors[0]
        else:
            # A query's gain cannot be told from its scale, so that is taken to be the usual one.
            usual = np.float32(head_size**-0.5 if role == "query" else 1)
            weights[f"{role}_norm"] = StoredRows.whole(factors / usual)
            scale *= usual

    is_even = head_size % 2 == 0 and weights["key"].shape[0] % head_size == 0
    expect(is_even, f"the keys of block {block} are not heads of an even size")
    turned = {at: flow.value(keys, ones, at)[:head_size] for at in (0, 1, context - 1)}
    window = _window(flow, scores, masked, context)
    attention = BlockAttention(_frequencies(turned, context - 1), window)
    return FoundAttention(weights, attention, head_size, float(scale))


def _window(flow: Dataflow, scores: Tensor, masked: Tensor, context: int) -> int | None:
    mask = flow.inputs["mask"]
    closed = flow.value(masked, {scores: 0, mask: False if mask.dtype == "bool" else _HIDDEN})
    expect((closed < _MASKING).all(), "its mask hides nothing, so it was exported wrongly")
    seen = flow.value(masked, {scores: 0}, context - 1)[:context] > _MASKING
    return None if seen.all() else int(seen.sum())


def _write(flow: Dataflow, cache: str, depth: int) -> Node:
    updates = flow.nodes("DYNAMIC_UPDATE_SLICE", depth)
    updates = [node for node in updates if node.input(0) is flow.inputs.get(cache)]
    expect(len(updates) == 1, f"{cache} is not written by one DYNAMIC_UPDATE_SLICE in its block")
    return updates[0]


def _rows(flow: Dataflow, siblings: Siblings, tensor: Tensor) -> Array:
    """The row that each of the tensor's values is a multiple of."""
    numbered, unit = (flow.value(tensor, siblings.giving(x)) for x in (siblings.rows, 1))
    return np.rint(numbered / unit).astype(np.int64)


def _frequencies(keys: dict[int, Array], last: int) -> tuple[float, ...]:
    """From one key at positions 0, 1 and `last`. The last shows them with more digits."""
    pairs = {at: np.array([1, 1j]) @ key.reshape(2, -1) for at, key in keys.items()}
    rough = np.angle(pairs[1] * pairs[0].conj())
    left_over = np.angle(pairs[last] * pairs[0].conj() * np.exp(-1j * last * rough))
    return tuple((rough + left_over / last).astype(np.float32).tolist())
