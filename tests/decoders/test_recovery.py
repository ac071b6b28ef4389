"""A float .tflite gives back the decoder that it was made from, or says why it cannot."""

from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest

from quantkit import QuantkitError
from quantkit.decoders.checkpoint import read_checkpoint
from quantkit.decoders.decoder import HEAD, TABLE, Slot
from quantkit.decoders.forward import head_matrix, hidden_states
from quantkit.decoders.graph import build_model
from quantkit.decoders.recovery import has_decoder_signatures, recover_decoder
from quantkit.exporter import export
from quantkit.ir import Graph, Node, Quantization, Tensor
from tests.decoders.checkpoints import FAMILIES, write_checkpoint
from tests.decoders.driving import decibels
from tests.decoders.reference import reference_logits

CONTEXT = 48
# As a FlexBuffer.
EMPTY_MAP = np.uint8([0, 0, 1, 0, 0, 0x24, 1])


def model_of(folder, family="llama", context=CONTEXT, stored=None, **config):
    decoder = read_checkpoint(write_checkpoint(folder, family, **config))
    weights = {slot: Tensor.constant(str(slot), decoder.read(slot)) for slot in decoder.shapes}
    return decoder, build_model(decoder.architecture, weights | (stored or {}), context)


def written(model, folder):
    export(model).write(folder / "model.tflite")
    return folder / "model.tflite"


def nodes(model, op, key="decode"):
    return [node for node in model.signature(key).graph.nodes if node.op == op]


def follow_with(node, op, *constants):
    (result,) = node.outputs
    node.outputs = [replace(result, name=f"{result.name}/before")]
    operands = [Tensor.constant(f"{result.name}/by", np.float32(x)) for x in constants]
    node.graph.insert_after(node, [Node(op, [*node.outputs, *operands], [result])])


def assert_computes_the_checkpoint(found, folder):
    tokens = np.random.default_rng(1).integers(0, found.vocabulary, CONTEXT)
    logits = hidden_states(found, [tokens])[0] @ head_matrix(found).T
    assert decibels(logits, reference_logits(folder, tokens)) > 90


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_comes_back(tmp_path, family):
    biases = {"attention_bias": True, "mlp_bias": True} if family == "llama" else {}
    decoder, model = model_of(tmp_path, family, **biases)
    path = written(model, tmp_path)
    assert has_decoder_signatures(path)
    found = recover_decoder(path)
    assert found.shapes == decoder.shapes
    assert (HEAD in found.shapes) == (family == "mistral")
    for slot in (slot for slot in found.shapes if not slot.role.endswith("norm")):
        np.testing.assert_array_equal(found.read(slot), decoder.read(slot), strict=True)
    windows = [[block.window for block in d.architecture.blocks] for d in (found, decoder)]
    assert windows[0] == windows[1]
    assert found.architecture.max_context == CONTEXT
    assert_computes_the_checkpoint(found, tmp_path)


def fuse_siblings(model):
    """One matrix, with the last one's rows first, and a slice for each."""
    graph = model.signature("decode").graph
    for x, group in groupby(nodes(model, "FULLY_CONNECTED"), lambda node: node.input(0)):
        group = list(group)[::-1]
        matrix = np.concatenate([node.input(1).data for node in group])
        fused = Tensor(f"{x.name}/fused", "float32", (1, 1, len(matrix)))
        operands = [x, Tensor.constant(f"{x.name}/matrix", matrix), None]
        graph.insert_before(
            group[-1], [Node("FULLY_CONNECTED", operands, [fused], group[0].options)]
        )
        start = 0
        for node in group:
            box = (0, 0, start), node.outputs[0].shape
            box = [Tensor.constant(f"{node.name}/{n}", np.int32(x)) for n, x in enumerate(box)]
            graph.replace_node(node, [Node("SLICE", [fused, *box], node.outputs)])
            start += node.outputs[0].shape[-1]


