"""Attention over a cache of keys and values.

The queries that share a key-value head are stacked as rows of one matrix, so a cache is never
repeated or transposed. Only DYNAMIC_UPDATE_SLICE writes to it, which works in place.
"""

import numpy as np

from quantkit.decoders.decoder import Architecture, Slot
from quantkit.decoders.graph.layers import LayerWriter, shape_of
from quantkit.ir import Tensor

# Far below any score, yet finite when multiplied by any distance.
_PENALTY = np.array(1e28, np.float32)


class AttentionWriter:
    """What depends on the positions alone is computed once, for all the blocks that use it."""

    def __init__(
        self, layers: LayerWriter, architecture: Architecture, positions: Tensor, mask: Tensor
    ) -> None:
        self.layers, self.architecture = layers, architecture
        self._group = architecture.heads // architecture.kv_heads
        _, _, self._length, self._context = shape_of(mask)
        self._mask, self._masks = mask, dict[int, Tensor]()
        self._turns: dict[tuple[tuple[float, ...], float], list[Tensor]] = {}
        self._positions = layers.reshape(layers.op("CAST", [positions]), 1, 1, self._length, 1)
        zero, first = np.zeros(1, np.int32), positions
        if self._length > 1:
            # LiteRT-LM pads the positions of a short prompt with zeros.
            first = layers.op("SLICE", [positions, zero, zero + 1], (1,), "int32")
        self._key_start = layers.concatenate([zero, zero, first, zero], 0)
        self._value_start = layers.concatenate([zero, zero, zero, first], 0)

    def remember(self, x: Tensor, block: int, keys: Tensor, values: Tensor) -> list[Tensor]:
        """The caches, with these tokens' keys and values."""
        layers, heads = self.layers, self.architecture.kv_heads
        key = self._split_heads(layers.linear(x, Slot(block, "key")), heads)
        key = self._turn(layers.optional_norm(key, Slot(block, "key_norm")), block, 1.0)
        value = layers.linear(x, Slot(block, "value"))
        if self._length > 1:
            value = layers.transpose(value, 0, 2, 1)
        value = layers.reshape(value, 1, heads, self.architecture.head_size, self._length)
        return [
            layers.op("DYNAMIC_UPDATE_SLICE", [cache, update, start], cache.shape)
            for cache, update, start in (
                (keys, key, self._key_start),
                (values, value, self._value_start),
            )
        ]

    def ask(self, x: Tensor, block: int) -> Tensor:
        """The queries, scaled, and stacked by their key-value head."""
        layers, model = self.layers, self.architecture
        query = self._split_heads(layers.linear(x, Slot(block, "query")), model.heads)
        query = layers.optional_norm(query, Slot(block, "query_norm"))
        query = self._turn(query, block, model.attention_scale)
        return layers.reshape(query, 1, model.kv_heads, self._group * self._length, model.head_size)

    def attend(self, queries: Tensor, block: int, keys: Tensor, values: Tensor) -> Tensor:
        layers, model = self.layers, self.architecture
        if self._length == 1:
            # XNNPACK repacks the right operand on every call, so the small one goes there.
            scores = layers.transpose(self._multiply(keys, queries), 0, 1, 3, 2)
        else:
            scores = self._multiply(queries, keys)
        scores = layers.op("ADD", [scores, self._mask_of(block)])
        read = self._multiply(layers.op("SOFTMAX", [scores], beta=1.0), values)
        if self._length > 1:
            read = layers.reshape(read, 1, model.heads, self._length, model.head_size)
            read = layers.transpose(read, 0, 2, 1, 3)
        return layers.reshape(read, 1, self._length, model.heads * model.head_size)

    def _multiply(self, left: Tensor, right: Tensor) -> Tensor:
        """Each row of `left` by each row of `right`."""
        shape = (*shape_of(left)[:3], shape_of(right)[2])
        return self.layers.op("BATCH_MATMUL", [left, right], shape, adj_y=True)

    def _split_heads(self, x: Tensor, heads: int) -> Tensor:
        """As [1, heads, tokens, head size]."""
        size = self.architecture.head_size
        if self._length == 1 or heads == 1:
            return self.layers.reshape(x, 1, heads, self._length, size)
        x = self.layers.reshape(x, 1, self._length, heads, size)
        return self.layers.transpose(x, 0, 2, 1, 3)

    def _turn(self, x: Tensor, block: int, scale: float) -> Tensor:
        layers = self.layers
        cosines, sines = self._turns_of(self.architecture.blocks[block].frequencies, scale)
        swapped = layers.concatenate(layers.halves(x)[::-1], 3)
        return layers.op(
            "ADD", [layers.op("MUL", [x, cosines]), layers.op("MUL", [swapped, sines])]
        )

    def _turns_of(self, frequencies: tuple[float, ...], scale: float) -> list[Tensor]:
        if (frequencies, scale) not in self._turns:
            op = self.layers.op
            if scale == 1:
                # The first half turns backwards, which gives its sines their minus sign.
                signed = np.array([*np.negative(frequencies), *frequencies], np.float32)
                angles = op("MUL", [self._positions, signed])
                turns = [op("COS", [angles]), op("SIN", [angles])]
            else:
                factor = np.array(scale, np.float32)
                turns = [op("MUL", [turn, factor]) for turn in self._turns_of(frequencies, 1)]
            self._turns[frequencies, scale] = turns
        return self._turns[frequencies, scale]

    def _mask_of(self, block: int) -> Tensor:
        window = min(self.architecture.blocks[block].window or self._context, self._context)
        if window not in self._masks:
            mask, op = self._mask, self.layers.op
            if window < self._context:
                last_readers = np.arange(self._context, dtype=np.float32) + np.float32(window - 0.5)
                slack = op("SUB", [last_readers, self._positions])
                mask = op("MINIMUM", [mask, op("MUL", [slack, _PENALTY])])
            if self._length > 1 and self._group > 1:
                mask = self.layers.concatenate([mask] * self._group, 2)
            self._masks[window] = mask
        return self._masks[window]
