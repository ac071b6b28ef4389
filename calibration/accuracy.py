"""Print the table of results in docs/accuracy.md, with a row for each FOLDER:SETTING[:METRIC].

    python calibration/accuracy.py resnet8:int8 resnet8:w4a8:top-1 resnet8:min-sqnr=25

A folder holds `model*` in any format that quantkit reads, `calib.npz`, `test.npz` and, if the
metric needs them, `labels.npy`. Arrays are named as the inputs, with samples on the first axis.
The test samples run in order on LiteRT, so they are one stream for a model with state.

SETTING is `default`, a recipe, `min-sqnr=DB` or `max-size=BYTES`. A recipe may end in `@max` or
another effort. METRIC is one of:

    sqnr        of the worst output, against the float model's .tflite (the default)
    top-1       with a class number for each sample
    perplexity  of each next token of the input `input_ids`, or of the only input
    spearman    of the cosine between the mean embeddings of samples 0 and 1, 2 and 3, and so on,
                with a label for each pair; an input `attention_mask` says which tokens count
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from scipy import special, stats

import quantkit

Arrays = dict[str, np.ndarray]
_MODEL_SUFFIXES = (".h5", ".keras", ".onnx", ".tflite")
_BUDGETS = {"min-sqnr": float, "max-size": int}


class UsageError(quantkit.QuantkitError):
    """An argument or a folder is not as this command needs it."""


@dataclass(frozen=True)
class Folder:
    """A model and its samples."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @cached_property
    def model(self) -> Path:
        found = [x for x in self.path.glob("model*") if x.is_dir() or x.suffix in _MODEL_SUFFIXES]
        if len(found) != 1:
            raise UsageError(f"{self.path} must hold one model named model*, not {len(found)}.")
        return found[0]

    def file(self, name: str) -> Path:
        if not (self.path / name).is_file():
            raise UsageError(f"{self.path} has no {name}.")
        return self.path / name

    def samples(self) -> Iterator[Arrays]:
        with np.load(self.file("test.npz")) as archive:
            arrays = dict(archive)
        for values in zip(*arrays.values(), strict=True):
            yield dict(zip(arrays, values, strict=True))

    def labels(self, count: int) -> np.ndarray:
        labels = np.load(self.file("labels.npy")).ravel()
        if len(labels) != count:
            raise UsageError(f"{self.path} has {len(labels)} labels, and needs {count}.")
        return labels


def calls(file: Path, folder: Folder) -> Iterator[tuple[Arrays, Arrays]]:
    """Each test sample and its outputs, one at a time: a language model's logits are large."""
    interpreter = Interpreter(str(file))
    keys = list(interpreter.get_signature_list())
    if not keys:
        raise UsageError(f"{file} has no signature to call.")
    call = interpreter.get_signature_runner(
        "serving_default" if "serving_default" in keys else keys[0]
    )
    inputs, outputs = call.get_input_details(), call.get_output_details()
    for sample in folder.samples():
        # Another tool may have renamed the input.
        only = len(inputs) == len(sample) == 1
        named = dict(zip(inputs, sample.values(), strict=True)) if only else sample
        if missing := inputs.keys() - named.keys():
            raise UsageError(f"{folder.file('test.npz')} has no {', '.join(sorted(missing))}.")
        results = call(**{name: _stored(named[name][None], port) for name, port in inputs.items()})
        yield sample, {name: _real(results[name], outputs[name]) for name in sorted(outputs)}


def _stored(values: np.ndarray, port: dict[str, Any]) -> np.ndarray:
    scale, zero_point = port["quantization"]
    if scale:
        bounds = np.iinfo(port["dtype"])
        values = (np.rint(values / scale) + zero_point).clip(bounds.min, bounds.max)
    return values.astype(port["dtype"])


def _real(values: np.ndarray, port: dict[str, Any]) -> np.ndarray:
    scale, zero_point = port["quantization"]
    return (values.astype(np.float64) - zero_point) * (scale or 1.0)


def sqnr(file: Path, reference: Path, folder: Folder) -> float:
    signal = noise = np.zeros(1)
    both = zip(calls(reference, folder), calls(file, folder), strict=True)
    for (_, expected), (_, found) in both:
        pairs = list(zip(expected.values(), found.values(), strict=True))
        signal = signal + [np.sum(x**2) for x, _ in pairs]
        noise = noise + [np.sum((x.ravel() - y.ravel()) ** 2) for x, y in pairs]
    differs = noise != 0
    return float(np.min(10 * np.log10(signal[differs] / noise[differs]), initial=math.inf))


def _predictions(file: Path, folder: Folder) -> Iterator[tuple[Arrays, np.ndarray]]:
    for sample, outputs in calls(file, folder):
        if len(outputs) != 1:
            raise UsageError(f"This metric needs one output, and {folder.name} has {len(outputs)}.")
        yield sample, next(iter(outputs.values()))[0]


def top_1(file: Path, folder: Folder) -> float:
    classes = [scores.argmax() for _, scores in _predictions(file, folder)]
    return 100 * float(np.mean(classes == folder.labels(len(classes))))


def perplexity(file: Path, folder: Folder) -> float:
    losses = []
    for sample, logits in _predictions(file, folder):
        if len(sample) > 1 and "input_ids" not in sample:
            raise UsageError(f"Perplexity needs {folder.name}'s tokens to be named input_ids.")
        following = sample.get("input_ids", next(iter(sample.values())))[1:]
        right = np.take_along_axis(logits[:-1], following[:, None], axis=1)[:, 0]
        losses.append(special.logsumexp(logits[:-1], axis=1) - right)
    return math.exp(np.mean(losses))


