"""Trace a Keras model and save it as a SavedModel, under its own input and output names."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from quantkit.errors import QuantkitError
from quantkit.importer.input_shapes import Shape
from quantkit.importer.lowering.keras.file import EXPORT_ADVICE, KerasFile
from quantkit.importer.lowering.keras.lookup import replace_table
from quantkit.importer.lowering.keras2.model import Keras2Model
from quantkit.importer.lowering.keras2.weights import load_weights
from quantkit.importer.lowering.saved_model import link_or_copy


@dataclass(frozen=True)
class Network:
    """`call` takes and returns flat lists, in the order of `inputs` and `outputs`."""

    inputs: dict[str, tuple[Shape, str]]
    outputs: list[str]
    call: Callable[[list[Any]], list[Any]]
    # Keras 2 layers get their variables when they are first traced, and their weights after it.
    after_first_trace: Callable[[], bool] = lambda: False


def load_network(file: KerasFile, folder: Path) -> Network:
    return _keras_2_network(file, folder) if file.is_keras_2 else _keras_3_network(file, folder)


def save_network(
    network: Network, shapes: Mapping[str, Shape], folder: Path
) -> list[dict[str, str]]:
    """Return the real name of each input and of each output, as TensorFlow alters names."""
    inputs = {f"input_{index}": name for index, name in enumerate(network.inputs)}
    outputs = {f"output_{index}": name for index, name in enumerate(_distinct(network.outputs))}
    specs = [
        tf.TensorSpec(_with_none(shapes[name]), network.inputs[name][1], lowered)
        for lowered, name in inputs.items()
    ]

    def serve(*tensors: Any) -> dict[str, Any]:
        return dict(zip(outputs, network.call(list(tensors)), strict=True))

    traced = tf.function(serve).get_concrete_function(*specs)
    if network.after_first_trace():
        traced = tf.function(serve).get_concrete_function(*specs)
    module = tf.Module()
    module.weights = list(traced.variables)
    tf.saved_model.save(module, str(folder), signatures=traced)
    return [inputs, outputs]


def _keras_2_network(file: KerasFile, folder: Path) -> Network:
    model = Keras2Model(file.config, file.path)

    def fill() -> bool:
        """Whether a layer derived constants from its weights, so that the trace is stale."""
        with file.weights(folder) as group:
            load_weights(model, group, file)
        stale = [layer for layer in model.leaves() if isinstance(layer, keras.layers.Normalization)]
        for layer in stale:
            layer.finalize_state()
        return bool(stale)

    inputs = {
        name: (_with_minus_one(shape), dtype) for name, (shape, dtype) in model.inputs().items()
    }
    return Network(inputs, model.output_names(), lambda xs: tf.nest.flatten(model(xs)), fill)


def _keras_3_network(file: KerasFile, folder: Path) -> Network:
    model = _load_keras_3(file, folder)
    if not isinstance(model, keras.Sequential | keras.Function) or not model.built:
        raise QuantkitError(f"{file.path} does not record its input shapes. {EXPORT_ADVICE}")
    if isinstance(model, keras.Sequential):
        structure, output_names = model.inputs[0], [model.layers[-1].name] * len(model.outputs)
    else:
        structure, output_names = model.input, list(model.output_names)
        if _is_flat_dict(model.output):
            output_names = sorted(model.output)
    tensors = keras.tree.flatten(structure)
    names = sorted(structure) if _is_flat_dict(structure) else [x.name for x in tensors]

    def call(xs: list[Any]) -> list[Any]:
        packed = keras.tree.pack_sequence_as(structure, xs)
        return list(keras.tree.flatten(model(packed, training=False)))

    inputs = {
        name: (_with_minus_one(x.shape), x.dtype)
        for name, x in zip(_distinct(names), tensors, strict=True)
    }
    return Network(inputs, output_names, call)


def _load_keras_3(file: KerasFile, folder: Path) -> Any:
    with file.weights(folder):
        # Keras goes by the extension, in lower case. Opening the weights has vetted them.
        link = folder / f"model.{file.kind}"
    link_or_copy(file.path, link)
    try:
        model = keras.saving.load_model(link, compile=False, safe_mode=True)
    except (TypeError, ValueError) as error:
        pattern = r"(?:Could not locate (?:class|function)|Unknown (?:layer|object):) '([\w>.]+)'"
        if custom := re.search(pattern, str(error)):
            raise QuantkitError(
                f"{file.path} uses the custom object {custom[1]!r}, whose code is not in the "
                f"file. {EXPORT_ADVICE}"
            ) from error
        raise
    for layer in model._flatten_layers():
        if layer.dtype_policy.name.startswith("mixed_"):
            layer.dtype_policy = "float32"
        replace_table(layer, file.path)
    return model


def _is_flat_dict(structure: Any) -> bool:
    return isinstance(structure, dict) and not any(map(keras.tree.is_nested, structure.values()))


def _distinct(names: Iterable[str]) -> list[str]:
    """A layer with several outputs gives them all its name."""
    found: dict[str, None] = {}
    for name in names:
        candidates = (f"{name}_{n}" if n else name for n in range(len(found) + 1))
        found[next(c for c in candidates if c not in found)] = None
    return list(found)


def _with_none(shape: Shape) -> list[int | None] | None:
    return None if shape is None else [None if size < 0 else size for size in shape]


def _with_minus_one(shape: Iterable[int | None]) -> Shape:
    return tuple(-1 if size is None else size for size in shape)
