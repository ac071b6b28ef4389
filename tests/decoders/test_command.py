"""From a checkpoint and a text to a verified file, as a user would go."""

import json
import shlex
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import quantkit
from quantkit import progress
from quantkit.api.decoders import bundling, quantization
from quantkit.cli import main
from quantkit.decoders.bundle import ChatProgram
from quantkit.decoders.compression import pipeline
from quantkit.decoders.decoder import Slot
from quantkit.decoders.text import open_tokenizer
from quantkit.execution import RuntimeFailure
from quantkit.importer.tflite import read_tflite
from tests.decoders.checkpoints import write_checkpoint
from tests.decoders.driving import ask_bundle, decibels, file_logits
from tests.decoders.reference import reference_logits
from tests.decoders.texts import prose
from tests.front import models
from tests.front.conftest import Run

QUANTIZE = "quantize model --effort fast --context 96"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_checkpoint(folder / "model")
    (folder / "calib.txt").write_text(prose(600))
    models.write(models.classifier(), folder / "other.tflite")
    return folder


@pytest.fixture(autouse=True)
def folder(inputs, tmp_path, monkeypatch):
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def result(inputs):
    return quantkit.quantize(inputs / "model", inputs / "calib.txt", effort="fast", context=96)


@pytest.fixture(scope="module")
def float_file(inputs, tmp_path_factory):
    path = tmp_path_factory.mktemp("float") / "float.tflite"
    found = run(f"quantize {inputs / 'model'} -o {path} --recipe float --json").json
    return path, found


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(quantization, "compress", lambda *_, **__: pytest.fail("It was too late."))


def run(line):
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    return Run(result.exit_code, result.stdout, result.stderr)


def weight_types(path):
    nodes = (node for node in read_tflite(Path(path)).nodes() if node.op == "FULLY_CONNECTED")
    return {node.input(1).dtype for node in nodes}


def test_a_bundle_is_written_and_its_answer_shown():
    line = f"{QUANTIZE} --data calib.txt --recipe dynamic-int4 -o m.litertlm --report r.html --json"
    found = run(line).json
    assert found["files"] == ["m.litertlm", "r.html"]
    assert found["size"] == Path("m.litertlm").stat().st_size == sum(found["bytes"].values())
    answers = found["answers"]
    assert answers["answer"] == ask_bundle(Path("m.litertlm"), answers["prompt"], 32) != ""
    assert answers["prompt"] in Path("r.html").read_text("utf-8")


def test_by_default_weights_have_eight_bits(result):
    assert isinstance(result, quantkit.Result)
    assert isinstance(result.report, quantkit.Report)
    assert result.save("m.tflite") == [Path("m.tflite")]
    assert Path("m.tflite").read_bytes() == result.to_bytes()
    assert (result.report.verdict, result.report.size) == ("good", len(result.to_bytes()))
    assert "int8" in weight_types("m.tflite")
    assert "int4" not in weight_types("m.tflite")
    tokens = open_tokenizer("model").encode(prose(12, seed=1))[:60]
    expected = reference_logits(Path("model"), tokens)[30:]
    assert decibels(file_logits("m.tflite", tokens, 30), expected) > 20


def test_the_bundle_that_is_saved_holds_the_file_that_was_verified(result):
    result.save("m.litertlm")
    content = Path("m.litertlm").read_bytes()
    assert content.startswith(b"LITERTLM")
    assert result.to_bytes() in content
    assert len(content) == result.report.to_dict()["decoder"]["litertlm_size"]
    assert "LiteRT-LM" in result.report.to_text()


def test_the_json_has_every_key_that_other_reports_have(result):
    other = quantkit.quantize("other.tflite", models.samples(20), recipe="fp16").report.to_dict()
    found = json.loads(json.dumps(result.report.to_dict(), allow_nan=False))
    assert found.keys() >= other.keys()
    assert found["samples"].keys() == other["samples"].keys()
    for key in ("fidelity", "layers", "io"):
        assert found[key][0].keys() >= other[key][0].keys()


