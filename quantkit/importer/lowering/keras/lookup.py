"""Keras's lookup layers, whose hash tables TFLite has only for strings."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from quantkit.errors import QuantkitError


class _ComparingTable:
    """Finds an integer by comparing it with every key."""

    def __init__(self, table: Any) -> None:
        keys, values = (tensor.numpy() for tensor in table.export())
        # A hash table's order changes from run to run.
        self.keys, self.values = keys[keys.argsort()], values[keys.argsort()]
        self.default, self.size = table.default_value.numpy(), table.size

    def lookup(self, ids: Any) -> Any:
        matches = tf.cast(tf.equal(tf.expand_dims(ids, -1), self.keys), tf.int32)
        place = tf.reduce_max(matches * tf.range(1, len(self.keys) + 1), axis=-1)
        return tf.gather(np.append(self.default, self.values), place)


def replace_table(layer: Any, source: Path) -> None:
    if isinstance(layer, keras.layers.StringLookup | keras.layers.TextVectorization):
        raise QuantkitError(
            f"{source} has a {type(layer).__name__} layer, {layer.name!r}, and quantkit cannot "
            "calibrate on strings. Look them up in the app, and start the model at the ids."
        )
    if isinstance(layer, keras.layers.IntegerLookup):
        layer.lookup_table = _ComparingTable(layer.lookup_table)
