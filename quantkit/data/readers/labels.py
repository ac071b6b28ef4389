"""Labels, from arrays, class names and subfolders."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from quantkit.data.interface import listing
from quantkit.ir import Array


def as_label(x: Array) -> Any:
    """A number where there is one, and otherwise the array without its batch axis."""
    if x.size != 1:
        return x[0] if x.shape[:1] == (1,) else x
    value = x.item()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def number_classes(names: Iterable[str], where: Path, notes: list[str]) -> dict[str, int]:
    """Names that are all numbers stand for themselves. Others count up in sorted order."""
    classes = sorted(set(names))
    if all(name.isdecimal() for name in classes):
        return {name: int(name) for name in classes}
    spellings = defaultdict(list)
    for name in classes:
        spellings[_plain_spelling(name)].append(name)
    if alike := [name for group in spellings.values() if len(group) > 1 for name in group]:
        notes.append(
            f"Class names in {where} differ only in case, spacing, a final stop or Unicode form: "
            f"{listing(alike)}. Each is a class of its own, which shifts the numbers of those "
            "after it. If they mean the same, spell them the same."
        )
    return {name: number for number, name in enumerate(classes)}


def _plain_spelling(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".,")


def folder_labels(root: Path, files: Iterable[Path], notes: list[str]) -> list[int | None]:
    """Each file's class: that of the subfolder of `root` that it is in, if any."""
    paths = [file.relative_to(root).parts for file in files]
    if all(len(parts) <= 1 for parts in paths):
        return [None] * len(paths)
    # An empty subfolder is still a class, and shifts the numbers of those after it.
    names = (f.name for f in root.iterdir() if f.is_dir() and is_visible(f.name))
    numbers = number_classes(names, root, notes)
    return [numbers[parts[0]] if len(parts) > 1 else None for parts in paths]


def is_visible(name: str) -> bool:
    """macOS and notebooks leave hidden copies of files and folders among the real ones."""
    return not name.startswith(".") and name != "__MACOSX"
