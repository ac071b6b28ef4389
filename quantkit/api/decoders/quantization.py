"""A decoder's job: load, read text, compress, export, verify, pack."""

from functools import partial
from pathlib import Path
from typing import Any

from quantkit import progress
from quantkit.api.decoders.bundling import Bundling
from quantkit.api.decoders.options import context_within, precision_named, refuse_others
from quantkit.api.decoders.result import DecoderResult
from quantkit.api.decoders.source import files_read, open_decoder, text_paths
from quantkit.api.long_run import LongRun
from quantkit.api.option_values import EFFORTS, REQUIREMENTS
from quantkit.api.requirement import check_requirement
from quantkit.api.source import PathArgument
from quantkit.calibrator.fingerprint import array_digest
from quantkit.decoders.compression import compress
from quantkit.decoders.decoder import Decoder
from quantkit.decoders.proof import score, split_text
from quantkit.decoders.report import DecoderFindings, DecoderInvocation, DecoderReport
from quantkit.errors import check_choice, check_number
from quantkit.exporter import Exported, export
from quantkit.files import needing_room, scratch_folder
from quantkit.ir import Model


def quantize_decoder(
    model: PathArgument,
    data: object,
    *,
    recipe: object,
    effort: str,
    require: str | None,
    max_size: int | None,
    context: int | None,
    tokenizer: PathArgument | None,
    workers: int | None,
    scheduler: str | None,
    checkpoint: PathArgument | None,
    bundled: bool | None = None,
    **others: Any,
) -> DecoderResult:
    """It takes the keywords of `quantize`, and whether a .litertlm will be saved.

    Where that is not known, one is made if it can be.
    """
    refuse_others(others)
    precision = precision_named(recipe, has_budget=max_size is not None)
    check_choice("effort", effort, EFFORTS)
    if require is not None:
        check_choice("verdict to require", require, REQUIREMENTS)
    check_number("--max-size", max_size, 1)
    max_size = max_size and int(max_size)

    source = Path(model)
    inputs = files_read(source, tokenizer, data)
    long_run = LongRun.of(workers, scheduler, checkpoint, inputs)
    decoder, codec = open_decoder(source, tokenizer)
    context = context_within(decoder.architecture, context, source)
    bundling = Bundling(codec, context, max_size, bundled)
    progress.report("Reading samples")
    text = split_text(data, codec, context, effort)

    job = partial(compress, decoder, text.fit, precision=precision, effort=effort, context=context)
    with long_run.working(partial(_identity, decoder)):
        compressed = bundling.leaving_room(job)
    layers, notes = compressed.layers, compressed.notes + long_run.notes
    with scratch_folder() as folder:
        path = folder / "quantized.tflite"
        exported = _written(compressed.model, path)
        # Its weights would take as much memory again as the worker does.
        del compressed
        scores = score(decoder, path, text.scored)
        bundling.make(decoder, path)

    how = DecoderInvocation(
        source=str(source),
        data=None if data is None else list(map(str, text_paths(data))),
        tokenizer=None if tokenizer is None else str(Path(tokenizer)),
        recipe=precision.name,
        effort=effort,
        context=context,
        max_size=max_size,
        bundled=bool(bundled),
    )
    findings = DecoderFindings(
        how,
        family=decoder.architecture.family,
        weight_count=decoder.weight_count,
        cache_size=decoder.architecture.cache_bytes(context),
        tflite_size=exported.size,
        stored=layers,
        scores=scores,
        built_in=text.built_in,
        bundle_size=bundling.size,
        answers=bundling.answers,
        more_notes=notes,
        more_warnings=bundling.warnings(),
    )
    report = DecoderReport(findings)
    check_requirement(report, require)
    return DecoderResult(report, exported, bundling, inputs, long_run)


def _identity(decoder: Decoder) -> dict[str, str]:
    """Options decide which of the text is used, so that counts for each step instead."""
    weights = (array_digest(decoder.read(slot)) for slot in decoder.shapes)
    return {"model": repr(decoder.architecture) + "".join(weights)}


def _written(model: Model, path: Path) -> Exported:
    """What is saved is the very file that is verified."""
    progress.report("Writing")
    exported = export(model)
    with needing_room():
        exported.write(path)
    return exported.as_written(path)
