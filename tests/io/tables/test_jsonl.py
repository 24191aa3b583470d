"""JSON Lines files."""

import gzip
import json

import numpy as np
import pytest
from support import columns_of, run_script

import keras_sharedfeed as sf

pytestmark = pytest.mark.filterwarnings("error::keras_sharedfeed.FeedWarning", "ignore:Skipped")

CLEAN = """\
{"id": 1, "name": "Zoë", "at": {"x": 0.5, "day": "2024-01-02"}, "pair": [1, 2], "ok": true}
{"pair": [3, 4], "ok": false, "at": null, "id": 2}
"""
EXPECTED = {
    "id": [1, 2],
    "name": ["Zoë", ""],
    "at.x": [0.5, np.nan],
    "at.day": ["2024-01-02", ""],
    "pair": [[1, 2], [3, 4]],
    "ok": [True, False],
}
MANY = 6000  # lines that fill more than a chunk


def write(folder, *files):
    for number, data in enumerate(files):
        (folder / f"{number}.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder


def read(folder, *files, **options):
    source = sf.read_jsonl(write(folder, *files), **options)
    return {name: values.tolist() for name, values in columns_of(source).items()}


def lines(*values):
    return "".join(json.dumps({"a": value, "pad": "x" * 100}) + "\n" for value in values)


SAVED = {
    "clean": [CLEAN],
    "a file for each line": CLEAN.splitlines(),
    "CRLF": [CLEAN.replace("\n", "\r\n")],
    "CR": [CLEAN.replace("\n", "\r")],
    "blank lines and spaces": ["\n" + CLEAN.replace("\n", " \n \n ")],
    "byte-order mark": [CLEAN.encode("utf-8-sig")],
    "UTF-16": [CLEAN.encode("utf-16")],
    "gzip": [gzip.compress(CLEAN.encode())],
    "a repeated key": [CLEAN.replace('"id": 2', '"id": 2, "id": 2')],
}


@pytest.mark.quick
@pytest.mark.parametrize("form", SAVED)
def test_each_way_of_saving_gives_the_same_batches(tmp_path, form):
    np.testing.assert_equal(read(tmp_path, *SAVED[form]), EXPECTED)


@pytest.mark.parametrize("before", [1, MANY])
@pytest.mark.parametrize(
    ("early", "late", "expected"),
    [
        (1, 1.5, [1.0, 1.5]),
        (None, 7, [np.nan, 7.0]),
        (True, None, [1.0, np.nan]),
        (None, "x", ["", "x"]),
        ("2024-01-02T03:04:05", "soon", ["2024-01-02T03:04:05", "soon"]),
        (None, [1, 2], [[], [1, 2]]),
        ([], ["x"], [[], ["x"]]),
        ([None, 1], [2, None], [[np.nan, 1.0], [2.0, np.nan]]),
    ],
)
def test_a_type_may_show_late(tmp_path, before, early, late, expected):
    source = sf.read_jsonl(write(tmp_path, lines(*[early] * before, late)))
    found = [np.asarray(source.sample(row)["a"]).tolist() for row in (0, before)]
    assert repr(found) == repr(expected)


@pytest.mark.parametrize("before", [1, MANY])
@pytest.mark.parametrize(
    ("early", "late"),
    [
        ([[1], [2, 3]], [[4]]),
        ([{"role": "é"}], [{"text": "b"}]),
        (2**53 + 1, 2**53),
        (2**53 + 1, 0.5),
        (2**64, 1),
    ],
)
def test_what_no_array_can_hold_is_json_text(tmp_path, before, early, late):
    found = read(tmp_path, lines(*[early] * before, late, None) + '{"pad": ""}', '{"pad": ""}')
    assert [*map(json.loads, found["a"])] == [early] * before + [late, None, None, None]


@pytest.mark.parametrize("before", [1, MANY])
@pytest.mark.parametrize(("early", "late"), [(1.0, "n/a"), (True, 2), (1, [1]), (None, [1, "x"])])
def test_a_column_of_several_types_is_refused_with_its_line(tmp_path, before, early, late):
    with pytest.raises(sf.FeedError, match=rf"'a'.* in line {before + 1} of .*0\.jsonl.*columns="):
        read(tmp_path, lines(*[early] * before, late))
    assert len(read(tmp_path, columns=["pad"])["pad"]) == before + 1


def test_a_column_that_has_another_type_in_another_file_is_refused(tmp_path):
    with pytest.raises(sf.FeedError, match=r"1 in line 1 of .*0\.jsonl.*'x' in line 2 of .*1\.j"):
        read(tmp_path, lines(1, 2), lines(None, "x"))


def test_text_with_half_of_a_surrogate_pair_is_json_text_and_is_named(tmp_path):
    with pytest.warns(sf.FeedWarning, match="'a'.*JSON text"):
        assert read(tmp_path, lines("x", "\ud83d"))["a"] == ['"x"', r'"\ud83d"']


@pytest.mark.parametrize("own", ['"more": {{"{0}": 1}}', '"{0}": 1', '"more": [{{"{0}": 1}}]'])
def test_keys_of_their_own_in_a_column_that_is_not_read_take_no_memory(tmp_path, own):
    write(tmp_path, "".join(f'{{"a": {n}, {own.format(n)}}}\n' for n in range(20_000)))
    assert int(run_script(tmp_path, "io/tables/jsonl_peak_memory.py")) < 100e6


def test_a_column_for_each_of_thousands_of_keys_is_refused(tmp_path):
    with pytest.raises(sf.FeedError, match=r"different keys.*columns="):
        read(tmp_path, "".join(f'{{"{n}": 1}}\n' for n in range(20_000)))


def test_text_that_is_not_unicode_is_refused(tmp_path):
    with pytest.raises(sf.FeedError, match=r"Line 1 .*Save it as UTF-8"):
        read(tmp_path, CLEAN.encode("cp1252"))


def test_a_key_may_show_late(tmp_path):
    found = read(tmp_path, lines(*range(MANY)) + '{"a": 0, "late": {"key": 5}}')
    np.testing.assert_equal(found["late.key"], [np.nan] * MANY + [5])


def test_large_ids_with_none_missing_are_numbers(tmp_path):
    assert read(tmp_path, lines(2**62 + 1, 1))["a"] == [2**62 + 1, 1]


@pytest.mark.quick
@pytest.mark.parametrize("bad", ['{"a": 1', "null", "[1]", '{"a": 1}{"a": 2}', "{'a': 1}", "oops"])
def test_a_bad_line_is_named_or_skipped_and_counted(dataset, tmp_path, bad):
    source = sf.read_jsonl(write(tmp_path, lines(*range(MANY)) + f"\n{bad}\n" + lines(MANY)))
    with pytest.raises(sf.FeedError, match=rf"0\.jsonl, line {MANY + 2}: "):
        dataset(source, 1000)
    data = dataset(source, 1000, on_error="skip", workers=0)
    assert np.concatenate([batch["a"] for batch in data]).tolist() == [*range(MANY + 1)]
    assert data.stats().skipped == 1


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("value", [[{"a": 1}], {"a": "x" * 27_000_000}], ids=["array", "long"])
def test_json_that_is_not_in_lines_is_refused(tmp_path, value, indent):
    value = {"a": 1} if indent and isinstance(value, dict) else value
    with pytest.raises(sf.FeedError, match="line"):
        read(tmp_path, json.dumps(value, indent=indent))


def test_partitions_and_a_label(dataset, tmp_path):
    for year in 2023, 2024:
        (tmp_path / f"year={year}").mkdir()
        write(tmp_path / f"year={year}", lines(year - 2000))
    ((features, label),) = dataset(sf.read_jsonl(tmp_path, label="year", columns="A"), 2, workers=1)
    assert (features["a"].tolist(), label.tolist()) == ([23, 24], [2023, 2024])
