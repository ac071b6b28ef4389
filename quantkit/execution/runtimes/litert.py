"""LiteRT in this process."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as fb
from ai_edge_litert.interpreter import Interpreter, InterpreterWithCustomOps

from quantkit.execution.division import Division, division_of
from quantkit.execution.failure import RuntimeFailure
from quantkit.execution.header import read_header
from quantkit.execution.runtimes.custom_ops import load_custom_ops
from quantkit.execution.runtimes.session import Session
from quantkit.execution.runtimes.stderr import captured_stderr
from quantkit.ir import Array


def open_session(path: Path, threads: int, libraries: Sequence[Path], arena: None) -> Session:
    if read_header(path).has_separate_constants:
        # Imported only where it is needed, to start sooner.
        from quantkit.execution.runtimes.compiled import CompiledSession

        return CompiledSession(path, threads)
    return LiteRTSession(path, threads, libraries)


class LiteRTSession(Session):
    """A file whose constants are inline or appended, on LiteRT's Interpreter with XNNPACK."""

    def __init__(
        self, source: Path | bytes, threads: int = 1, custom_op_libraries: Sequence[Path] = ()
    ) -> None:
        self._threads, self._libraries = threads, custom_op_libraries
        super().__init__(source)

    def _load(self) -> None:
        if self.header.has_separate_constants:
            raise RuntimeFailure(
                "Only LiteRT's CompiledModel loads constants from a separate file."
            )
        # Free the old interpreter first: two would hold two copies of the packed weights.
        self._runners: dict[str, Any] = {}
        self._interpreter: Any = None
        self._interpreter = open_interpreter(self.source, self._threads, self._libraries)

    def division(self) -> Division:
        if not self._used:
            # The delegate is applied on the first allocation.
            self._interpreter.allocate_tensors()
        names = {t["index"]: t["name"] for t in self._interpreter.get_tensor_details()}
        # LiteRT has no public way to ask.
        return division_of(self._interpreter._get_ops_details(), names)

    def _invoke(self, signature: str, feed: dict[str, Array]) -> dict[str, Array]:
        if not self.header.declares_signatures:
            return self._invoke_main_graph(signature, feed)
        if signature not in self._runners:
            self._runners[signature] = self._interpreter.get_signature_runner(signature)
        runner = self._runners[signature]
        try:
            return dict(runner(**feed))
        except ValueError as error:
            # The call ran, but the runner cannot return an output that came out empty.
            if "Invalid tensor size" not in str(error):
                raise
        graph = self.header.subgraphs[signature]
        return {name: self._read(d, graph) for name, d in runner.get_output_details().items()}

    def _invoke_main_graph(self, signature: str, feed: dict[str, Array]) -> dict[str, Array]:
        ports, interpreter = self.header.ports(signature), self._interpreter
        for name, value in feed.items():
            interpreter.resize_tensor_input(ports.inputs[name].index, value.shape)
        interpreter.allocate_tensors()
        for name, value in feed.items():
            interpreter.set_tensor(ports.inputs[name].index, value)
        interpreter.invoke()
        details = {detail["index"]: detail for detail in interpreter.get_output_details()}
        return {name: self._read(details[port.index], 0) for name, port in ports.outputs.items()}

    def _read(self, detail: dict[str, Any], graph: int) -> Array:
        if 0 in detail["shape"]:
            return np.zeros(detail["shape"], detail["dtype"])
        return np.asarray(self._interpreter.get_tensor(detail["index"], graph))


def open_interpreter(
    source: Path | bytes, threads: int = 1, custom_op_libraries: Sequence[Path] = (), **options: Any
) -> Any:
    """LiteRT's Interpreter, with the user's custom ops. `options` are its own keywords."""
    _discard_banner()
    if isinstance(source, bytes):
        options["model_content"] = source
    else:
        # As text, LiteRT takes only a name that is valid UTF-8.
        options["model_path"] = os.fsencode(source)
    registerers, delegates = load_custom_ops(custom_op_libraries)
    return InterpreterWithCustomOps(
        registerers, experimental_delegates=delegates, num_threads=threads, **options
    )


@cache
def _discard_banner() -> None:
    """LiteRT announces XNNPACK once in a process. Have it do so for a model of one op, unheard."""
    graph = fb.SubGraphT([fb.TensorT([1]), fb.TensorT([1])], [0], [1], [fb.OperatorT(0, [0], [1])])
    code = fb.OperatorCodeT(fb.BuiltinOperator.ABS, builtinCode=fb.BuiltinOperator.ABS)
    builder = flatbuffers.Builder()
    builder.Finish(fb.ModelT(3, [code], [graph], buffers=[fb.BufferT()]).Pack(builder), b"TFL3")
    captured_stderr(lambda: Interpreter(model_content=bytes(builder.Output())).allocate_tensors())
