"""Judge a quantized file that any tool made."""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path

from quantkit.api.edge_options import edges_of
from quantkit.api.option_values import IO_TYPES
from quantkit.api.quantization import quantize
from quantkit.api.retrial import Retrial
from quantkit.api.run_options import RunOptions, data_for_advice
from quantkit.api.source import InputShapes, LoadedModel, PathArgument, open_model
from quantkit.data import DataOptions, data_warnings
from quantkit.errors import QuantkitError
from quantkit.execution import MICRO
from quantkit.execution.header import read_header
from quantkit.files import needing_room, scratch_folder
from quantkit.importer.tflite import read_tflite
from quantkit.ir import Tensor
from quantkit.ir.tables import DECODE, has_decode_ops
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
    outputs: Sequence[str] = (),
    split_outputs: bool = False,
    fold_normalization: bool = False,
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
    if has_decode_ops(read_tflite(Path(quantized))) and destination.runtime != MICRO:
        raise QuantkitError(
            f"{quantized} has the custom op {DECODE}, which only TFLite Micro runs. "
            "Use --target micro."
        )
    edges = edges_of(outputs, split_outputs, fold_normalization, data_options)
    static = destination.fixed_shapes
    model = open_model(
        float_model, signatures, input_shapes, layout, static, edges, running.state_pairs
    )
    model, running = running.applied_to(model), running.reading_for(model)
    samples = running.open(data, model)
    warnings = data_warnings(samples, model, sets_ranges=False)
    with _private_copy(Path(quantized)) as path:
        verification = verify(model, path, samples, runtime=destination.runtime, held_out=None)
    model.mapped.check_unchanged()
    data_name, flags = data_for_advice(data)
    flags += [*model.source.flags(), *running.flags()]
    # A suggested file keeps the types that the app is written for.
    signatures_of_file = verification.quantized_model.signatures
    input_type = _integer_type(t for s in signatures_of_file for t in s.graph.inputs)
    output_type = _integer_type(t for s in signatures_of_file for t in s.graph.outputs)
    flags += ["--input-type", input_type] if input_type else []
    again = partial(quantize, model, samples, target=target, input_type=input_type)
    return build_report(
        verification,
        source=str(model.source.path),
        data=data_name,
        options=flags,
        output_type=output_type,
        target_name=target,
        retry=Retrial(again, running, output_type),
        check_source=model.mapped.check_unchanged,
        warnings=warnings,
    )


def _integer_type(tensors: Iterable[Tensor]) -> str | None:
    types = (tensor.dtype for tensor in tensors if tensor.quantization)
    return next((dtype for dtype in types if dtype in IO_TYPES), None)


@contextmanager
def _private_copy(path: Path) -> Iterator[Path]:
    """The report goes on reading the file's mapping, and the user may rewrite the file."""
    if read_header(path).has_separate_constants:
        # It must stay beside them.
        yield path
        return
    with scratch_folder() as folder:
        with needing_room():
            shutil.copyfile(path, folder / path.name)
        yield folder / path.name
