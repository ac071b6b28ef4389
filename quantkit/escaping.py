"""Keep names from a model from steering a terminal, and write words for a shell."""

import os
import shlex


def printable(text: str) -> str:
    """The text with its control characters escaped."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shell_word(text: str) -> str:
    """Printable text that a shell reads as this word, even a file name that is not UTF-8."""
    if text.isprintable():
        return shlex.quote(text)
    pieces = (
        c if c.isprintable() and c not in "\\'" else "".join(f"\\{b:03o}" for b in os.fsencode(c))
        for c in text
    )
    return f"$'{''.join(pieces)}'"


def path_word(path: str) -> str:
    """A path that will not be taken for an option."""
    return f"./{path}" if path.startswith("-") else path
