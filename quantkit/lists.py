"""Shorten a list for a message: "a, b and 3 more"."""

from collections.abc import Iterable


def first_few(items: Iterable[str], most: int, separator: str = ", ") -> str:
    """Items that hold commas of their own take "; " as the separator."""
    items = list(items)
    shown = separator.join(items[:most])
    if len(items) <= most:
        return shown
    return f"{shown}{separator.removeprefix(',')}and {len(items) - most:,} more"


def first_names(names: Iterable[str], most: int) -> str:
    """Each in quotes."""
    return first_few(map(repr, names), most)
