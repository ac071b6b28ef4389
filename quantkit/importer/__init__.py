"""Turn a model file into the IR."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quantkit.importer.load import load_model

__all__ = ["load_model"]


def __getattr__(name: str) -> Any:
    # The process that runs TensorFlow lives in this package, and starts faster without the passes.
    if name == "load_model":
        from quantkit.importer.load import load_model

        return load_model
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
