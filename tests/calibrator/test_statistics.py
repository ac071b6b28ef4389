import json
import zipfile

import numpy as np
import pytest

from quantkit.calibrator import Statistics
from quantkit.errors import QuantkitError
from quantkit.ir import Model
from tests.calibrator import models
from tests.calibrator.models import normal, statistics


@pytest.fixture(scope="module")
def stats():
    return statistics(models.dense(), normal(20, 4))


@pytest.fixture
def saved(stats, tmp_path):
    stats.save(tmp_path / "model.stats")
    return tmp_path / "model.stats"


def edit_header(path, edit, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        header, arrays = json.loads(archive.read("header.json")), archive.read("arrays.bin")
    edit(header)
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("header.json", json.dumps(header))
        archive.writestr("arrays.bin", arrays)


def test_merged_parts_save_the_same_bytes_as_the_whole(stats, saved, tmp_path):
    x = normal(20, 4)
    merged = statistics(models.dense(), x[:6:-1]).merge(statistics(models.dense(), x[:7]))
    merged.save(str(tmp_path / "merged"))
    assert (tmp_path / "merged").read_bytes() == saved.read_bytes()
    loaded = Statistics.load(str(saved))
    assert loaded == stats
    assert (loaded.sample_count, loaded["x"].max) == (20, x.max())
    assert loaded != statistics(models.dense(), x + 1)


def test_an_unknown_name_is_answered_with_similar_ones(stats):
    with pytest.raises(QuantkitError, match="Did you mean 'hidden'"):
        stats["hiden"]
    with pytest.raises(KeyError, match=r"list\(stats\)"):
        stats["qqq"]
    assert "qqq" not in stats
    assert stats.get("qqq") is None


def change_activation(model: Model):
    model.graphs[0].nodes[0].options["fused_activation_function"] = "RELU"


def change_one_weight(model: Model):
    weights = model.graphs[0].nodes[0].input(1)
    weights.data = weights.data.copy()
    weights.data[2, 3] += 1e-3


def change_op(model: Model):
    model.graphs[0].nodes[1].op = "LOGISTIC"


@pytest.mark.parametrize("change", [change_activation, change_one_weight, change_op])
def test_statistics_of_another_model_are_refused(stats, change):
    model = models.dense()
    stats.check_matches(model)
    change(model)
    with pytest.raises(QuantkitError, match="another model"):
        stats.check_matches(model)
    with pytest.raises(QuantkitError, match="another model"):
        stats.merge(statistics(model, normal(2, 4)))


def test_fixing_the_batch_size_keeps_the_fingerprint(stats):
    model = models.dense()
    for tensor in model.tensors():
        tensor.shape = tensor.allocated_shape
    assert statistics(model, normal(20, 4)) == stats


def test_damage_is_refused_or_harmless(stats, saved):
    content, rng, refused = saved.read_bytes(), np.random.default_rng(0), 0
    for position in [*rng.integers(0, len(content), 100), *range(len(content) - 140, len(content))]:
        damaged = bytearray(content)
        damaged[position] ^= 1 << int(rng.integers(8))
        saved.write_bytes(damaged)
        try:
            assert Statistics.load(saved) == stats
        except QuantkitError as error:
            refused += saved.name in str(error)
    assert refused > 100


@pytest.mark.parametrize("length", [0, 3, 500, -1])
def test_a_truncated_file_is_refused(saved, length):
    saved.write_bytes(saved.read_bytes()[:length])
    with pytest.raises(QuantkitError, match=r"model\.stats is damaged"):
        Statistics.load(saved)


@pytest.mark.parametrize(
    "edit",
    [
        lambda header: header.update(format="quantkit checkpoint"),
        lambda header: header.update(content=[]),
        lambda header: header["content"]["tensors"][0][1].update(min=1e9),
        lambda header: header["content"]["tensors"][0][1].update(sums=10**9),
        lambda header: header["content"]["tensors"][0][2][0].update(shape=[10**12]),
        lambda header: header["content"]["tensors"][0][2][0].update(dtype="O"),
        lambda header: header["content"]["tensors"][0][2][2].update(shape=[2]),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(saved, edit):
    edit_header(saved, edit)
    with pytest.raises(QuantkitError, match="damaged"):
        Statistics.load(saved)


def test_other_files_are_refused(saved, tmp_path):
    np.savez(tmp_path / "samples.npz", x=normal(2, 4))
    with pytest.raises(QuantkitError, match="not a quantkit statistics file"):
        Statistics.load(tmp_path / "samples.npz")
    with pytest.raises(QuantkitError, match=r"Cannot read .*absent"):
        Statistics.load(tmp_path / "absent")
    edit_header(saved, lambda header: header.update(version=2))
    with pytest.raises(QuantkitError, match="newer quantkit"):
        Statistics.load(saved)
    edit_header(saved, lambda header: header.update(version=1), zipfile.ZIP_DEFLATED)
    with pytest.raises(QuantkitError, match="damaged"):
        Statistics.load(saved)
