"""The diagnosis of producers on a Dask cluster, on made-up numbers. Times are seconds a batch."""

import diagnoses
import pytest
from diagnoses import GENERATOR, computing, epoch, number, waiting
from support import library

from keras_sharedfeed.batches.batch import Cost


def text_of(interval, *args, **settings):
    if "executor" in settings:
        from keras_sharedfeed.distributed.dask.pool import Dask

        settings["runs_in"] = Dask
    return diagnoses.text_of(interval, *args, **settings)


@pytest.fixture
def client():
    """One that was never connected: the diagnosis only asks what kind it is."""
    made = object.__new__(library("distributed").Client)
    made.status, made.direct_to_workers = "closed", None
    return made


def arriving(interval, share, cpu, nbytes=10**6):
    """Batches were on their way for that share of the time, and `cpu` of that was the trainer's."""
    interval.totals.nbytes = interval.growth.received = nbytes * interval.totals.batches
    interval.growth.receiving = share * interval.totals.seconds
    interval.growth.receiving_cpu = cpu * interval.growth.receiving
    return interval


def test_too_few_workers(client):
    interval = arriving(epoch(0.01, 0.04, computing(0.2), size=4, cores=1), 0.9, 0.01)
    text = text_of(interval, executor=client)
    assert text.startswith("Too few Dask workers")
    assert number("Scale the cluster to # threads", text) == 24  # 0.2 / 0.01, and a fifth more
    assert "carries 100.0 MB a second: 5.0x" in text
    assert "Raise `workers`" in text_of(interval, executor=client, workers=4)


def test_no_more_workers_are_advised_than_the_trainer_can_receive_from(client):
    interval = arriving(epoch(0.001, 0.049, waiting(0.2), size=4), 0.5, 1.0)
    assert number("second: #x", text_of(interval, executor=client)) == 2


def test_workers_that_share_their_cores(client):
    text = text_of(epoch(0.01, 0.04, computing(0.05, 4), size=4), executor=client)
    assert text.startswith("The Dask workers are short of CPU")


@pytest.mark.parametrize(
    ("cpu", "finding"), [(0.1, "Slow network"), (0.9, "The trainer is busy receiving")]
)
def test_batches_that_are_slow_to_arrive(client, cpu, finding):
    interval = arriving(epoch(0.01, 0.09, computing(0.05), size=4), 1.0, cpu)
    text = text_of(interval, executor=client)
    assert text.startswith(finding)
    assert "come at 10.0 MB a second" in text
    assert "direct_to_workers=True" in text


def test_idle_workers_and_an_idle_network(client):
    interval = arriving(epoch(0.01, 0.09, computing(0.05), size=4), 0.1, 0.5)
    assert "dashboard" in text_of(interval, executor=client)
    assert 'capacity="auto"' in text_of(interval, executor=client, capacity=2)


def test_full_cores_are_told_of_dask_only_if_no_cache_helps_and_it_could():
    def full(cost=None, nbytes=1000):
        interval = epoch(0.005, 0.025, cost or computing(0.03), cores=1)
        interval.totals.nbytes = nbytes * interval.totals.batches
        return interval

    def augment(sample, rng):
        return sample

    assert "dask.distributed.Client" in text_of(full(), transform=augment)
    assert "dask.distributed.Client" in text_of(full(), batch_transform=abs)
    assert "dask" not in text_of(full(), transform=abs)
    assert "dask" not in text_of(full(Cost(0.03, 0.03, source=0.03)))
    assert "dask" not in text_of(full(nbytes=10**8), transform=augment)
    assert "dask" not in text_of(full(), GENERATOR, transform=augment)
