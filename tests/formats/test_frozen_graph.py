"""Frozen GraphDefs."""

import numpy as np
import pytest

from quantkit.errors import QuantkitError
from quantkit.importer import load_model
from tests.formats.graphs import normal, run

pytestmark = pytest.mark.usefixtures("in_process")


def frozen(tf, path, build):
    with tf.Graph().as_default() as graph:
        build(tf.compat.v1.placeholder(tf.float32, [None, 8], "net/x"))
    content = graph.as_graph_def()
    path.write_bytes(
        str(content).encode() if path.suffix == ".pbtxt" else content.SerializeToString()
    )
    return path


@pytest.mark.parametrize("name", ["model.pb", "model.pbtxt"])
def test_inputs_and_outputs_are_found(tf, tmp_path, name):
    def build(x):
        v1 = tf.compat.v1
        v1.placeholder(tf.float32, [None], "labels")
        gain = v1.placeholder_with_default(2.0, [], "gain")
        h = x @ normal(8, 4) * gain + v1.placeholder(tf.float32, None, "shift")
        tf.nn.relu(h, "y")
        tf.math.top_k(h, 2, name="best")
        tf.constant(1.0) + 1

    model = load_model(frozen(tf, tmp_path / name, build), input_shapes={"shift": [4]})
    assert model.signatures[0].input_tensors()["net/x"].shape == (-1, 8)
    found = run(model, **{"net/x": normal(3, 8), "shift": normal(4)})
    h = normal(3, 8) @ normal(8, 4) * 2 + normal(4)
    assert sorted(found) == ["best", "best_1", "y"]
    np.testing.assert_allclose(found["y"], np.maximum(h, 0), atol=1e-5)
    np.testing.assert_array_equal(found["best_1"], np.argsort(-h)[:, :2])


def test_refusals(tf, tmp_path):
    calls = []
    builds = {
        "'PyFunc'": lambda x: x + tf.compat.v1.py_func(lambda: calls.append(1), [], tf.float32),
        "'ReadFile'": lambda x: x + tf.strings.to_number(tf.io.read_file(str(tmp_path / "absent"))),
        "not frozen: it reads the variable 'w'": lambda x: x * tf.Variable(2.0, name="w"),
        "no result that depends on a placeholder": lambda x: tf.constant(1.0) + 1,
    }
    for message, build in builds.items():
        with pytest.raises(QuantkitError, match=message):
            load_model(frozen(tf, tmp_path / "model.pb", build))
    assert calls == []
    whole = frozen(tf, tmp_path / "model.pb", tf.nn.relu).read_bytes()
    for content, message in [
        (whole[:40], "truncated"),
        (whole.replace(b"net/x", b"other", 1), "net/x"),
    ]:
        (tmp_path / "model.pb").write_bytes(content)
        with pytest.raises(QuantkitError, match=f"model.pb.*{message}"):
            load_model(tmp_path / "model.pb")
