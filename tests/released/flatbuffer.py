"""Write and read .tflite files with LiteRT's schema alone, so that no converter fuses their ops."""

from collections.abc import Iterator
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

_OPS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
WEIGHT_OPS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "EMBEDDING_LOOKUP")


class Writer:
    """Tensors are given by their names. Arrays among an op's inputs become constants."""

    def __init__(self):
        self._model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()], signatureDefs=[]
        )
        self.begin("main")

    def begin(self, name):
        self._graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[], name=name)
        self._model.subgraphs.append(self._graph)
        self._indices = {}

    def input(self, name, shape, dtype="float32"):
        self._graph.inputs.append(self._tensor(name, shape, dtype))

    def constant(self, name, values):
        self._model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        return self._tensor(name, values.shape, values.dtype.name, len(self._model.buffers) - 1)

    def op(self, op, inputs, name=None, shape=(), options=None, dtype="float32"):
        code = getattr(schema.BuiltinOperator, op)
        operator = schema.OperatorT(opcodeIndex=len(self._model.operatorCodes))
        self._model.operatorCodes.append(
            schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code)
        )
        operator.inputs = [self._operand(x, f"{name}/operand{i}") for i, x in enumerate(inputs)]
        operator.outputs = [self._tensor(name, shape, dtype)] if name else []
        if options:
            kind = type(options).__name__.removesuffix("T")
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
            operator.builtinOptions = options
        self._graph.operators.append(operator)

    def dense(self, name, source, weights, bias=None, rows=1):
        options = schema.FullyConnectedOptionsT()
        self.op("FULLY_CONNECTED", [source, weights, bias], name, (rows, len(weights)), options)

    def signature(self, *outputs):
        """End the current graph, as the model's one signature."""
        graph = self._graph
        graph.outputs = [self._indices[name] for name in outputs]
        inputs, outputs = (
            [schema.TensorMapT(name=graph.tensors[i].name, tensorIndex=i) for i in indices]
            for indices in (graph.inputs, graph.outputs)
        )
        self._model.signatureDefs.append(
            schema.SignatureDefT(inputs=inputs, outputs=outputs, signatureKey="serving_default")
        )

    def save(self, path: Path) -> Path:
        builder = flatbuffers.Builder()
        builder.Finish(self._model.Pack(builder), file_identifier=b"TFL3")
        path.write_bytes(builder.Output())
        return path

    def _operand(self, given, name):
        if given is None:
            return -1
        return self._indices[given] if isinstance(given, str) else self.constant(name, given)

    def _tensor(self, name, shape, dtype, buffer=0):
        kind = getattr(schema.TensorType, dtype.upper())
        self._indices[name] = len(self._graph.tensors)
        self._graph.tensors.append(
            schema.TensorT(shape=list(shape), type=kind, buffer=buffer, name=name, hasRank=True)
        )
        return self._indices[name]


def kernels(content: bytes) -> Iterator[dict]:
    """Each op of a file that has weights or reads a variable, with the types that it runs in."""
    model = schema.ModelT.InitFromPackedBuf(content)
    for graph in model.subgraphs:
        for operator in graph.operators:
            code = model.operatorCodes[operator.opcodeIndex]
            op = _OPS[max(code.builtinCode, code.deprecatedBuiltinCode)]
            if op not in (*WEIGHT_OPS, "READ_VARIABLE"):
                continue
            output = graph.tensors[operator.outputs[0]]
            kernel = {"op": op, "output": _TYPES[output.type]}
            if op in WEIGHT_OPS:
                source, weights = (graph.tensors[index] for index in operator.inputs[:2])
                kernel |= {
                    "input": _TYPES[source.type],
                    "input_scale": next(iter(_scales(source)), None),
                    "weights": f"{_TYPES[weights.type]} {weights.shape.tolist()}",
                    "weight_scales": len(_scales(weights)),
                }
            yield kernel


def _scales(tensor) -> list[float]:
    scales = tensor.quantization and tensor.quantization.scale
    return [] if scales is None else scales.tolist()
