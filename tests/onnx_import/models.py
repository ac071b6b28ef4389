"""Write small ONNX models as text, and hold their conversions to ONNX Runtime."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper

from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from quantkit.importer.layer_names import name_sources
from quantkit.importer.onnx.conversion import convert
from quantkit.importer.onnx.loading import prepare
from quantkit.ir import Model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def build(text, opset=17, **constants) -> onnx.ModelProto:
    """A tuple among the constants is the shape of random weights. Nodes are named as outputs."""
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> main {text}')
    for seed, (name, value) in enumerate(constants.items()):
        array = normal(*value, seed=seed) / 2 if isinstance(value, tuple) else np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    for node in proto.graph.node:
        node.name = f"net/{next(filter(None, node.output))}"
    return proto


def converted(proto, **options) -> Model:
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    return convert(prepare(copy, Path("test.onnx")), **options).model


def saved(proto, folder: Path) -> Path:
    onnx.save(proto, folder / "model.onnx")
    return folder / "model.onnx"


def ops(model: Model) -> Counter:
    return Counter(node.op for node in model.nodes())


def reference(proto, feed) -> dict:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def agrees(proto, *feeds, nhwc=False) -> Model:
    """Convert once, and compare on each feed: a dict, or the shape of the input `x`."""
    name_sources(model := converted(proto, nhwc=nhwc))
    session = LiteRTSession(export(model).to_bytes())
    declared = [dim.dim_value for dim in proto.graph.input[0].type.tensor_type.shape.dim]

    def moved(x):
        return x.transpose(0, 2, 3, 1) if nhwc and x.ndim == 4 else x

    for feed in feeds or [declared]:
        feed = feed if isinstance(feed, dict) else {"x": normal(*feed)}
        found = session.run("serving_default", {name: moved(x) for name, x in feed.items()})
        for name, expected in reference(proto, feed).items():
            tolerance = 2e-5 * max(1, np.abs(expected.astype(float)).max())
            assert (found[name].dtype, found[name].shape) == (expected.dtype, moved(expected).shape)
            np.testing.assert_allclose(found[name], moved(expected), 0, tolerance)
            sizes = model.signatures[0].output_tensors()[name].shape
            assert all(n in (-1, real) for n, real in zip(sizes, found[name].shape, strict=True))
    return model
