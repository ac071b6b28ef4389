"""Give a Keras 2 model's layers their weights, from either of its file layouts."""

import re
from collections import defaultdict
from typing import Any

import h5py

from quantkit.errors import QuantkitError
from quantkit.importer.lowering.keras.file import KerasFile
from quantkit.importer.lowering.keras2.model import Keras2Model

# The parts of a layer, in the order in which it creates their variables.
_PART_ORDER = ("vars", "forward", "backward", "query", "key", "value", "output")


def load_weights(model: Keras2Model, group: Any, file: KerasFile) -> None:
    """Every variable gets a value of its own shape, or it is an error."""
    if file.kind == "keras":
        _load_by_class(model, _as_tree(group), file)
        return
    for name, layer in model.layers.items():
        trainable, frozen = _variables(layer)
        stored = [group[name][key] for key in _weight_names(group[name])] if name in group else []
        _assign(name, trainable + frozen, stored, file)


def _variables(layer: Any) -> tuple[list[Any], list[Any]]:
    """An .h5 file lists a layer's trainable weights first, even if the layer is a whole model."""
    if not isinstance(layer, Keras2Model):
        return getattr(layer, "trainable_weights", []), getattr(layer, "non_trainable_weights", [])
    parts = [_variables(child) for child in layer.layers.values()]
    trainable, frozen = ([v for part in parts for v in part[side]] for side in (0, 1))
    return (trainable, frozen) if layer.config.get("trainable", True) else ([], trainable + frozen)


def _weight_names(group: Any) -> list[str]:
    """A list too long for one attribute is spread over weight_names0, weight_names1..."""
    keys = sorted((key for key in group.attrs if key.startswith("weight_names")), key=_number)
    names = [name for key in keys for name in group.attrs[key]]
    return [name.decode() if isinstance(name, bytes) else name for name in names]


def _as_tree(group: Any) -> dict[str, Any]:
    """Nested dictionaries of datasets. Files saved on Windows join paths with a backslash."""
    tree: dict[str, Any] = {}

    def add(path: str, item: Any) -> None:
        *folders, last = re.split(r"[/\\]", path)
        level = tree
        for folder in folders:
            level = level.setdefault(folder, {})
        level.setdefault(last, item if isinstance(item, h5py.Dataset) else {})

    group.visititems(add)
    return tree


def _load_by_class(model: Keras2Model, tree: dict[str, Any], file: KerasFile) -> None:
    """A .keras file names layers by class and count: dense, dense_1..."""
    layers = tree.get("layers") or tree.get("_layer_checkpoint_dependencies") or {}
    by_class = defaultdict(list)
    for key in sorted(layers, key=lambda key: _number(key) if re.search(r"_\d+$", key) else 0):
        by_class[re.sub(r"_\d+$|_", "", key)].append(layers[key])
    for name, layer in model.layers.items():
        groups = by_class[model.entries[name]["class_name"].lower()]
        stored = groups.pop(0) if groups else {}
        if isinstance(layer, Keras2Model):
            _load_by_class(layer, stored, file)
        else:
            _assign(name, getattr(layer, "weights", []), _datasets(stored), file)


def _datasets(tree: Any) -> list[Any]:
    if not isinstance(tree, dict):
        return [tree]

    def order(key: str) -> tuple[int, int]:
        found = (rank for rank, part in enumerate(_PART_ORDER) if part in key)
        return next(found, len(_PART_ORDER)), _number(key)

    return [dataset for key in sorted(tree, key=order) for dataset in _datasets(tree[key])]


def _number(key: str) -> int:
    digits = re.search(r"\d+$", key)
    return int(digits[0]) if digits else 0


def _assign(name: str, variables: list[Any], stored: list[Any], file: KerasFile) -> None:
    wanted, found = ([tuple(item.shape) for item in items] for items in (variables, stored))
    if wanted != found:
        raise QuantkitError(
            f"In {file.path}, layer {name!r} needs weights of shapes {wanted}, but the file holds "
            f"{found}. If it is not corrupt, export it as a SavedModel and give that."
        )
    for variable, dataset in zip(variables, stored, strict=True):
        variable.assign(dataset[()])
