"""Run part of a model on LiteRT's own kernels, in a child process where they may crash."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from quantkit.exporter import export
from quantkit.ir import Array, Graph, Model, Signature
from quantkit.runtime import Isolated


class Evaluator:
    def __init__(self, runtime: Isolated) -> None:
        self._runtime = runtime

    def run(self, graph: Graph, fill: int = 0) -> list[Array]:
        """The graph's outputs when every input value is `fill`. Raises RuntimeFailure."""
        inputs, outputs = (
            {str(i): i for i in range(len(s))} for s in (graph.inputs, graph.outputs)
        )
        with tempfile.TemporaryDirectory(prefix="quantkit-") as folder:
            path = Path(folder, "model.tflite")
            export(Model([Signature("part", graph, inputs, outputs)])).write(path)
            self._runtime.load(path)
            feed = {name: np.full_like(x, fill) for name, x in self._runtime.zeros("part").items()}
            results = self._runtime.run("part", feed)
        return [results[name] for name in outputs]


@contextmanager
def evaluator() -> Iterator[Evaluator]:
    """The child starts only if something is run, and most models need nothing."""
    with closing(Isolated()) as runtime:
        yield Evaluator(runtime)
