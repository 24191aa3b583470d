"""A cache never gives a sample that its code no longer would, in memory or on a disk."""

import functools
import os
import random
from pathlib import Path

import cv2
import numpy as np
import pytest
from marks import everywhere, linux, unwarned
from support import Counted, finish, flat, library, run_script, start_script

import keras_sharedfeed as sf

pytestmark = unwarned
COUNT = 60
ALL = [*range(COUNT)]


@pytest.fixture(params=["in memory", "on a disk"])
def passes(request, tmp_path):
    """Makes a function that reads the cache through a new dataset, as a later run would."""

    def make(source, transform=None, **options):
        new = functools.partial(sf.cache, source, transform, **options)
        kept = new() if request.param == "in memory" else None

        def one_pass(workers=0):
            cached = new(path=tmp_path / "cache") if kept is None else kept
            with sf.SharedQueueDataset(cached, 20, workers=workers) as data:
                values = flat(data)
                one_pass.hits = data.stats().cache_hit_fraction
            return values

        return one_pass

    return make


def rewrite(path, text):
    """In a way that a coarse clock shows too."""
    before = path.stat().st_mtime_ns if path.exists() else 0
    path.write_text(str(text))
    os.utime(path, ns=(before + 10**9,) * 2)


PROGRAM = """
import functools, json, os
FIXES = {fixes}

@functools.cache
def table():
    with open(f"{{ROOT}}/table" + ".json") as file:
        return json.load(file)

def load(n):
    with open(f"{{ROOT}}/{{n}}") as file:
        own = int(file.read())
    extra = (n == int(os.environ["CHOSEN_SAMPLE"])) + 2 * (n == {constant})
    return own + FIXES.get(n, 0) + table()[n] + extra
"""


@pytest.mark.parametrize("seed", range(6))
def test_no_edit_leaves_an_old_sample_even_if_it_changes_only_one(tmp_path, monkeypatch, seed):
    rng, table, settings = random.Random(seed), [0] * COUNT, {"fixes": {}, "constant": 0}
    for n in ALL:
        rewrite(tmp_path / str(n), n)
    edits = {
        "code": lambda n: settings.update(constant=n),
        "a global": lambda n: settings["fixes"].update({n: rng.randrange(1, 99)}),
        "the environment": lambda n: monkeypatch.setenv("CHOSEN_SAMPLE", str(n)),
        "a shared file": lambda n: rewrite(
            tmp_path / "table.json", np.roll(ALL, n).clip(58).tolist()
        ),
        "a sample's file": lambda n: rewrite(tmp_path / str(n), rng.randrange(99)),
        "nothing": lambda n: None,
    }
    rewrite(tmp_path / "table.json", table)
    edits["the environment"](0)
    for name in ["code", *rng.choices([*edits], k=14)]:
        edits[name](rng.choice(ALL))
        exec(PROGRAM.format(**settings), script := {"__name__": "__main__", "ROOT": str(tmp_path)})
        cached = sf.cache(ALL, script["load"], path=tmp_path / "cache")
        with sf.SharedQueueDataset(cached, 20, workers=0) as data:
            assert flat(data) == [*map(script["load"], ALL)], name
            assert name != "nothing" or data.stats().cache_hit_fraction == 1


class Hidden:
    """It stands for a database or a server, into which no fingerprint sees."""

    def __init__(self, value):
        self.value = value

    def __getstate__(self):
        return {}


def test_a_change_that_no_fingerprint_sees_is_found_by_computing_again(passes):
    hidden = Hidden(0)
    read = passes(ALL, lambda n: n + hidden.value)
    assert (read(), read(), read.hits) == (ALL, ALL, 1)
    hidden.value = 1
    with pytest.warns(sf.FeedWarning, match="stale.*emptied.*depends_on=") as warned:
        assert read() == [n + 1 for n in ALL]
    assert (len(warned), read()[0], read.hits) == (1, 1, 1)


def test_each_run_checks_a_few_other_samples(passes, tmp_path):
    read, checked = passes(source := Counted(tmp_path / "calls", 2000)), []
    read()
    for _ in range(3):
        (tmp_path / "calls").unlink()
        read()
        checked.append(frozenset(source.calls()))
    assert ([*map(len, checked)], len({*checked})) == ([4] * 3, 3)


