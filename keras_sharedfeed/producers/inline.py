"""No producers: each batch is built by the caller, when it is asked for."""

from keras_sharedfeed.producers.jobs import Job, Outcome
from keras_sharedfeed.producers.pool import Pool, Task
from keras_sharedfeed.producers.runner import Runner
from keras_sharedfeed.producers.status import ProducerStatus


class InlinePool(Pool):
    _runner: Runner | None = None

    def submit(self, job: Job) -> Task:
        return _InlineTask(job, self)

    def publish(self) -> int:
        self._runner = None  # the next one finds the source's length and generators anew
        return 0

    def run(self, job: Job) -> Outcome:
        if self._runner is None:
            self._runner = Runner(self._source, self._settings, ProducerStatus(), "caller")
        return self._runner.run(job)


class _InlineTask(Task):
    def __init__(self, job: Job, pool: InlinePool) -> None:
        super().__init__(job)
        self._pool = pool

    def result(self, loans: int) -> Outcome:
        return self._pool.run(self.job)
