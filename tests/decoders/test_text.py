"""Tokenizers, chat templates and samples of text."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import Tokenizer

from quantkit import QuantkitError
from quantkit.decoders.text import open_tokenizer, passages, read_runs, tokenizer_files
from tests.decoders.chats import HELLO, tokenizer_folder

PROSE = "".join(f"Line {n} of the café's story.\n" for n in range(20))
CHAT = [*HELLO, {"role": "assistant", "content": "Good day"}]


@pytest.fixture
def codec(tmp_path):
    return open_tokenizer(tokenizer_folder(tmp_path / "model"))


def lists(runs):
    return [run.tolist() for run in runs]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize("adds_start", [False, True])
def test_the_start_token_is_the_one_that_the_tokenizer_adds(tmp_path, adds_start):
    codec = open_tokenizer(tokenizer_folder(tmp_path, adds_start=adds_start) / "tokenizer.json")
    assert codec.start_token == (0 if adds_start else None)
    assert codec.encode("the") == [0] * adds_start + [260]
    assert codec.encode("<s>the") == [0, 260]
    assert codec.decode(np.array(codec.encode(PROSE))) == PROSE
    assert codec.size == 265


def test_stop_tokens_come_from_every_file_and_from_the_template(tmp_path):
    template = "{% for m in messages %}{{ m.content }} <turn>\n{% endfor %}"
    tokenizer_folder(tmp_path, template, eos_token=None)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 8, 9999]}')
    (tmp_path / "config.json").write_text('{"eos_token_id": 8}', "utf-8-sig")
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')
    assert open_tokenizer(tmp_path).stop_tokens == (7, 8, 1, 2)
    assert len(tokenizer_files(tmp_path)) == 5


def test_a_reply_that_nothing_closes_does_not_make_the_next_turn_a_stop(tmp_path):
    template = "{% for m in messages %}<turn>{{ m.content }}\nEnd{% endfor %}"
    assert open_tokenizer(tokenizer_folder(tmp_path, template)).stop_tokens == (1,)


def test_saved_truncation_and_padding_are_switched_off(tmp_path):
    path = str(tokenizer_folder(tmp_path) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    tokenizer.save(path)
    codec = open_tokenizer(path)
    assert codec.decode(codec.encode(PROSE)) == PROSE
    assert len(codec.encode("the")) == 1
    assert json.loads(codec.as_json())["truncation"] is None


def test_an_added_token_that_the_table_lacks_matters_only_in_a_text(tmp_path):
    path = str(tokenizer_folder(tmp_path) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.add_special_tokens(["<image>"])
    tokenizer.save(path)
    codec = open_tokenizer(path)
    assert codec.encode("<image>") == [codec.size]
    codec.limit_to(codec.size)
    with pytest.raises(QuantkitError, match=r"'<image>'.* no row"):
        read_runs(["An <image>"], codec, 16, 100)


def test_a_template_is_found_in_each_of_its_places(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    assert open_tokenizer(tokenizer_folder(tmp_path, named)).chat_text(HELLO, True) == "listed"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfin a\r\nfile\r\n")
    assert open_tokenizer(tmp_path).chat_text(HELLO, True) == "in a\nfile"


def test_a_template_has_what_transformers_gives_it(tmp_path):
    template = """\
{% for m in messages %}
    {% generation %}
{{ bos_token }}{{ {'é': '<'} | tojson }}{{ strftime_now('%Y') | length }}
    {% endgeneration %}
    {% break %}
{% endfor %}
{{ tools is none }}"""
    codec = open_tokenizer(tokenizer_folder(tmp_path, template))
    assert codec.chat_text(CHAT, False) == '<s>{"é": "<"}4\nTrue'


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("\n{% for %}", "at its line 2"),
        ("{{ raise_exception('No \x1b[2J') }}", r"No \\x1b"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}" + "{% endfor %}" * 2, "limit"),
        ("{{ 'a' * 10**12 }}", "limit"),
        ("{{ 9**(9**9) }}", "limit"),
        ([{"name": "rag", "template": ""}], "default"),
    ],
)
def test_a_faulty_template_is_an_error(tmp_path, template, cause):
    with pytest.raises(QuantkitError, match=f"tokenizer_config.json.*{cause}"):
        open_tokenizer(tokenizer_folder(tmp_path, template))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", b"{}"),
        ("tokenizer.json", b"\xff\xfe"),
        ("tokenizer_config.json", b"{"),
        ("tokenizer_config.json", b'{"eos_token": 3}'),
        ("config.json", b"[]"),
        ("generation_config.json", b'{"eos_token_id": "</s>"}'),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content):
    (tokenizer_folder(tmp_path) / name).write_bytes(content)
    with pytest.raises(QuantkitError, match=f"Cannot read .*{name}"):
        open_tokenizer(tmp_path)


def test_a_missing_tokenizer_is_named(tmp_path):
    with pytest.raises(QuantkitError, match=r"no file .*tokenizer\.json"):
        open_tokenizer(tmp_path)


def test_the_extra_is_needed_only_by_decoders(tmp_path):
    script = """
import sys
for name in "tokenizers safetensors jinja2 litert_lm litert_lm_builder".split():
    sys.modules[name] = None
