"""Ask a .litertlm in LiteRT-LM, and the float decoder, the same question."""

from dataclasses import dataclass
from pathlib import Path

from quantkit import progress
from quantkit.decoders.bundle import ChatProgram
from quantkit.decoders.decoder import Decoder
from quantkit.decoders.forward import greedy_reply
from quantkit.decoders.text import TextCodec
from quantkit.errors import QuantkitError
from quantkit.execution.runtimes import LITERT_LM

# The last is for a small context.
_QUESTIONS = ("Why is the sky blue?", "Hi")
# A base model goes on with a text, and answers nothing.
_OPENINGS = ("The sky is blue because", "The")
_REPLY_TOKENS = 32
# LiteRT-LM needs room for a token of the reply, and for one more.
_LEAST_ROOM = 2


@dataclass(frozen=True)
class Answers:
    """Both are greedy, and neither is to be trusted as markup."""

    prompt: str
    answer: str
    float_answer: str
    # Whether LiteRT-LM made the same tokens of the prompt as the checkpoint's own template does.
    same_prompt: bool


def check_can_ask(codec: TextCodec, context: int) -> None:
    """Whatever can be refused before there is a file."""
    assert LITERT_LM.extra
    LITERT_LM.extra.require()
    _prompt(codec, context)


def ask_both(decoder: Decoder, bundle: Path, codec: TextCodec, context: int) -> Answers:
    prompt, tokens = _prompt(codec, context)
    most = min(_REPLY_TOKENS, context - len(tokens) - 1)
    progress.report("Asking LiteRT-LM")
    with ChatProgram() as program:
        program.load_file(bundle)
        answer, same = program.answer(prompt, most), program.prompt_tokens(prompt) == tokens
    progress.report("Asking the float model")
    reply = greedy_reply(decoder, tokens, codec.stop_tokens, most)
    return Answers(prompt, answer, codec.decode(reply), same)


def _prompt(codec: TextCodec, context: int) -> tuple[str, list[int]]:
    for prompt in _QUESTIONS if codec.chat_template else _OPENINGS:
        tokens = codec.chat_tokens([{"role": "user", "content": prompt}], True)
        if 0 < len(tokens) <= context // 2:
            break
    if 0 < len(tokens) <= context - _LEAST_ROOM:
        return prompt, tokens
    raise QuantkitError(
        f"With this tokenizer and template the prompt {prompt!r} takes {len(tokens):,} tokens, so "
        f"LiteRT-LM cannot answer it in a context of {context:,}. Give a larger --context, or "
        "write a .tflite."
    )
