"""A decoder-only transformer, whatever file it came from."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from quantkit.ir import Array


class Slot(NamedTuple):
    """The place of one weight. A matrix has a row for each output, and a norm's weight is its gain.

    A block computes, leaving out each bias, gain and mixer that it has no weight for:

        x = attention_mixer(attention_norm(stream))
        q, k = rope(query_norm(query(x) + query_bias)), rope(key_norm(key(x) + key_bias))
        stream += after_attention_norm(out(attend(q, k, value(x) + value_bias)) + out_bias)
        x = mlp_mixer(mlp_norm(stream))
        hidden = activation(gate(x) + gate_bias) * (up(x) + up_bias)
        stream += after_mlp_norm(down(down_mixer(hidden)) + down_bias)

    With no block, the roles are those of:

        stream = table_mixer(table[tokens]) * embedding_scale
        logits = head(head_mixer(final_norm(stream)))

    With no `head`, the table serves as one. Norms are RMS norms over the last axis, and those of
    queries and keys are over one head. `attention_norm`, `mlp_norm` and `final_norm` are always
    computed, and the other norms only where they have a gain. A mixer is a square matrix of n rows,
    which is applied to each run of n features.
    """

    block: int | None
    role: str

    def __str__(self) -> str:
        return self.role if self.block is None else f"blocks/{self.block}/{self.role}"


TABLE, HEAD = Slot(None, "table"), Slot(None, "head")
# The roles of a block's large matrices. Those that read one input are listed under the first.
READERS = {
    "query": ("query", "key", "value"),
    "out": ("out",),
    "gate": ("gate", "up"),
    "down": ("down",),
}
PROJECTIONS = tuple(role for roles in READERS.values() for role in roles)
GateActivation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class BlockAttention:
    # Radians for each position. Feature i of a head turns with feature i + head_size / 2.
    frequencies: tuple[float, ...]
    # A token sees this many, with itself. None is all that came before.
    window: int | None = None


@dataclass(frozen=True)
class Architecture:
    # Such as "llama", for the report.
    family: str
    blocks: tuple[BlockAttention, ...]
    heads: int
    kv_heads: int
    head_size: int
    # What the product of a query and a key is multiplied by.
    attention_scale: float
    epsilon: float
    activation: GateActivation
    # The most positions that the model is meant for.
    max_context: int
    embedding_scale: float = 1.0

    def cache_bytes(self, context: int) -> int:
        """Of keys and values, in float32."""
        return 2 * 4 * len(self.blocks) * self.kv_heads * self.head_size * context


@dataclass(frozen=True)
class Decoder:
    architecture: Architecture
    # Every weight that it has.
    shapes: Mapping[Slot, tuple[int, ...]]
    # As float32. Nothing is kept, so only the weights in use take memory.
    read: Callable[[Slot], Array]

    @property
    def vocabulary(self) -> int:
        return self.shapes[TABLE][0]

    @property
    def head(self) -> Slot:
        """The matrix that gives the logits."""
        return HEAD if HEAD in self.shapes else TABLE

    @property
    def matrices(self) -> list[Slot]:
        """The large weights, which are quantized."""
        return [slot for slot in self.shapes if slot.role in PROJECTIONS or slot in (TABLE, HEAD)]

    @property
    def weight_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def weights_of(self, block: int | None) -> dict[str, Array]:
        """By role."""
        return {slot.role: self.read(slot) for slot in self.shapes if slot.block == block}
