"""What becomes of a task whose producer has died, on whichever machine."""

from keras_sharedfeed.producers.jobs import IndexedJob, Notice
from keras_sharedfeed.producers.pool import Task

DEATHS_A_SAMPLE = 4


def blame(task: Task, sample: int, circumstances: str) -> str | None:
    """The message to fail with, or None if the task is to be issued again."""
    task.deaths += (sample,)
    if (deaths := task.deaths.count(sample)) >= DEATHS_A_SAMPLE or task.cancelled_at is not None:
        return (
            f"{deaths} producers in a row died{circumstances}.\n"
            "Mend or remove it, or pass workers=0 to debug in this process."
        )
    # The first retry is an exact repeat. A second death in a bulk read is no accident.
    if sample < 0 and deaths > 1 and isinstance(task.job, IndexedJob):
        task.job = task.job._replace(careful=True)
    return None


def replaced(circumstances: str) -> Notice:
    return Notice(
        "death", f"A producer died{circumstances} and is replaced. stats().restarts counts these."
    )