def test_code_that_fails_now_is_not_hidden_by_its_old_samples(passes):
    hidden = Hidden(1)
    read = passes(ALL, lambda n: n // hidden.value)
    read()
    hidden.value = 0
    with pytest.raises(sf.FeedError, match=r"must check its samples.*ZeroDivisionError"):
        read()
    hidden.value = 1
    assert (read(), read.hits) == (ALL, 1)


def mask_of(path):
    return cv2.imread(path.replace("images", "masks"), cv2.IMREAD_GRAYSCALE)


def draw_masks(folder, values):
    (folder / "masks").mkdir(exist_ok=True)
    for n, value in enumerate(values):
        cv2.imwrite(str(path := folder / f"masks/{n}.bmp"), np.full((1, 1), value, "uint8"))
        os.utime(path, (value, value))
    return [str(folder / f"images/{n}.bmp") for n in ALL]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=linux)])
def test_masks_that_compiled_code_reads_may_be_redrawn(passes, tmp_path, workers):
    read = passes(draw_masks(tmp_path, ALL), mask_of)
    assert read(workers) == ALL
    draw_masks(tmp_path, redrawn := [n + 1 for n in ALL])
    with pytest.warns(sf.FeedWarning, match="stale"):
        assert read(workers) == redrawn


@pytest.mark.parametrize("given", [Path, str, lambda path: [1, f"{path}/*.bmp"]])
def test_depends_on_notices_one_file_of_a_folder(passes, tmp_path, given):
    read = passes(draw_masks(tmp_path, ALL), mask_of, depends_on=given(tmp_path / "masks"))
    assert (read(), read(), read.hits) == (ALL, ALL, 1)
    draw_masks(tmp_path, [99])
    assert read() == [99, *ALL[1:]]


@everywhere
def test_depends_on_acts_from_the_next_epoch(dataset, tmp_path, options):
    paths = draw_masks(tmp_path, ALL)
    data = dataset(sf.cache(paths, mask_of, depends_on=tmp_path / "masks"), 20, **options)
    assert flat(data) == ALL
    draw_masks(tmp_path, [99])
    assert flat(data) == [99, *ALL[1:]]


def test_depends_on_takes_values_and_refuses_a_path_that_is_not_there(passes, tmp_path):
    hidden, version = Hidden(0), {"rows": 1}
    read = passes(ALL, lambda n: n or hidden.value, depends_on=version)
    read()
    hidden.value, version["rows"] = 99, 2
    assert read() == [99, *ALL[1:]]
    with pytest.raises(sf.FeedError, match=r"depends_on names .*typo"):
        passes(ALL, depends_on=tmp_path / "typo")()


def test_a_folder_that_gains_a_frame_is_read_again(passes, tmp_path):
    for n in ALL:
        (tmp_path / f"clip{n}").mkdir()
        os.utime(tmp_path / f"clip{n}", (0, 0))
    read = passes([tmp_path / f"clip{n}" for n in ALL], lambda clip: len([*clip.glob("*.png")]))
    assert read() == [0] * COUNT
    (tmp_path / "clip7/1.png").touch()
    assert (read(), read.hits) == ([n == 7 for n in ALL], pytest.approx(59 / 60))


@pytest.mark.parametrize(
    "wrap", [lambda one: one, lambda one: (one,), lambda one: sf.interleave([one])]
)
@everywhere
def test_a_changed_global_acts_on_the_next_dataset(dataset, monkeypatch, options, wrap):
    fixes, options = {}, options | {"workers": min(1, options.get("workers", 1))}
    monkeypatch.setenv("SHIFT", "0")
    cached = sf.cache(ALL, lambda n: fixes.get(n, n) + int(os.environ["SHIFT"]) * (n == 1))
    assert flat(dataset(wrap(cached), 20, **options)) == ALL
    fixes[0] = 99
    assert flat(data := dataset(wrap(cached), 20, **options)) == [99, *ALL[1:]]
    monkeypatch.setenv("SHIFT", "5")
    assert flat(data) == [99, 6, *ALL[2:]]


DRAWS = {
    "random": lambda n: n + random.random(),
    "np.random": lambda n: np.random.permutation(50),
    "a fresh generator": lambda n: np.random.default_rng().normal(size=3),
    "a held generator": functools.partial(
        lambda n, own: own.integers(2**60), own=np.random.default_rng(0)
    ),
    "a rare flip": lambda n: -1 if np.random.rand() < 0.15 else 1,
}


@pytest.mark.parametrize("draw", DRAWS)
def test_a_random_function_is_refused_each_time_and_never_skipped(dataset, tmp_path, draw):
    cached = sf.cache(ALL, DRAWS[draw], path=tmp_path)
    for _ in range(2):
        with pytest.raises(sf.FeedError, match=r"gave two for sample \d+.*as its transform"):
            list(dataset(cached, 20, workers=0, on_error="skip"))


