"""Print what each method is worth, as the table in docs/accuracy.md.

    python calibration/ablation.py FOLDER:RECIPE ...

Each folder holds `float.tflite`, `calib.npz` and `test.npz`. The model is quantized with default
options. Its plan is then applied again without each of the methods that it chose.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import quantkit

_NO_RANGES = {"ranges": "min-max", "tensor_ranges": {}}


def variants(plan: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's title, and the keys of the plan that it changes."""
    yield "Default", {}
    if any(plan[key] != plain for key, plain in _NO_RANGES.items()):
        yield "Without range methods", _NO_RANGES
    for method in plan["methods"]:
        yield f"Without `{method}`", {"methods": [m for m in plan["methods"] if m != method]}
    if plan["widened"]:
        yield "Without wider types", {"widened": [], "wide_layers": []}
    yield "Min/max and nearest", {"methods": [], "widened": [], "wide_layers": [], **_NO_RANGES}


def measure(folder: Path, recipe: str, scratch: Path) -> dict[str, float]:
    model, data = folder / "float.tflite", folder / "calib.npz"
    output, plan_path = scratch / "model.tflite", scratch / "plan.json"
    quantkit.quantize(model, data, recipe=recipe).save(output, plan=plan_path)
    plan, column = json.loads(plan_path.read_text()), {}
    for title, changes in variants(plan):
        if changes:
            plan_path.write_text(json.dumps(plan | {"layers": []} | changes))
            quantkit.quantize(model, data, plan=plan_path).save(output)
        column[title] = quantkit.compare(model, output, folder / "test.npz").sqnr_db
        print(f"{folder.name} {recipe}: {title}: {column[title]:.1f} dB", file=sys.stderr)
    return column


def table(columns: dict[str, dict[str, float]]) -> str:
    titles = {title for column in columns.values() for title in column}
    rows = [["SQNR, dB", *columns], ["---"] * (len(columns) + 1)]
    for title in sorted(titles, key=lambda t: (t != "Default", not t.startswith("Without"), t)):
        rows.append([title, *(f"{c[title]:.1f}" if title in c else "" for c in columns.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(arguments: list[str]) -> None:
    if not arguments or not all(":" in argument for argument in arguments):
        sys.exit(__doc__)
    columns = {}
    with tempfile.TemporaryDirectory() as scratch:
        for folder, recipe in (argument.rsplit(":", 1) for argument in arguments):
            title = f"{Path(folder).name} `{recipe}`"
            columns[title] = measure(Path(folder), recipe, Path(scratch))
    print(table(columns))


if __name__ == "__main__":
    main(sys.argv[1:])
