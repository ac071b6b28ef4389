"""Write a release's folder with the quantkit at hand: python -m tests.released.write VERSION"""

import json
import sys
import tempfile
from pathlib import Path

from tests.released.models import EXAMPLES, Example
from tests.released.outcomes import Subject
from tests.released.surface import SECTIONS, survey


def write_example(example: Example, folder: Path, scratch: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    subject = Subject(example, scratch)
    files = [folder / "ranges.stats", *sorted(folder.glob("*.toml"))]
    subject.calibrate().save(files[0])
    outcomes = {file.name: subject.outcome(subject.apply(file)) for file in files}
    for name, options in example.plans.items():
        if options.get("recipe", "").endswith(".toml"):
            options = options | {"recipe": folder / options["recipe"]}
        result, plan = subject.quantize(subject.data, **options), folder / f"{name}.plan.json"
        result.save(scratch / "out.tflite", plan=plan)
        outcomes[plan.name] = subject.outcome(result)
        assert subject.apply(plan).to_bytes() == result.to_bytes()
    _write_json(folder / "outcomes.json", outcomes, depth=3)


def _write_json(path: Path, content: dict, depth: int) -> None:
    """With a line for each item down to `depth`, to be read and compared by people."""

    def text(value: object, level: int) -> str:
        if level == depth or not value or not isinstance(value, dict | list):
            return json.dumps(value)
        if isinstance(value, dict):
            ends, items = "{}", [f"{json.dumps(k)}: {text(v, level + 1)}" for k, v in value.items()]
        else:
            ends, items = "[]", [text(item, level + 1) for item in value]
        lines = ",\n".join(" " * (level + 1) + item for item in items)
        return f"{ends[0]}\n{lines}\n{' ' * level}{ends[1]}"

    path.write_text(text(content, 0) + "\n")


def write_release(release: Path) -> None:
    for name, example in EXAMPLES.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_example(example, release / name, Path(scratch))
    with tempfile.TemporaryDirectory() as scratch:
        surface = {section: survey(section, Path(scratch)) for section in SECTIONS}
    _write_json(release / "surface.json", surface, depth=2)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_release(Path(__file__).parent / sys.argv[1])
