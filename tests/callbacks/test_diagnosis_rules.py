"""Each diagnosis, on made-up numbers. Times are seconds for each batch."""

import re

import numpy as np
import pytest
from diagnoses import (
    GENERATOR,
    INDEXED,
    LOCAL,
    REMOTE,
    computing,
    diagnose,
    epoch,
    number,
    text_of,
    waiting,
)

import keras_sharedfeed as sf
from keras_sharedfeed.batches.batch import Batch, Cost
from keras_sharedfeed.callbacks.diagnosis import rules
from keras_sharedfeed.callbacks.diagnosis.case import Case
from keras_sharedfeed.callbacks.diagnosis.loaders import Loader, loader_of
from keras_sharedfeed.delivery.pipeline import pipeline_of
from keras_sharedfeed.measure.stacks import Mark, Place, Profile
from keras_sharedfeed.producers.executor import Inline
from keras_sharedfeed.producers.threads import OneThread, Threads
from keras_sharedfeed.sources.source import Division, Traits

pytestmark = pytest.mark.quick


def test_a_healthy_run():
    text = text_of(epoch(0.03, 0.0002, computing(0.001), ready=4))
    assert re.fullmatch(r"Healthy: .* Input is not the problem\.", text)


def test_too_few_steps_are_not_judged():
    assert text_of(epoch(0.01, [0.1, 0.1], waiting(0.11))).startswith("Too short to judge")


def test_a_source_that_waits_gets_a_count_beyond_the_cores():
    text = text_of(epoch(0.015, 0.045, waiting(0.06, "source"), cores=1), workers=1)
    assert text.startswith("Producers wait on I/O")
    assert "The source takes 100%" in text
    assert (number("workers=#", text), number("that many: #x", text)) == (5, 4)


def test_fewer_producers_are_never_the_remedy_for_a_wait():
    """Ten would keep up, but some were still starting, and the others were all busy."""
    interval = epoch(0.01, 0.004, waiting(0.05), size=10, room=22)
    interval.growth.alive = interval.growth.busy
    assert "workers=" not in text_of(interval, workers=10)


@pytest.mark.parametrize(("cores", "advised"), [(2, 2), (3, 3), (64, 5)])
def test_a_computing_transform_gets_the_free_cores(cores, advised):
    text = text_of(epoch(0.01, 0.03, computing(0.04), cores=cores), workers=1)
    assert text.startswith("Producers are short of CPU")
    assert "The transform takes" in text
    assert number("workers=#", text) == advised


@pytest.mark.parametrize(("workers", "size"), [(1, 1), (3, 3), (None, 1)])
def test_more_producers_are_not_advised_when_the_cores_are_full(workers, size):
    text = text_of(epoch(0.005, 0.025, computing(0.03, size), size=size, cores=1), workers=workers)
    assert text.startswith("Producers are short of CPU")
    assert "More producers cannot help" in text
    assert "workers=" not in text


def test_a_generator_is_told_of_shard():
    text = text_of(epoch(0.005, 0.025, waiting(0.03)), GENERATOR)
    assert "With a `shard` parameter on the generator, `workers=" in text


def test_producers_that_rest_during_tracing_are_not_taken_for_idle():
    interval = epoch(0.001, 0.029, waiting(0.03), tracing=1.0)
    assert interval.growth.busy_fraction < 0.6
    assert text_of(interval, workers=1).startswith("Producers wait on I/O")


def test_building_in_the_trainer():
    text = text_of(epoch(0.02, 0.02, waiting(0.02), size=0), workers=0)
    assert text.startswith("Input-bound in the trainer")
    assert 'workers="auto"' in text


def test_bursts_ask_for_a_deeper_queue():
    waits, costs = [0.14, *[0] * 19] * 2, [waiting(0.2), *[waiting(0.0002)] * 19] * 2
    text = text_of(epoch(0.02, waits, costs, ready=2, room=3, size=2), workers=2, capacity=3)
    assert text.startswith("Bursts that a deeper queue would absorb")
    assert 10 <= number("capacity=#", text) <= 12  # a hiccup lasts ten steps


def test_a_stream_with_short_passes():
    waits, costs = [0.2, *[0] * 9], [waiting(0.2, "source"), *[waiting(0.0002)] * 9]
    text = text_of(epoch(0.03, waits, costs, ready=1, room=2), GENERATOR, capacity=2)
    assert text.startswith("Waiting at the start of each pass")
    assert "capacity=" not in text


def test_a_queue_deeper_than_needed():
    text = text_of(epoch(0.03, 0.0002, computing(0.001), ready=100, room=100), capacity=100)
    assert text.startswith("Queue deeper than needed")
    assert number("capacity=#", text) <= 5


def test_stale_data():
    interval = epoch(0.03, 0.001, computing(0.001), ready=10, room=20, dropped=30)
    text = text_of(interval, GENERATOR, capacity=20, max_age=0.2)
    assert text.startswith("Stale data")
    assert number("capacity=#", text) == 5