def test_with_no_samples_the_file_is_still_run(float_file):
    path, found = float_file
    assert (found["verdict"], found["answers"]) == ("not measured", None)
    assert found["fidelity"][0]["kl"] < 1e-6
    assert found["latency_ms"] > 0
    assert "--data TEXT.txt" in found["next_step"]["command"]
    assert weight_types(path) == {"float32"}
    # The model's own limit is under the usual context.
    assert {port["shape"][-1] for port in found["io"] if port["name"] == "mask"} == {256}


def test_a_tflite_goes_as_a_decoder_with_its_tokenizer(float_file):
    source = f"quantize {float_file[0]} --effort fast --data calib.txt"
    found = run(f"{source} -o m.tflite --tokenizer model/tokenizer.json --context 64 --json").json
    assert (found["verdict"], found["decoder"]["context"]) == ("good", 64)
    assert "int8" in weight_types("m.tflite")
    for output in ("m.tflite", "m.litertlm"):
        assert "With --tokenizer" in run(f"{source} -o {output}").error


def test_a_decoder_with_no_tokenizer_goes_as_any_model_and_is_told_of_it(float_file):
    found = run(f"quantize {float_file[0]} -o m.tflite --effort fast --json").json
    assert "decoder" not in found
    assert any("--tokenizer" in note for note in found["notes"])


def test_a_size_limit_bounds_whichever_file_is_written(result):
    sizes = result.report.to_dict()["decoder"]
    limit = sizes["litertlm_size"] - 5000
    limited = quantkit.quantize("model", "calib.txt", effort="fast", context=96, max_size=limit)
    limited.save("m.litertlm")
    assert Path("m.litertlm").stat().st_size <= limit
    limited.save("m.tflite")
    assert weight_types("m.tflite") >= {"int4", "int8"}
    # A .tflite alone has that room for its weights.
    found = run(f"{QUANTIZE} -o m.tflite --max-size {limit} --json").json
    assert limited.report.size < found["size"] <= limit


def test_a_limit_that_only_a_tflite_meets(result):
    limit = result.report.size - 5000
    assert "for its tokenizer" in run(f"{QUANTIZE} -o m.litertlm --max-size {limit}").error
    limited = quantkit.quantize("model", effort="fast", context=96, max_size=limit)
    assert len(limited.to_bytes()) <= limit
    with pytest.raises(quantkit.QuantkitError, match="--max-size"):
        limited.save("m.litertlm", report="r.html")
    assert not list(Path().glob("[mr].*"))


def test_a_cache_past_the_limit_is_refused_at_once(no_work):
    write_checkpoint(Path("long"), max_position_embeddings=1 << 30)
    error = run("quantize long -o m.tflite --context 100000000").error
    assert "needs a KV cache of" in error and "Use --context" in error


def test_a_checkpoints_weights_file_points_to_its_folder():
    assert "its folder, model" in run("quantize model/model.safetensors -o m.tflite").error


def test_no_bundle_is_written_that_litert_lm_cannot_run(monkeypatch):
    def load_damaged(self, path):
        path.write_bytes(path.read_bytes()[:1000])
        load(self, path)

    load = ChatProgram.load_file
    monkeypatch.setattr(ChatProgram, "load_file", load_damaged)
    Path("m.litertlm").write_text("older")
    assert "LiteRT-LM" in run(f"{QUANTIZE} -o m.litertlm").error
    assert Path("m.litertlm").read_text() == "older"


def test_from_python_a_failed_bundle_leaves_the_tflite(monkeypatch):
    def fail(*arguments):
        raise RuntimeFailure("LiteRT-LM crashed.")

    monkeypatch.setattr(bundling, "ask_both", fail)
    result = quantkit.quantize("model", effort="fast", context=64)
    assert any("LiteRT-LM crashed" in warning for warning in result.report.warnings)
    with pytest.raises(quantkit.QuantkitError, match="LiteRT-LM crashed"):
        result.save("m.litertlm")
    assert result.save("m.tflite")


def test_a_damaged_file_fails_a_requirement_and_gets_a_next_step(monkeypatch):
    def compress_another(decoder, *arguments, **options):
        def read(slot):
            return decoder.read(slot) * np.float32(-9 if slot == Slot(None, "final_norm") else 1)

        return compress(replace(decoder, read=read), *arguments, **options)

    compress = quantization.compress
    monkeypatch.setattr(quantization, "compress", compress_another)
    done = run(f"{QUANTIZE} --data calib.txt -o m.tflite --require fair --report r.html")
    assert done.status == 1
    assert done.stdout.startswith("Verdict   ruined.")
    assert (Path("m.tflite").exists(), Path("r.html").exists()) == (False, True)
    command = next(line for line in done.stdout.splitlines() if "quantkit quantize" in line)
    given = main.commands["quantize"].make_context("quantize", shlex.split(command)[2:]).params
    assert (given["recipe"], given["context"], given["data"]) == ("fp16", 96, (Path("calib.txt"),))