import quantkit.cli, quantkit.decoders.bundle
quantkit.quantize
quantkit.decoders.text.open_tokenizer(".")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[llm]"' in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("adds_start", [False, True])
def test_a_long_text_is_cut_into_consecutive_runs(tmp_path, adds_start):
    codec = open_tokenizer(tokenizer_folder(tmp_path, adds_start=adds_start))
    (tmp_path / "a.txt").write_bytes(PROSE.replace("\n", "\r\n").encode("utf-8-sig"))
    runs = read_runs(str(tmp_path / "a.txt"), codec, 32, 10_000)
    assert {run.dtype for run in runs} == {np.dtype(np.int32)}
    assert {len(run) for run in runs[:-1]} == {32}
    assert all((run[0] == 0) == adds_start for run in runs)
    joined = np.concatenate([run[adds_start:] for run in runs])
    assert joined.tolist() == codec.encode_bare(PROSE)


def test_each_record_starts_a_run(tmp_path, codec):
    parts = [{"role": "User", "content": [{"type": "text", "text": t} for t in ("Hel", "lo")]}]
    records = ["one", {"text": "two", "id": 2}, {"messages": CHAT}, parts, "x" * 600]
    expected = [codec.encode("one"), codec.encode("two")]
    expected += [codec.chat_tokens(CHAT, False), codec.chat_tokens(HELLO, False)]
    expected += [codec.encode("x" * 60)] * 10
    path = write_lines(tmp_path / "a.JSONL", records)
    path.write_text(path.read_text().replace("\n", "\n \n"))
    for data in (path, records, iter(records)):
        assert lists(read_runs(data, codec, 60, 1000)) == expected


def test_a_string_in_a_list_is_text_unless_all_name_files(tmp_path, codec):
    (folder := tmp_path / "texts").mkdir()
    (folder / "a b.txt").write_text("one")
    paths = [folder / "a b.txt", write_lines(folder / "b.jsonl", ["two"])]
    for data in (paths, list(map(str, paths)), folder, [paths[0], "two"]):
        assert list(map(codec.decode, read_runs(data, codec, 8, 99))) == ["one", "two"]
    texts = ["notes.txt", "Open notes.txt"]
    assert list(map(codec.decode, read_runs(texts, codec, 32, 99))) == texts
    with pytest.raises(QuantkitError, match=r"Cannot read typo\.txt"):
        read_runs([str(paths[0]), "typo.txt"], codec, 8, 99)
    assert lists(read_runs(CHAT, codec, 99, 99)) == [codec.chat_tokens(CHAT, False)]


def test_a_base_model_reads_a_chat_as_text(tmp_path):
    codec = open_tokenizer(tokenizer_folder(tmp_path, None))
    assert codec.decode(read_runs([CHAT], codec, 99, 99)[0]) == "Hello\nGood day"


@pytest.mark.parametrize("count", [300, 100_000])
@pytest.mark.parametrize("form", ["text", "records", "one record", "iterable"])
def test_runs_come_from_all_over_and_little_is_tokenized(tmp_path, codec, form, count):
    words = [f" {n:06} " for n in range(count)]
    data = tmp_path / ("a.txt" if form == "text" else "a.jsonl")
    if form == "text":
        data.write_text("".join(words))
    elif form == "iterable":
        data = words
    else:
        write_lines(data, words if form == "records" else ["".join(words)])
    tokenized, encode = [], codec.encode
    codec.encode = lambda text: tokenized.append(len(text)) or encode(text)
    runs = read_runs(data, codec, 16, 320)
    assert sum(map(len, runs)) == 320
    assert sum(tokenized) < 20_000
    numbers = [int(codec.decode(run).split()[0]) for run in runs]
    assert {10 * number // count for number in numbers} == set(range(10))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", r"a\.txt is empty"),
        ("a.jsonl", b"\n\n", r"a\.jsonl is empty"),
        ("a.txt", b" \n\n ", r"a\.txt has no text"),
        ("a.txt", PROSE.encode() + b"caf\xe9", r"Line 21 of .*a\.txt is not UTF-8"),
        ("a.txt", PROSE.encode("utf-16"), "Line 1 .* not UTF-8"),
        ("a.bin", bytes(100), "Line 1 .* holds a NUL"),
        ("a.npz", b"PK", r"samples are text, and .*a\.npz"),
        ("a.jsonl", b'"one"\n\n{"text": }', r"Line 3 of .*a\.jsonl is not valid JSON"),
        ("a.json", b'[\n {"text": "one"}\n]', "JSON spread over several lines"),
        ("a.jsonl", b"[" * 100_000, "Line 1 .* not valid JSON"),
        ("a.jsonl", b'"one"\n{"prompt": "two"}', "Line 2 .* neither a text nor a chat"),
        ("a.jsonl", b'[{"role": "user", "content": 3}]', 'Line 1 .* "content" is not text'),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_file_is_named(tmp_path, codec, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(QuantkitError, match=cause):
        read_runs(tmp_path / name, codec, 16, 1000)


def test_a_chat_that_the_template_refuses_is_named(tmp_path):
    template = "{{ raise_exception('No system role') if messages[0].role == 'system' else 'ok' }}"
    codec = open_tokenizer(tokenizer_folder(tmp_path, template))
    path = write_lines(tmp_path / "a.jsonl", [CHAT, [{"role": "system", "content": "Be brief"}]])
    with pytest.raises(QuantkitError, match=r"Line 2 of .*No system role"):
        read_runs(path, codec, 16, 100)


def test_bad_data_from_python_is_refused(codec, monkeypatch):
    monkeypatch.setattr(passages, "_MOST_ITEMS", 100)
    for data, cause in [
        (np.zeros((4, 4)), "Sample 0 of the data is neither"),
        (3, "type int"),
        ([], "no text"),
        (itertools.repeat("again"), "limit of 100"),
    ]:
        with pytest.raises(QuantkitError, match=cause):
            read_runs(data, codec, 16, 100)