def test_a_shared_queue_that_is_filled_too_slowly():
    text = text_of(epoch(0.01, 0.03, computing(0.0001), size=0), LOCAL)
    assert text.startswith("The queue is filled too slowly")
    assert number("Run # times", text) == 4


@pytest.mark.parametrize(
    ("traits", "cost", "finding"),
    [
        (LOCAL, computing(0.0001), "Batches are slow to fetch"),
        (REMOTE, computing(0.0001), "Slow remote queue"),
        (LOCAL, waiting(0.02), "Input-bound in the trainer"),
    ],
)
def test_a_full_queue_is_not_blamed_on_its_fillers(traits, cost, finding):
    text = text_of(epoch(0.001, 0.021, cost, ready=20, room=64, size=0), traits)
    assert text.startswith(finding)
    assert "although the queue holds batches" in text


@pytest.mark.parametrize(("ready", "finding"), [(600, "Healthy"), (0, "Steps are quicker than")])
@pytest.mark.parametrize("workers", [None, 0])
def test_steps_that_are_quicker_than_the_hand_over_print_nothing(ready, finding, workers):
    interval = epoch(0.0001, 0.0001, computing(0.00002), ready=ready, room=600)
    found = diagnose(interval, workers=workers)
    assert found.bottleneck.startswith(finding) and not found.advice


@pytest.mark.parametrize(("quickest", "finding"), [(0.002, "Steps wait for"), (0.035, "Healthy")])
def test_a_full_queue_is_not_healthy_if_its_threads_slow_the_step(quickest, finding):
    interval = epoch(0.035, 0.0, computing(0.032), ready=4)
    interval.totals.quickest = quickest
    assert text_of(interval, runs_in=Threads).startswith(finding)


def on_gpu(idle, **shares):
    interval = epoch(0.1, 0.0, computing(0.001), ready=4)
    seconds = interval.totals.seconds
    interval.gpus = {0: (idle * seconds, seconds), 1: (seconds, seconds)}
    for name, share in shares.items():
        setattr(interval.totals, name, share * seconds)
    return interval


@pytest.mark.parametrize(
    ("interval", "said"),
    [
        (on_gpu(0.6, callbacks=0.1, transfer=0.4), "40% during the transfer.*fewer bytes.*1.7x"),
        (on_gpu(0.6, callbacks=0.1), "50% while Python.*steps_per_execution"),
        (on_gpu(0.2, callbacks=0.2), "^Healthy"),
    ],
)
def test_an_idle_gpu_is_explained_by_its_largest_cause(interval, said):
    assert re.search(said, text_of(interval), re.DOTALL)


@pytest.mark.parametrize(
    ("shape", "dtype", "hinted"),
    [
        ((600, 600, 3), "float32", True),
        ((3, 600, 600), "float64", True),
        ((600, 600, 3), "uint8", False),
        ((600, 600, 64), "float32", False),
        ((28, 28, 1), "float32", False),
    ],
)
def test_float_images_are_advice_only_where_bytes_are_the_limit(shape, dtype, hinted):
    example = Batch.from_value({"image": np.empty((0, *shape), dtype)}, "")
    slow, healthy = (
        diagnose(interval, example=example) for interval in (on_gpu(0.6, transfer=0.5), on_gpu(0.0))
    )
    assert ("as uint8 and rescale in the model: 1.1 MB a batch" in slow.advice) == hinted
    assert (("uint8" in str(healthy)), healthy.advice) == (hinted, "")


def test_every_worker_names_the_starved_one_and_only_that_one_says_why():
    fed, starved = epoch(0.03, 0.0002, computing(0.001), ready=4), epoch(0.01, 0.03, waiting(0.04))
    other, own = (
        text_of(e, worker=n, waits=[0.01, 0.75], workers=1) for n, e in enumerate([fed, starved])
    )
    assert re.fullmatch(r"Worker 1 is starved: it waits 75%[^.]*\.", other)
    assert re.fullmatch(r"(?s)Worker 1 is starved: .*Producers wait on I/O.*workers=.*", own)
    assert text_of(starved, worker=1, waits=[0.7, 0.75]).startswith("Producers wait on I/O")


@pytest.mark.linux
def test_threads_that_fill_one_core_are_sent_to_processes():
    taking_turns = Cost(0.08, 0.04, transform=0.08)
    text = text_of(epoch(0.01, 0.03, taking_turns, size=2, cores=4), runs_in=Threads)
    assert text.startswith("Threads wait for the GIL") and 'executor="processes"' in text
    assert number("Estimated gain: #x", text) == 4


