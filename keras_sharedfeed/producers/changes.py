"""Notices what the trainer changes in the user's objects, and says so where that cannot act."""

from collections.abc import Callable, Mapping, Sequence

from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.jobs import Notice
from keras_sharedfeed.producers.snapshot import Snapshot
from keras_sharedfeed.sources.source import Source

_NAMED = 3


def source_roots(source: Source) -> dict[str, object]:
    return {"source": source.given()}


def transform_roots(settings: Settings) -> dict[str, object]:
    return dict(settings.functions)


class Watch:
    """Over some of the user's objects."""

    def __init__(self, roots: Callable[[], Mapping[str, object]]) -> None:
        self._roots, self._before = roots, Snapshot(roots())

    def changes(self) -> list[str]:
        """Since it was last asked."""
        before, self._before = self._before, Snapshot(self._roots())
        return self._before.changes_since(before)


def changed_in_trainer(paths: Sequence[str]) -> Notice:
    return Notice(
        "trainer",
        f"{_listed(paths)} changed in the trainer, but producer processes keep the copy that they "
        "got at first use. Give the transform or generator a parameter `epoch`, make a new dataset "
        'with `dataset.replace()`, or pass executor="threads" to work on your own objects.',
    )


def changed_since_import(paths: Sequence[str]) -> Notice:
    return Notice(
        "import",
        f"{_listed(paths)} differs between the trainer and a producer, which imports its module "
        "anew. Set it where the module is imported, keep it on the source or the transform, or "
        'pass executor="threads" to work on your own objects.',
    )


def changed_by_reading(paths: Sequence[str], *, in_threads: bool) -> Notice:
    how = "threads read at the same time" if in_threads else "each producer has a copy of its own"
    return Notice(
        "reading",
        f"{_listed(paths)} changes as samples are read, and {how}. If samples depend on it, some "
        "will be repeated or wrong. Make each depend on its index alone, or pass "
        'executor="threads" with workers=1.',
    )


def _listed(paths: Sequence[str]) -> str:
    more = f" (and {len(paths) - _NAMED} more)" if len(paths) > _NAMED else ""
    return ", ".join(f"`{path}`" for path in paths[:_NAMED]) + more
