"""Choose the reader for a file or folder."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from quantkit.data.interface import Interface
from quantkit.data.options import DataOptions
from quantkit.data.readers.labels import is_visible
from quantkit.data.readers.numpy_files import open_numpy
from quantkit.data.source import RowSource, reading
from quantkit.errors import QuantkitError

if TYPE_CHECKING:
    from quantkit.data.readers.csv_files import TableReader

# In a folder, the kind with the most files is the data, and the first here wins a tie.
_SUFFIXES = {
    "image": (
        *("jpg", "jpeg", "jfif", "png", "bmp", "gif", "webp", "avif"),
        *("tif", "tiff", "ppm", "pgm"),
    ),
    "WAV": ("wav", "wave"),
    "numpy": ("npz", "npy"),
    "TFRecord": ("tfrecord", "tfrecords", "tfrec", "record"),
    "CSV": ("csv", "tsv"),
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes}
# As in "train.tfrecord-00003-of-00016.gz".
_TFRECORD_NAME = re.compile(r"(-\d+-of-\d+(\.gz)?|\.tfrec(ords?)?\.gz)$")
_FORMS = ".npz, .npy, CSV, TFRecord, WAV or image files"


class PathReader:
    """Opens the files and folders of one dataset. What was assumed is added to `notes`."""

    def __init__(
        self, interface: Interface, options: DataOptions, notes: list[str], folded: bool
    ) -> None:
        # Whether the model has the options' normalization folded in.
        self.folded = folded
        self.interface, self.options, self.notes = interface, options, notes

    def open(self, path: Path) -> Iterator[list[RowSource]]:
        """The sources of each file that starts a stream."""
        interface, options, notes = self.interface, self.options, self.notes
        kind, files = _find_files(path)
        if unused := options.unused_by(kind, self.folded):
            notes.append(f"{unused} had no effect on {path}, which is {kind} data.")
        # These readers import large libraries, which data of another kind should not wait for.
        if kind == "image":
            from quantkit.data.readers.images import ImageSource

            yield [ImageSource(path, files, interface, options, notes)]
        elif kind == "WAV":
            from quantkit.data.readers.audio import AudioSource

            yield [AudioSource(path, files, interface, options, notes)]
        elif kind == "TFRecord":
            from quantkit.data.readers.tfrecord import open_tfrecord

            yield from (open_tfrecord(file, interface, options) for file in files)
        elif kind == "CSV":
            yield from ([source] for source in self._tables.open(path, files))
        else:
            yield from (open_numpy(file, interface) for file in files)

    @cached_property
    def _tables(self) -> "TableReader":
        from quantkit.data.readers.csv_files import TableReader

        return TableReader(self.interface, self.options.max_samples, self.notes)


def _find_files(path: Path) -> tuple[str, list[Path]]:
    with reading(path, ValueError):
        if not path.exists():
            raise QuantkitError(f"There is no data at {path}. Check the path.")
        if path.is_dir():
            return _search(path)
        if not path.is_file():
            raise QuantkitError(f"{path} is not a file or folder. Save the data to a file.")
    kind = _kind(path.name) or ("CSV" if path.suffix.lower() == ".txt" else None)
    if kind is None:
        raise QuantkitError(f"Cannot tell the format of {path} from its name. Give {_FORMS}.")
    return kind, [path]


def _search(folder: Path) -> tuple[str, list[Path]]:
    found: defaultdict[str | None, list[Path]] = defaultdict(list)
    visited = {folder.resolve()}
    for parent, folders, names in os.walk(folder, onerror=_refuse_folder, followlinks=True):
        children = {Path(parent, name).resolve(): name for name in sorted(folders, reverse=True)}
        folders[:] = sorted(
            n for real, n in children.items() if real not in visited and is_visible(n)
        )
        visited.update(children)
        for name in filter(is_visible, names):
            found[_kind(name)].append(Path(parent, name))
    kind = max(_SUFFIXES, key=lambda kind: len(found[kind]))
    if not found[kind]:
        raise QuantkitError(f"There are no samples in {folder}: it holds no {_FORMS}.")
    return kind, sorted(found[kind])


def _refuse_folder(error: OSError) -> None:
    with reading(error.filename):
        raise error


def _kind(name: str) -> str | None:
    if _TFRECORD_NAME.search(name.lower()):
        return "TFRecord"
    return _KINDS.get(Path(name).suffix.lower().removeprefix("."))
