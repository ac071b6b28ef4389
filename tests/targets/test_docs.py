from collections import defaultdict
from pathlib import Path

from quantkit.ops import OPS
from quantkit.targets import TARGET_NAMES, target_named


def kernel_table() -> str:
    """One row for each set of ops that have the same kernels."""
    rows = defaultdict(list)
    for op in sorted(OPS):
        cells = (
            ", ".join(precision.name for precision, ops in target.kernels.items() if op in ops)
            for target in map(target_named, TARGET_NAMES)
            # Its kernels are those of `cpu`.
            if target.name != "gpu"
        )
        rows[" | ".join(cells)].append(f"`{op}`")
    return "\n".join(f"| {', '.join(ops)} | {cells} |" for cells, ops in rows.items())


def test_the_manual_lists_the_kernels_that_the_targets_claim():
    page = (Path(__file__).parents[2] / "docs" / "targets.md").read_text()
    assert f"| --- |\n{kernel_table()}\n\n" in page, f"The table should read:\n{kernel_table()}"
