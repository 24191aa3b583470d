"""Whatever user code draws from, no draw is made twice and a resumed run makes the same."""

import pickle
import random
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
from generators import KINDS, assert_resumes, held
from marks import linux
from support import PIPES, ROOT, environment, finish, flat, kill, producers, write_script

import keras_sharedfeed as sf
from keras_sharedfeed.plan import randomness

MODULE = "plan/module_with_generators.py"


@pytest.fixture
def other_python(tmp_path):
    """Runs a script in an environment whose own packages are `installed.py` and no others."""
    folder = tmp_path / "venv"
    venv.create(folder, symlinks=True)
    own = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (own / "ours.pth").write_text("\n".join([str(ROOT), *site.getsitepackages()]))
    write_script(own, MODULE, "installed.py")
    write_script(tmp_path, MODULE, "local.py")

    def run(script):
        command = [folder / "bin/python", write_script(tmp_path, script)]
        out, _ = finish(subprocess.Popen(command, env=environment(), text=True, **PIPES))
        return out.splitlines()[-1]

    return run


def draws(data, passes=2):
    return [draw for _ in range(passes) for batch in data for draw in np.ravel(batch).tolist()]


@linux
def test_a_module_draws_alike_wherever_it_is_installed(other_python):
    assert other_python("plan/installed_and_local_draws.py") == f"{[64] * 6} True"


@linux
@pytest.mark.slow
def test_keras_outside_the_interpreters_own_packages_is_still_a_library(other_python):
    assert other_python("plan/keras_in_a_batch_transform.py") == "[1.8 0.2 0.2 1.8] [0. 1. 4. 9.] 0"


