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
        ("a,b\n1,2\n3,n/a\n", "found 'n/a' in line 3, column 'b'. Fill it in"),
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


def folder_of(tmp_path, *texts, encoding="utf-8"):
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.csv").write_bytes(text.encode(encoding))
    return tmp_path


def labelled(*names):
    return "a,b,label\n" + "".join(f"1.5,2,{name}\n" for name in names)


@pytest.mark.parametrize(
    ("encoding", "ascii_rows"),
    [("cp1251", 1), ("cp1251", 21_000), ("utf-8", 1), ("utf-8-sig", 1), ("utf-16", 1)],
)
def test_class_names_stay_apart_in_any_encoding(tmp_path, encoding, ascii_rows):
    (tmp_path / "a.csv").write_text(labelled(*["ant"] * ascii_rows, "кот", "пёс", "кит"), encoding)
    dataset = open_dataset(tmp_path, MODEL)
    assert labels(dataset)[-4:] == [0, 2, 3, 1]
    assert any("a.csv is not UTF-8" in note for note in dataset.notes) == (encoding == "cp1251")


def test_the_same_bytes_are_one_class_in_every_file(tmp_path):
    texts = labelled("кошка", "собака", "да") + "# измерения за прошлую неделю\n", labelled("да")
    assert labels(open_dataset(folder_of(tmp_path, *texts, encoding="cp1251"), MODEL)) == [
        1,
        2,
        0,
        0,
    ]


def test_a_file_may_end_in_a_legacy_byte(tmp_path):
    text = "Größe 20 °C\n" + labelled("klein", "groß").rstrip()
    assert labels(read(tmp_path, text, encoding="cp1252")) == [1, 0]


def test_legacy_bytes_in_a_title_change_nothing(tmp_path):
    dataset = read(tmp_path, "Größe bei 20 °C\n" + labelled("dog", "cat"), encoding="cp1252")
    assert (fed(dataset).tolist(), labels(dataset), dataset.notes) == ([[1.5, 2]] * 2, [1, 0], [])


@pytest.mark.parametrize(
    ("names", "numbers", "warning"),
    [
        (("dog", "Dog", "cat"), [2, 0, 1], "'Dog', 'dog'"),
        (("big dog", "big  dog"), [1, 0], "'big  dog', 'big dog'"),
        (("caf\xe9", "cafe\u0301"), [1, 0], "Unicode form"),
        (("dog.", "dog"), [1, 0], "'dog', 'dog.'"),
        (("2", "10", "NA"), [1, 0, 2], "numbers but for 'NA'"),
    ],
)
def test_suspect_class_names_keep_their_numbers_with_a_warning(tmp_path, names, numbers, warning):
    dataset = read(tmp_path, labelled(*names))
    (note,) = dataset.notes
    assert labels(dataset) == numbers and warning in note


@pytest.mark.parametrize("second", ["b,a\n4,3\n", "B;label;A\n4;1;3\n", '"b" "a"\n"1" 4 3\n'])
def test_files_are_read_in_the_column_order_of_the_first(tmp_path, second):
    folder_of(tmp_path, "a,b\n1,2\n", second)
    for source in (tmp_path, sorted(tmp_path.iterdir())):
        dataset = open_dataset(source, MODEL)
        assert fed(dataset).tolist() == [[1, 2], [3, 4]]
        assert "0.csv in another order" in dataset.notes[0]


@pytest.mark.parametrize("second", ["3,4\n", "c,d\n3,4\n", "a,c\n3,4\n", "label,a,b\n1,3,4\n"])
def test_files_with_other_names_are_read_by_position(tmp_path, second):
    dataset = open_dataset(folder_of(tmp_path, "a,b\n1,2\n", second), MODEL)
    assert (fed(dataset).tolist(), dataset.notes) == ([[1, 2], [3, 4]], [])


def test_a_moved_column_among_other_names_is_refused(tmp_path):
    with pytest.raises(QuantkitError, match=r"1\.csv .*0\.csv: found 'b' in place of 'a'"):
        open_dataset(folder_of(tmp_path, "a,b\n1,2\n", "b,c\n4,3\n"), MODEL)


def lines_of(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def spectra(width, low=0, high=1):
    return np.random.default_rng(0).uniform(low, high, (12, width)).astype(np.float32)


@pytest.mark.parametrize(
    ("axis", "low", "high"),
    [
        ([400, 410, 420], 0, 1),
        ([400, 410, 420], 0, 100),
        ([400, 410, 420], 20_000, 60_000),
        ([443, 490, 560, 665], 0, 1),
        (range(4000, 400, -100), 0, 2),
        (np.geomspace(400, 700, 16).round(2), 0, 300),
        (np.arange(0, 8, 0.5), -1, 1),
    ],
)
def test_a_header_of_wavelengths_is_no_sample(tmp_path, axis, low, high):
    x = spectra(len(axis), low, high)
    dataset = read(tmp_path, lines_of([axis, *x]), taking(x=(1, len(axis))))
    assert_array_equal(fed(dataset), x)
    assert "a.CSV, line 1 (" in dataset.notes[0] and "the columns' names" in dataset.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        "400,410,420,label\n0.5,0.25,1,7\n1,0,0.5,7\n",
        "label,400,410,420\n7,0.5,0.25,1\n7,1,0,0.5\n",
        ",400,410,420\n0,0.5,0.25,1\n1,1,0,0.5\n",
        "Spectra\n400,0;410,5;421,0\nnm;nm;nm\n0,5;0,25;1\n1;0;0,5\n",
        '"400" "410" "420"\n"1" 0.5 0.25 1\n"2" 1 0 0.5\n',
    ],
)
def test_wavelengths_beside_other_names(tmp_path, text):
    assert fed(read(tmp_path, text, taking(x=(1, 3)))).tolist() == [[0.5, 0.25, 1], [1, 0, 0.5]]