@pytest.mark.parametrize(("dtype", "noise"), [("float32", 1e-7), ("float64", 1e-15)])
def test_the_last_bits_of_floats_may_differ_but_no_more(passes, dtype, noise):
    hidden = Hidden(noise)

    def load(n):
        return (np.arange(1, 100) * (1 + hidden.value * np.random.default_rng().random(99))).astype(
            dtype
        )

    read = passes(ALL, load)
    assert (read() and read() and read.hits) == 1
    hidden.value *= 1e5
    with pytest.raises(sf.FeedError, match="gave two"):
        read()


class Tokenizer:
    """It changes itself when it is called."""

    def __init__(self):
        self.words, self.calls, self.unused = {"a": 1}, 0, np.random.default_rng()

    def __call__(self, n):
        self.calls += 1
        vars(self).setdefault("memo", {})[n] = n
        return n * self.words["a"] + self.words.get(n, 0)


def test_an_object_that_changes_itself_hits_and_its_other_changes_count(passes, tmp_path):
    read = passes(ALL, tokenizer := Tokenizer())
    assert (read(), read(), read.hits) == (ALL, ALL, 1)
    tokenizer.words[0] = 99
    assert read() == [99, *ALL[1:]]


def test_what_is_named_inside_a_value_that_changes_itself_counts(passes, tmp_path, monkeypatch):
    state = {"calls": 0, "variable": "FIRST_VALUE", "file": str(tmp_path / "masks/0.bmp")}

    def load(n):
        state["calls"] += 1
        if n == 1:
            return int(cv2.imread(state["file"]).max())
        return n or int(os.environ[state["variable"]])

    read, hits = passes(range(1000), load), []
    for first, second in (0, 1), (0, 1), (7, 1), (7, 8):
        monkeypatch.setenv("FIRST_VALUE", str(first))
        if not hits or second != 1:
            draw_masks(tmp_path, [second])
        assert read()[:3] == [first, second, 2]
        hits.append(read.hits)
    assert hits == [0, 1, 0, 0]


def test_a_real_tokenizer_hits_after_it_has_set_its_own_truncation(passes):
    tokenizers, transformers = library("tokenizers"), library("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    read = passes(
        ["a", "b"] * 30, lambda text: tokenizer(text, truncation=True, max_length=4).input_ids
    )
    assert (read(), read(), read.hits) == ([1, 0] * 30, [1, 0] * 30, 1)


def test_a_dataclass_that_holds_an_unused_generator_hits_in_a_later_run(tmp_path):
    script = "io/cache/hidden_offset.py"
    assert [float(run_script(tmp_path, script, 0, 1)) for _ in range(2)] == [0, 1]


@linux
def test_jobs_at_once_that_compute_other_samples_never_get_each_others(tmp_path):
    script = "io/cache/hidden_offset.py"
    for job in [start_script(tmp_path, script, hidden, 3) for hidden in range(3)]:
        finish(job)
    assert len([*tmp_path.glob("cache/*.cache")]) == 1


@linux
def test_a_new_dataset_checks_again_while_an_earlier_one_is_open(dataset, tmp_path):
    cached = sf.cache(draw_masks(tmp_path, ALL), mask_of)
    assert flat(dataset(cached, 20, workers=1)) == ALL
    draw_masks(tmp_path, redrawn := [n + 1 for n in ALL])
    with pytest.warns(sf.FeedWarning, match="stale"):
        assert flat(dataset(cached, 20, workers=1)) == redrawn


def test_two_caches_that_no_fingerprint_tells_apart_keep_their_own_samples(tmp_path):
    one, other = (
        sf.cache(ALL, functools.partial(lambda n, by: n + by.value, by=Hidden(n)), path=tmp_path)
        for n in range(2)
    )
    assert [(one[n], other[n]) for n in ALL] == [(n, n + 1) for n in ALL]


def test_a_cached_table_that_has_changed_is_refused_as_it_is_without_a_cache(passes, tmp_path):
    rewrite(path := tmp_path / "a.csv", "a\n1\n")
    read = passes(sf.read_csv(path), lambda row: row["a"])
    assert read() == [1]
    rewrite(path, "a\n2\n")
    with pytest.raises(sf.FeedError, match="has changed"):
        read()


def test_samples_from_a_memo_of_a_file_that_has_since_changed_do_not_reach_a_later_run(tmp_path):
    rewrite(tmp_path / "labels.txt", "0 " * 60)
    script = "io/cache/memoised_labels.py"
    runs = [run_script(tmp_path, script, tmp_path, step) for step in ("edit", "read")]
    assert [*map(int, runs)] == [0, 77]
