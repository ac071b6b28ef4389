import io
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from quantkit.data import DataOptions, open_dataset
from quantkit.errors import QuantkitError
from quantkit.ir.running import run_with
from tests.data.models import fed, labels, taking, values, with_signatures, with_state


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("store", [np.asarray, np.asfortranarray, lambda x: x.astype(">f8")])
def test_an_archive_gives_its_rows_in_any_order(tmp_path, save, store):
    x = values(9, 3, 2)
    save(tmp_path / "a.npz", x=store(x), labels=np.arange(9.0), notes=np.array([{}]))
    dataset = open_dataset(tmp_path / "a.npz", taking(x=(-1, 3, 2)))
    assert_array_equal(fed(dataset), x, strict=True)
    chosen = dataset.subset([7, 2, 2, 8])
    assert_array_equal(fed(chosen), x[[7, 2, 2, 8]])
    assert [sample.index for sample in chosen] == labels(chosen) == [7, 2, 2, 8]


def test_two_passes_over_a_compressed_archive_can_interleave(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=values(6, 4))
    dataset = open_dataset(tmp_path / "a.npz", taking(x=(1, 4)))
    list(dataset)
    pairs = zip(dataset, dataset.subset(range(5, -1, -1)), strict=True)
    found = [(a.feed["x"] + b.feed["x"])[0] for a, b in pairs]
    assert_array_equal(found, values(6, 4) + values(6, 4)[::-1])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_memory_does_not_grow_with_the_archive(tmp_path, save):
    save(tmp_path / "a.npz", x=np.zeros((400, 25_000), np.float32))
    tracemalloc.start()
    dataset = open_dataset(tmp_path / "a.npz", taking(x=(1, 25_000)))
    count = sum(1 for _ in dataset) + sum(1 for _ in dataset.subset([399]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 401
    assert peak < 6_000_000


@pytest.mark.parametrize(
    ("expected", "stored", "count", "sample"),
    [
        ((1, 4), (5, 1, 4), 5, (1, 4)),
        ((1, 4), (5, 1, 1, 4), 5, (1, 4)),
        ((1, 4), (4,), 1, (1, 4)),
        ((4,), (5, 4), 5, (4,)),
        ((), (5,), 5, ()),
        ((), (), 1, ()),
        ((1, 1), (5,), 5, (1, 1)),
        ((1, 1, 4), (5, 4), 5, (1, 1, 4)),
        ((-1, 6, 7, 1), (5, 6, 7), 5, (1, 6, 7, 1)),
        ((-1, -1, -1, 1), (5, 6, 7), 5, (1, 6, 7, 1)),
        ((-1, -1, -1, 1), (6, 7, 1), 1, (1, 6, 7, 1)),
        ((1, 6, 7), (5, 6, 7, 1), 5, (1, 6, 7)),
        ((-1, -1, 8), (5, 12, 8), 5, (1, 12, 8)),
        ((-1, -1, 8), (12, 8), 1, (1, 12, 8)),
        ((2, 4), (5, 2, 4), 5, (2, 4)),
        ((2, 4), (5, 4), 2, (2, 4)),
        (None, (5, 4), 5, (1, 4)),
    ],
)
def test_axes_of_size_one_may_be_missing_or_extra(tmp_path, expected, stored, count, sample):
    x = values(*stored)
    np.save(tmp_path / "a.npy", x)
    for source in (tmp_path / "a.npy", np.asarray(x)):
        feeds = [s.feed["x"] for s in open_dataset(source, taking(x=expected))]
        assert [feed.shape for feed in feeds] == [sample] * count
        assert_array_equal(np.ravel(feeds), np.ravel(x)[: np.size(feeds)])


def test_channels_move_where_only_one_layout_fits():
    first = values(2, 3, 5, 6)
    last = first.transpose(0, 2, 3, 1)
    assert_array_equal(fed(open_dataset(first, taking(x=(1, 5, 6, 3)))), last)
    assert_array_equal(fed(open_dataset(first, taking(x=(-1, -1, -1, 3)))), last)
    assert_array_equal(fed(open_dataset(last, taking(x=(1, 3, 5, 6)))), first)
    cube = values(2, 3, 3, 3)
    assert_array_equal(fed(open_dataset(cube, taking(x=(1, 3, 3, 3)))), cube)
    with pytest.raises(QuantkitError, match="Wrong shape"):
        open_dataset(values(2, 5, 6), taking(x=(1, 6, 5)))


@pytest.mark.parametrize("name", ["x", "X", "arr_0", "serving_default/x", "serving_default_x:0"])
def test_spellings_of_a_name(name):
    assert len(open_dataset({name: values(3, 4)}, taking(x=(1, 4)))) == 3


def test_inputs_that_differ_in_case_are_not_confused():
    with pytest.raises(QuantkitError, match="expected 'x', 'X', found 'x'"):
        open_dataset({"x": values(3, 4)}, taking(x=(1, 4), X=(1, 4)))


def test_names_can_be_mapped():
    options = DataOptions(names={"x": "pixels", "label": "y"})
    dataset = open_dataset({"pixels": values(2, 4), "y": [3, 1]}, taking(x=(1, 4)), options)
    assert_array_equal(fed(dataset), values(2, 4))
    assert labels(dataset) == [3, 1]
    with pytest.raises(QuantkitError, match="'x', which is neither 'label' nor one of"):
        open_dataset({}, taking(z=(1, 4)), options)


@pytest.mark.parametrize(
    ("arrays", "dtype", "message"),
    [
        ({"y": values(3, 4)}, "float32", "Wrong names in .*a.npz: expected 'x', found 'y'"),
        ({}, "float32", "expected 'x', found nothing"),
        ({"x": values(3, 5)}, "float32", r"'x' .* expected samples of \[1, 4\], found .*\[3, 5\]"),
        ({"x": values(3, 4)}, "int32", "'x' .* expected int32, found float32"),
        ({"x": np.ones((3, 4), np.int16)}, "float32", "expected float32, found int16"),
        ({"x": np.full((3, 4), "a")}, "float32", "expected float32, found text"),
        ({"x": np.array([[1], [1, 2]], object)}, "float32", "found Python objects"),
        ({"x": values(0, 4)}, "float32", "no samples in .*a.npz"),
        ({"x": values(3, 4), "label": [1, 2]}, "float32", "3 for 'x', 2 for the labels"),
        ({"x": np.full((1, 4), 1e300)}, "float32", r"1e\+300 in sample 0 .* float32 cannot hold"),
        ({"x": np.full((1, 4), 2**40)}, "int32", "int32 cannot hold"),
    ],
)
def test_wrong_data_says_what_was_expected_and_found(tmp_path, arrays, dtype, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(QuantkitError, match=message):
        list(open_dataset(tmp_path / "a.npz", taking(dtype, x=(1, 4))))


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_value_that_is_not_finite_names_its_sample_and_input(value, word):
    bad = values(9, 4)
    bad[7, 2] = value
    dataset = open_dataset({"a": values(9, 4), "b": bad}, taking(a=(1, 4), b=(1, 4)))
    with pytest.raises(QuantkitError, match=rf"'b' has {word} in sample 7 .* at \[0, 2\]"):
        list(dataset.subset([6, 7]))


def test_widths_and_pixels_are_converted():
    ids = fed(open_dataset(np.array([[1, 2]], np.int64), taking("int32", x=(1, 2))))
    assert_array_equal(ids, np.array([[1, 2]], np.int32), strict=True)
    pixels = fed(open_dataset(np.array([[0, 255]], np.uint8), taking(x=(1, 2))))
    assert_array_equal(pixels, np.array([[0, 255]], np.float32), strict=True)


def test_signatures_take_their_own_arrays():
    model = with_signatures(a=taking(x=(1, 4)), b=taking(x=(1, 2)))
    dataset = open_dataset({"b/x": values(1, 2), "a/x": values(2, 4), "gone/x": [0]}, model)
    assert [(s.signature, s.feed["x"].size) for s in dataset] == [("a", 4), ("a", 4), ("b", 2)]
    assert open_dataset({"x": values(2, 2)}, model).signatures == ["b", "b"]
    with pytest.raises(QuantkitError, match="expected 'a/x', 'b/x', found 'a/x', 'b/y'"):
        open_dataset({"a/x": values(2, 4), "b/y": values(2, 2)}, model)
    with pytest.raises(QuantkitError, match="Wrong shape"):
        open_dataset({"a/x": values(2, 4), "b/x": values(2, 3)}, model)


def test_state_inputs_may_be_left_out():
    model, pairs = with_state((1, 4))
    for data in ({"x": values(1, 4)}, values(1, 4)):
        assert [list(s.feed) for s in open_dataset(data, run_with(model, pairs))] == [["x"]]
    both = {"x": values(1, 4), "state": values(1, 2)}
    assert [list(s.feed) for s in open_dataset(both, run_with(model, pairs))] == [["x", "state"]]


def claiming(shape):
    file = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + bytes(64)


@pytest.mark.parametrize("compression", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_file_that_claims_more_than_it_holds_is_refused(tmp_path, compression):
    path = tmp_path / "a.npz"
    if compression is None:
        path.write_bytes(claiming((10**8, 4)))
    else:
        with zipfile.ZipFile(path, "w", compression) as archive:
            archive.writestr("x.npy", claiming((10**8, 4)))
        # The archive's directory agrees with the false header.
        content = bytearray(path.read_bytes())
        struct.pack_into("<II", content, content.rindex(b"PK\x01\x02") + 20, 2**31, 2**31)
        path.write_bytes(content)
    with pytest.raises(QuantkitError, match=r"a\.npz"):
        open_dataset(path, taking(x=(1, 4)))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_anywhere_in_an_archive_is_an_error_or_harmless(tmp_path, save):
    path = tmp_path / "a.npz"
    save(path, x=values(3, 4))
    content = path.read_bytes()
    refused = 0
    for place in range(len(content)):
        flipped = content[:place] + bytes([content[place] ^ 0xFF]) + content[place + 1 :]
        for damaged in (flipped, content[:place]):
            path.write_bytes(damaged)
            try:
                assert_array_equal(fed(open_dataset(path, taking(x=(1, 4)))), values(3, 4))
            except QuantkitError as error:
                assert "a.npz" in str(error)
                refused += 1
    assert refused > len(content)


def test_a_folder_of_arrays_holds_samples_of_varying_length(tmp_path):
    for name, length in (("a.npy", 3), ("b.NPY", 7)):
        with (tmp_path / name).open("wb") as file:
            np.save(file, values(length, 8))
    shapes = [s.feed["x"].shape for s in open_dataset(tmp_path, taking(x=(1, -1, 8)))]
    assert shapes == [(1, 3, 8), (1, 7, 8)]


def test_paths_that_hold_no_data(tmp_path):
    (tmp_path / "a.pkl").touch()
    for name, message in (("b.npz", "no data at"), ("a.pkl", "format of"), ("", "no samples in")):
        with pytest.raises(QuantkitError, match=message):
            open_dataset(tmp_path / name, taking(x=(1, 4)))
