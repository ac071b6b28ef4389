import pickle
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from quantkit.data import BoundedSamples, DataOptions, Share, Splits, open_dataset
from quantkit.errors import QuantkitError
from quantkit.ir.running import run_with
from tests.data.models import fed, labels, taking, values, with_signatures, with_state

MODEL = taking(x=(1, 4))


def indices(dataset):
    return [sample.index for sample in dataset]


def split(dataset, most):
    splits = Splits.of(dataset, Share(0.2, most, most))
    return splits.seen, splits.hold


def test_the_three_splits_share_no_sample():
    share = Share(0.2, 64, 64)
    splits = Splits.of(open_dataset(values(100, 4), MODEL), share).tuning_on(share)
    parts = [indices(part) for part in (splits.fit, splits.tune, splits.hold)]
    assert [len(part) for part in parts] == [64, 16, 20]
    assert {index for part in parts for index in part} == set(range(100))
    assert indices(splits.seen) == sorted(parts[0] + parts[1])


@pytest.mark.parametrize("classes", [np.arange(200) // 40, np.arange(200) % 5])
def test_held_out_samples_cover_sorted_and_cycling_classes(classes):
    rest, held = split(open_dataset((values(200, 4), classes), MODEL), 64)
    assert sorted(indices(rest) + indices(held)) == list(range(200))
    counts = Counter(labels(held))
    assert len(held) == 40
    assert all(6 <= counts[label] <= 10 for label in range(5))


def test_each_signature_is_held_out_up_to_the_most():
    model = with_signatures(a=MODEL, b=taking(x=(1, 4)))
    dataset = open_dataset({"a/x": values(30, 4), "b/x": values(300, 4)}, model)
    assert Counter(split(dataset, 10)[1].signatures) == {"a": 6, "b": 10}


def test_too_few_samples_hold_nothing_out():
    rest, held = split(open_dataset(values(9, 4), MODEL), 64)
    assert (len(rest), held) == (9, None)


def test_state_holds_out_whole_streams_or_a_tail():
    model, pairs = with_state((1, 4))
    rest, held = split(open_dataset([values(10, 4)] * 10, run_with(model, pairs)), 64)
    assert list(Counter(held.streams).values()) == [10, 10]
    assert not set(rest.streams) & set(held.streams)
    _, held = split(open_dataset([values(50, 4)] * 2, run_with(model, pairs)), 64)
    assert indices(held) == list(range(80, 100))


def test_max_samples_spreads_unless_there_is_state():
    options = DataOptions(max_samples=4)
    assert [i // 25 for i in indices(open_dataset(values(100, 4), MODEL, options))] == [0, 1, 2, 3]
    model, pairs = with_state((1, 4))
    assert indices(open_dataset(values(100, 4), run_with(model, pairs), options)) == [0, 1, 2, 3]


@pytest.mark.parametrize(("form", "carried"), [("file", 0), ("array", 3), ("iterator", 3)])
def test_a_pickled_shard_carries_only_what_has_no_file(tmp_path, monkeypatch, form, carried):
    x = values(100, 2500)
    monkeypatch.chdir(tmp_path)
    np.savez_compressed("a.npz", x=x)
    source = {"file": "a.npz", "array": x, "iterator": iter(x)}[form]
    shard = open_dataset(source, taking(x=(1, 2500))).subset([5, 50, 99])
    list(shard)
    monkeypatch.chdir(tmp_path.parent)
    content = pickle.dumps(shard)
    copy = pickle.loads(content)
    assert len(content) // x[0].nbytes == carried
    assert_array_equal(fed(copy), x[[5, 50, 99]])
    assert indices(pickle.loads(pickle.dumps(copy.subset([1])))) == [50]
    assert copy.fingerprint() == shard.fingerprint()


def test_the_fingerprint_follows_the_samples(tmp_path):
    def fingerprint(source):
        return open_dataset(source, MODEL).fingerprint()

    for form in (np.array, iter):
        assert fingerprint(form(values(5, 4))) == fingerprint(form(values(5, 4)))
        assert fingerprint(form(values(5, 4))) != fingerprint(form(values(5, 4, seed=1)))
    dataset = open_dataset(values(5, 4), MODEL)
    assert dataset.subset([0, 1]).fingerprint() != dataset.subset([0, 2]).fingerprint()
    np.save(tmp_path / "a.npy", values(5, 4))
    before = fingerprint(tmp_path / "a.npy")
    assert fingerprint(tmp_path / "a.npy") == before
    np.save(tmp_path / "a.npy", values(5, 4).astype(np.float64))
    assert fingerprint(tmp_path / "a.npy") != before


@pytest.mark.parametrize(
    "option",
    [{"preset": "vgg"}, {"crop": "top"}, {"hop": 0}, {"std": (0, 1, 1)}, {"mean": ("a",)}],
)
def test_bad_options_are_named(option):
    with pytest.raises(QuantkitError, match=next(iter(option))):
        DataOptions(**option)


def test_signatures_that_share_state_run_in_a_row_and_then_take_turns():
    first, pairs = with_state((1, 4))
    model = with_signatures(a=first, b=taking(x=(1, 4)))
    data = {"a/x": values(4, 4), "b/x": values(4, 4, seed=1)}
    dataset = open_dataset([data, data], run_with(model, pairs))
    assert "".join(dataset.signatures) == "aabbabab" * 2
    assert dataset.streams == [0] * 8 + [1] * 8
    for key in "ab":
        rows = [sample.feed["x"][0] for sample in dataset if sample.signature == key]
        assert_array_equal(rows, [*data[f"{key}/x"]] * 2)
    assert "".join(open_dataset(data, with_signatures(a=MODEL, b=MODEL)).signatures) == "aaaabbbb"


def with_results(samples):
    return ((sample, [np.zeros(50, np.float32)]) for sample in samples)


def test_bounded_samples_are_spread_unless_they_are_a_stream():
    def chosen(model):
        bounded = BoundedSamples(open_dataset(values(24, 4), model), 4, 1000, [])
        first = indices(sample for sample, _ in bounded.first_pass(with_results, list))
        assert indices(bounded) == first
        return first

    assert [index // 6 for index in chosen(MODEL)] == [0, 1, 2, 3]
    assert chosen(run_with(*with_state((1, 4)))) == [0, 1, 2, 3]


@pytest.mark.parametrize("stream", [with_results, lambda samples: list(with_results(samples))])
def test_bounded_samples_end_when_what_is_kept_fills_the_bound_though_they_are_run_ahead(stream):
    bounded = BoundedSamples(open_dataset(values(24, 4), MODEL), 100, 500, [])
    assert len(list(bounded.first_pass(stream, list))) == 3
    assert len(bounded) == len(list(bounded)) == 3
