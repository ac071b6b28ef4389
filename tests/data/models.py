"""Models that have only an interface, for data to be matched against."""

import numpy as np

from quantkit.ir import GraphBuilder, Model, Signature


def taking(dtype="float32", **shapes):
    """A model that returns its inputs."""
    builder = GraphBuilder()
    inputs = [builder.input(name, shape, dtype) for name, shape in shapes.items()]
    outputs = [builder.add("NEG", [x], x.shape, dtype, f"{x.name}_out") for x in inputs]
    return Model.of(builder.finish(*outputs))


def with_signatures(**models):
    signatures = [(key, model.signatures[0]) for key, model in models.items()]
    return Model([Signature(key, s.graph, s.inputs, s.outputs) for key, s in signatures])


def with_state(shape):
    """A model with the input "x", and the state pairs that make it stateful."""
    return taking(x=shape, state=(1, 2)), {"state_out": "state"}


def values(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def fed(dataset, name="x"):
    return np.concatenate([sample.feed[name] for sample in dataset])


def labels(dataset):
    return [sample.label for sample in dataset]
