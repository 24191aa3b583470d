"""CSV files as people save them."""

import contextlib
import csv
import gzip

import numpy as np
import pandas as pd
import pytest
from support import columns_of

import keras_sharedfeed as sf

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("error::keras_sharedfeed.FeedWarning")]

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


MISSING = ["NA", "n/a", "Null", "?", "-"]
TITLES = [
    "Sizes: as measured\n\n",
    "Sizes\n",
    "Sizes,,\n,,\n",
    "Sizes, as measured\n\n",
    "Sizes, as measured\n",
    "Sizes, weights, and names\n",
    "Sizes, by id, name, year, and place\n",
    "Sizes, as measured\nSource: a ruler\n",
]
SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 unmarked": CLEAN.encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "spaces": CLEAN.replace(",", ", "),
    "spaces and a quoted cell": CLEAN.replace(",", ", ").replace(", b", ',"b"'),
    "padded names": CLEAN.replace("id,size", " id ,size  "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "all quoted": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "repeated header": CLEAN.replace("3,", "id,size,name\n3,"),
    "joined files with marks": CLEAN.replace("3,", "\ufeffid,size,name\n3,").encode("utf-8-sig"),
    **{f"missing as {word}": CLEAN.replace(",,", f",{word},") for word in MISSING},
    **{f"the title {title!r}": title + CLEAN for title in TITLES},
    "a title above semicolons": "Sizes, as measured\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n,,\n"),
    "UTF-32": CLEAN.encode("utf-32"),
    "spaces before quotes": CLEAN.replace(",", ", ").replace(", b", ', "b"'),
    "aligned with spaces": " id   size  name\n  1    0.5  Zoë\n  2     NA  b\n  3  12.25  c \n",
}


@pytest.mark.parametrize("form", SAVED)
def test_each_way_of_saving_gives_the_same_batches(tmp_path, form):
    assert_columns(read(tmp_path, SAVED[form]), EXPECTED)


