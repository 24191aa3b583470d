"""No wait is silent: a long one warns, and one past `timeout` raises."""

import time
from collections.abc import Callable

from keras_sharedfeed.errors import FeedTimeout, warn

TICK = 0.1  # No wait blocks for longer before it looks around.
STALL_SECONDS = 20.0
START_SECONDS = 120.0  # Whatever `timeout` is, a producer has so long for its imports.


class Watchdog:
    """One wait for one batch. `explain` says what that batch is waiting for."""

    def __init__(self, timeout: float | None, explain: Callable[[], str]) -> None:
        self._timeout, self._explain = timeout, explain
        self._asked = self._counted_from = time.perf_counter()
        self._warn_after = STALL_SECONDS

    def check(self, *, starting: bool = False, excuse: Callable[[], bool] = bool) -> None:
        """`excuse` tells what `starting` does, where asking is dear: only when time is up."""
        now = time.perf_counter()
        waited = now - self._asked
        is_up = self._timeout is not None and now - self._counted_from > self._timeout
        if waited < START_SECONDS and (starting or (is_up and excuse())):
            self._counted_from = now
        elif is_up:
            raise FeedTimeout(
                f"No batch came within timeout={self._timeout:g} seconds. Raise the timeout if "
                f"this is normal. {self._explain()}"
            )
        if waited > self._warn_after:
            self._warn_after *= 3
            remedy = " Pass timeout= to make this an error." if self._timeout is None else ""
            warn(f"Still waiting for a batch after {waited:.0f} s.{remedy} {self._explain()}")