def spearman(file: Path, folder: Folder) -> float:
    means = [
        np.average(tokens, axis=0, weights=sample.get("attention_mask"))
        for sample, tokens in _predictions(file, folder)
    ]
    if len(means) % 2:
        raise UsageError(f"Spearman needs pairs, and {folder.name} has {len(means)} test samples.")
    directions = means / np.linalg.norm(means, axis=1, keepdims=True)
    cosines = np.vecdot(directions[::2], directions[1::2])
    return 100 * float(stats.spearmanr(cosines, folder.labels(len(cosines))).statistic)


@dataclass(frozen=True)
class Task:
    """A metric that the float model has a figure in too."""

    title: str
    score: Callable[[Path, Folder], float]
    labelled: bool


_TASKS = {
    "top-1": Task("top-1", top_1, labelled=True),
    "perplexity": Task("perplexity", perplexity, labelled=False),
    "spearman": Task("Spearman", spearman, labelled=True),
}


@dataclass(frozen=True)
class Row:
    folder: Folder
    setting: str
    # None for SQNR.
    task: Task | None

    @classmethod
    def parse(cls, text: str) -> "Row":
        """Refuses now what would otherwise fail after the rows before it have run."""
        rest, _, metric = text.rpartition(":")
        path, _, setting = (rest if metric in ("sqnr", *_TASKS) else text).rpartition(":")
        if not path or not Path(path).is_dir():
            raise UsageError(f"{text} is not FOLDER:SETTING[:METRIC], with a folder that exists.")
        row = cls(Folder(Path(path)), setting, _TASKS.get(metric))
        row.options()
        labels = ["labels.npy"] if row.task and row.task.labelled else []
        for name in ("calib.npz", "test.npz", *labels):
            row.folder.file(name)
        return row

    @property
    def title(self) -> str:
        return f"--{self.setting.replace('=', ' ')}" if "=" in self.setting else self.setting

    @property
    def file_name(self) -> str:
        return f"{self.folder.name}-{Path(self.setting).name}.tflite"

    def options(self) -> dict[str, Any]:
        budget, equals, limit = self.setting.partition("=")
        if not equals:
            recipe, _, effort = self.setting.partition("@")
            return {
                "recipe": None if recipe == "default" else recipe,
                "effort": effort or "standard",
            }
        try:
            return {budget.replace("-", "_"): _BUDGETS[budget](limit)}
        except (KeyError, ValueError):
            raise UsageError(f"{self.setting} is not min-sqnr=DB or max-size=BYTES.") from None


def measure(rows: Iterable[Row], output: Path, peers: Sequence[Path]) -> Iterator[list[str]]:
    """The cells of each row. Files are written in `output`, each once."""

    @cache
    def written(row: Row) -> Path:
        data = None if row.setting == "float" else row.folder.file("calib.npz")
        quantkit.quantize(row.folder.model, data, **row.options()).save(output / row.file_name)
        return output / row.file_name

    @cache
    def baseline(task: Task, reference: Path, folder: Folder) -> str:
        return f"{task.score(reference, folder):,.2f} {task.title}"

    for row in rows:
        reference = written(Row(row.folder, "float", None))
        files = [written(Row(row.folder, row.setting, None)), *(x / row.file_name for x in peers)]
        yield [
            row.folder.name,
            f"`{row.title}`",
            baseline(row.task, reference, row.folder) if row.task else "",
            *(_cell(row, file, reference) if file.exists() else "" for file in files),
        ]


def _cell(row: Row, file: Path, reference: Path) -> str:
    if row.task:
        figure = f"{row.task.score(file, row.folder):,.2f}"
    else:
        figure = f"{sqnr(file, reference, row.folder):.1f} dB"
    # A long run shows its figures as they come.
    print(f"{file}: {figure}", file=sys.stderr)
    return f"{figure}, {size_text(file.stat().st_size)}"


def size_text(size: int) -> str:
    """To three digits."""
    rounded = float(f"{size:.3g}")
    unit, scale = ("GB", 1e9) if rounded >= 1e9 else ("MB", 1e6) if rounded >= 1e6 else ("kB", 1e3)
    return f"{rounded / scale:#.3g}".rstrip(".") + f" {unit}"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="+", metavar="FOLDER:SETTING[:METRIC]")
    parser.add_argument("--keep", type=Path, help="keep the files here, as FOLDER-SETTING.tflite")
    parser.add_argument(
        "--peer",
        type=Path,
        action="append",
        default=[],
        help="add a column for the files in this folder, named as --keep names them; repeatable",
    )
    given = parser.parse_args(arguments)
    header = ["Model", "Recipe", "Float", "quantkit", *(x.resolve().name for x in given.peer)]
    try:
        rows = [Row.parse(text) for text in given.rows]
        _check_folders(rows, given.keep, given.peer)
        with tempfile.TemporaryDirectory() as scratch:
            output = given.keep or Path(scratch)
            output.mkdir(parents=True, exist_ok=True)
            print(markdown(header, measure(rows, output, given.peer)))
    except quantkit.QuantkitError as error:
        sys.exit(f"Error: {error}")


def _check_folders(rows: Sequence[Row], keep: Path | None, peers: Sequence[Path]) -> None:
    folders = {row.folder.model.resolve(): row.folder.name for row in rows}
    if len(set(folders.values())) < len(folders):
        raise UsageError("Two folders have the same name, so their files would too.")
    for peer in peers:
        if not peer.is_dir() or (keep and keep.resolve() == peer.resolve()):
            raise UsageError(f"--peer {peer} must be a folder, and not that of --keep.")


if __name__ == "__main__":
    main(sys.argv[1:])
