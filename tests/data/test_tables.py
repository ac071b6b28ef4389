import numpy as np
import pytest
from numpy.testing import assert_array_equal

from quantkit.data import DataOptions, open_dataset
from quantkit.errors import QuantkitError
from tests.data.models import fed, labels, taking

MODEL = taking(x=(-1, 2))


def read(tmp_path, text, model=MODEL, encoding="utf-8", **names):
    (tmp_path / "a.CSV").write_bytes(text.encode(encoding))
    return open_dataset(tmp_path / "a.CSV", model, DataOptions(names=names))


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2\n3,0.25",
        "1.5 -2\n3   2.5e-1\n",
        "1,5;-2\n3;0,25\n",
        "1,5\t\N{MINUS SIGN}2\r\n3\t0,25\r\n",
        'a,b\n"1,5",-2\n3,"0,25"\n',
        "\ufeffa, b,\r1.5, -2,\r\r3, .25,\r,,\r",
        "sep=;\nMeasurements, 2024;\n;\na;b\nmm;kg\n1,5;-2\n3;0,25\n",
        "# a,b\n1.5,-2\n# a remark\n3,0.25\n",
        ",a,b\n0,1.5,-2\n1,3,0.25\n",
        "0,1\n1.5,-2\n3,0.25\n",
        ",0,1\n0,1.5,-2\n1,3,0.25\n",
        "id,x_1,x_0\nfirst,-2,1.5\nsecond,0.25,3\n",
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    expected = np.array([[1.5, -2], [3, 0.25]], np.float32)
    assert_array_equal(fed(read(tmp_path, text)), expected, strict=True)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_encodings(tmp_path, encoding):
    assert fed(read(tmp_path, "größe;b\n1,5;2\n", encoding=encoding)).tolist() == [[1.5, 2]]


def test_one_column(tmp_path):
    assert fed(read(tmp_path, "a\n0\n2.5\n", taking(x=(1, 1)))).tolist() == [[0], [2.5]]


def test_a_very_wide_row_takes_the_inputs_shape(tmp_path):
    x = np.arange(60_000).reshape(2, 100, 100, 3) % 251
    text = "\n".join(",".join(f"{value}.0" for value in row.ravel()) for row in x)
    assert_array_equal(fed(read(tmp_path, text, taking(x=(1, 100, 100, 3)))), x)


def test_labels_are_numbers_or_class_names(tmp_path):
    assert labels(read(tmp_path, "Label,a,b\n7,1,2\n3,1,2\n")) == [7, 3]
    assert labels(read(tmp_path, "a,b,kind\n1,2,oak\n1,2,ash\n", label="kind")) == [1, 0]


def test_inputs_take_their_columns_by_name(tmp_path):
    model = taking("int32", ids=(1, 2), size=(1,))
    (sample,) = read(tmp_path, "size,ids[0],ids[1]\n5,6,7\n", model)
    assert {k: x.tolist() for k, x in sample.feed.items()} == {"ids": [[6, 7]], "size": [5]}
    assert fed(read(tmp_path, "a,b,c\n1,2,3\n", x="c,a")).tolist() == [[3, 1]]
    with pytest.raises(QuantkitError, match=r"expected int32, found 5\.5"):
        read(tmp_path, "size,ids0,ids1\n5.5,6,7\n", model)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no samples"),
        ("a,b\n", "no samples"),
        ("a,b,c\n1,2,3\n", "expected 2 columns, found 3: 'a', 'b', 'c'"),
        ("a,b\n1,2\n3,n/a\n", "found 'n/a' in line 3, column 'b'"),
        ("a,b\n1,2\n3,\n", "Line 3 .* no value in column 'b'"),
        ("a,b\n1,\n3,4\n5,6\n", "Line 2 .* no value in column 'b'"),
        ("1,2\n3,4\n5,6,7\n", "Line 3 .* has 3 columns"),
        ("a,b\n1,2\n3,nan\n", r"NaN in sample 1 \(line 3"),
        ("1,5;2\n1.200;3\n", "decimal mark.*'1.200' in line 2.*'1,5' in line 1"),
        ('"1,200",2\n', "decimal mark"),
        ("1.200,5;2\n3;4\n", "thousands separators"),
        ("PK\x03\x04\0\0", "not lines of text"),
    ],
)
def test_what_cannot_be_read_names_its_cause(tmp_path, text, message):
    with pytest.raises(QuantkitError, match=message):
        read(tmp_path, text)
