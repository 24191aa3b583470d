"""`sf.pack`."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from marks import unwarned
from support import Counted, flat, ids, library, run_script

import keras_sharedfeed as sf

pytestmark = unwarned


def documents(lengths, first=1):
    """Every token is another number, so it tells its document and its place there."""
    ends = list(itertools.accumulate(lengths, initial=first))
    return [list(range(start, stop)) for start, stop in itertools.pairwise(ends)]


DOCUMENTS = documents(np.random.default_rng(0).integers(30, size=100))


@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=20),
    st.integers(1, 12),
    st.sampled_from([None, 0]),
)
def test_no_token_is_lost_but_a_last_short_row(lengths, length, separator):
    source = documents(lengths)
    tokens = [token for own in source for token in own + [0] * (separator == 0)]
    assume(kept := len(tokens) // length * length)
    packed = sf.pack(source, length, separator=separator)
    assert flat(sf.SharedQueueDataset(packed, 3, workers=0)) == tokens[:kept]
    assert packed[-1].tolist() == tokens[kept - length : kept]
    rows = np.concatenate([*sf.SharedQueueDataset(packed, 3, shuffle=True, workers=0)])
    assert rows.shape == (len(packed), length)
    assert rows.size == kept
    assert Counter(rows.ravel().tolist()) <= Counter(tokens)
    # Within a document, each token is followed by the next.
    lasts = {0, *(own[-1] for own in source if own)}
    assert all(b == a + 1 or a in lasts for row in rows for a, b in itertools.pairwise(row))


def test_each_pass_cuts_other_rows_and_a_long_document_is_spread(dataset):
    data = dataset(sf.pack(DOCUMENTS, 32), 1, shuffle=True, workers=0)
    assert len({*map(tuple, ids(data))} & {*map(tuple, ids(data))}) < 3
    starts = flat(dataset(sf.pack(documents([200]), 1), 8, shuffle=True, workers=0))
    assert (np.diff(starts) == 1).sum() < 10


def test_the_sides_of_a_split_share_no_token_in_any_pass(dataset):
    train, held = dataset(sf.pack(DOCUMENTS, 8), 4, shuffle=True, workers=0).split(0.8)
    assert not {*flat(train), *flat(train)} & {*flat(held)}


def test_an_interleave_is_packed_in_its_proportions(dataset):
    common, rare = documents([10] * 600), documents(np.arange(40) % 9 + 6, first=10_000)
    once = sf.pack(sf.interleave([common, rare], [1, 1]), 10)
    tokens = np.array(flat(dataset(once, 4, shuffle=True, workers=0)))
    assert 0.35 < (tokens[:700] >= 10_000).mean() < 0.65
    again = sf.pack(sf.interleave([common[:70], rare], [1, 1], repeat=True), 1)
    data = dataset(again, 50, shuffle=True, workers=0)
    first, second = flat(data), flat(data)
    assert first != second
    assert Counter(first) == Counter(second)
    assert {*first} == {*itertools.chain(*common[:70], *rare)}


@pytest.mark.parametrize("stream", [[], [lambda: iter(())]], ids=["indexed", "with a stream"])
def test_interleaved_rows_are_cut_anew_in_each_pass(dataset, stream):
    other = documents([7] * 100, first=10_000)
    mixed = sf.interleave(
        [sf.pack(DOCUMENTS, 16), sf.pack(other, 16), *stream], [3, 1, 1][: 2 + len(stream)]
    )
    options = {"shuffle_buffer": 1} if stream else {}
    data = dataset(mixed, 4, shuffle=True, workers=0, **options)
    first, second = (np.concatenate([*data]) for _ in range(2))
    assert (first[:40, 0] >= 10_000).sum() == 10
    assert len({*map(tuple, first)} & {*map(tuple, second)}) < len(first) / 5


def test_a_file_of_tokens_is_packed_with_each_chunk_decoded_about_once(
    dataset, tmp_path, monkeypatch
):
    pa, pq = library("pyarrow"), library("pyarrow.parquet")
    source = documents(np.arange(20_000) % 7 + 1)
    pq.write_table(pa.table({"tokens": source}), tmp_path / "a.parquet", row_group_size=200)
    rows, decoded = sf.read_parquet(tmp_path / "a.parquet"), []
    data = dataset(sf.pack(rows, 9), 64, shuffle=True, workers=0)
    decode = type(rows)._decode
    monkeypatch.setattr(type(rows), "_decode", lambda *args: decoded.append(1) or decode(*args))
    for part in (data, data.split(0.5)[0]):
        decoded.clear()
        tokens = flat(part)
        assert len({*tokens}) == len(tokens) == 9 * len(part.indices)
        assert 0 < len(decoded) < 3 * len(rows._chunks) == 300


def test_a_later_run_finds_the_lengths_in_the_cache(tmp_path):
    script = """
        import sys
        import keras_sharedfeed as sf
        from keras_sharedfeed.delivery.survey import Survey

        def tokenize(number):
            return [number] * WIDTH

        WIDTH, sf.system.machine.PREFERS_PROCESSES = int(sys.argv[1]), False
        measure, measured = Survey._answer, set()
        Survey._answer = lambda self, index: measured.add(index) or measure(self, index)
        print(len(sf.pack(sf.cache(range(640), tokenize, path="tokens"), 2)), len(measured))
    """
    runs = [[*map(int, run_script(tmp_path, script, width).split())] for width in (2, 2, 3)]
    assert runs == [[640, 640], [640, 40], [960, 640]]  # A cache checks four blocks.


def test_a_resume_reads_only_the_documents_that_are_left(dataset, tmp_path):
    class Tokens(Counted):
        def __getitem__(self, index):
            return super().__getitem__(index).astype(int)

    packed = sf.pack(source := Tokens(tmp_path / "log", 100, width=4), 4)
    data, resumed = (dataset(packed, 10, shuffle=True, workers=0) for _ in range(2))
    steps = [(batch.tolist(), data.get_state()) for batch in data]
    resumed.set_state(steps[6][1])
    before = source.calls()
    assert [batch.tolist() for batch in resumed] == [batch for batch, _ in steps[7:]]
    assert (source.calls() - before).total() == 30


def test_a_document_that_has_changed_is_never_cut_wrongly(dataset):
    source = documents([4, 4])
    data = dataset(sf.pack(source, 4), 1, on_error="skip", workers=0)
    source[1].pop()
    with pytest.raises(ValueError, match="sample 1 had 4 tokens and now has 3"):
        flat(data)


def test_a_state_fits_only_the_same_packing(dataset):
    one, other = (dataset(sf.pack(documents(lengths), 2), 1) for lengths in ([1, 3], [3, 1]))
    with pytest.raises(ValueError, match="its pack is"):
        one.set_state(other.get_state())


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (lambda: iter(DOCUMENTS), {}, "pack needs an indexed source.*a stream"),
        ([[1], "text"], {}, "one sequence of token ids, but sample 1 .* is 'text'"),
        ([{"input_ids": [1], "attention_mask": [1]}], {}, "sample 0 is {'input_ids'"),
        ([[0.5, 1]], {}, "one sequence of token ids"),
        ([[1, 2**40]], {}, "fit in int32, but sample 0 holds"),
        ([[1], []], {}, "needs 2 tokens, but the source has 1"),
        ([[], []], {}, "the source has 0"),
        ([], {}, "must hold a sample"),
        (DOCUMENTS, {"separator": "</s>"}, "separator must be a whole number"),
    ],
)
def test_an_error_names_its_cause(source, options, message):
    with pytest.raises(sf.FeedError, match=message):
        sf.pack(source, 2, **options)
