"""The monitor that `sharedfeed profile` puts into a script's `fit`."""

from collections.abc import Callable

from keras_sharedfeed.callbacks.diagnosis.report import Diagnosis
from keras_sharedfeed.callbacks.loggers import FeedMonitor, Logs


class ScriptMonitor(FeedMonitor):
    """It adds nothing to the script's `logs`, and calls `end` when `steps_left` have been taken."""

    _log_keys = ()

    def __init__(self, log_dir: str, steps_left: int | None, end: Callable[[], None]) -> None:
        super().__init__(log_dir, "epoch", verbose=int(steps_left is None))
        self.steps_left, self._end = steps_left, end
        self._counted = 0

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        super().on_train_batch_begin(batch, logs)
        self._count(batch)

    def on_test_begin(self, logs: Logs = None) -> None:
        self._count_epoch()
        super().on_test_begin(logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._count_epoch()
        super().on_epoch_end(epoch, logs)

    def conclude(self) -> Diagnosis | None:
        """Returns the diagnosis of all steps so far, also if `fit` has not come to its end."""
        self.on_train_end()
        return self.diagnosis

    def on_train_end(self, logs: Logs = None) -> None:
        self.verbose = 0  # The command prints the last diagnosis, whatever it says.
        super().on_train_end(logs)

    def _count_epoch(self) -> None:
        if self._in_epoch:
            self._count((self._batch or 0) + self._end_steps())
            self._counted = 0

    def _count(self, steps: int) -> None:
        """So many steps of this epoch have been taken."""
        if self.steps_left is not None:
            self.steps_left, self._counted = self.steps_left - steps + self._counted, steps
            if self.steps_left <= 0:
                self._end()
