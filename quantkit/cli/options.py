"""Each command's options. An option reaches the Python function as the argument of its name."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import click

from quantkit.api import option_values
from quantkit.cli import values
from quantkit.precision import PRECISIONS
from quantkit.targets import TARGET_NAMES

# Existence is checked where a file is read, which knows what it should hold.
PATH = click.Path(path_type=Path, readable=False)


class HeadedOption(click.Option):
    """Listed under a heading in the help."""

    heading = "Options"


class HeadedCommand(click.Command):
    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(context):
            if record := isinstance(parameter, click.Option) and parameter.get_help_record(context):
                heading = getattr(parameter, "heading", HeadedOption.heading)
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def command(options: Iterable[HeadedOption]) -> Callable[[Callable[..., None]], click.Command]:
    return click.command(cls=HeadedCommand, params=list(options), no_args_is_help=True)


def _option(names: str, text: str, metavar: str | None = None, **more: Any) -> HeadedOption:
    return HeadedOption(names.split(), help=text, metavar=metavar, **more)


def _choice(
    names: str, known: Collection[str], text: str, default: str | None = None
) -> HeadedOption:
    kind = click.Choice(list(known), case_sensitive=False)
    return _option(names, text, type=kind, default=default, show_default=True)


def _pairs(names: str, text: str, metavar: str, read: Any = values.pairs) -> HeadedOption:
    return _option(names, f"{text} Repeatable.", metavar, multiple=True, callback=read)


def _group(heading: str, *options: HeadedOption) -> tuple[HeadedOption, ...]:
    for option in options:
        option.heading = heading
    return options


def _output(metavar: str) -> HeadedOption:
    return _option("-o --output", "The file to write.", metavar, type=PATH, required=True)


def _data(required: bool) -> HeadedOption:
    text = (
        "Samples: .npz, .npy, CSV, TFRecord, or a folder of images or WAV files. Repeatable; for a "
        "model with state, each is a stream. For a language model, plain text or JSONL."
    )
    return _option("--data", text, "PATH", type=PATH, multiple=True, required=required)


JSON = _option("--json as_json", "Print the result as JSON.", is_flag=True)
TARGET = _choice("--target", TARGET_NAMES, "Where the model will run.", "cpu")
REPORT = _option("--report", "Write a report, as one offline page.", "FILE.html", type=PATH)
RECIPE = (
    _option(
        "--recipe",
        f"{', '.join(PRECISIONS)}, or a .toml file.  [default: chosen from the samples]",
        "NAME_OR_FILE",
    ),
    _choice("--effort", option_values.EFFORTS, "How long to work on accuracy.", "standard"),
    _choice(
        "--require",
        option_values.REQUIREMENTS,
        "Fail, and write no model, if the verdict is worse.",
    ),
    _option("--stats", "Statistics from `quantkit calibrate`.", "FILE", type=PATH),
)
FILE = _group(
    "The file",
    _choice(
        "--io",
        option_values.IO_TYPES,
        "The type of inputs and outputs.  [default: float, or integer on an NPU]",
    ),
    _choice("--input-type", option_values.IO_TYPES, "As --io, for the inputs alone."),
    _choice("--output-type", option_values.IO_TYPES, "As --io, for the outputs alone."),
    _option("--integer-only", "Make any float op an error.", is_flag=True),
    _option("--per-tensor", "Give each weight tensor one scale.", is_flag=True),
    _option("--reset-signature", "Add a signature that resets the variables.", is_flag=True),
    _choice(
        "--constants",
        option_values.CONSTANTS,
        "Where the weights go.  [default: inline, appended past 2 GiB]",
    ),
    _option("--accelerator", "For ethos-u: u55, u65, u85, or with MACs, as u55-128.", "NPU"),
    _option("--c-source", "Write C source for TFLite Micro.", "FILE.cc", type=PATH),
)
RELEASE = _group(
    "Older runtimes",
    _option(
        "--oldest-runtime",
        "Write only what this and later releases run correctly: tflite-2.14, litert-1.2, ...",
        "RELEASE",
        type=str.lower,
    ),
    _option("--runtime-python", "Verify on this Python's runtime too.", "PATH"),
)
BUDGET = _group(
    "Budgets",
    _option("--min-sqnr", "The least SQNR of any output.", "DB", type=float),
    _option("--max-drop", "The most top-1 accuracy to lose.", "POINTS", type=float),
    _option("--eval-data", "Labelled samples for --max-drop.", "PATH", type=PATH, multiple=True),
    _option("--max-size", "The file's size, as 4000000 or 4MB.", "BYTES", callback=values.size),
    _option("--max-arena", "TFLite Micro's arena, as 64KiB.", "BYTES", callback=values.size),
    _choice(
        "--optimize", option_values.GOALS, "What to minimize within the budget.  [default: latency]"
    ),
    _option("--save-plan", "Write each layer's precision, to edit.", "FILE", type=PATH),
    _option("--plan", "Apply a saved plan in place of a recipe.", "FILE", type=PATH),
)
DECODER = _group(
    "Language models, which can also be written as OUT.litertlm",
    _option(
        "--context",
        "The length of the KV cache.  [default: 1024, or the model's limit if lower]",
        "TOKENS",
        type=int,
    ),
    _option("--tokenizer", "For one that comes as a .tflite.", "tokenizer.json", type=PATH),
)
IMPORT = _group(
    "The model",
    _option("--signature signatures", "Keep this signature. Repeatable.", "KEY", multiple=True),
    _pairs("--input-shape input_shapes", "Fix unknown sizes.", "NAME=1,64", values.shapes),
    _choice("--layout", option_values.LAYOUTS, "Make an ONNX model's images channels-last."),
    _option(
        "--outputs", "End the model at this tensor or layer. Repeatable.", "NAME", multiple=True
    ),
    _option("--split-outputs", "A joined output NAME becomes NAME_0, NAME_1, ...", is_flag=True),
    _option(
        "--fold-normalization",
        "Take raw pixels: fold --preset, --mean and --std into the first layer.",
        is_flag=True,
    ),
)
RUN = _group(
    "The model",
    _pairs(
        "--state state_pairs",
        "This output is that input on the next call. A * in both names makes a pattern.",
        "OUTPUT=INPUT",
    ),
    _option(
        "--custom-op-library custom_op_libraries",
        "A shared library of custom ops. Repeatable.",
        "PATH",
        type=PATH,
        multiple=True,
    ),
)
# The fields of DataOptions.
READING = _group(
    "Reading data",
    _option(
        "--preset",
        "Image preprocessing: raw, unit, signed, imagenet, mobilenet, efficientnet-lite, caffe "
        "or clip.",
        "NAME",
        type=str.lower,
    ),
    _option("--resize", "An image's shorter side, before the crop.", "PIXELS", type=int),
    _choice("--crop", ("center", "none"), "With none, images are stretched.", "center"),
    _option("--mean", "Subtracted from pixels.", "R,G,B", callback=values.numbers),
    _option("--std", "Pixels are then divided by this.", "R,G,B", callback=values.numbers),
    _option("--bgr", "The model takes blue first.", is_flag=True),
    _option("--sample-rate", "Resample WAV files to this.", "HZ", type=int),
    _option("--hop", "The step between windows of a WAV file.", "SAMPLES", type=int),
    _pairs("--data-name names", "What the data calls an input, or the label.", "INPUT=NAME"),
    _option("--max-samples", "Use at most this many samples.", "N", type=int),
)
LONG_RUN = _group(
    "Long runs",
    _option("--workers", "Share the work out to this many local Dask workers.", "N", type=int),
    _option("--scheduler", "Share it out to an existing Dask cluster.", "ADDRESS"),
    _option(
        "--checkpoint",
        "Progress is saved here, and an interrupted run resumes from it.  "
        "[default for calibrate: STATS.checkpoint]",
        "FILE",
        type=PATH,
    ),
)

QUANTIZE = (
    _output("OUT.tflite"),
    _data(required=False),
    *RECIPE,
    TARGET,
    REPORT,
    JSON,
    *FILE,
    *RELEASE,
    *BUDGET,
    *DECODER,
    *IMPORT,
    *RUN,
    *READING,
    *LONG_RUN,
)
CALIBRATE = (
    _output("STATS"),
    _data(required=True),
    TARGET,
    JSON,
    *IMPORT,
    *RUN,
    *READING,
    *LONG_RUN,
)
COMPARE = (_data(required=True), TARGET, REPORT, JSON, *IMPORT, *RUN, *READING)
INSPECT = (JSON, *IMPORT, *(x for x in READING if x.name in ("preset", "mean", "std", "bgr")))