ODD = 2**53 + 1
NAMED = {"header": None, "skiprows": 1, "names": ["a", "b"]}
CODES = [*map(str, range(30)), *(f"A/{n}" for n in range(10))]
JOINED = 'a\tb\n"x\t1\ny"\t2\n'
CERTAIN = [
    ("a,b\nNA,1\nNone,2\nDE,3\n,4\n", ["NA", "None", "DE", ""]),
    ("a,b\nNA,N/A\n1,2\n", [np.nan, 1]),
    ("a,a\n1,2\n", [1]),
    ("a;b\n1.234,5;x\n2,25;y\n", [1234.5, 2.25]),
    ('a,b\n"1,234.5",x\n"1,000",y\n', [1234.5, 1000]),
    ('a,b\n"1,234,567",x\n"1,000",y\n', [1234567, 1000]),
    ("a,b\n\N{MINUS SIGN}1.5,x\n", [-1.5]),
    (f"a,b\n{ODD},1\n{ODD - 1},2\n,3\n", [str(ODD), str(ODD - 1), ""]),
    ('"a" "b"\n"x y" 1\n"z"   2\n', ["x y", "z"]),
    ("a b c\n1 2 3\n", [1]),
    ("a::b\n1::x|y\n", [1]),
    ("a\nstd::map\nstd::set\n", ["std::map", "std::set"]),
    (f"a,b\n{ODD},1\nNA,2\n", [str(ODD), ""]),
    ('"a","b"\n"x",1,2\n"y",3,4\n', [1, 3]),
    ("a\nNew York\nSan Jose\n\n", ["New York", "San Jose"]),
    ("People,,\na,b,c\nx,y,z\n", ["x"]),
    ("a,b\n" + "".join(f"{code},1\n" for code in CODES), CODES),
    ('a,b\n1,"one\ntwo, three"\n2,"four, five"\n', [1, 2]),
]
AMBIGUOUS = [
    ('a,b\n"1,234",x\n', 'line 2.*thousands=","', {"thousands": ","}, [1234]),
    ('a,b\n"1,5",x\n', 'line 2.*decimal=","', {"decimal": ","}, [1.5]),
    ("a;b\n1.234;0,5\n", 'line 2.*thousands="."', {"thousands": "."}, [1234]),
    ('a,b\n"$4,000",x\n', "line 2.*dtype=", {"dtype": {"A": str}}, ["$4,000"]),
    ("a,b\n37%,x\n", "'37%' in line 2", {"dtype": str}, ["37%"]),
    ("a,b\n1.5,2\n#DIV/0!,2\n", "line 3.*na_values=", {"na_values": "#DIV/0!"}, [1.5, np.nan]),
    ("a;b,eur\nx;1,5\n", "line 1.*sep=", {"sep": ";"}, ["x"]),
    ("a;b|c\nx;y|z\n", "line 1.*sep=", {"sep": ";"}, ["x"]),
    ("a b\n1 x\n2 y\n", "line 1.*sep=", {"sep": r"\s+"}, [1, 2]),
    ("a,\nalice,x\nbob,y\n", "Line 1.*header=0", {"header": 0}, ["alice", "bob"]),
    ("17,red,3\n18,blue,4\n", "Line 1.*names=", {"names": [*"abc"]}, [17, 18]),
    ("2020-01-01,x\n2020-01-02,y\n", "Line 1", {"names": [*"ba"]}, ["x", "y"]),
    ("true,x\nfalse,y\n", "Line 1", {"names": [*"ab"]}, [True, False]),
    ("x,NA\ny,2\n", "Line 1", {"names": [*"ab"]}, ["x", "y"]),
    ("1.5,x\n2.5,y\n", "Line 1.*header=None", {"names": ["a", "b"]}, [1.5, 2.5]),
    ("a,b\nx,y\na,b\n", "Line 3.*header=0", {"header": 0}, ["x"]),
    ("a\n1\n\n3\n", "Line 3.*skip_blank_lines", {"skip_blank_lines": False}, [1, np.nan, 3]),
    ("a,b\nm,kg\n1,2\n", "line 2.*skiprows=", {**NAMED, "skiprows": 2}, [1]),
    ("a,b\nx,1,2\ny,3,4\n", "line 1.*skiprows=1", {**NAMED, "names": [*"nab"]}, [1, 3]),
    (f"a,b\n0.5,2\n{ODD},1\n", "line 3.*as float", {"dtype": float}, [0.5, 2.0**53]),
    ('a,b\n"1,2\n', "line 2.*quotechar=None", {"quotechar": None}, ['"1']),
    ('a\tb\n"x" y\t1\n', "line 2.*quotechar=None", {"quotechar": None}, ['"x" y']),
    ('a\tb\n"x\t1\nsay "y"\t2\n', "line 2.*quotechar=None", {"quotechar": None}, ['"x', 'say "y"']),
    (JOINED, "Line 2.*quotechar=None", {"quotechar": None}, ['"x', 'y"']),
    (JOINED, "Line 2.*quotechar='\"'", {"quotechar": '"'}, ["x\t1\ny"]),
    ("a,b\nZoë,1\n".encode("cp1252"), "Line 2.*encoding=", {"encoding": "cp1252"}, ["Zoë"]),
    ("a,b\nŁódź,1\n".encode("cp1250"), "Line 2.*encoding=", {"encoding": "cp1250"}, ["Łódź"]),
]  # fmt: skip


@pytest.mark.parametrize(("data", "expected"), CERTAIN)
def test_what_has_one_sensible_reading_needs_no_option(tmp_path, data, expected):
    assert_columns({"a": read(tmp_path, data)["a"]}, {"a": expected})


@pytest.mark.parametrize(("data", "message", "options", "expected"), AMBIGUOUS)
def test_what_has_two_readings_is_refused_with_its_line_and_the_option_that_settles_it(
    tmp_path, data, message, options, expected
):
    for _ in "built", "cached":
        with pytest.raises(sf.FeedError, match=message):
            read(tmp_path, data)
    assert_columns({"a": read(tmp_path, data, **options)["a"]}, {"a": expected})


