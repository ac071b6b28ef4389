"""The generated tables of docs/onnx.md. Rewrite them with `python -m tests.onnx_import.tables`."""

import re
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import onnx

from quantkit.importer.onnx.ops import EXPANDED, LIMITS
from tests.onnx_import.backend import VERDICTS, node_cases, run_cases

PAGE = Path(__file__).parents[2] / "docs" / "onnx.md"


def op_table() -> str:
    limits = LIMITS | dict.fromkeys(EXPANDED, "those of the ops that the standard defines it by")
    rows = defaultdict(list)
    for op in sorted(limits):
        rows[limits[op]].append(op)
    lines = [f"{len(limits)} ops are translated.", "", "| Ops | Limits |", "| --- | --- |"]
    ordered = sorted(rows.items(), key=lambda row: (row[0] != "", row[1]))
    return "\n".join(lines + [f"| {', '.join(ops)} | {limit} |" for limit, ops in ordered])


def backend_table(outcomes) -> str:
    counts = Counter(outcome.verdict for outcome in outcomes)
    lines = [f"| Of the {counts.total():,} tests in onnx {onnx.__version__} | |", "| --- | ---: |"]
    return "\n".join(lines + [f"| {text} | {counts[key]:,} |" for key, text in VERDICTS.items()])


def section(name: str) -> re.Match:
    return re.search(f"<!-- {name} -->\n(.*?)\n<!-- end -->", PAGE.read_text(), re.DOTALL)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        results = backend_table(run_cases(node_cases(), Path(folder)))
    for name, table in (("ops", op_table()), ("backend tests", results)):
        old = section(name)
        PAGE.write_text(old.string[: old.start(1)] + table + old.string[old.end(1) :])
