"""Import an ONNX model, without TensorFlow: load, translate, fuse, name, check."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from quantkit import progress
from quantkit.errors import QuantkitError
from quantkit.importer.onnx.check.comparison import check_against_onnx_runtime
from quantkit.importer.onnx.conversion import convert
from quantkit.importer.onnx.cutting import cut_onnx_at
from quantkit.importer.onnx.loading import read_onnx
from quantkit.ir import Model

__all__ = ["import_onnx"]


def import_onnx(
    path: str | Path,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    layout: str | None = None,
    static: bool = False,
    outputs: Sequence[str] = (),
) -> Model:
    """The float model, checked against ONNX Runtime. `static` demands fixed shapes."""
    if layout not in (None, "nhwc"):
        raise QuantkitError(f"Unknown layout {layout!r}. The one that can be asked for is 'nhwc'.")
    source = read_onnx(Path(path))
    notes = cut_onnx_at(source, outputs) if outputs else []
    conversion = convert(source, input_shapes, layout == "nhwc", static)
    conversion.model.notes += notes
    progress.report("Checking against ONNX Runtime")
    check_against_onnx_runtime(source, conversion)
    return conversion.model
