"""CSV files as people save them."""

import gzip

import numpy as np
import pandas as pd
import pytest
from support import columns_of

import keras_sharedfeed as sf

CLEAN = "id,size,name\n1,0.5,Zoë\n2,,b\n3,12.25,c\n"
EXPECTED = {"id": [1, 2, 3], "size": [0.5, np.nan, 12.25], "name": ["Zoë", "b", "c"]}


def read(folder, *files, **options):
    for number, data in enumerate(files):
        (folder / f"{number}.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
    return columns_of(sf.read_csv(folder / "*.csv", **options))


def assert_columns(actual, expected):
    assert list(actual) == list(expected)
    for name, values in expected.items():
        values = np.array(values, object if isinstance(values[0], str) else None)
        np.testing.assert_array_equal(actual[name], values, strict=True)


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 unmarked": CLEAN.encode("utf-16-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "title": "Sizes: as measured\n\n" + CLEAN,
    "padded title": "Sizes,,\n,,\n" + CLEAN,
    "spaces": CLEAN.replace(",", ", "),
    "spaces and a quoted cell": CLEAN.replace(",", ", ").replace(", b", ',"b"'),
    "padded names": CLEAN.replace("id,size", " id ,size  "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "all quoted": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "repeated header": CLEAN.replace("3,", "id,size,name\n3,"),
    **{
        f"missing as {word}": CLEAN.replace(",,", f",{word},")
        for word in ["NA", "n/a", "Null", "?", "-"]
    },
}


@pytest.mark.parametrize("form", SAVED)
def test_each_way_of_saving_gives_the_same_batches(tmp_path, form):
    assert_columns(read(tmp_path, SAVED[form]), EXPECTED)


@pytest.mark.xfail(raises=sf.FeedError, strict=True, reason="the title is taken for the header")
def test_a_title_may_hold_a_comma(tmp_path):
    assert_columns(read(tmp_path, "Sizes, as measured\n\n" + CLEAN), EXPECTED)


def test_another_file_may_have_another_order_case_and_dialect(tmp_path):
    actual = read(tmp_path, "id,size,name\n1,0.5,Zoë\n", "", "NAME; Size ;Id\nb;;2\nc;12,25;3\n")
    assert_columns(actual, EXPECTED)


def test_rows_agree_with_pandas_across_chunks_with_quotes_and_late_types(tmp_path):
    rng, n = np.random.default_rng(0), 60_000
    frame = pd.DataFrame(
        {
            "int": rng.integers(-(2**62), 2**62, n),
            "float": rng.normal(size=n) * 10.0 ** rng.integers(-9, 9, n),
            "text": rng.choice(["a,b", 'say "hi"', "two\nlines", "plain"], n),
            "flag": rng.random(n) < 0.5,
            "late decimal": [*["1"] * (n - 1), "1.5"],
            "late value": [*[""] * (n - 1), "7"],
            "late accent": [*["e"] * (n - 1), "é"],
        }
    )
    for encoding in ("utf-8", "cp1252"):
        actual = read(tmp_path, frame.to_csv(index=False).encode(encoding))
        expected = pd.read_csv(tmp_path / "0.csv", encoding=encoding)
        assert_columns(actual, {name: column.tolist() for name, column in expected.items()})


def test_a_quote_inside_a_field_is_only_a_character(tmp_path):
    assert read(tmp_path, 'a,b\n5" pipe,1\n"x\ny",2\n')["a"].tolist() == ['5" pipe', "x\ny"]


def test_late_text_makes_a_column_text_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="read as text because of 'oops'"):
        actual = read(tmp_path, "a,b\n" + "1,2\n" * 200_000 + "oops,2\n")
    assert actual["a"][[0, -1]].tolist() == ["1", "oops"]


def test_a_spreadsheet_error_among_few_numbers_is_named(tmp_path):
    with pytest.warns(UserWarning, match="because of '#DIV/0!'"):
        read(tmp_path, "a,b\n1.5,2\n#DIV/0!,2\n")


