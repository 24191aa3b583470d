"""Runs a model's own preprocessing on each batch, in the trainer and one batch ahead."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.spec import BatchSpec


class Preprocessing:
    """It stays in the trainer because it is part of the model, and may hold its variables."""

    def __init__(self, function: Callable[[Batch], Batch]) -> None:
        self._function = function
        self._helper = ThreadPoolExecutor(1, "sharedfeed preprocessing")
        self._latest: tuple[Batch, Future[Batch]] | None = None

    def start(self, batch: Batch) -> Future[Batch]:
        """Once, however often it is asked for the same batch in a row."""
        if self._latest is None or self._latest[0] is not batch:
            self._latest = batch, self._helper.submit(self._run, batch)
        return self._latest[1]

    def finish(self, batch: Batch) -> Batch:
        done, self._latest = self.start(batch), None
        return done.result()

    def _run(self, batch: Batch) -> Batch:
        if batch.rows:
            made = self._function(batch)
        else:  # a shard's part of a short batch
            made = self._function(BatchSpec.of(batch).zeros(1)).emptied()
        return replace(batch, tree=made.tree, leaves=made.leaves, nbytes=made.nbytes)
