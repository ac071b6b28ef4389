"""Find a decoder's weights and settings in the dataflow of its `decode` signature.

A block is four matrices deep: query, key and value; out; gate and up; down. The head comes last.
"""

from collections.abc import Callable

import numpy as np

from quantkit.decoders.decoder import Architecture, Decoder, GateActivation, Slot
from quantkit.decoders.recovery.attention import find_attention
from quantkit.decoders.recovery.dataflow import Dataflow
from quantkit.decoders.recovery.layers import FoundNorm, Siblings, StoredRows
from quantkit.decoders.recovery.mismatch import MismatchError, expect
from quantkit.ir import Array

_ACTIVATIONS: dict[GateActivation, Callable[[Array], Array]] = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}
_BLOCK_DEPTH = 4


def find_decoder(flow: Dataflow, context: int) -> Decoder:
    """Settings that all blocks share are read from the first."""
    count = sum(name.startswith("kv_cache_k_") for name in flow.inputs)
    expect(
        flow.depth == _BLOCK_DEPTH * count + 1,
        f"its {count} blocks are not each an attention and a gated MLP, with one head after them",
    )
    depths = range(0, flow.depth - 1, _BLOCK_DEPTH)
    attentions = [find_attention(flow, n, depth, context) for n, depth in enumerate(depths)]
    mlps = [_gated(flow, block, depth + 2) for block, depth in enumerate(depths)]
    by_block = {None: _ends(flow)} | {
        block: attentions[block].weights
        | _around(flow, depth, "attention_norm", "out", "after_attention_norm")
        | mlps[block][0]
        | _around(flow, depth + 2, "mlp_norm", "down", "after_mlp_norm")
        for block, depth in enumerate(depths)
    }
    weights = {Slot(n, role): rows for n, roles in by_block.items() for role, rows in roles.items()}
    first, norm = attentions[0], _stream_norm(flow, 0)
    architecture = Architecture(
        family="tflite",
        blocks=tuple(found.attention for found in attentions),
        heads=first.weights["query"].shape[0] // first.head_size,
        kv_heads=first.weights["key"].shape[0] // first.head_size,
        head_size=first.head_size,
        attention_scale=first.scale,
        epsilon=norm.epsilon(flow),
        activation=mlps[0][1],
        max_context=context,
        embedding_scale=float(flow.value(norm.source, {flow.embedded: 1})[0]),
    )
    shapes = {slot: rows.shape for slot, rows in weights.items()}
    return Decoder(architecture, shapes, lambda slot: weights[slot].read())


def _ends(flow: Dataflow) -> dict[str, StoredRows]:
    found = Siblings(flow, flow.depth - 1).weights("head")
    expect("head_bias" not in found, "its head has a bias")
    if np.array_equal(found["head"].data, flow.table):
        del found["head"]
    table, gain = StoredRows.whole(flow.table), _gain(flow, flow.depth - 1)
    return {"table": table, "final_norm": gain} | found


def _around(flow: Dataflow, depth: int, norm: str, last: str, after: str) -> dict[str, StoredRows]:
    """What attention and the MLP both have: a norm, a last matrix, and perhaps a norm after it."""
    found = {norm: _gain(flow, depth)} | Siblings(flow, depth + 1).weights(last)
    stream = _stream_norm(flow, depth + 2).source
    for added in FoundNorm.all_at(flow, depth + 2)[:-1]:
        given = {_stream_norm(flow, depth).source: 0, **added.passing()}
        found[after] = StoredRows.whole(flow.value(stream, given))
    return found


def _stream_norm(flow: Dataflow, depth: int) -> FoundNorm:
    norms = FoundNorm.all_at(flow, depth)
    expect(norms, f"there is no RMS norm before {Siblings(flow, depth).input.name!r}")
    return norms[-1]


def _gain(flow: Dataflow, depth: int) -> StoredRows:
    given = _stream_norm(flow, depth).passing()
    return StoredRows.whole(flow.value(Siblings(flow, depth).input, given))


def _gated(flow: Dataflow, block: int, depth: int) -> tuple[dict[str, StoredRows], GateActivation]:
    siblings = Siblings(flow, depth)
    values = np.random.default_rng(0).uniform(-3, 3, len(siblings.rows)).astype(np.float32)
    hidden = flow.value(Siblings(flow, depth + 1).input, siblings.giving(values))
    halves = np.array_split(siblings.rows, 2)
    for gate, up in (halves, halves[::-1]) if 2 * len(hidden) == len(values) else ():
        for name, activation in _ACTIVATIONS.items():
            if np.allclose(hidden, activation(values[gate]) * values[up], 0, 1e-4):
                return siblings.weights("gate", gate) | siblings.weights("up", up), name
    raise MismatchError(f"the MLP of block {block} is not gated by SiLU or by GELU's tanh form")