@pytest.mark.parametrize(
    ("between", "sep"),
    [("::", "::"), ("||", "||"), (" \t ", r"\s+"), (" ; ", r"\s*;\s*"), ("§", "§")],
)
def test_a_separator_may_have_several_characters(tmp_path, between, sep):
    rows = [("a", "b", "c"), *((n, f'"x{between}{n}"', "é") for n in range(40_000))]
    text = "".join(between.join(map(str, row)) + "\r\n" for row in rows)
    found = read(tmp_path, text, sep=sep)
    assert found["a"].tolist() == [*range(40_000)]
    assert ({*found["c"]}, found["b"][-1]) == ({"é"}, f"x{between}39999")


def test_one_files_thousands_are_not_taken_for_anothers(tmp_path):
    with pytest.raises(sf.FeedError, match="differ in their separators"):
        read(tmp_path, 'a,b\n"1,234.5",x\n', "a;b\n1,234;y\n")


def test_a_label_that_two_columns_are_named_for_is_refused(tmp_path):
    with pytest.raises(sf.FeedError, match=r"two columns 'a'.*names="):
        read(tmp_path, "a,a,b\n1,2,3\n", label="a")


def test_partitions_are_columns(tmp_path):
    for number, folder in enumerate(
        ["year=2023/city=a", "year=2024/city=__HIVE_DEFAULT_PARTITION__"]
    ):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "a.csv").write_text(f"x\n{number}\n")
    expected = {"x": [0, 1], "year": [2023, 2024], "city": ["a", ""]}
    assert_columns(columns_of(sf.read_csv(tmp_path)), expected)


def test_a_column_that_is_not_read_gives_neither_a_warning_nor_an_error(tmp_path):
    data = 'a,b,c,d\n1,37%,"1,234",-\n2,$4,"1.5",5\n'
    assert_columns(read(tmp_path, data, columns=["a"]), {"a": [1, 2]})


@pytest.mark.parametrize(
    "options", [{"header": None}, {"header": 0}, {"names": ["0", "1"], "header": None}]
)
def test_rows_of_numbers_are_never_taken_for_a_repeated_header(tmp_path, options):
    rows = np.random.default_rng(0).integers(2, size=(100, 2))
    text = "0,1\n" * (options["header"] == 0) + "".join(f"{a},{b}\n" for a, b in rows)
    assert_columns(read(tmp_path, text, **options), {"0": rows[:, 0], "1": rows[:, 1]})


def test_an_empty_file_adds_no_rows(tmp_path):
    assert_columns(read(tmp_path, CLEAN, "", "id,size,name\n"), EXPECTED)


@pytest.mark.parametrize("size", [200_000, 1_500_000])
def test_a_long_first_line_is_read(tmp_path, size):
    actual = read(tmp_path, f"1,{'x' * size}\n2,y\n", "3,z\n", header=None)
    assert_columns(actual, {"0": [1, 2, 3], "1": ["x" * size, "y", "z"]})


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_number_of_lines_can_be_skipped(tmp_path, newline):
    data = ('a "note", to pass over!\n' * 50_000 + CLEAN + "4\n").replace("\n", newline)
    with pytest.raises(sf.FeedError, match="line 50005"):
        read(tmp_path, data, skiprows=50_000)
    assert_columns(read(tmp_path, data[: data.rindex("4")], skiprows=50_000), EXPECTED)


def test_codes_that_a_number_would_change_are_text(tmp_path):
    columns = {"hex": ["0x1F", "0xFFFFFFFFFFFFFFFF"], "long": [str(2**63), "1"]}
    columns["fits"] = [2**63 - 1, -(2**63)]
    assert_columns(read(tmp_path, pd.DataFrame(columns).to_csv(index=False)), columns)


