"""Samples from Python: arrays, dicts, and iterables of them, from any framework."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from quantkit.data.interface import LABEL, Interface, positional_name
from quantkit.data.readers.arrays import MemoryColumn, array_sources
from quantkit.data.readers.spool import Spool
from quantkit.data.source import RowSource
from quantkit.errors import QuantkitError

_TF_INFINITE_CARDINALITY = -1


def is_batch(value: Any, interface: Interface) -> bool:
    """Whether `value` is one set of arrays for the inputs, rather than a series of such sets."""
    if isinstance(value, Mapping):
        return not any(map(_is_ragged, value.values()))
    if not isinstance(value, list | tuple) or not value:
        return _is_array(value)
    if _names_signature(value):
        return True
    if len(value) == 2 and isinstance(value[0], Mapping):
        return _is_array(value[1])
    if not all(map(_is_array, value)):
        return all(map(np.isscalar, value))
    if all(len(entry.required) > 1 for entry in interface.entries):
        return True
    return len(value) == 2 and _labels_of(tuple(value[0].shape), tuple(value[1].shape))


def open_batch(
    value: Any, interface: Interface, where: str, first: int | None = None
) -> list[RowSource]:
    if isinstance(value, list | tuple) and _names_signature(value):
        interface, value = interface.only(value[0], where), value[1]
    named = _name_arrays(value, interface)
    used = interface.wanted(list(named), where)
    columns = {key: _column(x, f"{key!r} in {where}") for key, x in named.items() if key in used}
    return array_sources(columns, interface, where, first)


def open_iterable(values: Any, interface: Interface, where: str, most: int | None) -> RowSource:
    spool = Spool(where)
    for number, item in enumerate(_items(values, where, most)):
        for source in open_batch(item, interface, f"item {number} of {where}", len(spool)):
            for row in source.read(range(len(source))):
                spool.append(source.spans[0].signature, row)
                if len(spool) == most:
                    return spool
    return spool


def _items(values: Any, where: str, most: int | None) -> Iterator[Any]:
    if isinstance(values, Mapping):
        if len({len(column) for column in values.values()}) > 1:
            counts = ", ".join(f"{len(column)} for {name!r}" for name, column in values.items())
            raise QuantkitError(f"The lists in {where} differ in samples: {counts}.")
        return (dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True))
    if hasattr(values, "as_numpy_iterator") and hasattr(values, "cardinality"):
        if most is None and int(values.cardinality()) == _TF_INFINITE_CARDINALITY:
            raise QuantkitError("The tf.data.Dataset never ends. Use .take(N), or set max_samples.")
        return iter(values)
    if callable(values) and not isinstance(values, Iterable):
        return _items(values(), where, most)
    if hasattr(values, "input_gen"):  # tf.lite.RepresentativeDataset
        return _items(values.input_gen, where, most)
    try:
        return iter(values)
    except TypeError:
        raise QuantkitError(
            f"Cannot read samples from {where}: expected a path, an array, a dict of arrays, an "
            f"iterable or a function that returns one, found {type(values).__name__}."
        ) from None


def _name_arrays(value: Any, interface: Interface) -> dict[str, Any]:
    """Give names to any of: a dict, an array, a list of inputs, or one of these and its labels."""
    if isinstance(value, Mapping):
        return {str(name): x for name, x in value.items()}
    counts = {len(specs) for entry in interface.entries for specs in (entry.required, entry.inputs)}
    if not isinstance(value, list | tuple):
        return {positional_name(0): value}
    # Nested lists of numbers are one array, unless a label stands beside them.
    if 1 in counts and is_plain(value) and np.isscalar(value[0]) == np.isscalar(value[-1]):
        return {positional_name(0): value}
    label = interface.names.get(LABEL, LABEL)
    nested = len(value) == 2 and isinstance(value[0], Mapping | list | tuple)
    if nested and not is_plain(value[0]):
        return {**_name_arrays(value[0], interface), label: value[1]}
    if len(value) == 1 and isinstance(value[0], Mapping):
        return _name_arrays(value[0], interface)
    if len(value) not in counts and len(value) - 1 in counts and len(value) > 1:
        return {**_name_arrays(list(value[:-1]), interface), label: value[-1]}
    return {positional_name(position): x for position, x in enumerate(value)}


def _column(value: Any, where: str) -> MemoryColumn:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "shape"):
        return MemoryColumn(value)
    try:
        return MemoryColumn(np.asarray(value), untyped=is_plain(value) or hasattr(value, "columns"))
    except (ValueError, TypeError) as error:
        raise QuantkitError(f"Cannot make an array of {where}: {error}") from error


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def is_plain(value: Any) -> bool:
    """Whether it is made of Python's own numbers, judging by the first of them."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float)


def _is_ragged(value: Any) -> bool:
    """Whether it is a list of samples, which may differ in length and are not worth stacking."""
    if not isinstance(value, list | tuple) or not value:
        return False
    if _is_array(value[0]):
        return len(value[0].shape) > 0
    return isinstance(value[0], list | tuple) and len({np.size(row) for row in value}) > 1


def _names_signature(value: list[Any] | tuple[Any, ...]) -> bool:
    return len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], Mapping)


def _labels_of(inputs: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether the second of two arrays holds labels for the first, and not more samples."""
    if len(other) == 0:
        return len(inputs) > 0
    if len(inputs) == 0 or inputs[0] != other[0]:
        return False
    return len(other) < len(inputs) or (len(other) == 2 and inputs[0] > 1 and inputs != other)
