import ctypes
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from quantkit.errors import QuantkitError
from tests.calibrator.models import ROW, branch, f32, model_of, statistics, times

ROOT = Path(__file__).parents[2]


def library(folder, effect):
    """The squaring custom op, which also runs the C statement `effect` on its input `x`."""
    source = (ROOT / "tests/execution/square_op.c").read_text()
    loop = "for (size_t i = 0; i < x->bytes"
    assert loop in source
    source = "float history[64]; int calls;\n" + source.replace(loop, f"{effect}; {loop}")
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", str(folder / "libops.so")]
    subprocess.run(command, input=source, text=True, check=True)
    return folder / "libops.so"


@pytest.fixture
def logging_library(tmp_path):
    return library(tmp_path, "history[calls++] = x->data[0]")


@pytest.fixture
def crashing_library(tmp_path):
    return library(tmp_path, "_Exit(70)")


def history(path):
    loaded = ctypes.CDLL(str(path))
    return (ctypes.c_float * 64).in_dll(loaded, "history")[
        : ctypes.c_int.in_dll(loaded, "calls").value
    ]


def square(b, x):
    y = b.add("CUSTOM", [x], ROW, name="squared")
    b.graph.nodes[-1].custom_code = "Square"
    return y


def test_custom_ops_run_once_each_and_in_order(logging_library):
    def build(b, x):
        square(b, times(3, "tripled")(b, x))
        return square(b, x)

    data = f32([[1] * 4, [2] * 4])
    stats = statistics(model_of(build), data, custom_op_libraries=[str(logging_library)])
    assert (stats["squared"].min, stats["squared"].max) == (9, 36)
    assert history(logging_library) == [3, 1, 6, 2]


def test_a_custom_op_in_an_untaken_arm_is_never_run(logging_library):
    model = model_of(lambda b, x: branch(b, x, 1e6, square, times(1, "usual")))
    stats = statistics(model, np.ones((2, 4)), custom_op_libraries=[logging_library])
    assert history(logging_library) == []
    assert set(stats) == {"x", "if/sum", "if/else/x", "usual"}
    assert "custom op" in stats.warnings[0]


def test_a_missing_custom_op_is_named():
    with pytest.raises(QuantkitError, match=r"'Square'.*--custom-op-library"):
        statistics(model_of(square), np.ones((1, 4)))


def test_a_crash_in_this_process_leaves_a_message_and_success_leaves_none(crashing_library):
    script = f"""
import sys
from tests.calibrator.test_custom_ops import *
statistics(model_of(times(2, "y")), np.ones((1, 4)))
print("so far so good", file=sys.stderr, flush=True)
statistics(model_of(square), np.ones((1, 4)), custom_op_libraries=[{str(crashing_library)!r}])
"""
    ended = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 70
    assert ended.stderr.startswith("so far so good\nquantkit was ended while LiteRT")


def test_a_crash_on_workers_is_an_error(crashing_library):
    with pytest.raises(QuantkitError, match="samples 0 to 0 died"):
        options = {"custom_op_libraries": [crashing_library], "workers": 1}
        statistics(model_of(square), np.ones((1, 4)), **options)
