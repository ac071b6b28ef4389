"""What the importer makes can be quantized all the way."""

import numpy as np
import pytest

import quantkit
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.importer.tflite import read_tflite
from tests.onnx_import.models import build, normal, reference, saved

_WEIGHTED = ("CONV_2D", "FULLY_CONNECTED")


@pytest.mark.parametrize("target", ["cpu", "micro"])
def test_a_convolution_and_an_lstm_run_in_int8(tmp_path, target):
    proto = build(
        """(float[N,3,12] x) => (float[1,N,5] y) {
            c = Conv<pads=[1,1]>(x, k) a = Relu(c) t = Transpose<perm=[2,0,1]>(a)
            all, y = LSTM<hidden_size=5>(t, w, r)
        }""",
        k=normal(4, 3, 3) / 4, w=(1, 20, 4), r=(1, 20, 5),
    )  # fmt: skip
    data = {"x": normal(64, 3, 12)}
    result = quantkit.quantize(saved(proto, tmp_path), data=data, effort="fast", target=target)
    result.save(tmp_path / "int8.tflite")
    layers = [
        node for node in read_tflite(tmp_path / "int8.tflite").nodes() if node.op in _WEIGHTED
    ]
    assert [(node.input(0).dtype, node.input(1).dtype) for node in layers] == [("int8", "int8")] * 3
    session, feeds = (
        LiteRTSession(tmp_path / "int8.tflite"),
        [{"x": normal(1, 3, 12, seed=n)} for n in range(9)],
    )
    expected = np.array([reference(proto, feed)["y"] for feed in feeds])
    found = np.array([session.run("serving_default", feed)["y"] for feed in feeds])
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)
