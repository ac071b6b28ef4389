"""Export a scikit-learn network, so that walkthroughs can have an ONNX model without PyTorch."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler


def export(network: MLPClassifier, path: str, scaler: StandardScaler | None = None) -> None:
    """`features` to `probabilities`, through `standardize` if scaled, `dense1`, `relu1`, ..."""
    nodes, constants = [], []

    def add(op: str, name: str, **operands: np.ndarray) -> None:
        names = [f"{name}.{role}" for role in operands]
        arrays = [value.astype(np.float32) for value in operands.values()]
        constants.extend(map(numpy_helper.from_array, arrays, names))
        source = nodes[-1].output[0] if nodes else "features"
        nodes.append(helper.make_node(op, [source, *names], [name], name))

    if scaler:
        add("Sub", "center", mean=scaler.mean_)
        add("Div", "standardize", scale=scaler.scale_)
    for n, (weight, bias) in enumerate(zip(network.coefs_, network.intercepts_, strict=True), 1):
        add("Gemm", f"dense{n}", weight=weight, bias=bias)
        if n < len(network.coefs_):
            add("Relu", f"relu{n}")
    add("Softmax" if network.n_outputs_ > 1 else "Sigmoid", "probabilities")

    features, probabilities = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])
        for name, width in (
            ("features", network.n_features_in_),
            ("probabilities", network.n_outputs_),
        )
    )
    graph = helper.make_graph(nodes, "network", [features], [probabilities], constants)
    opset = helper.make_opsetid("", 17)
    onnx.save(helper.make_model(graph, opset_imports=[opset], ir_version=8), path)
