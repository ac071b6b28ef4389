"""The compiled self-test, with an interpreter that hands each call to the host's TFLite Micro."""

import ctypes
import re
import subprocess

import numpy as np
import pytest

import quantkit
from quantkit.exporter import export
from quantkit.importer.tflite import read_tflite
from quantkit.ir import GraphBuilder, Model
from tests.execution.models import accumulator
from tests.front import models

runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")

STAND_IN = """
#pragma once
#include <cstddef>
enum TfLiteStatus { kTfLiteOk };
#define TF_LITE_ENSURE_STATUS(call)
struct TfLiteTensor { struct { void* data; } data; };
extern "C" { char inputs[4][256], outputs[4][256]; void (*invoke)(); }
namespace tflite {
struct Model;
inline const Model* GetModel(const void*) { return nullptr; }
template <int> struct MicroMutableOpResolver {};
struct MicroAllocator { static MicroAllocator* Create(uint8_t*, size_t) { return nullptr; } };
struct MicroResourceVariables {
  static MicroResourceVariables* Create(MicroAllocator*, int) { return nullptr; }
};
struct MicroInterpreter {
  template <typename... Any> MicroInterpreter(Any...) {}
  TfLiteTensor* input(int i) { return new TfLiteTensor{{inputs[i]}}; }
  TfLiteTensor* output(int i) { return new TfLiteTensor{{outputs[i]}}; }
  TfLiteStatus AllocateTensors() { return kTfLiteOk; }
  TfLiteStatus Invoke() { invoke(); return kTfLiteOk; }
};
}
"""
MAIN = """
#include "net_interpreter.h"
extern "C" float steps_off() {
  tflite::MicroInterpreter interpreter;
  return net_self_test(interpreter) / NET_OUTPUT0_SCALE;
}
"""


def board(folder, model, data, **options):
    """The file, and what gives the self-test's error in steps for any file in its place."""
    source = models.write(model, folder / "float.tflite")
    result = quantkit.quantize(source, data, target="micro", io="int8", effort="fast", **options)
    result.save(folder / "net.tflite", c_source=folder / "net.cc")
    (folder / "stand_in.h").write_text(STAND_IN)
    for name in re.findall(r'"(tensorflow/.*)"', (folder / "net_interpreter.h").read_text()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('#include "stand_in.h"\n')
    (folder / "main.cc").write_text(MAIN)
    command = "c++ -std=c++17 -Wall -Werror -shared -fPIC -I. main.cc net.cc -o board.so"
    subprocess.run(command.split(), cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "board.so"))
    library.steps_off.restype = ctypes.c_float
    inputs, outputs = (
        np.ctypeslib.as_array((ctypes.c_int8 * 256 * 4).in_dll(library, name))
        for name in ("inputs", "outputs")
    )
    graph = model.graphs[0]

    def steps_off(content, forgets=False):
        micro = runtime.Interpreter.from_bytes(content, None, 1 << 16)

        @ctypes.CFUNCTYPE(None)
        def invoke():
            now = runtime.Interpreter.from_bytes(content, None, 1 << 16) if forgets else micro
            for i, tensor in enumerate(graph.inputs):
                now.set_input(inputs[i : i + 1, : tensor.shape[1]], i)
            now.invoke()
            for i, tensor in enumerate(graph.outputs):
                outputs[i, : tensor.shape[1]] = now.get_output(i)

        ctypes.c_void_p.in_dll(library, "invoke").value = ctypes.cast(invoke, ctypes.c_void_p).value
        return library.steps_off()

    return result.to_bytes(), steps_off


def damaged(content, layer, seed):
    model, rng = read_tflite(content), np.random.default_rng(seed)
    weights = [node for node in model.nodes() if node.op == "FULLY_CONNECTED"][layer].input(1)
    noise = rng.integers(-127, 128, weights.shape, np.int8)
    weights.data = np.where(rng.random(weights.shape) < 0.03, noise, weights.data)
    return export(model).to_bytes()


def test_damage_shows_though_every_sample_saturates_the_output(tmp_path):
    centres, b = models.samples(8), GraphBuilder()
    x = b.input("x", (1, 32))
    x = b.add("FULLY_CONNECTED", [x, np.eye(32, dtype=np.float32), None], (1, 32))
    x = b.add("FULLY_CONNECTED", [x, 3 * centres, None], (1, 8))
    model = Model.of(b.finish(b.add("SOFTMAX", [x], (1, 8), name="y", beta=1.0)))
    data = np.tile(centres, (10, 1)) + 0.05 * models.samples(80, seed=1)
    content, steps_off = board(tmp_path, model, data)
    assert steps_off(content) == 0
    errors = [steps_off(damaged(content, layer, seed)) for layer in (0, 1) for seed in range(8)]
    assert min(errors) > 1.5


def test_a_board_that_loses_a_variable_fails(tmp_path):
    content, steps_off = board(tmp_path, accumulator(), models.samples(60, 8))
    assert steps_off(content) == 0
    assert steps_off(content, forgets=True) > 1.5


def test_the_weights_that_read_a_fed_back_state_are_tested(tmp_path):
    data, pairs = {"frame": models.samples(60, 8)}, {"next_state": "state"}
    content, steps_off = board(tmp_path, models.recurrent(), data, state_pairs=pairs)
    assert steps_off(content) == 0
    assert steps_off(damaged(content, layer=1, seed=0)) > 1.5


def test_the_samples_file_may_be_gone_by_then(tmp_path):
    source, data = models.write(models.classifier(), tmp_path / "f.tflite"), tmp_path / "x.npy"
    np.save(data, models.samples(40))
    result = quantkit.quantize(source, data, target="micro", effort="fast")
    data.unlink()
    assert len(result.save(tmp_path / "net.tflite", c_source=tmp_path / "net.cc")) == 4
