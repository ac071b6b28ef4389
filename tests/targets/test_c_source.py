import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from quantkit.errors import QuantkitError
from quantkit.execution import MICRO, Program
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from quantkit.ir import GraphBuilder, Model
from quantkit.targets.c_source import c_source_paths, c_sources
from quantkit.targets.vela import compile_for_npu
from tests.execution.models import KEY, X, accumulator, dense, integer_sum, saved

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-trigraphs"]


def _write(path: Path, model: Model, feed, arena: int = 4096) -> dict[Path, str]:
    content = export(model).to_bytes()
    sources = c_sources(path, content, arena, [(feed, LiteRTSession(content).run(KEY, feed))])
    for source, text in sources.items():
        source.write_text(text)
    return sources


def _compile(source: Path, extra: str = "", standard: str = "c11") -> ctypes.CDLL:
    """The source as a library, with `extra` after it to expose the header's macros."""
    library, language = source.with_name("library.so"), standard.rstrip("0123456789")
    command = ["cc", "-shared", "-fPIC", f"-std={standard}", *STRICT, "-x", language, "-"]
    text = f'#include "{source}"\n{extra}'
    subprocess.run([*command, "-o", str(library), "-lm"], input=text, text=True, check=True)
    return ctypes.CDLL(str(library))


def _array(library: ctypes.CDLL, name: str, c_type, size: int) -> np.ndarray:
    return np.ctypeslib.as_array((c_type * size).in_dll(library, name))


def _test_error(library: ctypes.CDLL, output: np.ndarray) -> float:
    library.net_test_error.restype = ctypes.c_float
    return library.net_test_error((ctypes.c_void_p * 1)(output.ctypes.data))


@pytest.mark.parametrize("standard", ["c11", "c++11"])
def test_the_compiled_array_runs_and_gives_the_expected_output(tmp_path, standard):
    model = integer_sum()
    _write(tmp_path / "net.cc", model, {"a": X * 0.5, "b": X * -1.5}, arena=2048)
    macros = """float values[] = {NET_TFLITE_SIZE, NET_ARENA_SIZE, NET_INPUT0_SCALE,
        NET_INPUT0_ZERO_POINT, NET_OUTPUT0_SCALE, NET_OUTPUT0_ZERO_POINT};"""
    library = _compile(tmp_path / "net.cc", macros, standard)
    size, arena, *parameters = _array(library, "values", ctypes.c_float, 6)
    assert arena == 2048
    assert parameters == [np.float32(2 / 127), 5, np.float32(3 / 127), -5]

    array = _array(library, "net_tflite", ctypes.c_uint8, int(size))
    assert array.ctypes.data % 16 == 0
    assert array.tobytes() == export(model).to_bytes()
    (tmp_path / "array.tflite").write_bytes(array.tobytes())
    b, a = (_array(library, f"net_test_input{i}", ctypes.c_int8, 8)[None] for i in range(2))
    with Program(MICRO) as micro:
        micro.load_file(tmp_path / "array.tflite", arena=int(arena))
        y = micro.run(KEY, {"a": a, "b": b})["y"]
    np.testing.assert_allclose(y, -X, atol=0.03)

    held = np.rint(y / parameters[2] + parameters[3]).astype(np.int8)
    assert _test_error(library, held) == 0
    held[0, 3] += 2
    assert _test_error(library, held) == pytest.approx(2 * 3 / 127)


def test_floats_survive_exactly_and_nan_fails_the_check(tmp_path):
    x = np.array([[0, -0.0, 1, 1e-30, -3e8, 1 / 3, 7e-3, 16777216]], np.float32)
    _write(tmp_path / "net.c", dense(), {"x": x})
    library = _compile(tmp_path / "net.c")
    assert _array(library, "net_test_input0", ctypes.c_float, 8).tobytes() == x.tobytes()
    y = _array(library, "net_test_output0", ctypes.c_float, 4).copy()
    assert _test_error(library, y) == 0
    y[0] = np.nan
    assert np.isnan(_test_error(library, y))


def test_names_stay_text(tmp_path):
    name = '"; */ ??/ \\\n#error é\x1b7 $name'
    builder = GraphBuilder()
    model = Model.of(builder.finish(builder.add("ABS", [builder.input(name, ())], ())))
    _write(tmp_path / "2 my-model.v1.cc", model, {name: np.float32(-1)})
    extra = "const char* name = MODEL_2_MY_MODEL_V1_INPUT0_NAME;"
    library = _compile(tmp_path / "2 my-model.v1.cc", extra)
    assert ctypes.c_char_p.in_dll(library, "name").value.decode() == name


def test_the_resolver_lists_only_the_ops_used_and_variables_are_set_up(tmp_path):
    *_, stateless = _write(tmp_path / "net.cc", dense(), {"x": X}).values()
    assert re.findall(r"resolver\.(\w+)\(", stateless) == ["AddFullyConnected"]
    assert "MicroResourceVariables::Create" not in stateless

    _, header, stateful = _write(tmp_path / "net.cc", accumulator("int8"), {"x": X}).values()
    methods = ["AddAdd", "AddAssignVariable", "AddCallOnce", "AddReadVariable", "AddVarHandle"]
    assert re.findall(r"resolver\.(\w+)\(", stateful) == methods
    assert "MicroMutableOpResolver<5>" in stateful
    assert "MicroResourceVariables::Create(allocator, NET_RESOURCE_VARIABLE_COUNT)" in stateful
    assert "#define NET_RESOURCE_VARIABLE_COUNT 1\n" in header


def test_velas_output_needs_only_the_npu_op(tmp_path):
    path, feed = saved(integer_sum(), tmp_path), {"a": X, "b": X}
    npu, outputs = compile_for_npu(path), LiteRTSession(path).run(KEY, feed)
    _, header, setup = c_sources(
        Path("n.cc"), npu.content, npu.arena_bytes, [(feed, outputs)]
    ).values()
    assert re.findall(r"resolver\.(\w+)\(", setup) == ["AddEthosU"]
    assert "estimate" in header


def test_an_op_that_tflite_micro_lacks_is_named(tmp_path):
    builder = GraphBuilder()
    model = Model.of(builder.finish(builder.add("GELU", [builder.input("x", (1, 8))], (1, 8))))
    with pytest.raises(QuantkitError, match="TFLite Micro has no 'GELU'"):
        _write(tmp_path / "net.cc", model, {"x": X})


@pytest.mark.parametrize("name", ["model.h", "model", 'a"b.cc', "a\nb.cc", ""])
def test_a_name_that_cannot_be_a_c_file_is_refused(name):
    with pytest.raises(QuantkitError, match=r"Give a name such as model\.cc"):
        c_source_paths(Path(name))