@pytest.mark.parametrize(
    "rows",
    [
        [[1, 2, 3], [4, 5, 6]],
        [[1, 2, 3], [0, 0, 0]],
        [[1, 20, 300], [2, 25, 280], [1.5, 22, 310]],
        [[10.5, 31.25, 90.5], *spectra(3)],
        np.sort(spectra(16)),
        np.arange(1, 161).reshape(10, 16),
    ],
)
def test_a_first_sample_that_happens_to_rise_is_kept(tmp_path, rows):
    dataset = read(tmp_path, lines_of(rows), taking(x=(1, len(rows[0]))))
    assert_array_equal(fed(dataset), rows)
    assert dataset.notes == []


@pytest.mark.parametrize(("above", "high"), [("", 1000), ("a,b,c,d,e,f,g,h\n", 1)])
def test_a_doubtful_first_row_is_kept_with_a_warning(tmp_path, above, high):
    rows = [range(400, 480, 10), *spectra(8, high=high)]
    dataset = read(tmp_path, above + lines_of(rows), taking(x=(1, 8)))
    assert len(dataset) == 13 and "was read as a sample" in dataset.notes[0]


@pytest.mark.parametrize(
    "start",
    [
        "NA,NA,1.5",
        "NA,NA,NA",
        "#N/A,,",
        "-,-,1.5",
        "Measurements\n?,?,1",
        "a,b,c\nnull,null,1",
        "a,b,c\nERR,ERR,1.5",
        "a,b,c\nmm,kg,s\nn/a,n/a,n/a",
        "a,b,c,label\nNA,NA,NA,ant",
        "label,a,b,c\ndog,,,",
        "label,a,b,c\nant,5,,",
    ],
)
def test_a_first_row_with_gaps_is_an_error_like_any_other(tmp_path, start):
    row = {"a,b,c,l": "1,5,3,dog", "label,a": "dog,1,5,3"}.get(start[:7], "1,5,3")
    line = start.count("\n") + 1
    with pytest.raises(QuantkitError, match=rf"a\.CSV.* line {line},|Line {line} of .*a\.CSV"):
        read(tmp_path, f"{start}\n{row}\n{row}\n", taking(x=(1, 3)))


@pytest.mark.parametrize(
    "above",
    [
        "Na,K,Ca",
        "NA,EU,ASIA",
        "a,b,c\n-,-,-",
        "a,b,c\nn/a,mm,1",
        "Run 3, left",
        "a,b,c\nWalk,,",
        "Device,left,wrist\nRate,100,Hz\na,b,c",
    ],
)
def test_names_units_and_titles_are_not_samples_with_gaps(tmp_path, above):
    dataset = read(tmp_path, f"{above}\n1,5,3\n2,6,4\n", taking(x=(1, 3)))
    assert (fed(dataset).tolist(), dataset.notes) == ([[1, 5, 3], [2, 6, 4]], [])


@pytest.mark.parametrize("names", [{}, {"x": "a,b"}])
@pytest.mark.parametrize(
    ("text", "warned"),
    [
        ('"a" "b" "label"\n"1" 1.5 -2 "dog"\n"2" 3 0.25 "cat"\n', False),
        ("label\ta\tb\nMazda RX4\t1\t1.5\t-2\nValiant\t0\t3\t0.25\n", False),
        ('"a";"b";"label"\n"17";1,5;-2;1\n"4";3;0,25;0\n', True),
    ],
)
def test_a_table_from_r_has_no_name_for_its_row_names(tmp_path, text, warned, names):
    dataset = read(tmp_path, text, **names)
    assert (fed(dataset).tolist(), labels(dataset)) == ([[1.5, -2], [3, 0.25]], [1, 0])
    assert bool(dataset.notes) == warned


def test_one_column_from_r(tmp_path):
    dataset = read(tmp_path, '"x"\n"1" 0.5\n"2" 7\n', taking(x=(1, 1)))
    assert fed(dataset).tolist() == [[0.5], [7]]


@pytest.mark.parametrize("text", ["a,b,\n1,5,9\n2,6,9\n", "a,b\n1,5,9\n1,6,9\n"])
def test_a_last_column_without_a_name_shifts_nothing(tmp_path, text):
    assert fed(read(tmp_path, text, x="a,b"))[0].tolist() == [1, 5]