def random_frame(rng):
    rows, width = rng.choice([1, 2, 7, 300]), rng.choice([1, 2, 3, 6, 300])
    words = ["a,b", 'say "hi"', "two\nlines", "x;y", "Zoë", "c0", "tab\there", "a|b", "plain"]
    makers = [
        lambda: rng.integers(2, size=rows),
        lambda: rng.integers(-(2**63), 2**63, rows) >> rng.integers(64),
        lambda: rng.normal(size=rows) * 10.0 ** rng.integers(-8, 8),
        lambda: np.where(np.arange(rows) % 3 == 1, np.nan, rng.normal(size=rows).round(3)),
        lambda: rng.random(rows) < 0.5,
        lambda: rng.choice(words, rows),
    ][: rng.choice([1, 4, 6])]
    return pd.DataFrame({f"c{n}": rng.choice(makers)() for n in range(width)})


@pytest.mark.parametrize("seed", range(80))
def test_what_pandas_writes_comes_back_whole(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "0.csv"
    frame, has_header = random_frame(rng), bool(rng.random() < 0.6)
    if not has_header or rng.random() < 0.3:
        frame.columns = [*map(str, range(frame.shape[1]))]
    choices = {
        "sep": [*",;\t|"],
        "decimal": [*"..,"],
        "quoting": [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC],
        "lineterminator": ["\n", "\r\n"],
        "encoding": ["utf-8", "utf-8-sig", "utf-16", "cp1252"],
        "na_rep": ["", "NA", "nan"],
        "compression": [None, "gzip"],
    }
    dialect = {name: some[rng.integers(len(some))] for name, some in choices.items()}
    frame.to_csv(path, index=False, header=has_header, **dialect)
    told = {name: dialect[name] for name in ("sep", "decimal", "encoding")}
    told |= {"header": 0 if has_header else None, "skip_blank_lines": False}
    expected = {name: column.tolist() for name, column in frame.items()}
    assert_columns(read(tmp_path, **told), expected)
    if frame.shape[1] == 1 and dialect["decimal"] == ",":
        return  # which nothing tells from two columns
    # Told only whether there is a header, it is right or refused.
    if frame.shape[1] > 1 and not dialect["na_rep"]:  # Such a row is an empty one.
        expected = {name: column.tolist() for name, column in frame.dropna(how="all").items()}
    with contextlib.suppress(sf.FeedError):
        assert_columns(read(tmp_path, **({} if has_header else {"header": None})), expected)


def test_another_file_may_have_another_order_case_and_dialect(tmp_path):
    actual = read(tmp_path, "id,size,name\n1,0.5,Zoë\n", "NAME; Size ;Id\nb;;2\nc;12,25;3\n")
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
        actual = read(tmp_path, frame.to_csv(index=False).encode(encoding), encoding=encoding)
        expected = pd.read_csv(tmp_path / "0.csv", encoding=encoding)
        expected["float"] = frame["float"]  # older releases of pandas round it
        assert_columns(actual, {name: column.tolist() for name, column in expected.items()})


def test_a_quote_inside_a_field_is_only_a_character(tmp_path):
    assert read(tmp_path, 'a,b\n5" pipe,1\n"x\ny",2\n')["a"].tolist() == ['5" pipe', "x\ny"]


def test_a_late_word_among_numbers_is_named_with_its_line(tmp_path):
    with pytest.raises(sf.FeedError, match="'oops' in line 200002"):
        read(tmp_path, "a,b\n" + "1,2\n" * 200_000 + "oops,2\n")


def test_label_columns_and_dtype(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN, "utf-8")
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
        (['a,b\n"1,5",2\n'], {"dtype": float}, "cannot be float64.*decimal="),
        ([CLEAN], {"names": ["a", "a", "b"]}, "names must differ"),
        ([CLEAN], {"quotechar": "::"}, "one character"),
        ([CLEAN], {"sep": "(["}, "regular expression"),
        ([gzip.compress(CLEAN.encode())[:-9]], {}, "damaged gzip"),
        ([b"PK\x03\x04sheet"], {}, "workbook"),
        (['a,b\n1,2\n"' + "x" * 17_000_000], {}, r"16\.0 MB.*line 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_csv_files_and_options_are_refused(tmp_path, files, options, message):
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
