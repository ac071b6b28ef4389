"""Notice when a file that holds a model's weights is rewritten.

Constants are views of a file's mapping. They change with the file, and reading past its new end
kills the process, so whatever reads them later than the import checks first.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from os import stat_result
from os.path import samestat
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.ir import Model


@dataclass(frozen=True)
class MappedFiles:
    _as_mapped: dict[Path, stat_result]

    @classmethod
    def of(cls, model: Model) -> "MappedFiles":
        return cls(dict(_statuses({p for t in model.tensors() if (p := _file_behind(t.data))})))

    def check_unchanged(self) -> None:
        """A file that was deleted, or replaced by renaming, lives on in its mapping."""
        for path, now in _statuses(set(self._as_mapped)):
            then = self._as_mapped[path]
            same_content = (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)
            if samestat(now, then) and not same_content:
                raise QuantkitError(
                    f"{path} was rewritten after the model was loaded from it. Load and quantize "
                    "the model again."
                )


def _statuses(paths: set[Path]) -> Iterator[tuple[Path, stat_result]]:
    for path in sorted(paths):
        with suppress(OSError):
            yield path, path.stat()


def _file_behind(view: object) -> Path | None:
    """Both numpy's mappings and the .tflite reader's have a `filename`."""
    while view is not None:
        if name := getattr(view, "filename", None):
            return Path(name)
        view = view.obj if isinstance(view, memoryview) else getattr(view, "base", None)
    return None
