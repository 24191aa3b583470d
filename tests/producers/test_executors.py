"""Whatever the source and the settings, `workers=0`, threads and processes give the same run."""

import json
import pathlib
import sys
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from user_code import DictRows, Remembering, batch_in_place, failing, in_place, popping

import keras_sharedfeed as sf

pytestmark = pytest.mark.filterwarnings("ignore:Resuming a stream", "ignore:Skipped", "error:`")


def memmap(rows, folder):
    path = pathlib.Path(tempfile.mkdtemp(dir=folder), "rows.npy")
    np.save(path, rows)
    return {"x": np.load(path, "r")}


def csv(rows, folder):
    path = pathlib.Path(tempfile.mkdtemp(dir=folder), "rows.csv")
    path.write_text("x\n" + "".join(f"{row[0]}\n" for row in rows))
    return sf.read_csv(path, dtype={"x": "float64"})


def drawing(rows, folder):
    own = np.random.default_rng(1)
    return lambda: ({"x": rows[index]} for index in own.permutation(len(rows)))


INDEXED = {
    "columns": lambda rows, _: {"x": rows},
    "windows": lambda rows, _: {
        "x": np.lib.stride_tricks.sliding_window_view(rows.ravel(), 3)[::3]
    },
    "list": lambda rows, _: [{"x": row} for row in rows],
    "object": lambda rows, _: DictRows(rows),
    "memmap": memmap,
    "CSV": csv,
}
STREAMS = {
    "generator": lambda rows, _: (
        lambda epoch, rng: ({"x": rows[i]} for i in rng.permutation(len(rows) - epoch))
    ),
    "generator with a generator": drawing,
    "interleave": lambda rows, _: sf.interleave([DictRows(rows), drawing(rows, _)], [2, 1]),
}


@st.composite
def arguments(draw):
    kind = draw(st.sampled_from([*INDEXED, *STREAMS]))
    options = {
        "batch_size": draw(st.integers(1, 5)),
        "transform": draw(st.sampled_from([in_place, popping, failing, Remembering(), None])),
        "batch_transform": draw(st.sampled_from([None, batch_in_place])),
        "seed": draw(st.integers(0, 99)),
        "drop_remainder": draw(st.booleans()),
        "capacity": draw(st.sampled_from(["auto", 1, 7])),
        "on_error": "skip",
    }
    order = draw(st.sampled_from(["plain", "shuffled", "sampled"]))
    if order == "sampled" and kind in INDEXED:
        size = options["batch_size"]
        options["sampler"] = lambda rng: np.random.randint(12, size=(4, size))
    elif order != "plain":
        options |= {"shuffle": True} | ({} if kind in INDEXED else {"shuffle_buffer": 4})
    return kind, options


def plain(batch):
    return (batch["x"] if isinstance(batch, dict) else batch).tolist()


@pytest.mark.usefixtures("without_pandas")
@settings(max_examples=25)
@given(arguments(), st.integers(12, 24), st.integers(1, 3), st.booleans(), st.integers(0, 100))
@pytest.mark.slow
def test_three_passes_and_a_resume_are_alike_everywhere(
    tmp_path, drawn, length, workers, sharded, stop
):
    kind, options = drawn
    rows = np.arange(3.0 * length).reshape(-1, 3)

    def make(**where):
        source = (INDEXED | STREAMS)[kind](rows, tmp_path)
        data = sf.SharedQueueDataset(source, **options, **where)
        return sf.shard(data, index=1, count=2) if sharded and kind in INDEXED else data

    def run(**where):
        steps = []
        with make(**where) as data:
            for _ in range(3):
                steps += [(plain(batch), json.dumps(data.get_state())) for batch in data]
        return steps

    def resume(state, **where):
        with make(**where) as data:
            data.set_state(state)
            return [plain(batch) for _ in range(state["pass"], 3) for batch in data]

    expected = run(workers=0)
    stop %= len(expected)
    state, rest = json.loads(expected[stop][1]), [batch for batch, _ in expected[stop + 1 :]]
    assert resume(state, workers=0) == rest
    for executor in ["threads"] + ["processes"] * (sys.platform == "linux"):
        where = {"executor": executor, "workers": workers if kind in INDEXED else 1}
        assert run(**where) == expected
        assert resume(state, **where) == rest
    np.testing.assert_array_equal(rows.ravel(), np.arange(3.0 * length))
