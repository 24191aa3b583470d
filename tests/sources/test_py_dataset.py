"""A PyDataset's hooks and attributes act as they do in stock Keras."""

import keras
import numpy as np
import pytest
from generators import KINDS, assert_resumes, held
from marks import everywhere, linux, unwarned
from support import flat, room_for

import keras_sharedfeed as sf


def reshuffling(permutation, *, at_once=False):
    class Reshuffling(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.order, self.permutation = np.arange(40), permutation
            if at_once:
                self.on_epoch_end()

        def __len__(self):
            return 10

        def __getitem__(self, index):
            return self.order[4 * index : 4 * index + 4]

        def on_epoch_end(self):
            self.order = self.permutation(40)

    return Reshuffling()


@pytest.mark.parametrize("kind", KINDS)
def test_shards_agree_whatever_the_hooks_draw_from(dataset, kind):
    wholes = [dataset(reshuffling(held(kind)), workers=0) for _ in "ab"]
    parts = [sf.shard(whole, index=n, count=2) for n, whole in enumerate(wholes)]
    passes = [flat(parts[0]) + flat(parts[1]) for _ in range(3)]
    assert [sorted(samples) for samples in passes] == [list(range(40))] * 3
    assert passes[1] != passes[2]


@pytest.mark.filterwarnings("error::keras_sharedfeed.FeedWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_shards_that_have_shuffled_apart_already_are_brought_together(dataset, kind):
    sources = [reshuffling(held(kind), at_once=True) for _ in "ab"]
    parts = [sf.shard(dataset(s, workers=0), index=n, count=2) for n, s in enumerate(sources)]
    assert sorted(flat(parts[0]) + flat(parts[1])) == list(range(40))


def test_a_shard_gets_its_own_batches_from_a_buffer_that_is_used_again(dataset):
    class Reusing(keras.utils.PyDataset):
        buffer = np.zeros(2, int)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.buffer[:] = index
            return self.buffer

    assert flat(sf.shard(dataset(Reusing(), workers=0), index=1, count=2)) == [1, 1, 3, 3]


def test_a_shard_that_goes_on_from_an_unseeded_order_is_refused(dataset):
    source = reshuffling(held("unseeded Generator"), at_once=True)
    source.on_epoch_end = lambda: setattr(source, "order", source.order[source.permutation(40)])
    with pytest.raises(sf.FeedError, match="Give the generator a seed"):
        list(sf.shard(dataset(source, workers=0), index=0, count=2))


@pytest.mark.parametrize("count", [1, 2])
def test_a_py_datasets_seeded_generator_gives_its_own_draws(dataset, count):
    whole, plain = (
        dataset(reshuffling(held("seeded Generator")), workers=0),
        held("seeded Generator"),
    )
    data = sf.shard(whole, index=0, count=count)
    _, *later = (flat(data) for _ in range(3))
    if count > 1:
        plain(40)  # A shard calls the hook once before its first pass.
    assert later == [plain(40).reshape(-1, 4)[::count].ravel().tolist() for _ in range(2)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_py_dataset_resumes_exactly_whatever_its_hooks_draw_from(dataset, kind):
    assert_resumes(lambda: dataset(reshuffling(held(kind)), workers=0))


def light_py_dataset(plain):
    """A PyDataset of the class `plain`. Producers get only that class, and so import no Keras."""

    class Light(plain, keras.utils.PyDataset):
        def __reduce__(self):
            return plain, (), vars(self)

    return Light()


def counting(length=10, *, hooks=True):
    """Its batches say which they are, how many epochs have ended, and what `dial` is."""

    class Counting:
        num_batches, begun, ended, dial = length, 0, 0, 0

        def __getitem__(self, index):
            return np.array([[index, self.ended, self.dial]], "f"), np.zeros(1, "f")

        def on_epoch_begin(self):
            self.begun += 1

        def on_epoch_end(self):
            self.ended += 1

    if not hooks:
        del Counting.on_epoch_begin, Counting.on_epoch_end
    return light_py_dataset(Counting)


def trained_on(data, *callbacks, **options):
    """The input of each step."""
    seen = []

    class Recorder(keras.Sequential):
        def train_step(self, *arguments):
            seen.append(np.ravel(arguments[-1][0]).astype(int).tolist())
            return super().train_step(*arguments)

    model = Recorder([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(data, shuffle=False, callbacks=list(callbacks), verbose=0, **options)
    return seen


@everywhere
@pytest.mark.parametrize("length", [10, None])
def test_hooks_run_each_epoch_when_an_epoch_is_part_of_a_pass(dataset, options, length):
    source = counting(length)
    options = {} if length is None and options == {"workers": 2} else options
    seen = trained_on(dataset(source, **options), steps_per_epoch=2, epochs=3)
    assert seen == [[step, 1 + step // 2, 0] for step in range(6)]
    assert (source.begun, source.ended) == (3, 4)


@pytest.mark.parametrize(("steps", "ended"), [(4, [1] * 4 + [2] * 4), (3, [1, 1, 1, 2, 3, 3])])
def test_hooks_also_run_once_where_a_pass_ends(dataset, steps, ended):
    source = counting(4)
    seen = trained_on(dataset(source, workers=0), steps_per_epoch=steps, epochs=2)
    assert [row[1] for row in seen] == ended
    assert source.begun + 1 == source.ended == ended[-1] + 1


def test_a_pass_ends_where_a_hook_has_cut_it(dataset):
    source = counting()
    source.on_epoch_end = lambda: setattr(source, "num_batches", 2 if source.begun else 10)
    seen = trained_on(dataset(source, workers=0), steps_per_epoch=3, epochs=2)
    assert [row[0] for row in seen] == [0, 1, 2, 0, 1, 0]


def backed_up(folder, length, *callbacks):
    backup = sf.BackupAndRestore(folder, save_freq=1)
    with sf.SharedQueueDataset(counting(length), workers=0) as data:
        return trained_on(data, backup, *callbacks, steps_per_epoch=3, epochs=4)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """By length, the steps of a run that is not interrupted."""
    return {length: backed_up(tmp_path_factory.mktemp("whole"), length) for length in (5, None)}


@pytest.mark.filterwarnings("ignore:Resuming a stream")
@pytest.mark.parametrize(
    ("length", "stop"), [*((5, stop) for stop in range(2, 12)), (None, 6), (None, 7)]
)
def test_a_run_whose_epochs_are_parts_of_a_pass_resumes_from_any_step(
    whole, tmp_path, length, stop
):
    steps = iter(range(stop))
    crash = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: next(steps))
    with pytest.raises(StopIteration):
        backed_up(tmp_path, length, crash)
    assert backed_up(tmp_path, length) == whole[length][stop:]


@unwarned
@everywhere
@pytest.mark.parametrize("steps", [None, 2])
def test_an_attribute_that_a_callback_sets_acts_from_the_epochs_first_batch(
    dataset, options, steps
):
    source = counting(3, hooks=False)
    turn = keras.callbacks.LambdaCallback(lambda epoch, _: setattr(source, "dial", epoch + 1))
    seen = trained_on(dataset(source, **options), turn, steps_per_epoch=steps, epochs=3)
    assert seen == [[step % 3, 0, 1 + step // (steps or 3)] for step in range(len(seen))]
    assert len(seen) == 3 * (steps or 3)


@unwarned
@pytest.mark.parametrize("hooks", [False, True])
def test_an_attribute_that_a_callback_sets_acts_on_an_endless_py_dataset_in_a_thread(
    dataset, hooks
):
    source = counting(None, hooks=hooks)
    turn = keras.callbacks.LambdaCallback(lambda epoch, _: setattr(source, "dial", epoch + 1))
    data = dataset(source, executor=None if hooks else "threads")
    seen = trained_on(data, turn, steps_per_epoch=2, epochs=3)
    assert seen == [[step, (1 + step // 2) * hooks, 1 + step // 2] for step in range(6)]


@linux
@unwarned
def test_a_new_length_and_an_array_that_is_shuffled_in_place_reach_the_producers(dataset):
    source = reshuffling(None)
    del type(source).on_epoch_end
    source.length, type(source).__len__ = 10, lambda self: self.length
    data = dataset(source, workers=1)
    assert flat(data) == list(range(40))
    np.random.default_rng(0).shuffle(source.order)
    assert flat(data) == source.order.tolist()
    source.length = 5
    assert flat(data) == source.order[:20].tolist()


def with_a_cursor():
    class Cursor:
        num_batches = 40

        def __init__(self):
            super().__init__()
            self.cursor = 0

        def __getitem__(self, index):
            self.cursor += 1
            return np.array([self.cursor - 1])

    return light_py_dataset(Cursor)


def test_a_cursor_gives_each_batch_once_in_one_thread(dataset):
    data = dataset(with_a_cursor(), workers=2)
    with pytest.warns(UserWarning, match="one thread") as warned:
        assert flat(data) + flat(data) == list(range(80))
    assert len(warned) == 1


@linux
def test_hooks_act_in_processes_under_a_limit_on_the_size_of_files(dataset):
    with room_for(10**10):
        data = dataset(counting(1), workers=1)
        assert [batch[0][0, 1] for _ in range(30) for batch in data] == list(range(30))
