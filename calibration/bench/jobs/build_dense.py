"""Build dense layers and their samples: build_dense.py SHAPE SAMPLES OUT.tflite SAMPLES.npz

SHAPE is `deep:N`, for N residual layers that each follow a norm, or `wide:N`, for one of N inputs.
"""

import sys
from pathlib import Path

import numpy as np

from quantkit.exporter import export
from quantkit.ir import GraphBuilder, Model

(kind, size), count, output, samples = sys.argv[1].split(":"), int(sys.argv[2]), *sys.argv[3:]
random, builder = np.random.default_rng(0), GraphBuilder()


def dense(x, units):
    weights = random.standard_normal((units, x.shape[-1]), np.float32) / x.shape[-1] ** 0.5
    return builder.add("FULLY_CONNECTED", [x, weights, None], (1, units))


width = 64 if kind == "deep" else int(size)
x = builder.input("x", (1, width))
for _ in range(int(size) if kind == "deep" else 0):
    # A few channels are far larger than the rest, as in a transformer.
    gains = np.where(random.random(width) < 0.05, 30, 1).astype(np.float32)
    normed = builder.add("MUL", [builder.add("L2_NORMALIZATION", [x], x.shape), gains], x.shape)
    x = builder.add("ADD", [x, builder.add("TANH", [dense(normed, width)], x.shape)], x.shape)
export(Model.of(builder.finish(dense(x, 10)))).write(Path(output))
np.savez(samples, x=random.standard_normal((count, width), np.float32))
