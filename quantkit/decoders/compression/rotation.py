"""The same decoder, with the input of every matrix in a basis that quantizes well."""

from collections.abc import Mapping

import numpy as np

from quantkit.decoders.decoder import HEAD, READERS, TABLE, Decoder, Slot
from quantkit.ir import Array
from quantkit.mathematics.rotation import balancing_gains, column_power, hadamard_for, mixed

# By the first projection that reads an input: the weights that produce it, and so take its gains,
# and its mixer. What `out` reads is linear in the values, so their weights can do the mixing too.
_PRODUCERS = {
    "query": (("attention_norm",), "attention_mixer"),
    "out": (("value", "value_bias"), None),
    "gate": (("mlp_norm",), "mlp_mixer"),
    "down": (("up", "up_bias"), "down_mixer"),
}


class RotatedWeights:
    """`input_power` is the mean square of each input channel, by the first slot that reads it."""

    def __init__(
        self, source: Decoder, input_power: Mapping[Slot, Array], for_inputs: float
    ) -> None:
        self._source = source
        self._added: dict[Slot, Array] = {}
        # The gains and the mixer that a weight's columns undo, and those that its rows apply.
        self._columns: dict[Slot, tuple[Array | float, Array]] = {}
        self._rows: dict[Slot, tuple[Array, Array | None]] = {}
        for block in range(len(source.architecture.blocks)):
            for first in READERS:
                slot = Slot(block, first)
                self._rotate_input(slot, input_power.get(slot), for_inputs)
        # A table's columns get no gains: they would favour the lookup or the head over the other.
        mixer = hadamard_for(source.shapes[TABLE][1])
        self._columns |= dict.fromkeys((TABLE, HEAD), (1.0, mixer))
        self._added |= {Slot(None, "table_mixer"): mixer, Slot(None, "head_mixer"): mixer}

    @property
    def decoder(self) -> Decoder:
        shapes = {**self._source.shapes, **{slot: x.shape for slot, x in self._added.items()}}
        return Decoder(self._source.architecture, shapes, self._read)

    def _rotate_input(self, first: Slot, input_power: Array | None, for_inputs: float) -> None:
        source, architecture = self._source, self._source.architecture
        readers = [Slot(first.block, role) for role in READERS[first.role]]
        producers, mixer_role = _PRODUCERS[first.role]
        weight_power = column_power(map(source.read, readers))
        if input_power is None:
            # With no samples, a norm's gains are all that is known of the size of its channels.
            norm = Slot(first.block, producers[0])
            known = norm.role.endswith("_norm") and norm in source.shapes
            input_power = source.read(norm) ** 2 if known else np.ones_like(weight_power)
        if mixer_role:
            gains = undone = balancing_gains(weight_power, input_power, for_inputs)
            mixer = self._added[Slot(first.block, mixer_role)] = hadamard_for(len(gains))
        else:
            # Heads that share their values share their gains.
            by_head = architecture.kv_heads, -1, architecture.head_size
            pooled = input_power.reshape(by_head).mean(1)
            shared = balancing_gains(weight_power.reshape(by_head).mean(1), pooled, for_inputs)
            sharing = architecture.heads // architecture.kv_heads
            gains, undone = shared.reshape(-1), np.repeat(shared, sharing, axis=0).reshape(-1)
            mixer = hadamard_for(architecture.head_size)
        self._columns |= dict.fromkeys(readers, (undone, mixer))
        for slot in (Slot(first.block, role) for role in producers):
            self._rows[slot] = gains, None if mixer_role else mixer
            if slot.role.endswith("_norm") and slot not in source.shapes:
                self._added[slot] = gains

    def _read(self, slot: Slot) -> Array:
        if slot in self._added:
            return self._added[slot]
        values = self._source.read(slot)
        if slot in self._columns:
            divisors, mixer = self._columns[slot]
            values = mixed(values if isinstance(divisors, float) else values / divisors, mixer)
        if slot in self._rows:
            gains, row_mixer = self._rows[slot]
            values = np.ascontiguousarray(mixed(values.T * gains, row_mixer).T)
        return values
