import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from quantkit.data import DataOptions, open_dataset
from quantkit.data.readers import tfrecord
from quantkit.errors import QuantkitError
from tests.data.models import fed, labels, taking, values

X = values(3, 2, 4)
MODEL = taking(x=(-1, 2, 4))


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


def write(tf, path, examples, compression=None):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for features in examples:
            example = tf.train.Example()
            for name, value in features.items():
                feature = example.features.feature[name]
                if isinstance(value, bytes):
                    feature.bytes_list.value.append(value)
                elif np.asarray(value).dtype.kind == "f":
                    feature.float_list.value.extend(np.ravel(value))
                else:
                    feature.int64_list.value.extend(np.ravel(value))
            writer.write(example.SerializeToString())
    return path


@pytest.mark.parametrize("compression", [None, "GZIP"])
@pytest.mark.parametrize("form", ["floats", "tensor", "raw"])
def test_what_tensorflow_wrote_is_read(tf, tmp_path, compression, form):
    encode = {
        "floats": np.asarray,
        "tensor": lambda x: tf.io.serialize_tensor(x).numpy(),
        "raw": np.ndarray.tobytes,
    }[form]
    examples = [{"x": encode(x), "label": n - 1, "id": b"a"} for n, x in enumerate(X)]
    write(tf, tmp_path / "train-00000-of-00001", examples, compression)
    dataset = pickle.loads(pickle.dumps(open_dataset(tmp_path, MODEL)))
    assert_array_equal(fed(dataset), X, strict=True)
    assert labels(dataset.subset([2, 0])) == [1, -1]


def test_the_fingerprint_is_the_one_that_released_checkpoints_hold(tf, tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecord, "file_identity", lambda path: "a.tfrecord:100:0")
    path = write(tf, tmp_path / "a.tfrecord", [{"x": x, "label": 1} for x in X])
    assert open_dataset(path, MODEL).fingerprint().startswith("580606be2cb69a00")


def test_encoded_images_and_sequences_of_any_length(tf, tmp_path):
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    image = tf.io.encode_png(pixels).numpy()
    examples = [{"image/encoded": image, "ids": ids} for ids in ([1, 2, 3], [4])]
    path = write(tf, tmp_path / "a.tfrecord", examples)
    options = DataOptions(mean=(1,), names={"x": "image/encoded"})
    assert_array_equal(fed(open_dataset(path, taking(x=(1, 4, 4, 3)), options)), [pixels - 1.0] * 2)
    dataset = open_dataset(path, taking("int32", ids=(-1, -1)))
    assert [sample.feed["ids"].tolist() for sample in dataset] == [[[1, 2, 3]], [[4]]]


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([], "no samples"),
        ([{"y": X[0]}], "expected 'x', found 'y'"),
        ([{"x": X[0]}, {"y": X[0]}], "no 'x' in sample 1"),
        ([{"x": X[0, 0]}], "expected 8 values, found 4"),
        ([{"x": b"text"}], "Wrong type"),
        ([{"x": X[0]}, {"x": X[0] * np.nan}], "NaN in sample 1"),
    ],
)
def test_wrong_examples(tf, tmp_path, examples, message):
    with pytest.raises(QuantkitError, match=message):
        list(open_dataset(write(tf, tmp_path / "a.tfrecord", examples), MODEL))


def test_damage_anywhere_is_refused(tf, tmp_path):
    path = write(tf, tmp_path / "a.tfrecord", [{"x": X[0]}])
    content = path.read_bytes()
    for place in range(len(content)):
        flipped = content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]
        for damaged in (flipped, content[:place]):
            path.write_bytes(damaged)
            with pytest.raises(QuantkitError, match=r"a\.tfrecord"):
                list(open_dataset(path, MODEL))
