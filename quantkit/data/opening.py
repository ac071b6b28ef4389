"""Turn whatever the user gave as data into a dataset for one model."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.data.caches import empty_caches
from quantkit.data.dataset import Dataset
from quantkit.data.interface import Interface
from quantkit.data.options import DataOptions
from quantkit.data.pixels import PixelInputs
from quantkit.data.readers import objects
from quantkit.data.readers.paths import PathReader
from quantkit.data.source import RowSource, check_sample_count
from quantkit.data.splits import at_most, by_signature, spread
from quantkit.errors import QuantkitError
from quantkit.ir import Array, Model

# Sources that continue each other's streams, such as the signatures of one .npz file.
Group = list[RowSource]
_EXAMINED_FOR_PIXELS = 4


def open_dataset(
    source: Any,
    model: Model,
    options: DataOptions | None = None,
) -> Dataset:
    """Open any of the forms in docs/data.md. Names, shapes and types are checked at once.

    The data need not hold the inputs that the model's state pairs feed.
    """
    if isinstance(source, Dataset):
        return source
    options = (options or DataOptions()).agreeing_with(model.edges.folded)
    interface = Interface.of(model, options.names, set(model.state_pairs.values()))
    stateful = model.has_state()
    notes: list[str] = []
    paths = PathReader(interface, options, notes, folded=bool(model.edges.folded))
    groups = list(_open_groups(source, paths, stateful))
    sources = [part for group in groups for part in group]
    where = str(source) if _is_path(source) else "the data"
    count = sum(map(len, sources))
    if not count:
        raise QuantkitError(f"There are no samples in {where}. Give at least one.")
    check_sample_count(count, where)
    streams = _number_streams(groups) if stateful else [0 for s in sources for _ in s.spans]
    dataset = Dataset(sources, streams, list(dict.fromkeys(notes)), stateful)
    dataset.empty_caches = empty_caches(model)
    if stateful and len(model.signatures) > 1:
        dataset = dataset.subset(_call_order(dataset, groups))
    if pixels := PixelInputs.of(model):
        for group in by_signature(dataset.signatures):
            some = dataset.subset(group[spread(len(group), _EXAMINED_FOR_PIXELS)])
            dataset.notes += pixels.doubts(some.signatures[0], [sample.feed for sample in some])
        dataset.pixels = pixels
    if options.max_samples is None:
        return dataset
    return at_most(dataset, options.max_samples)


def _call_order(dataset: Dataset, groups: list[Group]) -> list[int]:
    """A single source, such as an iterable, states its own order."""
    order: list[int] = []
    for group in groups:
        start, count = len(order), sum(map(len, group))
        signatures = dataset.signatures[start : start + count]
        if len(group) > 1 and len(set(signatures)) > 1:
            turns = _taking_turns(signatures, dataset.streams[start : start + count])
            order += (start + turns).tolist()
        else:
            order += range(start, start + count)
    return order


def _taking_turns(signatures: Sequence[str], streams: Sequence[int]) -> Array:
    """An order for signatures that share state, where the data does not say how they are called.

    In each stream, the first half of a signature's samples is one run, in which state builds up.
    The rest take turns, so that each signature meets many of the states that the others leave.
    """
    turns, numbers = np.zeros(len(signatures)), np.asarray(streams)
    for group in by_signature(signatures):
        for stretch in np.split(group, np.flatnonzero(np.diff(numbers[group])) + 1):
            later = stretch[len(stretch) // 2 :]
            turns[later] = np.arange(1, len(later) + 1) / len(later)
    return np.lexsort((turns, numbers))


def _open_groups(source: Any, paths: PathReader, stateful: bool) -> Iterator[Group]:
    interface, options, notes = paths.interface, paths.options, paths.notes
    if _is_path(source):
        yield from paths.open(Path(source))
        return
    if objects.is_batch(source, interface):
        yield objects.open_batch(source, interface, "the data")
    elif isinstance(source, list | tuple) and _holds_sources(source, interface, stateful):
        for element in source:
            yield from _open_groups(element, paths, stateful)
        return
    else:
        yield [objects.open_iterable(source, interface, "the data", options.max_samples)]
    if unused := options.unused_by("Python", paths.folded):
        notes.append(f"{unused} had no effect on the data from Python.")


def _holds_sources(elements: Sequence[Any], interface: Interface, stateful: bool) -> bool:
    """Whether a list's elements are whole sources, each with its own streams, or only samples."""
    if any(_is_path(x) or callable(x) or isinstance(x, Iterator) for x in elements):
        return True
    if not elements or not objects.is_batch(first := elements[0], interface):
        return bool(elements) and _is_series(first, interface)
    return stateful and any(len(s) > 1 for s in objects.open_batch(first, interface, "the data"))


def _is_series(value: Any, interface: Interface) -> bool:
    if not isinstance(value, list | tuple):
        return hasattr(value, "__iter__")
    # A list of one array is how TFLiteConverter spells a sample, and a tuple is a labelled one.
    if not isinstance(value, list) or len(value) < 2:
        return False
    return all(objects.is_batch(x, interface) for x in value) and not objects.is_plain(value)


def _number_streams(groups: list[Group]) -> list[int]:
    streams: list[int] = []
    for group in groups:
        first = streams[-1] + 1 if streams else 0
        streams += [first + span.stream for source in group for span in source.spans]
    return streams


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)
