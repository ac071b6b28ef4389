"""Shared libraries that provide custom ops, in either of LiteRT's two conventions."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import load_delegate

from quantkit.errors import QuantkitError

_DELEGATE_ENTRIES = ("tflite_plugin_create_delegate", "tflite_plugin_destroy_delegate")
# void RegisterSelectedOps(tflite::MutableOpResolver*), with C linkage and with C++'s.
_REGISTERER_ENTRIES = (
    "RegisterSelectedOps",
    "_Z19RegisterSelectedOpsPN6tflite17MutableOpResolverE",
)


def load_custom_ops(paths: Sequence[Path]) -> tuple[list[Callable[[int], None]], list[Any]]:
    """The op registerers and the delegates that the libraries give to one interpreter."""
    registerers, delegates = [], []
    for path in paths:
        library = _open(path)
        if entry := next((name for name in _REGISTERER_ENTRIES if hasattr(library, name)), None):
            registerers.append(ctypes.CFUNCTYPE(None, ctypes.c_void_p)((entry, library)))
        elif all(hasattr(library, name) for name in _DELEGATE_ENTRIES):
            delegates.append(_create_delegate(path))
        else:
            raise QuantkitError(
                f"The custom-op library {path} exports neither {_REGISTERER_ENTRIES[0]} nor "
                f"{' with '.join(_DELEGATE_ENTRIES)}. See custom ops in docs/targets.md."
            )
    return list(registerers), delegates


def _open(path: Path) -> ctypes.CDLL:
    try:
        # A bare name would be looked for among the system's libraries.
        return ctypes.CDLL(str(Path(path).resolve()))
    except OSError as error:
        raise QuantkitError(
            f"Cannot load the custom-op library {path}: {error}. "
            "Give a shared library built for this machine."
        ) from error


def _create_delegate(path: Path) -> Any:
    try:
        return load_delegate(str(Path(path).resolve()))
    except ValueError as error:
        cause = " ".join(str(error).split())
        raise QuantkitError(f"The custom-op library {path} did not start: {cause}") from error
