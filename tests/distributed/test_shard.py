"""sf.shard with no strategy."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import flat, ids, regression, write_script

import keras_sharedfeed as sf
from keras_sharedfeed.system import launchers, machine


def shards(source, size, count, **options):
    whole = sf.SharedQueueDataset(source, size, workers=0, **options)
    return whole, [sf.shard(whole, index=index, count=count) for index in range(count)]


@given(length=st.integers(1, 40), size=st.integers(1, 9), count=st.integers(1, 5))
def test_shards_make_up_the_global_batches_in_equally_many_steps(length, size, count):
    whole, parts = shards(np.arange(length), size, count, shuffle=True, seed=0)
    for _ in range(2):
        steps = zip(*map(ids, parts), strict=True)
        assert [[i for part in step for i in part] for step in steps] == ids(whole)
    assert {len(part) for part in parts} == {len(whole)}


def test_a_worker_loads_only_its_own_samples_and_gets_others_each_pass():
    loaded = []
    _, (_, mine) = shards(range(41), 8, 2, shuffle=True, transform=lambda i: loaded.append(i) or i)
    first, second = flat(mine), flat(mine)
    assert loaded == first + second
    assert set(first) != set(second)


def test_whole_batches_are_dealt_out_in_turn():
    _, parts = shards([np.full(2, i) for i in range(3)], None, 2)
    assert [ids(part) for part in parts] == [[[0, 0], [2, 2]], [[1, 1], []]]


def test_a_stream_is_split_by_its_shard_parameter():
    _, parts = shards(lambda shard: iter(range(shard.index, 9, shard.count)), 4, 2)
    assert [ids(part) for part in parts] == [[[0, 2], [4, 6], [8]], [[1, 3], [5, 7]]]


@pytest.mark.parametrize("kind", ["generator", "tf.data"])
def test_any_other_stream_is_split_by_skipping_with_a_notice(kind):
    import tensorflow as tf

    whole = (
        sf.SharedQueueDataset(lambda: iter(range(9)), 4)
        if kind == "generator"
        else tf.data.Dataset.range(9).batch(4)
    )
    with pytest.warns(UserWarning, match="skips the others' parts"):
        parts = [ids(sf.shard(whole, index=index, count=2)) for index in range(2)]
    assert parts == [[[0, 1], [4, 5], [8]], [[2, 3], [6, 7], []]]


def test_tf_data_that_is_shuffled_with_no_seed_is_refused():
    import tensorflow as tf

    tf.random.set_seed(None)
    with pytest.raises(sf.FeedError, match="shuffled with no seed"):
        sf.shard(tf.data.Dataset.range(9).shuffle(9).batch(4), index=0, count=2)


@pytest.mark.filterwarnings("ignore:Skipped", "ignore:Resuming", "ignore:Every worker reads")
@pytest.mark.parametrize("damaged", [range(2), range(4, 6), range(4, 8), range(4, 14)], ids=str)
@pytest.mark.parametrize("kind", ["indexed", "stream", "interleave"])
def test_a_shard_whose_batch_is_wholly_skipped_stays_in_step_from_any_state(kind, damaged):
    def part(index):
        source = {
            "indexed": np.arange(20),
            "stream": lambda: iter(range(20)),
            "interleave": sf.interleave([np.arange(20)], [1]),
        }[kind]
        check = lambda i: 1 // 0 if i in damaged else i  # noqa: E731
        return shards(source, 4, 2, transform=check, on_error="skip", seed=0)[1][index]

    for index in range(2):
        data = part(index)
        states, steps = [data.get_state()], []
        for batch in data:
            steps.append(batch.tolist())
            states.append(data.get_state())
        assert len(steps) == 5
        for step, state in enumerate(states[:-1]):
            (resumed := part(index)).set_state(state)
            assert ids(resumed) == steps[step:]


def test_shards_agree_although_the_workers_have_different_keras_seeds():
    import keras

    parts = []
    for index in range(2):
        keras.utils.set_random_seed(index + 1)
        whole = sf.SharedQueueDataset(np.arange(50), 8, shuffle=True, workers=0)
        parts += flat(sf.shard(whole, index=index, count=2))
    assert sorted(parts) == list(range(50))


def test_fit_takes_a_step_on_an_empty_part():
    from models import linear

    model = linear()
    history = model.fit(shards(regression(9), 4, 2)[1][1], epochs=2, verbose=0).history
    assert int(model.optimizer.iterations) == 6
    assert np.isfinite([*history["loss"], *model.get_weights()[0].ravel()]).all()


@pytest.mark.parametrize(
    "names",
    [
        ("HOROVOD_RANK", "HOROVOD_SIZE"),
        ("RANK", "WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
    ],
)
def test_the_rank_comes_from_the_launcher(monkeypatch, names):
    for name, value in {
        "SLURM_PROCID": "0",
        "SLURM_NTASKS": "1",
        names[0]: "2",
        names[1]: "3",
    }.items():
        monkeypatch.setenv(name, value)
    assert flat(sf.shard(sf.SharedQueueDataset(np.arange(6), 3, workers=0))) == [2, 5]


SBATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0"
SRUN = f"{SBATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=4"
LAST_NODE = "SLURM_PROCID=3 SLURM_STEP_TASKS_PER_NODE=1(x2),2 SLURM_NODEID=2"


@pytest.mark.parametrize(
    ("variables", "samples", "local_ranks", "notice"),
    [
        (SBATCH, range(12), 1, "srun did not start"),
        ("SLURM_JOB_ID=7 SLURM_NTASKS=4", range(12), 1, "srun did not start"),  # salloc
        (f"{SRUN} SLURM_STEP_ID=4294967290", range(12), 1, "srun did not start"),  # its shell
        ("SLURM_JOB_ID=7 SLURM_PROCID=0", range(12), 1, None),
        (SRUN, range(3), 4, None),
        (f"{SRUN} SLURM_PTY_PORT=1 SLURM_STEP_NUM_TASKS=1", range(12), 4, None),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2", range(6), 2, None),
        (f"{SRUN} {LAST_NODE}", [9, 10, 11], 2, None),
        (f"{SRUN} RANK=1 WORLD_SIZE=6 LOCAL_WORLD_SIZE=3", [2, 3], 3, None),
        (f"{SBATCH} PMI_RANK=1 PMI_SIZE=6 MPI_LOCALNRANKS=6", [2, 3], 6, None),
    ],
)
def test_only_the_tasks_that_slurm_has_started_divide_the_samples(
    monkeypatch, recwarn, variables, samples, local_ranks, notice
):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert flat(sf.shard(sf.SharedQueueDataset(np.arange(12), 12, workers=0))) == list(samples)
    assert launchers.local_ranks() == local_ranks
    told = [str(warning.message) for warning in recwarn if warning.category is sf.FeedWarning]
    assert [notice in message for message in told] == [True] * bool(notice)


def test_a_shell_of_srun_with_several_tasks_is_refused(monkeypatch):
    for variable in f"{SRUN} SLURM_PTY_PORT=1".split():
        monkeypatch.setenv(*variable.split("="))
    with pytest.raises(sf.FeedError, match="drop --pty"):
        sf.shard(sf.SharedQueueDataset(np.arange(12), 12))


@pytest.mark.linux
@pytest.mark.parametrize(
    ("cpuset", "launcher", "ranks", "share"),
    [
        ("0-15", range(16), [range(16)] * 4, 4),
        ("0-7,32-39", [], [[*range(8), *range(32, 40)]], 4),  # the launcher cannot be seen
        ("0-63", range(16), [range(16)] * 4, 4),  # `taskset torchrun`
        ("0-15", range(16), [range(n, 16, 4) for n in range(4)], 4),
        ("0-15", range(16), [range(10), [10, 11], [12, 13], [14, 15]], 10),
        ("0-63", range(64), [range(n, 64, 4) for n in range(4)], 16),
        ("0-63", range(64), [range(16), range(16, 32)] * 2, 8),  # two to a socket
    ],
)
def test_ranks_divide_the_cores_that_they_share(
    monkeypatch, tmp_path, cpuset, launcher, ranks, share
):
    files = {"proc/self/cgroup": "0::/job", "sys/fs/cgroup/job/cpuset.cpus.effective": cpuset}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    process = lambda cores, **rest: SimpleNamespace(cpu_affinity=lambda: cores, **rest)  # noqa: E731
    wrapper = process(ranks[0], environ=lambda: os.environ)
    parent = process(launcher, environ=dict, children=lambda: [*map(process, ranks)])
    monkeypatch.setattr(psutil.Process, "parents", lambda _: [wrapper, parent] * bool(launcher))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(ranks[0]))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert machine.cores(tmp_path) == share


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "found no rank"),
        ({"index": 2, "count": 2}, "below count"),
        ({"index": 0}, "count=None"),
        ({"strategy": 2}, "tf.distribute.Strategy"),
    ],
)
def test_bad_arguments_of_shard_are_refused(options, message):
    with pytest.raises(sf.FeedError, match=message):
        sf.shard(sf.SharedQueueDataset([1], 1), **options)


def test_sharding_twice_is_refused():
    with pytest.raises(sf.FeedError, match="a shard already"):
        sf.shard(shards([1], 1, 1)[1][0], index=0, count=2)


@pytest.mark.skipif(not (shutil.which("mpirun") or os.getenv("CI")), reason="needs Open MPI")
def test_two_ranks_under_mpirun(tmp_path):
    options = ["--oversubscribe", "--host", "localhost:2", "--mca", "oob_tcp_if_include", "lo"]
    as_root = ["--allow-run-as-root"] * (os.geteuid() == 0)
    script = "distributed/mpi_rank.py"
    command = [
        "mpirun",
        *options,
        *as_root,
        "-n",
        "2",
        sys.executable,
        write_script(tmp_path, script),
    ]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    parts = [np.load(tmp_path / f"rank{rank}.npy") for rank in range(2)]
    assert [len(part) for part in parts] == [51, 50]
    assert sorted(np.concatenate(parts)) == list(range(101))