class Touchy(list):
    __class__ = __dict__ = property(lambda self: 1 // 0)

    def __iter__(self):
        raise OSError


class Broken(random.Random):
    def getstate(self):
        raise NotImplementedError


class Holder:
    """Makes its parts anew wherever it is unpickled."""

    def __init__(self):
        self.parts = [Touchy(), Broken(), np.random.RandomState(np.random.PCG64(0))]

    def __reduce__(self):
        return Holder, ()

    def __call__(self, sample):
        return self.parts[2].random()


@pytest.mark.parametrize("workers", [0, 1])
def test_objects_that_refuse_to_be_looked_at_stop_nothing(dataset, workers):
    data = dataset(range(8), 2, transform=Holder(), workers=workers)
    assert len(set(draws(data))) == 16


def made_at_first_use():
    class Lazy:
        generator = None

        def __call__(self, sample):
            self.generator = self.generator or np.random.default_rng(0)
            return self.generator.random()

    return Lazy()


def importing_inside():
    def transform(sample):
        from imported_late import function

        return function(sample)

    return transform


@linux
@pytest.mark.parametrize("make", [made_at_first_use, importing_inside])
def test_a_generator_that_appears_late_is_seeded_too(dataset, tmp_path, monkeypatch, make):
    write_script(tmp_path, MODULE, "imported_late.py")
    monkeypatch.syspath_prepend(tmp_path)
    runs = [draws(dataset(range(32), 2, transform=make(), workers=n)) for n in (3, 0, 0)]
    assert len(set(runs[0])) == 64
    assert runs[0] == runs[1] == runs[2]


def drawing(offset):
    return lambda: (offset + np.random.rand() + random.random() for _ in range(200))


@linux
def test_a_weighted_interleave_draws_the_same_in_every_run(dataset):
    mixed = sf.interleave([drawing(0), drawing(10), drawing(20)], [3, 2, 1])
    runs = [draws(dataset(mixed, 8, workers=n)) for n in (0, 0, 1, 1)]
    assert len(set(runs[0])) == 1200
    assert runs == runs[:1] * 4


def test_a_stream_that_is_read_in_a_thread_leaves_the_trainers_generators_alone(dataset):
    import tensorflow as tf

    class Numbers:
        shuffle, choice = random.shuffle, np.random.choice

        def __call__(self):
            yield from range(4, 8)

    whole = dataset(sf.interleave([tf.data.Dataset.range(4), Numbers()], [1, 1]), 2)
    np.random.seed(1), random.seed(1)
    with sf.shard(whole, index=0, count=2) as part:
        assert flat(part) == [0, 4, 2, 6]
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert random.random() == random.Random(1).random()


def sampling(kind):
    permutation = held(kind)
    return lambda rng: permutation(40).reshape(-1, 4)


@pytest.mark.parametrize("at", [(0, 3), (1, 3), (0, 10)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_sampler_resumes_exactly_whatever_it_draws_from(dataset, kind, at):
    assert_resumes(lambda: dataset(range(40), sampler=sampling(kind), workers=int(at[0])), at)


@pytest.mark.parametrize("kind", KINDS)
def test_shards_of_a_sampler_agree_whatever_it_draws_from(dataset, kind):
    wholes = [dataset(range(40), sampler=sampling(kind), workers=0) for _ in "ab"]
    parts = [sf.shard(whole, index=n, count=2) for n, whole in enumerate(wholes)]
    passes = [flat(parts[0]) + flat(parts[1]) for _ in range(2)]
    assert sorted(passes[0]) == sorted(passes[1]) == list(range(40))
    assert passes[0] != passes[1]


def test_a_samplers_seeded_generator_gives_its_own_draws(dataset):
    data, plain = dataset(range(40), sampler=sampling("seeded Generator")), held("seeded Generator")
    assert [flat(data) for _ in range(3)] == [plain(40).tolist() for _ in range(3)]


def streaming(kind):
    permutation = held(kind)
    return lambda: iter(permutation(40))


@pytest.mark.filterwarnings("ignore:Resuming a stream")
@pytest.mark.parametrize(
    ("kind", "workers"),
    [(kind, 0) for kind in KINDS]
    + [pytest.param(kind, 1, marks=linux) for kind in KINDS if "torch" not in kind],
)
def test_a_stream_resumes_exactly_whatever_it_draws_from(dataset, kind, workers):
    assert_resumes(lambda: dataset(streaming(kind), 4, workers=workers))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_streams_own_generator_runs_on_also_from_a_state_between_passes(dataset, workers):
    data, resumed = (dataset(streaming("seeded Generator"), 4, workers=workers) for _ in "ab")
    plain = held("seeded Generator")
    assert [flat(data) for _ in range(2)] == [plain(40).tolist() for _ in range(2)]
    resumed.set_state(data.get_state())
    assert resumed.get_state() == data.get_state()
    assert flat(resumed) == plain(40).tolist()


@pytest.mark.parametrize("kind", ["stream", "sampler"])
def test_a_state_without_the_generators_is_announced(dataset, kind):
    def make():
        if kind == "stream":
            return dataset(streaming("seeded Generator"), 4, workers=0)
        return dataset(range(40), sampler=sampling("seeded Generator"), workers=0)

    data, resumed = make(), make()
    first, state = flat(data), data.get_state()
    del state["generators"]  # as release 0.1.0 saved it
    with pytest.warns(UserWarning, match=f"does not hold the random generators that the {kind}"):
        resumed.set_state(state)
        assert flat(resumed) != first


@linux
def test_a_streams_new_producer_does_not_repeat_the_first_pass(dataset):
    data = dataset(streaming("seeded Generator"), 4, workers=1)
    first = flat(data)
    kill(*producers())
    with pytest.raises(sf.ProducerError):
        flat(data)
    assert flat(data) != first


@pytest.mark.parametrize("workers", [0, 2])
def test_code_that_asks_for_epoch_gets_the_number_of_the_pass(dataset, workers):
    data = dataset(
        range(9),
        sampler=lambda rng, epoch: [[epoch]],
        transform=lambda index, epoch, rng: (index, epoch),
        batch_transform=lambda batch, *, epoch: np.append(batch, epoch),
        workers=workers,
    )
    assert [flat(data) for _ in range(3)] == [[epoch] * 3 for epoch in range(3)]


def test_a_generator_function_may_ask_for_epoch_and_rng(dataset):
    def stream(shard, epoch, rng):
        yield [epoch, rng.random()]

    runs = [draws(dataset(stream, 1, workers=2, executor=one)) for one in (None, "threads")]
    assert runs[0] == runs[1]
    assert runs[0][::2] == [0, 0, 1, 1] and len(set(runs[0][1::2])) == 4


def test_generators_that_are_made_together_are_numpys_own():
    keys = [0, 1, 2**32 - 1, 2**32, 2**64 - 1, *np.random.default_rng(0).integers(2**63, size=60)]
    for key, ours in zip(keys, randomness.rngs_for([*map(int, keys)]), strict=True):
        theirs = np.random.default_rng(int(key))
        assert ours.bit_generator.state == theirs.bit_generator.state
        assert ours.bit_generator.seed_seq.entropy == key
        assert ours.spawn(2)[1].random() == theirs.spawn(2)[1].random()
        assert pickle.loads(pickle.dumps(ours)).random() == theirs.random()


@pytest.mark.filterwarnings("ignore:Every worker reads")
@pytest.mark.parametrize(
    ("kind", "workers"), [*((kind, 0) for kind in KINDS), pytest.param("np.random", 1, marks=linux)]
)
def test_shards_of_a_stream_agree_whatever_it_draws_from(dataset, kind, workers):
    def part(index):
        permutation = held(kind)

        def stream():
            for start in range(0, 40, 10):
                yield from start + permutation(10)

        noisy = lambda i: (i, np.random.rand(i)[:1].sum() + random.random())  # noqa: E731
        return sf.shard(dataset(stream, 5, transform=noisy, workers=workers), index=index, count=2)

    with part(0) as first, part(1) as second:
        passes = [[*first, *second] for _ in range(2)]
    assert sorted(flat(passes[0])) == sorted(flat(passes[1])) == list(range(40))
    assert flat(passes[0]) != flat(passes[1])
    assert len({draw for batch in passes[0] + passes[1] for draw in batch[1]}) == 80


@pytest.mark.filterwarnings("ignore:Every worker reads")
def test_shards_of_a_stream_of_batches_agree_on_a_transform_that_mixes_rows(dataset):
    mix = lambda batch, rng: rng.permutation(np.random.permutation(batch))  # noqa: E731
    whole = dataset(lambda: iter(np.arange(40).reshape(4, 10)), transform=mix, workers=0)
    parts = [flat(sf.shard(whole, index=index, count=2)) for index in range(2)]
    assert sorted(parts[0] + parts[1]) == list(range(40))
