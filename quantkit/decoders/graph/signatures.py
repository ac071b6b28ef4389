"""The prefill and decode graphs. Both compute what `Slot` describes."""

from collections.abc import Mapping

import numpy as np

from quantkit.decoders.decoder import HEAD, TABLE, Architecture, GateActivation, Slot
from quantkit.decoders.graph.attention import AttentionWriter
from quantkit.decoders.graph.layers import LayerWriter
from quantkit.ir import Model, Names, Signature, Tensor

DECODE_KEY = "decode"
_LONGEST_PREFILL = 128


def _prefill_length(context: int) -> int:
    """LiteRT-LM refuses a prompt unless the cache has room for a whole prefill after its start."""
    return min(max(context // 4, 2), _LONGEST_PREFILL)


def build_model(architecture: Architecture, weights: Mapping[Slot, Tensor], context: int) -> Model:
    """Each weight is a finished constant: float32, float16, or integers with their scales."""
    names, length = Names(), _prefill_length(context)
    decode, prefill = (
        _signature(LayerWriter(key, names, weights, architecture.epsilon), architecture, n, context)
        for key, n in ((DECODE_KEY, 1), (f"prefill_{length}", length))
    )
    return Model([prefill, decode], state_pairs={name: name for name in prefill.outputs})


def _signature(layers: LayerWriter, model: Architecture, length: int, context: int) -> Signature:
    builder, is_prefill = layers.builder, length > 1
    inputs = {
        "tokens": builder.input("tokens", (1, length), "int32"),
        "input_pos": builder.input("input_pos", (length,), "int32"),
        "mask": builder.input("mask", (1, 1, length, context)),
    }
    outputs: dict[str, Tensor] = {}
    attention = AttentionWriter(layers, model, inputs["input_pos"], inputs["mask"])
    stream = _embed(layers, inputs["tokens"], model.embedding_scale)
    for block in range(len(model.blocks)):
        shapes = {
            f"kv_cache_k_{block}": (1, model.kv_heads, context, model.head_size),
            f"kv_cache_v_{block}": (1, model.kv_heads, model.head_size, context),
        }
        inputs |= {name: builder.input(name, shape) for name, shape in shapes.items()}
        x = layers.norm(stream, Slot(block, "attention_norm"))
        x = layers.mix(x, Slot(block, "attention_mixer"))
        keys, values = attention.remember(x, block, *(inputs[name] for name in shapes))
        outputs.update(zip(shapes, (keys, values), strict=True))
        if is_prefill and block == len(model.blocks) - 1:
            break
        x = attention.attend(attention.ask(x, block), block, keys, values)
        x = layers.linear(x, Slot(block, "out"))
        x = layers.optional_norm(x, Slot(block, "after_attention_norm"))
        stream = layers.op("ADD", [stream, x])
        stream = layers.op("ADD", [stream, _mlp(layers, stream, block, model.activation)])
    if not is_prefill:
        x = layers.mix(layers.norm(stream, Slot(None, "final_norm")), Slot(None, "head_mixer"))
        outputs["logits"] = layers.linear(x, HEAD if HEAD in layers.weights else TABLE)
    graph = builder.finish(*outputs.values())
    return Signature(graph.name, graph, _numbered(inputs), _numbered(outputs))


def _embed(layers: LayerWriter, tokens: Tensor, scale: float) -> Tensor:
    x = layers.mix(layers.look_up(tokens), Slot(None, "table_mixer"))
    return x if scale == 1 else layers.op("MUL", [x, np.array(scale, np.float32)])


def _mlp(layers: LayerWriter, stream: Tensor, block: int, activation: GateActivation) -> Tensor:
    x = layers.mix(layers.norm(stream, Slot(block, "mlp_norm")), Slot(block, "mlp_mixer"))
    gate = layers.linear(x, Slot(block, "gate"))
    if activation == "silu":
        gate = layers.op("MUL", [gate, layers.op("LOGISTIC", [gate])])
    else:
        gate = layers.op("GELU", [gate], approximate=True)
    x = layers.op("MUL", [gate, layers.linear(x, Slot(block, "up"))])
    x = layers.linear(layers.mix(x, Slot(block, "down_mixer")), Slot(block, "down"))
    return layers.optional_norm(x, Slot(block, "after_mlp_norm"))


def _numbered(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: index for index, name in enumerate(tensors)}
