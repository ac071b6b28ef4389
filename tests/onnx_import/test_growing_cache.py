"""An ONNX decoder whose cache grows: patterns name it, and it starts empty."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import quantkit
from quantkit.data import Share, Splits, open_dataset
from quantkit.data.splits import with_indices
from quantkit.ir.running import run_with
from tests.onnx_import.models import build, reference, saved

PATTERN = {"present.*": "past_key_values.*"}
CACHES = [f"{block}.{kind}" for block in (0, 1) for kind in ("key", "value")]
EMPTY = {f"past_key_values.{name}": np.zeros((1, 2, 0, 16), np.float32) for name in CACHES}
_BLOCK = """
    q{n} = MatMul(x{n}, wq{n})  qs{n} = Reshape(q{n}, split)
    qt{n} = Transpose<perm=[0,2,1,3]>(qs{n})
    k{n} = MatMul(x{n}, wk{n})  ks{n} = Reshape(k{n}, split)
    kt{n} = Transpose<perm=[0,2,1,3]>(ks{n})
    v{n} = MatMul(x{n}, wv{n})  vs{n} = Reshape(v{n}, split)
    vt{n} = Transpose<perm=[0,2,1,3]>(vs{n})
    "present.{n}.key" = Concat<axis=2>("past_key_values.{n}.key", kt{n})
    "present.{n}.value" = Concat<axis=-2>("past_key_values.{n}.value", vt{n})
    keys{n} = Transpose<perm=[0,1,3,2]>("present.{n}.key")
    scores{n} = MatMul(qt{n}, keys{n})  masked{n} = Add(scores{n}, bias)
    shares{n} = Softmax<axis=-1>(masked{n})  mixed{n} = MatMul(shares{n}, "present.{n}.value")
    back{n} = Transpose<perm=[0,2,1,3]>(mixed{n})  joined{n} = Reshape(back{n}, join)
    out{n} = MatMul(joined{n}, wo{n})  x{next} = Add(x{n}, out{n})
