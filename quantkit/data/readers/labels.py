"""Labels, from arrays, class names and subfolders."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from quantkit.ir import Array


def as_label(x: Array) -> Any:
    """A number where there is one, and otherwise the array without its batch axis."""
    if x.size != 1:
        return x[0] if x.shape[:1] == (1,) else x
    value = x.item()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def number_classes(names: Iterable[str]) -> dict[str, int]:
    """Names that are all numbers stand for themselves. Others count up in sorted order."""
    classes = sorted(set(names))
    if all(name.isdecimal() for name in classes):
        return {name: int(name) for name in classes}
    return {name: number for number, name in enumerate(classes)}


def folder_labels(root: Path, files: Iterable[Path]) -> list[int | None]:
    """Each file's class: that of the subfolder of `root` that it is in, if any."""
    paths = [file.relative_to(root).parts for file in files]
    if all(len(parts) <= 1 for parts in paths):
        return [None] * len(paths)
    # An empty subfolder is still a class, and shifts the numbers of those after it.
    numbers = number_classes(f.name for f in root.iterdir() if f.is_dir() and is_visible(f.name))
    return [numbers[parts[0]] if len(parts) > 1 else None for parts in paths]


def is_visible(name: str) -> bool:
    """macOS and notebooks leave hidden copies of files and folders among the real ones."""
    return not name.startswith(".") and name != "__MACOSX"