@pytest.mark.parametrize(
    "option",
    [
        "--recipe int8",
        "--recipe rules.toml",
        "--target micro",
        "--plan p.json",
        "--save-plan p.json",
        "--c-source m.cc",
        "--stats s",
        "--io int8",
        "--integer-only",
        "--min-sqnr 0",
        "--max-arena 100",
        "--preset unit",
        "--max-samples 5",
        "--state a=b",
        "--signature decode",
        "--context 257",
        "--context 0",
        "--max-size 0",
        "--max-size 1MB --recipe fp16",
    ],
)
def test_an_option_that_does_not_apply_is_refused_by_name(option, no_work):
    assert option.split()[0] in run(f"quantize model -o m.tflite {option}").error


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize other.tflite -o m.tflite --context 64", "--context is for a language model"),
        ("quantize other.tflite -o m.tflite --tokenizer t.json", "--tokenizer is for a language"),
        ("quantize other.tflite -o m.litertlm", ".litertlm file is for a language model"),
        ("quantize missing -o m.litertlm --context 64", "There is no model at missing"),
        ("quantize model -o m.LiteRTLM", "lower case"),
        ("quantize model -o m.litertlm --context 8", "larger --context"),
        ("quantize model -o m.tflite --data missing.txt", "missing.txt"),
        ("quantize model -o model/model.safetensors", "one of the inputs"),
        ("quantize model -o m.tflite --report model/tokenizer_config.json", "one of the inputs"),
        ("quantize model -o calib.txt --data .", "one of the inputs"),
        ("calibrate model -o s --data calib.txt", "Give its path to `quantize`"),
        ("compare model other.tflite --data calib.txt", "Give its path to `quantize`"),
    ],
)
def test_mistakes_are_refused_before_any_work(line, message, no_work):
    assert message in run(line).error


def test_saving_refuses_what_the_command_does(result, inputs):
    with pytest.raises(quantkit.QuantkitError, match="one of the inputs"):
        result.save(inputs / "model/config.json")
    with pytest.raises(quantkit.QuantkitError, match="--save-plan"):
        result.save("m.tflite", plan="p.json")
    with pytest.raises(quantkit.QuantkitError, match="is for a language model"):
        quantkit.quantize("other.tflite").save("m.litertlm")


def test_a_tokenizer_with_more_tokens_than_the_table_is_refused(no_work):
    write_checkpoint("small", vocab_size=256)
    assert "rows for only 256" in run("quantize small -o m.tflite").error


def test_a_checkpoint_can_be_inspected():
    found = run("inspect model --json").json
    assert found.keys() == run("inspect other.tflite --json").json.keys()
    assert found["ops"] == {"FULLY_CONNECTED": 14, "EMBEDDING_LOOKUP": 1}
    assert "blocks/1/down" in run("inspect model").stdout


def test_an_interrupted_run_rounds_no_block_twice(monkeypatch):
    def listener(stage, done, total):
        if (stage, done) == ("Rounding weights", 1):
            raise KeyboardInterrupt

    job = partial(quantkit.quantize, "model", "calib.txt", recipe="dynamic-int4", context=96)
    whole, slots, rounding = job(), [], pipeline.candidates_for
    monkeypatch.setattr(pipeline, "candidates_for", lambda *a: slots.append(a[0]) or rounding(*a))
    with progress.listen(listener), pytest.raises(KeyboardInterrupt):
        job(checkpoint="saved")
    assert slots
    assert job(checkpoint="saved").to_bytes() == whole.to_bytes()
    assert len(slots) == len(set(slots))
    shorter = job(checkpoint="saved", context=64)
    assert shorter.to_bytes() == job(context=64).to_bytes()
    shorter.save("resumed.tflite")
    assert not Path("saved").exists()
