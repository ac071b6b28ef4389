"""Build graphs whose values are known, and hold a fused model to the original on LiteRT."""

import numpy as np

from quantkit.calibrator.fingerprint import fingerprint
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from quantkit.importer.layer_names import name_sources
from quantkit.ir import GraphBuilder, Model, Tensor
from quantkit.passes import FUSIONS, fuse, prune
from tests.formats.graphs import ints, normal


class Builder(GraphBuilder):
    """Works out the shapes. Python numbers become float constants."""

    def op(self, op, *operands, act="NONE", name=None):
        operands = [x if isinstance(x, Tensor) else np.asarray(x, np.float32) for x in operands]
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        options = {} if act == "NONE" else {"fused_activation_function": act}
        return self.add(op, operands, shape, name=name, **options)

    def reduce(self, op, x, *axes, keep=True):
        shape = np.zeros(x.shape).sum(tuple({a % len(x.shape) for a in axes}), keepdims=keep).shape
        return self.add(op, [x, ints(*axes)], shape, **({"keep_dims": True} if keep else {}))

    def reshape(self, x, *shape, name=None):
        return self.add("RESHAPE", [x, ints(*shape)], shape, x.dtype, name)

    def transpose(self, x, *order):
        return self.add("TRANSPOSE", [x, ints(*order)], [x.shape[axis] for axis in order])

    def dense(self, x, weights, bias=None, act="NONE", name=None):
        options = {"keep_num_dims": True, "fused_activation_function": act}
        shape = (*x.shape[:-1], len(weights))
        return self.add("FULLY_CONNECTED", [x, weights, bias], shape, name=name, **options)

    def model(self, *outputs):
        return Model.of(self.finish(*outputs))


def ops(model):
    return [n.op if n.activation == "NONE" else f"{n.op}+{n.activation}" for n in model.nodes()]


def feeds(model):
    return {
        s.key: {name: normal(*t.shape).astype(t.dtype) for name, t in s.input_tensors().items()}
        for s in model.signatures
    }


def fused(original, pinned=(), feed=None):
    """A fused copy, checked for all that `fuse` promises. `pinned` holds names of nodes."""
    prune(original)
    name_sources(original)
    model, again = original.copy(), original.copy()
    applied = fuse(model, FUSIONS, [n for n in model.nodes() if n.name in pinned])
    chosen = [fusion for fusion in FUSIONS if fusion.name in applied]
    assert fuse(again, chosen, [n for n in again.nodes() if n.name in pinned]) == applied
    assert fingerprint(again) == fingerprint(model)
    assert (fingerprint(model) != fingerprint(original)) == bool(applied)

    before, after = ({node.name: node for node in m.nodes()} for m in (original, model))
    assert after.keys() <= before.keys() or any(fusion.adds_tensors for fusion in chosen)
    assert _answers_to(original) <= _answers_to(model)
    assert [_outline(after[name]) for name in pinned] == [_outline(before[n]) for n in pinned]
    assert _output_names(model) == _output_names(original)

    sessions = [LiteRTSession(export(m).to_bytes()) for m in (original, model)]
    for key, inputs in (feed or feeds(original)).items():
        expected, found = (session.run(key, inputs) for session in sessions)
        for name, value in expected.items():
            assert found[name].shape == value.shape and np.isfinite(value).all()
            np.testing.assert_allclose(found[name], value, 0, 2e-4 * max(1, np.abs(value).max()))
    return model


def _answers_to(model):
    return {name for node in model.nodes() for name in (node.name, *node.sources)}


def _outline(node):
    return node.op, node.options, [tensor.name for tensor in node.tensors]


def _output_names(model):
    return [[tensor.name for tensor in graph.outputs] for graph in model.graphs]
