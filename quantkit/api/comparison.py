"""Judge a quantized file that any tool made."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from quantkit.api.run_options import RunOptions, data_for_advice
from quantkit.api.source import InputShapes, LoadedModel, PathArgument, open_model
from quantkit.data import DataOptions, data_warnings
from quantkit.errors import QuantkitError
from quantkit.importer.tflite import read_tflite
from quantkit.report import Report, build_report
from quantkit.targets import target_named
from quantkit.verifier import verify


def compare(
    float_model: PathArgument | LoadedModel,
    quantized: PathArgument,
    data: object,
    *,
    target: str = "cpu",
    signatures: Sequence[str] = (),
    input_shapes: InputShapes | None = None,
    layout: str | None = None,
    data_options: DataOptions | None = None,
    state_pairs: Mapping[str, str] | None = None,
    custom_op_libraries: Sequence[PathArgument] = (),
) -> Report:
    """Run both models on `data`, and find the layers that lose accuracy."""
    destination = target_named(target)
    running = RunOptions.of(data_options, state_pairs, custom_op_libraries)
    if not isinstance(quantized, str | PathLike):
        raise QuantkitError("The quantized model must be a path. Save it as a .tflite file first.")
    if data is None:
        raise QuantkitError("A comparison needs samples. Give some with --data.")
    # Lowering the float model is slow, so a bad second file is refused first.
    read_tflite(Path(quantized))
    model = open_model(float_model, signatures, input_shapes, layout, destination.fixed_shapes)
    model = running.applied_to(model)
    samples = running.open(data, model)
    warnings = data_warnings(samples, model)
    verification = verify(
        model, Path(quantized), samples, runtime=destination.runtime, held_out=None
    )
    data_name, flags = data_for_advice(data)
    flags += [*model.source.flags(), *running.flags()]
    flags += [] if target == "cpu" else ["--target", target]
    return build_report(
        verification,
        source=str(model.source.path),
        data=data_name,
        options=flags,
        warnings=warnings,
    )
