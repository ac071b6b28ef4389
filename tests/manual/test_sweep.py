"""How the command behind docs/sweep.md judges a case."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from quantkit.exporter import export
from quantkit.ir import GraphBuilder, Model
from tests.formats.graphs import normal

SCORING = runpy.run_path(str(Path(__file__).parents[2] / "calibration" / "sweep" / "scoring.py"))


@pytest.mark.parametrize(
    ("op", "custom_code", "kind", "brief"),
    [
        ("TANH", None, "converts", "dB"),
        ("LOGISTIC", None, "wrong in silence", "dB in float"),
        ("CUSTOM", "FlexQr", "refused", "Qr"),
    ],
)
def test_a_case_is_held_to_the_true_result(tmp_path, op, custom_code, kind, brief):
    b = GraphBuilder()
    y = b.add(op, [b.input("x", (1, 8))], (1, 8), name="y")
    y.producer.custom_code = custom_code
    export(Model.of(b.finish(y))).write(tmp_path / "cpu.tflite")
    np.savez(tmp_path / "calib.npz", x=normal(100, 8))
    np.savez(tmp_path / "test.npz", x=normal(4, 8))
    np.savez(tmp_path / "expected.npz", y=np.tanh(normal(4, 8)))
    with SCORING["workers_reused"]():
        outcome = SCORING["judge"](tmp_path, "cpu")
    assert (outcome.kind, outcome.brief.endswith(brief)) == (kind, True)
