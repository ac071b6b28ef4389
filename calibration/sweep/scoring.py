"""Quantize one lowered case, and judge the file against what TensorFlow itself computed."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import quantkit
from quantkit.execution import LITERT, MICRO, Program, Runtime, program
from quantkit.execution.worker import Worker
from quantkit.passes.respelling import JUMPS

CONVERTS, WARNED, REFUSED, WRONG = "converts", "warned", "refused", "wrong in silence"
OPTIONS: dict[str, dict[str, Any]] = {"cpu": {}, "micro": {"target": "micro", "integer_only": True}}
_GOOD_DB, _FAITHFUL_DB, _EXACT_DB = 20.0, 60.0, 150.0
_GOOD_AGREEMENT = 0.95


@dataclass(frozen=True)
class Outcome:
    kind: str
    # A few words for the table, and the whole of a refusal.
    brief: str
    message: str = ""


def judge(folder: Path, target: str) -> Outcome:
    lowered, written = folder / f"{target}.tflite", folder / f"{target}.quantized"
    if not lowered.exists():
        return _refusal((folder / f"{target}.refused").read_text())
    try:
        result = quantkit.quantize(lowered, folder / "calib.npz", effort="fast", **OPTIONS[target])
    except quantkit.QuantkitError as error:
        return _refusal(str(error))
    result.save(written)
    # The verdict compares with the lowered model, so it is blind to a fault in the lowering.
    exact, figure = _compare(folder, lowered, LITERT, _FAITHFUL_DB, 1.0)
    if not exact:
        return Outcome(WRONG, f"{figure} in float")
    runtime = MICRO if target == "micro" else LITERT
    good, figure = _compare(folder, written, runtime, _GOOD_DB, _GOOD_AGREEMENT)
    if good:
        return Outcome(CONVERTS, figure)
    verdict = result.report.verdict
    if verdict in ("fair", "poor", "ruined"):
        return Outcome(WARNED, f"{figure}, {verdict}")
    if any(JUMPS in note for note in result.report.notes):
        return Outcome(WARNED, f"{figure}, {verdict}, with a note on its jumps")
    return Outcome(WRONG, f"{figure}, {verdict}")


def _refusal(message: str) -> Outcome:
    """With the ops or layers that it names. TFLite's are in capitals, and outside quotes."""
    names = re.findall(r"(?:'|has a )(\w+)(?:' \(in | layer)", message)
    names = names or re.findall(r"\b(?!TFLM)[A-Z][A-Z_\d]{2,}\b", re.sub(r" '[^']*'", "", message))
    return Outcome(REFUSED, ", ".join(dict.fromkeys(names)) or "no op is named", message)


def _compare(
    folder: Path, file: Path, runtime: Runtime, least_db: float, least_agreement: float
) -> tuple[bool, str]:
    """Whether the worst output is close enough, and its SQNR or its share of equal integers."""
    test, expected = (dict(np.load(folder / f"{name}.npz")) for name in ("test", "expected"))
    with Program(runtime) as running:
        running.load_file(file)
        results = [
            running.run("serving_default", {n: x[None] for n, x in zip(test, xs, strict=True)})
            for xs in zip(*test.values(), strict=True)
        ]
    margins = []
    for name, true in expected.items():
        found = np.concatenate([outputs[name] for outputs in results])
        if found.shape != true.shape:
            return False, f"shape {list(found.shape)}"
        if true.dtype.kind == "f":
            sqnr = _sqnr_db(true.astype(np.float64), found)
            margins.append((sqnr - least_db, "exact" if sqnr >= _EXACT_DB else f"{sqnr:.0f} dB"))
        else:
            share = float(np.mean(found == true))
            margins.append(
                (share - least_agreement, "exact" if share == 1 else f"{share:.0%} equal")
            )
    margin, figure = min(margins)
    return margin >= 0, figure


def _sqnr_db(true: np.ndarray, found: np.ndarray) -> float:
    ratio = np.sum((true - found) ** 2) / np.sum(true**2)
    return -math.inf if not np.isfinite(ratio) else -10 * math.log10(max(ratio, 1e-30))


@contextmanager
def workers_reused() -> Iterator[None]:
    """For models this small, starting the runtime's processes would take most of the time."""
    idle: list[Worker] = []

    class Reused(Worker):
        def __init__(self) -> None:
            super().__init__()
            self.end, self.stop, self.sound = self.stop, self.release, True

        def call(self, *arguments: Any) -> Any:
            self.sound = False
            outcome, value = super().call(*arguments)
            self.sound = outcome == "result"
            return outcome, value

        def release(self) -> None:
            idle.append(self) if self.sound else self.end()

    with (
        mock.patch.object(program, "Worker", lambda: idle.pop() if idle else Reused()),
        # The search for the smallest arena ends a process with each size that fails.
        mock.patch.object(Program, "arena_bytes", return_value=None),
    ):
        yield
