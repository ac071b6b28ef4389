"""LiteRT with XNNPACK's packed weights in a file beside the model, and not in memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quantkit.execution.runtimes.compiled import CompiledSession


def open_session(
    path: Path, threads: int, libraries: Sequence[Path], arena: None
) -> "PagedSession":
    return PagedSession(path, threads)


class PagedSession(CompiledSession):
    """For a file in a scratch folder, with which the packed weights are removed."""

    def _options(self) -> Any:
        options = super()._options()
        options.cpu_options.xnnpack_weight_cache_path = f"{self.source!s}.packed"
        return options
