import subprocess
import sys
import tracemalloc
from itertools import count

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from quantkit.data import DataOptions, open_dataset
from quantkit.errors import QuantkitError
from quantkit.ir.running import run_with
from tests.data.models import fed, labels, taking, values, with_signatures, with_state

X, Y = values(6, 4), np.array([3, 1, 4, 1, 5, 9])
MODEL = taking(x=(-1, 4))


def representative_dataset():
    for row in X:
        yield [row[None]]


@pytest.mark.parametrize(
    "source",
    [
        lambda: X,
        lambda: list(X),
        lambda: X.tolist(),
        lambda: {"x": X.tolist()},
        lambda: {"x": list(X)},
        lambda: [X[:4], X[4:]],
        lambda: [X[:3], X[3:]],
        lambda: [[row[None]] for row in X],
        lambda: ({"x": row, "path": object()} for row in X),
        lambda: (("serving_default", {"x": row[None]}) for row in X),
        lambda: representative_dataset,
        representative_dataset,
    ],
)
def test_every_form_gives_the_same_samples_twice(source):
    dataset = open_dataset(source(), MODEL)
    assert len(dataset) == 6
    for _ in range(2):
        assert_array_equal(fed(dataset), X, strict=True)


@pytest.mark.parametrize(
    "source",
    [
        (X, Y),
        [X, Y],
        ({"x": X}, Y),
        [[X[:4], Y[:4]], [X[4:], Y[4:]]],
        list(zip(X, Y.tolist(), strict=True)),
        list(zip(X.tolist(), Y.tolist(), strict=True)),
        [({"x": x}, y) for x, y in zip(X, Y, strict=True)],
        [{"x": x, "label": y} for x, y in zip(X, Y, strict=True)],
    ],
)
def test_labels_follow_the_inputs(source):
    dataset = open_dataset(source, MODEL)
    assert_array_equal(fed(dataset), X)
    assert labels(dataset) == Y.tolist()


def test_one_hot_labels_stay_arrays():
    hot = np.eye(10)[Y]
    for source in ([X, hot], zip(X[:, None], hot, strict=True)):
        assert_array_equal(labels(open_dataset(source, MODEL)), hot)


def test_nameless_inputs_follow_the_graphs_order():
    model, other = taking(z=(1, 4), a=(1, 4)), values(6, 4, seed=1)
    for source in ([X, other], zip(X, other, strict=True), [((X, other), Y)]):
        dataset = open_dataset(source, model)
        assert_array_equal(fed(dataset, "z"), X)
        assert_array_equal(fed(dataset, "a"), other)


def test_samples_may_vary_in_length():
    ids = [[1, 2, 3], [4], [5, 6]]
    for source in (ids, {"x": ids}, map(np.array, ids)):
        dataset = open_dataset(source, taking("int32", x=(1, -1)))
        assert [sample.feed["x"].tolist() for sample in dataset] == [[row] for row in ids]


def test_an_unknown_first_size_that_is_not_a_batch_is_kept():
    model = taking(x=(-1, 4))
    model.signatures[0].graph.outputs[0].shape = (4,)
    assert [s.feed["x"].shape for s in open_dataset(iter([X, X[:2]]), model)] == [(6, 4), (2, 4)]


def test_a_generator_may_reuse_its_buffer_and_is_not_held_in_memory():
    def generate():
        buffer = np.empty(25_000, np.float32)
        for number in range(400):
            buffer[:] = number
            yield buffer

    tracemalloc.start()
    firsts = [int(s.feed["x"][0, 0]) for s in open_dataset(generate, taking(x=(1, 25_000)))]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert firsts == list(range(400))
    assert peak < 12_000_000


def test_signatures_keep_their_order_in_a_generator():
    model = with_signatures(a=taking(x=(1, 4)), b=taking(x=(1, 4)))
    assert open_dataset([(key, {"x": X[0]}) for key in "abba"], model).signatures == list("abba")
    with pytest.raises(QuantkitError, match="expected 'a', 'b', found 'c'"):
        open_dataset([("c", {"x": X[0]})], model)


def test_each_source_in_a_list_is_a_stream(tmp_path):
    model, pairs = with_state((1, 4))
    np.savez(tmp_path / "a.npz", x=X[:2])

    def streams(source):
        return open_dataset(source, run_with(model, pairs)).streams

    assert streams([tmp_path / "a.npz", {"x": X[:1]}, iter(X[:2])]) == [0, 0, 1, 2, 2]
    assert streams([{"x": X[:2]}, {"x": X[:3]}]) == streams([X[:2], X[:3]]) == [0, 0, 1, 1, 1]
    frames = [{"x": row} for row in X]
    assert streams([frames[:2], frames[:3]]) == [0, 0, 1, 1, 1]
    assert streams(frames) == streams(iter([X[:3], X[3:]])) == [0] * 6
    assert open_dataset([tmp_path / "a.npz"] * 2, MODEL).streams == [0] * 4


def test_a_signature_without_inputs_takes_no_data():
    model = with_signatures(main=taking(a=(1, 4), b=(1, 4)), reset=taking())
    assert open_dataset([X, X], model).signatures == ["main"] * 6


def test_max_samples_ends_an_endless_iterable():
    endless = (np.full((3, 4), n, np.float32) for n in count())
    dataset = open_dataset(endless, MODEL, DataOptions(max_samples=4))
    assert fed(dataset)[:, 0].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no samples"),
        (iter([]), "no samples"),
        (42, "found int"),
        ([X, X * np.nan], r"'x' has NaN in sample 6 \(item 1 of"),
        ([X[0], X[1], X[2, :3]], r"Wrong shape for input 'x' in item 2"),
        ([None], "Wrong type"),
    ],
)
def test_bad_items_are_named(source, message):
    with pytest.raises(QuantkitError, match=message):
        open_dataset(source, MODEL)


def test_tf_data():
    tf = pytest.importorskip("tensorflow")
    pairs = tf.data.Dataset.from_tensor_slices((X, Y))
    for source in (pairs, pairs.batch(4), pairs.map(lambda x, y: ({"x": x}, y)).batch(2)):
        dataset = open_dataset(source, MODEL)
        assert_array_equal(fed(dataset), X)
        assert labels(dataset) == Y.tolist()
    wrapped = tf.lite.RepresentativeDataset(representative_dataset)
    assert_array_equal(fed(open_dataset(wrapped, MODEL)), X)
    with pytest.raises(QuantkitError, match="never ends"):
        open_dataset(pairs.repeat(), MODEL)


def test_data_loader():
    torch = pytest.importorskip("torch")
    pairs = torch.utils.data.TensorDataset(torch.tensor(X, requires_grad=True), torch.tensor(Y))
    loader = torch.utils.data.DataLoader(pairs, batch_size=4)
    for source in (pairs, loader, list(loader)):
        dataset = open_dataset(source, MODEL)
        assert_array_equal(fed(dataset), X)
        assert labels(dataset) == Y.tolist()


def test_no_framework_is_imported():
    script = (
        "import sys, quantkit.data, quantkit.data.readers.tfrecord, quantkit.data.readers.audio;"
        "sys.exit(bool({'tensorflow', 'torch'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