"""


@pytest.fixture(scope="module")
def proto():
    past = ", ".join(f'float[batch,2,past,16] "past_key_values.{name}"' for name in CACHES)
    present = ", ".join(f'float[batch,2,total,16] "present.{name}"' for name in CACHES)
    random = np.random.default_rng(0)
    return build(
        f"""(int64[batch,length] ids, int64[batch,total] attention_mask, {past})
        => (float[batch,length,40] logits, {present}) {{
            x0 = Gather(table, ids)
            seen = Cast<to=1>(attention_mask)  hidden = Sub(seen, one)  low = Mul(hidden, far)
            bias = Unsqueeze(low, middle)
            {_BLOCK.format(n=0, next=1)} {_BLOCK.format(n=1, next=2)}
            logits = MatMul(x2, head)
        }}""",
        table=(40, 32),
        head=(32, 40),
        split=[0, 0, 2, 16],
        join=[0, 0, 32],
        middle=[1, 2],
        one=1.0,
        far=20.0,
        **{f"w{role}{n}": random.normal(size=(32, 32)) / 6 for role in "qkvo" for n in (0, 1)},
    )


@pytest.fixture(scope="module")
def path(proto, tmp_path_factory):
    return saved(proto, tmp_path_factory.mktemp("decoder"))


def stream(seed, steps=6):
    """A prompt of three tokens, then one at a time."""
    random = np.random.default_rng(seed)
    return [
        {
            "ids": random.integers(0, 40, (1, 1 if step else 3)),
            "attention_mask": np.ones((1, 3 + step), np.int64),
        }
        for step in range(steps)
    ]


def logits_of(run, samples):
    cache, found = EMPTY, []
    for sample in samples:
        outputs = run(sample | cache)
        cache = {f"past_key_values.{name}": outputs[f"present.{name}"] for name in CACHES}
        found.append(outputs["logits"])
    return np.concatenate(found, 1)


@pytest.mark.parametrize(("recipe", "least_db"), [("dynamic-int8", 30), ("int8", 20)])
def test_quantizes_from_an_empty_cache(proto, path, tmp_path, recipe, least_db):
    data = [stream(seed) for seed in range(12)]
    result = quantkit.quantize(path, data, recipe=recipe, state_pairs=PATTERN, effort="fast")
    assert result.report.sqnr_db > least_db
    assert not [warning for warning in result.report.warnings if "constant" in warning]
    result.save(tmp_path / "q.tflite")
    interpreter = Interpreter(str(tmp_path / "q.tflite"))
    types = [t["dtype"] for t in interpreter.get_tensor_details() if list(t["shape"]) == [32, 32]]
    assert set(types) == {np.int8}
    runner = interpreter.get_signature_runner()
    kinds = {name: details["dtype"] for name, details in runner.get_input_details().items()}
    ours = logits_of(lambda f: runner(**{k: x.astype(kinds[k]) for k, x in f.items()}), stream(99))
    theirs = logits_of(lambda feed: reference(proto, feed), stream(99))
    assert 10 * np.log10((theirs**2).sum() / ((ours - theirs) ** 2).sum()) > least_db


def test_calibration_sees_the_cache_that_onnx_runtime_gathers(proto, path):
    model, samples = quantkit.load(path), stream(0)
    calibrator = quantkit.Calibrator(model, state_pairs=PATTERN)
    for sample in samples:
        calibrator.observe(sample)
    logits = logits_of(lambda feed: reference(proto, feed), samples)
    name = model.signatures[0].output_tensors()["logits"].name
    seen = calibrator.statistics()[name]
    np.testing.assert_allclose([seen.min, seen.max], [logits.min(), logits.max()], 1e-4)


def test_a_stream_is_run_only_from_its_beginning(path):
    model = run_with(quantkit.load(path), PATTERN)
    assert Splits.of(open_dataset(stream(0, 60), model), Share(0.1, 32, 512)).hold is None
    data = open_dataset([stream(0, 40), stream(1, 40), stream(2, 40)], model)
    assert list(with_indices(data, [1, 42, 75]).indices) == [0, 1, *range(40, 76)]


@pytest.mark.parametrize("pairs", [PATTERN, None])
def test_samples_may_hold_an_empty_cache(path, tmp_path, pairs):
    model = run_with(quantkit.load(path), pairs)
    prompts = [stream(seed)[0] | EMPTY for seed in range(2)]
    stacked = {name: np.concatenate([prompt[name] for prompt in prompts]) for name in prompts[0]}
    np.savez(tmp_path / "stacked.npz", **stacked)
    np.savez(tmp_path / "once.npz", **stacked | EMPTY)
    for data in [prompts, tmp_path / "stacked.npz", *[tmp_path / "once.npz"] * bool(pairs)]:
        feeds = [sample.feed for sample in open_dataset(data, model)]
        assert [feed["past_key_values.1.key"].shape for feed in feeds] == [(1, 2, 0, 16)] * 2
        np.testing.assert_array_equal(feeds[1]["ids"], prompts[1]["ids"])
    with pytest.raises(quantkit.QuantkitError, match="Wrong shape for input 'ids'"):
        open_dataset(prompts[0] | {"ids": np.zeros((1, 0), np.int64)}, model)


def test_state_that_does_not_grow_starts_from_zeros(tmp_path):
    proto = build(
        """(float[batch,4] x, float[1,batch,4] h) => (float[1,batch,4] next) {
            sum = Add(x, h)  next = Tanh(sum)
        }"""
    )
    model = run_with(quantkit.load(saved(proto, tmp_path)), {"next": "h"})
    assert not open_dataset(np.ones((3, 4), np.float32), model).empty_caches


def test_with_no_samples_the_file_is_run_and_advice_keeps_the_pattern(path):
    report = quantkit.quantize(path, state_pairs=PATTERN).report
    assert not [warning for warning in report.warnings if "not run" in warning]
    assert report.next_step.command.count("--state") == 1
    assert "--state 'present.*=past_key_values.*'" in report.next_step.command


def test_prompts_that_are_taken_for_one_stream_are_refused(path):
    prompts = {"ids": np.ones((4, 3), np.int64), "attention_mask": np.ones((4, 3), np.int64)}
    with pytest.raises(quantkit.QuantkitError, match="'attention_mask' must grow"):
        quantkit.quantize(path, prompts, state_pairs=PATTERN)


def test_patterns(path):
    model = quantkit.load(path)
    every = {f"present.{name}": f"past_key_values.{name}" for name in CACHES}
    assert run_with(model, {"present.*.*": "past_key_values.*.*"}).state_pairs == every
    assert run_with(quantkit.load(path, split_outputs=True), PATTERN).state_pairs == every
    crossed = {f"present.{n}.key": f"past_key_values.{1 - n}.key" for n in (0, 1)}
    for pairs in (crossed | PATTERN, PATTERN | crossed):
        assert run_with(model, pairs).state_pairs == every | crossed
    for output, fed in [("present.*", "past.*"), ("presents*", "*"), ("present.*", "ids")]:
        with pytest.raises(quantkit.QuantkitError, match="matches nothing"):
            run_with(model, {output: fed})
