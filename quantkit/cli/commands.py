"""The four commands. Each imports the library only once it runs."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from quantkit.cli import options
from quantkit.cli.options import PATH
from quantkit.cli.terminal import ErrorReportingGroup, say, working
from quantkit.escaping import printable
from quantkit.files import atomic_output

if TYPE_CHECKING:
    from quantkit.api.result import Result
    from quantkit.report import Report


@click.group(
    "quantkit",
    cls=ErrorReportingGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="quantkit", prog_name="quantkit")
def main() -> None:
    """Post-training quantization to verified .tflite files.

    \b
    quantkit quantize saved_model -o model.tflite --data samples.npz
    """


@options.command(options.QUANTIZE)
@click.argument("model", type=PATH)
def quantize(
    output: Path,
    report: Path | None,
    c_source: Path | None,
    save_plan: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Quantize a model and verify the result.

    MODEL is a SavedModel folder, or a float .keras, .h5, .pb, .tflite or .onnx file. A
    language model is a Hugging Face checkpoint folder, or a float .tflite with --tokenizer.
    """
    with working():
        from quantkit.api.requirement import UnmetRequirement

        job, unmet = _checked_job(given, output, report, c_source, save_plan), None
        try:
            result = job(**_arguments(given))
            found = result.report
        except UnmetRequirement as error:
            unmet, found = error, error.report
        summary = found.to_dict() if as_json else found.to_text()
        if unmet:
            written = _write_page(found, report)
        else:
            written = result.save(output, report=report, c_source=c_source, plan=save_plan)
    _show(summary, written, found.warnings)
    if unmet:
        raise unmet


@options.command(options.CALIBRATE)
@click.argument("model", type=PATH)
def calibrate(as_json: bool, **given: Any) -> None:
    """Save statistics that serve any recipe, for `--stats`."""
    with working():
        from quantkit.api.calibration import calibrate_to_file

        stats, warnings = calibrate_to_file(**_arguments(given))
    counts = {"samples": stats.sample_count, "tensors": len(stats)}
    lines = [_line(title.title(), f"{count:,}") for title, count in counts.items()]
    lines += [_line("WARNING", warning) for warning in warnings]
    summary = counts | {"warnings": warnings} if as_json else "\n".join(lines)
    _show(summary, [given["output"]], warnings)


@options.command(options.COMPARE)
@click.argument("float_model", type=PATH)
@click.argument("quantized", type=PATH, metavar="QUANTIZED.tflite")
def compare(report: Path | None, as_json: bool, **given: Any) -> None:
    """Find where any tool's quantized file loses accuracy."""
    with working():
        from quantkit.api import comparison
        from quantkit.api.outputs import check_outputs

        check_outputs([report] if report else [], _paths_among(given))
        found = comparison.compare(**_arguments(given))
        summary = found.to_dict() if as_json else found.to_text()
        written = _write_page(found, report)
    _show(summary, written, found.warnings)


@options.command(options.INSPECT)
@click.argument("path", type=PATH, metavar="MODEL")
def inspect(
    as_json: bool,
    outputs: tuple[str, ...],
    split_outputs: bool,
    fold_normalization: bool,
    **given: Any,
) -> None:
    """List a float or quantized model's inputs, outputs and layers."""
    with working():
        from quantkit.api.description import describe
        from quantkit.api.edge_options import edges_of
        from quantkit.api.source import ModelSource
        from quantkit.cli.listing import listing

        arguments = _arguments(given)
        edges = edges_of(outputs, split_outputs, fold_normalization, arguments.pop("data_options"))
        description = describe(ModelSource(**arguments, edges=edges))
    click.echo(json.dumps(description, indent=2) if as_json else listing(description))


for _command in (quantize, calibrate, compare, inspect):
    main.add_command(_command)


def _checked_job(
    given: dict[str, Any],
    output: Path,
    report: Path | None,
    c_source: Path | None,
    plan: Path | None,
) -> Callable[..., "Result"]:
    """What quantizes this model, once its outputs are known to be safe to write."""
    from quantkit.api.decoders.routing import goes_as_decoder, is_bundle, refuse_bundle
    from quantkit.api.outputs import check_outputs, paths_in

    model, tokenizer, checkpoint = given["model"], given["tokenizer"], paths_in(given["checkpoint"])
    if goes_as_decoder(model, tokenizer, given["context"]):
        from quantkit.api.decoders.options import output_paths
        from quantkit.api.decoders.quantization import quantize_decoder
        from quantkit.api.decoders.source import files_read

        paths = output_paths(output, report, c_source, plan)
        check_outputs([*paths, *checkpoint], files_read(model, tokenizer, given["data"]))
        return partial(quantize_decoder, bundled=is_bundle(output))

    from quantkit.api import quantization
    from quantkit.api.delivery import Delivery

    refuse_bundle(output, model)
    delivery = Delivery.of(
        given["target"], given["accelerator"], given["constants"], given["reset_signature"]
    )
    written = delivery.paths(output, c_source, report, plan)
    inputs = _paths_among(given | {"checkpoint": None}) + paths_in(given["recipe"])
    check_outputs([*written, *checkpoint], inputs)
    return quantization.quantize


def _arguments(given: dict[str, Any]) -> dict[str, Any]:
    """The options as the Python functions take them."""
    from quantkit.data import DataOptions

    arguments = dict(given)
    names = (option.name for option in options.READING)
    reading = {name: arguments.pop(name) for name in names if name and name in given}
    for name in arguments.keys() & {"data", "eval_data"}:
        paths = arguments[name]
        arguments[name] = list(paths) if len(paths) > 1 else next(iter(paths), None)
    return arguments | {"data_options": DataOptions(**reading)}


def _paths_among(given: dict[str, Any]) -> list[Path]:
    values = (x for v in given.values() for x in (v if isinstance(v, tuple) else [v]))
    return [value for value in values if isinstance(value, Path)]


def _write_page(found: "Report", path: Path | None) -> list[Path]:
    if path is None:
        return []
    page = found.to_html()
    with atomic_output(path) as temporary:
        temporary.write_text(page, "utf-8")
    return [path]


def _show(summary: str | dict[str, Any], written: list[Path], warnings: list[str]) -> None:
    if isinstance(summary, str):
        click.echo("\n".join([summary, *(_line("Wrote", str(path)) for path in written)]))
        return
    click.echo(json.dumps(summary | {"files": list(map(str, written))}, indent=2))
    # A script that reads only the figures must not hide these from the person who runs it.
    for warning in warnings:
        say(f"Warning: {warning}")


def _line(title: str, text: str) -> str:
    return f"{title:10}{printable(text)}"
