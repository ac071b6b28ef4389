"""Build dense layers, and one call of them: build_large.py LAYERS WIDTH OUT.tflite CALL.npz"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from quantkit.exporter import export
from quantkit.ir import GraphBuilder, Model

depth, width, output, call = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4]
random = np.random.default_rng(0)
builder = GraphBuilder()
x = builder.input("x", (1, width))
value = first = random.standard_normal((1, width), np.float32)
with tempfile.TemporaryFile(dir=output.parent) as backing:
    for number, weights in enumerate(
        np.memmap(backing, np.float32, "w+", shape=(depth, width, width))
    ):
        # A variance of 1 / width keeps the activations near 1 at any depth.
        weights[:] = (random.random(weights.shape, np.float32) - 0.5) * (12 / width) ** 0.5
        x = builder.add("FULLY_CONNECTED", [x, weights, None], x.shape, name=f"dense{number}")
        value = value @ weights.T
    export(Model.of(builder.finish(x)), "appended").write(output)
np.savez(call, x=first, y=value)
