"""Print what each method is worth, as the table in docs/accuracy.md.

    python calibration/ablation.py FOLDER:RECIPE[@EFFORT] ...

The folders are those of accuracy.py. The model is quantized, and its plan is then
applied again, adding the methods that it chose one at a time.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accuracy import Folder, markdown

import quantkit

_PLAIN = {"methods": [], "ranges": "min-max", "tensor_ranges": {}, "widened": [], "wide_layers": []}
# Each row adds a method, or the keys of the plan that stand for a group of choices.
_ROWS: dict[str, tuple[str, ...]] = {
    "wider types": ("widened", "wide_layers"),
    "`smoothing`": (),
    "`consumer-limits`": (),
    "`pool-as-mean`": (),
    "`bias-correction`": (),
    "`scale-search`": (),
    "`equalization`": (),
    "`gate-splitting`": (),
    "range methods": ("ranges", "tensor_ranges"),
    "`compensated-rounding`": (),
    "8 bits in the most harmful layers": ("layers",),
    "`varied-samples`": (),
    "`gradient-refinement`": (),
}
_FIRST_ROW = "Min/max and nearest"
_SPARED = "fewer bits would harm"


def variants(plan: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's title and plan, from none of the plan's choices to all of them."""
    current = plan | _PLAIN | {"layers": []}
    yield _FIRST_ROW, current
    for title, keys in _ROWS.items():
        added = [method for method in plan["methods"] if method == title.strip("`")]
        if keys == ("layers",) and not any(_SPARED in x.get("reason", "") for x in plan["layers"]):
            continue
        changes = {key: plan[key] for key in keys} | {"methods": current["methods"] + added}
        if current | changes != current:
            current = current | changes
            yield f"+ {title}", current


def measure(folder: Folder, recipe: str, effort: str, scratch: Path) -> dict[str, float]:
    model, data = quantkit.load(folder.model), folder.file("calib.npz")
    output, plan_path = scratch / "model.tflite", scratch / "plan.json"
    quantkit.quantize(model, data, recipe=recipe, effort=effort).save(output, plan=plan_path)
    plan, column = json.loads(plan_path.read_text()), {}
    for title, variant in variants(plan):
        plan_path.write_text(json.dumps(variant))
        quantkit.quantize(model, data, plan=plan_path).save(output)
        column[title] = quantkit.compare(model, output, folder.file("test.npz")).sqnr_db
        print(f"{folder.name} {recipe}: {title}: {column[title]:.1f} dB", file=sys.stderr)
    return column


def table(columns: dict[str, dict[str, float]]) -> str:
    used = {title for column in columns.values() for title in column}
    rows = []
    for title in filter(used.__contains__, [_FIRST_ROW, *(f"+ {title}" for title in _ROWS)]):
        rows.append([title, *(f"{c[title]:.1f}" if title in c else "" for c in columns.values())])
    return markdown(["SQNR, dB", *columns], rows)


def main(arguments: list[str]) -> None:
    if not arguments or not all(":" in argument for argument in arguments):
        sys.exit(__doc__)
    columns = {}
    with tempfile.TemporaryDirectory() as scratch:
        for path, setting in (argument.rsplit(":", 1) for argument in arguments):
            folder, (recipe, _, effort) = Folder(Path(path)), setting.partition("@")
            column = measure(folder, recipe, effort or "standard", Path(scratch))
            columns[f"{folder.name} `{setting}`"] = column
    print(table(columns))


if __name__ == "__main__":
    main(sys.argv[1:])
