"""Run a decoder in float, with the weights of one block in memory at a time."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from quantkit.decoders.block import Block, Past, rms_norm
from quantkit.decoders.decoder import TABLE, Decoder
from quantkit.ir import Array
from quantkit.mathematics.rotation import mixed

# Up to this many weights, a reply keeps the blocks rather than read them again for each token.
_WORTH_KEEPING = 400_000_000


def block_of(decoder: Decoder, index: int) -> Block:
    architecture = decoder.architecture
    return Block(architecture, architecture.blocks[index], decoder.weights_of(index))


def embedded(decoder: Decoder, ends: Mapping[str, Array], tokens: Array) -> Array:
    """`ends` are the weights of no block."""
    rows = mixed(ends[TABLE.role][tokens], ends.get("table_mixer"))
    return rows * decoder.architecture.embedding_scale


def head_input(decoder: Decoder, ends: Mapping[str, Array], stream: Array) -> Array:
    normed = rms_norm(stream, decoder.architecture.epsilon) * ends.get("final_norm", 1)
    return mixed(normed, ends.get("head_mixer"))


def head_matrix(decoder: Decoder) -> Array:
    return decoder.read(decoder.head)


def hidden_states(decoder: Decoder, runs: Sequence[Array]) -> list[Array]:
    """What the head reads in each run, with a row for each token."""
    ends = decoder.weights_of(None)
    streams = [embedded(decoder, ends, run) for run in runs]
    for block in _blocks(decoder):
        streams = [block.forward(stream) for stream in streams]
    return [head_input(decoder, ends, stream) for stream in streams]


def greedy_reply(
    decoder: Decoder, prompt_ids: Sequence[int], stop_tokens: Collection[int], most_tokens: int
) -> list[int]:
    """Without the token that stopped it."""
    architecture, ends = decoder.architecture, decoder.weights_of(None)
    head = ends[decoder.head.role]
    nothing = np.zeros((architecture.kv_heads, 0, architecture.head_size), np.float32)
    pasts = [Past(nothing, nothing) for _ in architecture.blocks]
    kept = list(_blocks(decoder)) if decoder.weight_count <= _WORTH_KEEPING else None
    reply: list[int] = []
    while len(reply) < most_tokens:
        stream = embedded(decoder, ends, np.array(reply[-1:] or prompt_ids))
        blocks: Iterable[Block] = kept or _blocks(decoder)
        for block, past in zip(blocks, pasts, strict=True):
            stream = block.forward(stream, past=past)
        token = int(np.argmax(head @ head_input(decoder, ends, stream[-1])))
        if token in stop_tokens:
            break
        reply.append(token)
    return reply


def _blocks(decoder: Decoder) -> Iterator[Block]:
    return (block_of(decoder, index) for index in range(len(decoder.architecture.blocks)))
