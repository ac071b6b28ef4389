"""Run a Keras 2 layer graph with Keras 3 layers.

Keras 3's own loader rejects many Keras 2 files (options that it dropped, nested models, TensorFlow
ops used as layers) and silently changes others (`hard_sigmoid`), so we walk the graph ourselves.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from quantkit.errors import QuantkitError
from quantkit.importer.lowering.keras.file import EXPORT_ADVICE
from quantkit.importer.lowering.keras2.layers import OP_LAYERS, make_layer

_MODELS = ("Functional", "Model", "Sequential")
_CONSTANT = "_CONSTANT_VALUE"


class _NotReadyError(Exception):
    """A call reads a tensor that a later entry in the layer list makes."""


class Keras2Model:
    """Callable on TensorFlow tensors. `layers` is in the file's order, as the weights are."""

    def __init__(self, entry: dict[str, Any], path: Path) -> None:
        if entry.get("class_name") not in _MODELS:
            raise QuantkitError(
                f"{path} is a subclassed model, with no layer list. {EXPORT_ADVICE}"
            )
        config = entry["config"]
        self.config: dict[str, Any] = {"layers": config} if isinstance(config, list) else config
        self.path, self.is_sequential = path, entry["class_name"] == "Sequential"
        self.entries = {
            layer.get("name") or layer["config"]["name"]: layer for layer in self.config["layers"]
        }
        self.layers = {
            name: Keras2Model(layer, path)
            if layer["class_name"] in _MODELS
            else make_layer(layer, path)
            for name, layer in self.entries.items()
            if layer["class_name"] != "InputLayer"
        }

    def leaves(self) -> Iterator[Any]:
        for layer in self.layers.values():
            yield from layer.leaves() if isinstance(layer, Keras2Model) else [layer]

    def inputs(self) -> dict[str, tuple[list[int | None], str]]:
        """Each input's shape and type."""
        names = list(self.entries)[:1] if self.is_sequential else self._ends("input_layers")
        inputs = {}
        for name in names:
            entry, config = self.entries[name], self.entries[name]["config"]
            if isinstance(first := self.layers.get(name), Keras2Model):
                return first.inputs()
            shape = config.get("batch_input_shape") or self.config.get("build_input_shape")
            if not shape:
                raise QuantkitError(f"{self.path} does not record its input shape. {EXPORT_ADVICE}")
            label = name if entry["class_name"] == "InputLayer" else f"{name}_input"
            dtype = config.get("dtype")
            inputs[label] = self._value(shape, {}), dtype if isinstance(dtype, str) else "float32"
        return inputs

    def output_names(self) -> list[str]:
        if self.is_sequential:
            return list(self.entries)[-1:]
        outputs = self.config["output_layers"]
        names = self._ends("output_layers")
        return (
            sorted(outputs) if isinstance(outputs, dict) and len(outputs) == len(names) else names
        )

    def __call__(self, inputs: Any, **_: Any) -> Any:
        tensors = tf.nest.flatten(inputs)
        with tf.name_scope(_scope(self.config.get("name") or "model")):
            if not self.is_sequential:
                return self._run_graph(tensors)
            (value,) = tensors
            for name in self.layers:
                value = self._call(name, value, {})
            return value

    def _run_graph(self, tensors: list[Any]) -> Any:
        # For each layer, the outputs of each call of it.
        made: dict[str, list[list[Any]]] = defaultdict(list)
        for name, tensor in zip(self._ends("input_layers"), tensors, strict=True):
            made[name].append([tensor])
        for name, layer in self.layers.items():
            # References to a nested model count its own construction as call 0.
            if isinstance(layer, Keras2Model) and layer.has_construction_call():
                made[name].append([])
        waiting = {name: list(self.entries[name]["inbound_nodes"]) for name in self.layers}
        while any(waiting.values()):
            if not sum(self._run_ready_calls(name, calls, made) for name, calls in waiting.items()):
                raise QuantkitError(f"{self.path} is corrupt: its layers form a cycle.")
        outputs = self._value(self.config["output_layers"], made)
        return outputs[0] if isinstance(outputs, list) and len(outputs) == 1 else outputs

    def has_construction_call(self) -> bool:
        first = next(iter(self.entries.values()))
        return not self.is_sequential or "batch_input_shape" in first["config"]

    def _run_ready_calls(self, name: str, calls: list[Any], made: dict[str, Any]) -> int:
        count = len(calls)
        while calls:
            try:
                first, options = self._value(calls[0], made), self._value(_options(calls[0]), made)
            except _NotReadyError:
                break
            calls.pop(0)
            is_op = self.entries[name]["class_name"] in OP_LAYERS
            if not is_op and isinstance(first, list) and len(first) == 1:
                first = first[0]
            made[name].append(tf.nest.flatten(self._call(name, first, options)))
        return count - len(calls)

    def _call(self, name: str, first: Any, options: dict[str, Any]) -> Any:
        if self.entries[name]["class_name"] not in OP_LAYERS:
            return self.layers[name](first, **{**options, "training": False})
        with tf.name_scope(_scope(name)):
            return self.layers[name](first, **options)

    def _value(self, item: Any, made: dict[str, Any]) -> Any:
        """Decode JSON, with each reference [layer, call, output] replaced by its tensor."""
        if _is_reference(item):
            name, call, output = item[:3]
            if name == _CONSTANT:
                return self._value(output, made)
            if call >= len(made[name]):
                raise _NotReadyError
            return made[name][call][output]
        if isinstance(item, list):
            return [self._value(part, made) for part in item]
        if not isinstance(item, dict):
            return item
        if item.get("class_name") == "__tuple__":
            return tuple(self._value(item["items"] if "items" in item else item["config"], made))
        if item.get("class_name") == "__ellipsis__":
            return ...
        return {key: self._value(part, made) for key, part in item.items()}

    def _ends(self, side: str) -> list[str]:
        return [reference[0] for reference in _references(self.config[side])]


def _is_reference(item: Any) -> bool:
    is_short_list = isinstance(item, list) and len(item) in (3, 4)
    return is_short_list and isinstance(item[0], str) and isinstance(item[1], int)


def _references(item: Any) -> Iterator[list[Any]]:
    """In the order that `tf.nest` flattens them."""
    if _is_reference(item):
        yield item
    elif isinstance(item, list | dict):
        for part in item if isinstance(item, list) else map(item.get, sorted(item)):
            yield from _references(part)


def _options(call: Any) -> dict[str, Any]:
    """A call's keyword arguments are repeated on each of its references."""
    reference = next(_references(call))
    return dict(reference[3]) if len(reference) == 4 else {}


def _scope(name: str) -> str:
    return re.sub(r"[^\w./-]", "_", name, flags=re.ASCII).lstrip("_/-") or "layer"
