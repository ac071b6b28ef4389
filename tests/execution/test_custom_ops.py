import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest

from quantkit.errors import QuantkitError
from quantkit.execution import Program, RuntimeFailure
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.ir import GraphBuilder, Model
from quantkit.ir.running import run_with
from tests.execution.models import KEY, WEIGHTS, X, dense, saved


def _library(folder: Path, source: str, language: str = "c") -> Path:
    path = folder / "libops.so"
    command = ["cc", "-shared", "-fPIC", "-x", language, "-", "-o", str(path)]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@pytest.fixture(scope="module")
def square_library(tmp_path_factory):
    source = Path(__file__).with_name("square_op.c").read_text()
    return _library(tmp_path_factory.mktemp("library"), source)


def _dense_of_square() -> Model:
    builder = GraphBuilder()
    squared = builder.add("CUSTOM", [builder.input("x", (1, 8))], (1, 8), name="squared")
    builder.graph.nodes[0].custom_code = "Square"
    y = builder.add("FULLY_CONNECTED", [squared, WEIGHTS, None], (1, 4), name="y")
    return Model.of(builder.finish(y))


def test_a_delegate_plug_in_runs_a_custom_op(square_library, tmp_path, monkeypatch):
    path = saved(_dense_of_square(), tmp_path)
    monkeypatch.chdir(square_library.parent)
    libraries = [Path(square_library.name)]
    with Program() as child:
        child.load_file(path, run_with(_dense_of_square(), {}, libraries))
        for session in child, LiteRTSession(path, custom_op_libraries=libraries):
            for _ in range(2):
                y = session.run(KEY, {"x": X})["y"]
                np.testing.assert_allclose(y, X**2 @ WEIGHTS.T, atol=1e-6)
                session.reset()


def test_without_the_library_the_op_and_the_option_are_named(tmp_path):
    with Program() as session, pytest.raises(RuntimeFailure, match=r"Square.*--custom-op-library"):
        session.load_file(saved(_dense_of_square(), tmp_path))
        session.run(KEY, {"x": X})


@pytest.mark.parametrize("linkage", ["", 'extern "C"'])
def test_a_registerer_is_given_the_resolver(tmp_path, linkage):
    source = f"""
    namespace tflite {{ class MutableOpResolver; }}
    void* given;
    {linkage} void RegisterSelectedOps(tflite::MutableOpResolver* resolver) {{ given = resolver; }}
    """
    library = _library(tmp_path, source, "c++")
    LiteRTSession(saved(dense(), tmp_path), custom_op_libraries=[library])
    assert ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "given").value


@pytest.mark.parametrize(
    "source, message",
    [
        (None, "Cannot load the custom-op library"),
        ("int unrelated;", "exports neither RegisterSelectedOps nor"),
        ("void* tflite_plugin_create_delegate(void) { return 0; }", "exports neither"),
        (
            "void* tflite_plugin_create_delegate(void) { return 0; }"
            "void tflite_plugin_destroy_delegate(void) {}",
            "did not start",
        ),
    ],
)
def test_a_library_that_is_no_use_is_named(tmp_path, source, message):
    library = _library(tmp_path, source) if source else tmp_path / "libops.so"
    with pytest.raises(QuantkitError, match=message) as caught:
        LiteRTSession(saved(dense(), tmp_path), custom_op_libraries=[library])
    assert "libops.so" in str(caught.value)