@pytest.mark.parametrize(
    ("cost", "start"), [(computing(0.08), "Producers are short"), (waiting(0.08), "Producers wait")]
)
def test_threads_that_release_the_gil_are_judged_like_processes(cost, start):
    text = text_of(epoch(0.01, 0.03, cost, size=2, cores=4), runs_in=Threads, workers=2)
    assert text.startswith(start) and number("workers=#", text) > 2


@pytest.mark.parametrize("runs_in", [OneThread, Inline])
def test_a_source_that_cannot_be_pickled_is_told_how_to_get_more_producers(runs_in):
    text = text_of(epoch(0.01, 0.03, waiting(0.04)), runs_in=runs_in)
    assert "where they are first used" in text and "workers=" not in text


def full_cores(traits=INDEXED, free_memory=0, **cost):
    """Two producers take 90 ms for a batch of one sample, and the step takes 15 ms."""
    interval = epoch(0.015, 0.03, Cost(0.09, 0.09, source_bytes=2e6, **cost), size=2)
    interval.producers.source_length, interval.producers.free_memory = 600, free_memory
    return diagnose(interval, traits)


def test_a_costly_source_is_told_of_the_cache_with_its_size_and_gain():
    advice = full_cores(source=0.045, transform=0.04).advice
    assert "`sf.cache(source)` in place of the source. It would need about 1,200.0 MB. " in advice
    assert number("after the first pass: #x", advice) == 2
    assert "after the first pass: 3.0x" in full_cores(source=0.09).advice  # the step's limit
    assert "so give it a path" in full_cores(source=0.09, free_memory=2e9).advice


def test_a_cache_is_advised_only_for_what_can_be_cached():
    fixed, random = (lambda sample: sample), (lambda sample, rng: sample)

    def advice(transform, *marks, **settings):
        interval = epoch(0.015, 0.03, computing(0.09), size=2)
        interval.totals.nbytes, interval.producers.source_length = 40 * 500_000, 600
        profile = Profile(dict.fromkeys([Place("load.py", 3), *marks], 1.0))
        return diagnose(
            interval, facts={"profile": profile}, transform=transform, **settings
        ).advice

    assert "transform)` in place of both. It would need about 300.0 MB" in advice(fixed)
    for text in (advice(random), advice(fixed, Mark.DRAWS)):
        assert text.startswith("If the line `load.py:3` gives the same result each pass, move it")
    assert "sf.cache" not in full_cores(Traits(Division.BY_PRODUCER), source=0.09).advice


def test_a_cache_that_fills_is_left_in_peace_and_a_full_one_is_not():
    filling = full_cores(source=0.09, cache_reads=1, cache_hits=0.25)
    assert (filling.bottleneck, filling.advice) == ("The cache is filling", "")
    full = full_cores(source=0.09, cache_reads=1, cache_hits=0.25, cache_refusals=0.75)
    assert "full, with 25% of the samples. All would need about 1,200.0 MB" in full.advice


def test_an_eager_keras_layer_is_sent_into_the_model():
    import keras

    layers = [keras.layers.RandomInvert()]
    interval = epoch(0.015, 0.03, computing(0.09), size=2)
    text = text_of(interval, batch_transform=lambda batch: layers[0](batch))
    assert "calls the Keras layer `RandomInvert` eagerly, which is slow. Move it into" in text


@pytest.mark.parametrize("kind", ["generator", "PyDataset", "transform"])
def test_image_layers_in_the_input_are_sent_to_augment_if_they_take_the_time(kind):
    import keras

    layers = keras.Sequential([keras.layers.RandomFlip(), keras.layers.RandomZoom(0.1)])

    class Batches(keras.utils.PyDataset):
        def __getitem__(self, index):
            return layers(index)

    def advice(callee):
        if kind == "transform":
            with sf.SharedQueueDataset([1], 1, transform=lambda x: layers(x), workers=0) as data:
                loader = loader_of(None, pipeline_of(data))
        else:
            loader = loader_of(Batches() if kind == "PyDataset" else (layers(x) for x in ()), None)
        profile = Profile({Place(__file__, 1, (), callee, False): 1.0, Mark.WATCHED: 1.0})
        interval = epoch(0.01, 0.09, computing(0.09))
        return rules.diagnose(Case(interval, loader, profile, steps=40)).advice

    assert "`sf.augment(layers)` does the work of `RandomFlip`, `RandomZoom`" in advice("keras.x")
    assert "augment" not in advice("PIL.Image.open")


def test_the_gain_of_more_workers_allows_for_their_start_in_each_pass():
    def gain(start):
        interval = epoch(0.01, [0.03 + start] + [0.03] * 99, waiting(0))
        loader = Loader("DataLoader", workers=1, option="num_workers")
        return rules.diagnose(Case(interval, loader, steps=100)).advice_gain

    assert gain(0) == pytest.approx(4)
    assert gain(0.2) == pytest.approx(4.2 / (1 + 6 * 0.19), rel=0.02)  # Six workers start.
