"""Run part of a model on LiteRT's own kernels."""

import numpy as np

from quantkit.execution import Program
from quantkit.ir import Array, Graph, Model, Signature


def evaluate(program: Program, graph: Graph, fill: int = 0) -> list[Array]:
    """The graph's outputs when every input value is `fill`. Raises RuntimeFailure."""
    inputs, outputs = ({str(i): i for i in range(len(s))} for s in (graph.inputs, graph.outputs))
    program.load(Model([Signature("part", graph, inputs, outputs)]))
    feed = {name: np.full_like(x, fill) for name, x in program.zeros("part").items()}
    results = program.run("part", feed)
    return [results[name] for name in outputs]
