"""Plan for the GPU, and measure there."""

import numpy as np

from quantkit.verifier.cpu_ops import ops_on_cpu
from tests.planner.kit import Net, Quantized, noise, quantized


def built(build, *shapes):
    net = Net()
    return net.model(build(net, *(net.input("x", shape) for shape in shapes)))


def for_gpu(model, recipe="fp16", **options):
    return quantized(model, recipe, **{"target": "gpu", "effort": "fast"} | options)


def on_gpu(gpu, result, data=None):
    """The SQNR, which is minus infinity if there is a NaN."""
    gpu.load(result.model)
    with np.errstate(all="ignore"):
        sqnr = Quantized.sqnr(result, data or noise(result.original, 4, seed=2), gpu)
    return sqnr if np.isfinite(sqnr) else -np.inf


def left_to_cpu(gpu, model):
    gpu.load(model)
    return ops_on_cpu(gpu, model)
