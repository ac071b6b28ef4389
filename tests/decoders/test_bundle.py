"""A .litertlm file, on LiteRT-LM itself."""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from tokenizers import Tokenizer, pre_tokenizers

from quantkit import QuantkitError
from quantkit.decoders.bundle import ChatProgram, bundle_overhead, write_bundle
from quantkit.decoders.checkpoint import read_checkpoint
from quantkit.decoders.graph import build_model
from quantkit.decoders.text import open_tokenizer
from quantkit.execution.runtimes import LITERT_LM
from quantkit.exporter import export
from quantkit.ir import Tensor
from tests.decoders.chats import HELLO, first_turns, tokenizer_folder
from tests.decoders.checkpoints import CHAT_TEMPLATE, write_checkpoint
from tests.decoders.driving import ask_bundle
from tests.decoders.reference import reference_logits

pytestmark = pytest.mark.skipif(not LITERT_LM.extra.is_installed(), reason="Needs LiteRT-LM")

CONTEXT = 256
TEMPLATES = {
    "base model": None,
    "plain": CHAT_TEMPLATE + "\n",
    "start token, and tools that are none": """\
{{- bos_token }}
{%- if not tools is defined %}{%- set tools = none %}{%- endif %}
{%- if tools is not none %}Call a tool.{% endif %}
Today is {{ strftime_now('%Y') }}, and the word is none.get('x')
{% for m in messages %}
    {{- '<turn>' + m['role'] + ' is none\\n' + m['content'] | trim + eos_token }}
{%- endfor %}""",
    "python's methods": """\
{% for m in messages %}
  {% if m.get('name') is none and not m.content.startswith('!') %}
    {% generation %}{{ m.role.upper() + m.get("name", ": ") }}{% endgeneration %}
{{ m.content.strip() }}</s>
  {% endif %}
{% endfor %}
""",
    "only the last reply keeps its thoughts": """\
{%- for m in messages %}
  {%- set text = m.content if loop.last else m.content.split('</think>')[-1].lstrip('\\n') %}
  {{- '<turn>' + ('<think>' if loop.last and m.role == 'assistant' else '') + text + '</s>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}<turn>{% endif %}""",
    "text or parts, and a system message joined to the first": """\
{{ bos_token }}
{%- set has_system = messages[0].role == 'system' -%}
{%- for m in messages[1 if has_system else 0:] -%}
  {{ '<turn>' + (messages[0].content if has_system and loop.first else '') }}
  {%- if m.content is string -%}{{ m.content }}
  {%- else -%}{{ raise_exception('Parts') }}{%- endif -%}
  {{ '</s>\\n' }}
{%- endfor -%}
""",
}


@pytest.fixture(scope="module")
def tflite(tmp_path_factory):
    folder = write_checkpoint(
        tmp_path_factory.mktemp("model"), tie_word_embeddings=False, vocab_size=265
    )
    decoder = read_checkpoint(folder)
    weights = {slot: Tensor.constant(str(slot), decoder.read(slot)) for slot in decoder.shapes}
    export(build_model(decoder.architecture, weights, CONTEXT)).save(folder / "model.tflite")
    return folder / "model.tflite"


def bundled(folder, tflite):
    codec = open_tokenizer(folder)
    write_bundle(folder / "model.litertlm", tflite, codec, CONTEXT)
    return folder / "model.litertlm", codec


def greedy_tokens(tflite, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference_logits(tflite.parent, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


@pytest.fixture(scope="module")
def assert_prompts_match():
    system = {"role": "system", "content": "Be brief."}
    reply = {"role": "assistant", "content": "Hm</think>\nGood day"}
    message = {"role": "user", "content": " Café <b> "}
    histories = [[], [system], [*HELLO, reply]]

    def check(path, codec):
        turns = process.submit(first_turns, path, histories, message).result()
        for history, (prompt, count, next_turn) in zip(histories, turns, strict=True):
            assert prompt == codec.chat_tokens([*history, message], for_reply=True)
            assert count == len(prompt)
            assert "Again" in next_turn

    # LiteRT-LM may abort.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        yield check


@pytest.mark.parametrize("adds_start", [False, True])
@pytest.mark.parametrize("style", TEMPLATES)
def test_the_runtime_makes_the_prompt_that_jinja_does(
    tmp_path, tflite, assert_prompts_match, style, adds_start
):
    path, codec = bundled(tokenizer_folder(tmp_path, TEMPLATES[style], adds_start), tflite)
    assert_prompts_match(path, codec)
    assert codec.chat_tokens(HELLO, True).count(0) == (
        adds_start or "bos_" in str(TEMPLATES[style])
    )


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_tokenizer_that_puts_a_space_before_a_text(tmp_path, tflite, assert_prompts_match, start):
    template = start + "{% for m in messages %}[{{ m.content }}]</s>{% endfor %}"
    file = str(tokenizer_folder(tmp_path, template, adds_start=True) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("Ġ", prepend_scheme="first")
    tokenizer.save(file)
    assert_prompts_match(*bundled(tmp_path, tflite))


@pytest.mark.parametrize("style", ["base model", "start token, and tools that are none"])
def test_the_answer_is_the_greedy_one_up_to_a_stop_token(tmp_path, tflite, style):
    folder = tokenizer_folder(tmp_path, TEMPLATES[style], adds_start=True)
    # Each token is read as a word, since random bytes are not text.
    spec = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(spec | {"decoder": {"type": "Fuse"}}))
    prompt = open_tokenizer(folder).chat_tokens(HELLO, True)
    tokens = greedy_tokens(tflite, prompt, 12)
    stop = max(tokens, key=tokens.index)
    reply = tokens[: tokens.index(stop)]
    assert len(reply) > 2
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop}))
    path, codec = bundled(folder, tflite)
    files = set(folder.iterdir())
    with ChatProgram() as program:
        program.load_file(path)
        assert program.prompt_tokens("Hello") == prompt
        assert program.answer("Hello", 20) == codec.decode(reply) != ""
        assert program.answer("Hello", 2) == codec.decode(reply[:2])
    assert set(folder.iterdir()) == files


def test_a_tokenizer_with_no_settings_stops_at_its_special_tokens(tmp_path, tflite):
    (tokenizer_folder(tmp_path) / "tokenizer_config.json").unlink()
    path, codec = bundled(tmp_path, tflite)
    assert codec.stop_tokens == (0, 1, 2)
    assert ask_bundle(path, "Hello", 2 * CONTEXT)
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec | {"added_tokens": []}))
    with pytest.raises(QuantkitError, match="needs a stop token"):
        bundled(tmp_path, tflite)


def test_the_bytes_do_not_vary_and_their_count_is_known_ahead(tmp_path, tflite):
    path, codec = bundled(tokenizer_folder(tmp_path), tflite)
    first = path.read_bytes()
    assert bundled(tmp_path, tflite)[0].read_bytes() == first
    assert first[bundle_overhead(codec, CONTEXT) :] == tflite.read_bytes()


def test_a_failure_of_the_runtime_is_an_error(tmp_path, tflite):
    path, _ = bundled(tokenizer_folder(tmp_path), tflite)
    with pytest.raises(QuantkitError, match=r"LiteRT-LM failed while running .* too long"):
        ask_bundle(path, "x" * CONTEXT, 4)
    path.write_bytes(path.read_bytes()[:40_000])
    with pytest.raises(QuantkitError, match=r"LiteRT-LM .* while loading model\.litertlm"):
        ask_bundle(path, "Hello", 4)
