"""The public surface, as facts by name. A fact of None says only that the name is there."""

import inspect
import json
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import entry_points
from pathlib import Path

import click
import numpy as np

import quantkit
from tests.released.flatbuffer import Writer
from tests.released.models import EXAMPLES, Draws

Facts = Iterator[tuple[str, object]]
_KINDS = {
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "list",
    dict: "object",
}


def names(_: Path) -> Facts:
    for name in quantkit.__all__:
        value = getattr(quantkit, name)
        yield name, "class" if inspect.isclass(value) else "function"
    # Users are handed the other classes, and never construct them.
    for name in ("quantize", "compare", "load", "Calibrator", "DataOptions"):
        yield from _signature(name, getattr(quantkit, name))
    yield "QuantkitError is an Exception", issubclass(quantkit.QuantkitError, Exception)


def attributes(folder: Path) -> Facts:
    path, data = _example("outliers", folder)
    model = quantkit.load(path)
    calibrator = quantkit.Calibrator(model)
    calibrator.observe(data)
    stats = calibrator.statistics()
    # With no search this model is ruined, so its report has worst layers and advice.
    result = quantkit.quantize(model, data, recipe="int8", effort="fast")
    yield from _attributes("DataOptions", quantkit.DataOptions())
    yield from _attributes("Calibrator", calibrator)
    yield from _attributes("Statistics", stats)
    yield from _attributes("Statistics[]", stats["x"])
    yield from _attributes("Result", result)
    yield "Result.report is a Report", isinstance(result.report, quantkit.Report)
    yield "Report shows itself in a notebook", hasattr(result.report, "_repr_html_")


def flags(_: Path) -> Facts:
    (script,) = entry_points(group="console_scripts", name="quantkit")
    main = script.load()
    for name, command in {"quantkit": main, **main.commands}.items():
        context = click.Context(command, **main.context_settings)
        parameters = command.get_params(context)
        yield f"{name} arguments", sum(isinstance(x, click.Argument) for x in parameters)
        options = [x for x in parameters if isinstance(x, click.Option)]
        yield f"{name} requires", sorted(max(x.opts, key=len) for x in options if x.required)
        for option in options:
            for flag in option.opts:
                takes = "nothing" if option.is_flag else "values" if option.multiple else "a value"
                yield f"{name} {flag}", f"takes {takes}"
                if isinstance(option.default, str):
                    yield f"{name} {flag} default", option.default
                for choice in getattr(option.type, "choices", ()):
                    yield f"{name} {flag} {choice}", None


def json_keys(folder: Path) -> Facts:
    model, data = _example("outliers", folder)
    output, given = folder / "out.tflite", ("--data", data)
    fast = (*given, "--recipe", "int8", "--effort", "fast")
    yield from _command("calibrate", "calibrate", model, *given, "-o", folder / "out.stats")
    yield from _command("quantize", "quantize", model, *fast, "--io", "int8", "-o", output)
    yield from _command("compare", "compare", model, output, *given)
    yield from _command("inspect", "inspect", output)
    yield from _command("budget", "quantize", model, *fast, "--min-sqnr", "20", "-o", output)


def npu_json_keys(folder: Path) -> Facts:
    draw, net = Draws(0), Writer()
    net.input("x", (1, 8))
    net.dense("dense", "x", draw(8, 8), draw(8))
    # The NPU has no SIN, so there are `cpu_ops` to list.
    net.op("SIN", ["dense"], "wave", (1, 8))
    net.dense("y", "wave", draw(4, 8), draw(4))
    net.signature("y")
    np.save(folder / "x.npy", draw(16, 8))
    model, output = net.save(folder / "npu.tflite"), folder / "out.tflite"
    options = "--data", folder / "x.npy", "--target", "ethos-u", "--effort", "fast"
    yield from _command("ethos-u", "quantize", model, *options, "-o", output)


SECTIONS = {part.__name__: part for part in (names, attributes, flags, json_keys, npu_json_keys)}


def survey(section: str, folder: Path) -> dict[str, object]:
    found = {}
    for name, fact in SECTIONS[section](folder):
        # The items of a list share a name, and only some of them may have a value.
        if found.get(name) is None:
            found[name] = fact
    return dict(sorted(found.items()))


def _example(name: str, folder: Path) -> tuple[Path, Path]:
    example = EXAMPLES[name]
    np.save(folder / "x.npy", np.concatenate([feed["x"] for feed in example.samples(0, 32)]))
    return example.build(folder), folder / "x.npy"


def _signature(name: str, function) -> Facts:
    parameters = inspect.signature(function).parameters.values()
    named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    yield f"{name}() requires", [x.name for x in named if x.default is x.empty]
    for position, x in enumerate(named):
        if x.kind != x.KEYWORD_ONLY:
            yield f"{name}(#{position})", x.name
        if x.kind != x.POSITIONAL_ONLY:
            plain = isinstance(x.default, str | int | float | tuple | None)
            yield f"{name}({x.name}=)", repr(x.default) if plain else "no plain default"


def _attributes(name: str, value: object) -> Facts:
    """By the path that reaches them, since the classes along it have no public names."""
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        for item in value:
            yield from _attributes(f"{name}[]", item)
    elif type(value).__module__.startswith("quantkit") and not isinstance(value, str):
        for attribute in (x for x in dir(value) if not x.startswith("_")):
            path, found = f"{name}.{attribute}", getattr(value, attribute)
            if inspect.isroutine(found):
                yield from _signature(path, found)
            else:
                yield path, _kind(found)
                yield from _attributes(path, found)


def _kind(value: object) -> str | None:
    return next((kind for cls, kind in _KINDS.items() if isinstance(value, cls)), None)


def _command(name: str, *arguments: object) -> Facts:
    command = [sys.executable, "-m", "quantkit", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    yield from _keys(name, json.loads(done.stdout))


def _keys(name: str, value: object) -> Facts:
    yield name, _kind(value)
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for item in value:
            yield from _keys(f"{name}[]", item)
    # The keys of these two are the model's own ops and types.
    elif isinstance(value, dict) and name not in ("inspect.ops", "inspect.parameters"):
        for key, item in value.items():
            yield from _keys(f"{name}.{key}", item)
