"""Post-training quantization to verified .tflite files. docs/api.md describes these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantkit.errors import QuantkitError

if TYPE_CHECKING:
    from quantkit.api.comparison import compare
    from quantkit.api.quantization import quantize
    from quantkit.api.result import Result
    from quantkit.api.source import load
    from quantkit.calibrator import Calibrator, Statistics
    from quantkit.data import DataOptions
    from quantkit.report import Report

__all__ = [
    "Calibrator",
    "DataOptions",
    "QuantkitError",
    "Report",
    "Result",
    "Statistics",
    "compare",
    "load",
    "quantize",
]

# Imported on first use, so that `quantkit --help` does not wait for numpy.
_HOMES = {
    "Calibrator": "calibrator",
    "DataOptions": "data",
    "Report": "report",
    "Result": "api.result",
    "Statistics": "calibrator",
    "compare": "api.comparison",
    "load": "api.source",
    "quantize": "api.quantization",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'quantkit' has no attribute {name!r}")
    return getattr(import_module(f"quantkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
