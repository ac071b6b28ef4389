"""Run a decoder's file on the interpreter, feeding it as LiteRT-LM does."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from quantkit.decoders.bundle import ChatProgram

_HIDDEN = -0.7 * np.finfo(np.float32).max


def file_logits(path, tokens, prompt):
    """A row for each token after the first `prompt`, which go through prefill."""
    interpreter = Interpreter(str(path), num_threads=1)
    (prefill_key,) = set(interpreter.get_signature_list()) - {"decode"}
    prefill, decode = map(interpreter.get_signature_runner, (prefill_key, "decode"))
    inputs = prefill.get_input_details()
    _, _, length, context = inputs["mask"]["shape"]
    caches = {name: np.zeros(d["shape"], d["dtype"]) for name, d in inputs.items() if "kv" in name}

    def call(runner, size, start, stop):
        positions, padding = np.arange(start, stop, dtype=np.int32), (0, size - stop + start)
        seen = np.pad(np.arange(context) <= positions[:, None], (padding, (0, 0)))
        outputs = runner(
            tokens=np.pad(np.int32(tokens[start:stop]), padding)[None],
            input_pos=np.pad(positions, padding),
            mask=np.where(seen, 0, _HIDDEN).astype(np.float32)[None, None],
            **caches,
        )
        caches.update({name: outputs[name] for name in caches})
        return outputs

    for start in range(0, prompt, length):
        call(prefill, length, start, min(start + length, prompt))
    return np.stack([call(decode, 1, n, n + 1)["logits"][0, 0] for n in range(prompt, len(tokens))])


def ask_bundle(path, prompt, most_tokens):
    with ChatProgram() as program:
        program.load_file(path)
        return program.answer(prompt, most_tokens)


def decibels(found, expected):
    return float(10 * np.log10(np.sum(expected**2) / np.sum((found - expected) ** 2)))