def wrap_in_composites(model):
    for node in nodes(model, "RSQRT") + nodes(model, "SOFTMAX"):
        body = Graph.excerpt(node.operands, node.outputs, [node])
        options = {"name": "test.wrapped", "composite_attributes": EMPTY_MAP}
        composite = Node("STABLEHLO_COMPOSITE", node.inputs, node.outputs, options, [body])
        node.graph.replace_node(node, [composite])


def scale_the_scores_too(model):
    for scores in nodes(model, "BATCH_MATMUL")[::2]:
        follow_with(min(scores.operands, key=lambda x: np.prod(x.shape)).producer, "MUL", 4)
        follow_with(scores, "MUL", 0.25)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_other_spellings(tmp_path, family):
    decoder, model = model_of(tmp_path, family)
    for respell in (fuse_siblings, scale_the_scores_too, wrap_in_composites):
        respell(model)
    found = recover_decoder(written(model, tmp_path))
    assert found.shapes == decoder.shapes
    assert_computes_the_checkpoint(found, tmp_path)


def test_a_window_as_long_as_the_cache_is_none(tmp_path):
    _, model = model_of(tmp_path, "mistral", context=8)
    blocks = recover_decoder(written(model, tmp_path)).architecture.blocks
    assert [block.window for block in blocks] == [None, None]


@pytest.mark.parametrize(
    ("op", "index", "key", "addition", "said"),
    [
        ("BATCH_MATMUL", 2, "decode", ["TANH"], "matches its logits only"),
        ("FULLY_CONNECTED", 3, "decode", ["MUL", 1.01], "matches its logits only"),
        ("FULLY_CONNECTED", 1, "prefill_12", ["MUL", 1.01], "matches its logits only"),
        ("LOGISTIC", 1, "decode", ["SQRT"], "MLP of block 1 is not gated"),
        ("FULLY_CONNECTED", 0, "decode", ["MUL", 0], "is the key projection"),
    ],
)
def test_what_it_computes_besides_is_refused(tmp_path, op, index, key, addition, said):
    _, model = model_of(tmp_path)
    follow_with(nodes(model, op, key)[index], *addition)
    with pytest.raises(QuantkitError, match=rf"model.tflite .*{said}.* --state 'kv_cache_\*="):
        recover_decoder(written(model, tmp_path))


def test_other_refusals(tmp_path):
    def refusal(model):
        with pytest.raises(QuantkitError) as error:
            recover_decoder(written(model, tmp_path))
        return str(error.value)

    def storing(slot, data, **fields):
        tensor = replace(Tensor.constant("weight", data), **fields)
        return model_of(tmp_path, "mistral", stored={slot: tensor})[1]

    ones, table = np.ones((64, 64), np.int8), np.ones((288, 64), np.float32)
    table[-1] = np.nan
    scales = Quantization.per_tensor(0.1)
    assert "already quantized" in refusal(storing(Slot(0, "out"), ones, quantization=scales))
    assert "a gated MLP" in refusal(storing(Slot(0, "mlp_mixer"), np.eye(64, dtype=np.float32)))
    assert "NaN" in refusal(storing(TABLE, table))

    _, model = model_of(tmp_path)
    decode = model.signature("decode")
    decode.inputs["embeddings"] = decode.inputs.pop("tokens")
    assert "'decode' takes ['embeddings'" in refusal(model)

    _, model = model_of(tmp_path)
    follow_with(nodes(model, "SOFTMAX")[0].input(0).producer, "TANH")
    assert "mask hides nothing" in refusal(model)


def test_other_files_are_not_taken_for_decoders(tmp_path):
    _, model = model_of(tmp_path)
    content = written(model, tmp_path).read_bytes()
    for name, data in {"empty": b"", "cut": content[:40], "text": b"not a model"}.items():
        (tmp_path / name).write_bytes(data)
        assert not has_decoder_signatures(tmp_path / name)
    assert not has_decoder_signatures(tmp_path)
    assert not has_decoder_signatures(tmp_path / "missing")
    model.signatures = [model.signature("decode")]
    assert not has_decoder_signatures(written(model, tmp_path))