@pytest.mark.parametrize(
    ("data", "message", "options", "expected"),
    [
        ('a,b\n"1,234",x\n', 'thousands=","', {"thousands": ","}, [1234]),
        ('a,b\n"1,5",x\n', 'decimal=","', {"decimal": ","}, [1.5]),
        ("a;b\n1.234,5;x\n", "thousands=", {"thousands": "."}, [1234.5]),
        ("a;b\n1.234;0,5\n", 'thousands="."', {"thousands": "."}, [1234]),
        ("a,b\n$5,x\n", "dtype=", {"dtype": {"A": str}}, ["$5"]),
        ("1.5,x\n2.5,y\n", "header=None", {"names": ["a", "b"]}, [1.5, 2.5]),
        ("a;b,c\nx;y,z\n", "Pass sep=", {"sep": ";"}, ["x"]),
        ("a,a\n1,2\n", "names=", {"header": 0, "names": ["a", "b"]}, [1]),
        ('b, a\n1, "x"\n', "line 2.*quotechar=", {"quotechar": "'"}, ['"x"']),
        ("a b c\n1 2 3\n", "sep=' '", {"sep": " "}, [1]),
        ('a,b\n"1,2\n', "line 2.*quotechar=", {"quotechar": "'"}, ['"1']),
        ("a,b\nПривет,1\n".encode("cp1251"), "encoding=", {"encoding": "cp1251"}, ["Привет"]),  # noqa: RUF001
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(
    tmp_path, data, message, options, expected
):
    with pytest.raises(sf.FeedError, match=message):
        read(tmp_path, data)
    assert read(tmp_path, data, **options)["a"].tolist() == expected


def test_label_columns_and_dtype(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    source = sf.read_csv(
        tmp_path / "a.csv", label=" ID", columns=["Size"], dtype={"size": "float32"}
    )
    ((features, label),) = sf.SharedQueueDataset(source, 3, workers=0)
    assert (list(features), features["size"].dtype, label.tolist()) == (
        ["size"],
        "float32",
        [1, 2, 3],
    )


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ([], {}, "No local file matches"),
        (["a,b\n"], {}, "has no rows"),
        ([CLEAN], {"label": "colour"}, r"no column 'colour'.*\['id', 'size', 'name'\]"),
        ([CLEAN, "id,size\n1,2\n"], {}, r"1\.csv has no column 'name'"),
        (["id,size\n1,2\n", CLEAN], {}, r"1\.csv has 'name'"),
        ([CLEAN], {"dtype": {"size": int}}, "cannot be int64"),
        ([CLEAN], {"sep": "::"}, "one character"),
        ([gzip.compress(CLEAN.encode())[:-9]], {}, "damaged gzip"),
        ([b"PK\x03\x04sheet"], {}, "workbook"),
        (['a,b\n1,2\n"' + "x" * 17_000_000], {}, r"16\.0 MB.*line 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(tmp_path, files, options, message):
    with pytest.raises(sf.FeedError, match=message):
        read(tmp_path, *files, **options)


def test_a_ragged_row_is_reported_with_its_line_or_skipped_and_counted(tmp_path):
    lines = ["a,b", '0,"two\nlines"', *(f"{n},x" for n in range(1, 100_000))]
    lines[90_000], lines[90_005] = "1,2,3", "1"
    (tmp_path / "a.csv").write_text("\n".join(lines))
    source = sf.read_csv(tmp_path / "a.csv")
    with pytest.raises(sf.FeedError, match=r"a\.csv, line 90002: .*'1,2,3' has 3"):
        sf.SharedQueueDataset(source, 1000)
    data = sf.SharedQueueDataset(source, 1000, on_error="skip", workers=1)
    with pytest.warns(UserWarning, match="line 90002|line 90007") as warned:
        rows = np.concatenate([batch["a"] for batch in data])
    assert rows.tolist() == [n for n in range(100_000) if n not in (89_999, 90_004)]
    assert data.stats().skipped == len(warned) == 2
