"""Refuse output paths that cannot be written, or that would destroy something."""

from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.files import check_writable


def check_outputs(outputs: Sequence[Path], inputs: Iterable[Path]) -> None:
    for output in outputs:
        check_writable(output)
    resolved = [output.resolve() for output in outputs]
    for output in outputs:
        if resolved.count(output.resolve()) > 1:
            raise QuantkitError(
                f"Two outputs would be written to {output}. Give each its own path."
            )
    existing = [output for output in outputs if output.exists()]
    for source in (file for path in inputs for file in _files_read(path)):
        for output in existing:
            if output.samefile(source):
                raise QuantkitError(
                    f"Cannot write {output}: it is one of the inputs. Choose another output path."
                )


def paths_in(*arguments: object) -> list[Path]:
    """The paths among arguments that may also be lists, arrays or None."""
    items = (item for x in arguments for item in (x if isinstance(x, list | tuple) else [x]))
    return [Path(item) for item in items if isinstance(item, str | PathLike)]


def _files_read(path: Path) -> Iterator[Path]:
    """The file itself, or those that make up a SavedModel."""
    try:
        yield from [path] if path.is_file() else [*path.glob("*.pb"), *path.glob("variables/*")]
    except OSError:
        # Whatever reads it will say what is wrong.
        return
